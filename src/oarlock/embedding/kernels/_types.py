"""What both kernel back ends take and give."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock.optim import Optimizer


class Storage(NamedTuple):
    """Tables of one kind, stacked row upon row."""

    #: [rows, dim]. 16-bit tables are held as uint16, because jax 0.10 converts a whole bfloat16
    #: array to scatter into it. On a TPU, this and the slots may be `Lines`.
    weights: Array
    #: By name, float32 [rows, dim] or [rows].
    slots: dict[str, Array]
    #: With l2, float32 [rows, 2]: the clock up to which each row's decay has been applied.
    stamps: Array | None


class Context(NamedTuple):
    """The small values that go with a Storage."""

    #: int32 zero. XLA cannot know that, so whatever is computed from it has to wait for it.
    fence: Array
    #: With l2, the sum of `l2 * learning_rate` so far, as float32 high and low parts.
    clock: Array | None
    step: Array
    #: uint32, for stochastic rounding.
    seed: Array


class Entries(NamedTuple):
    """A batch of bags. Entries that no bag covers are padding."""

    #: int32 rows of the stack. One outside its segment's table reads as zeros and is not updated.
    rows: Any
    #: int32; bag `b` has the entries `offsets[b]:offsets[b + 1]`. None: bag `b` is entry `b`.
    offsets: Any = None
    #: float32 by entry, or None.
    weights: Any = None
    #: float32 by bag, or None: the combiner's factor.
    scales: Any = None


class Segment(NamedTuple):
    """Consecutive bags that read one table. A call's segments ascend and do not overlap."""

    first_bag: int
    bags: int
    first_row: int
    rows: int


# Compared by identity, because jit hashes it and a schedule need not be hashable.
@dataclass(frozen=True, eq=False)
class Kind:
    """What the tables of a stack have in common."""

    dtype: np.dtype[Any]
    optimizer: Optimizer | None
    #: (lower, upper, the distance between levels), or None.
    levels: tuple[float, float, float] | None
    native: bool

    @property
    def stored_dtype(self) -> Any:
        return jnp.float32 if self.dtype == jnp.float32 else jnp.uint16

    @property
    def has_l2(self) -> bool:
        return self.optimizer is not None and self.optimizer._has_l2
