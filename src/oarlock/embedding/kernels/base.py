"""The interface of a kernel back end, and the values that pass through it.

A kernel works on a stack: tables of one width, type and optimizer, stored one below the other in
the same arrays. Its batch is a list of bags, and each id in a bag is an entry.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock._base.types import HostArray
from oarlock.embedding.kernels.row_access import StoredArray
from oarlock.optim import Optimizer
from oarlock.optim.tables import has_l2, updates_idle_rows

#: An array of a batch. It is made on the host, and is on a device by the time a kernel sees it.
BatchArray: TypeAlias = Array | HostArray


class Storage(NamedTuple):
    """The arrays of a stack, or of some rows that were taken from one."""

    #: [rows, dim]. A 16-bit table is held as uint16, because JAX 0.10 converts a whole bfloat16
    #: array to scatter into it.
    weights: StoredArray
    #: The optimizer's state by slot name, as float32 [rows, dim] or [rows].
    slots: dict[str, StoredArray]
    #: With l2, float32 [rows, 2]: the value of `Context.clock` up to which each row has decayed.
    stamps: Array | None


class Context(NamedTuple):
    """The scalars that a kernel needs beside a stack's arrays."""

    #: An int32 zero. XLA cannot know that, so whatever is computed from it has to wait for it. A
    #: lookup returns a new one, which orders a later update in place after the lookup's reads.
    fence: Array
    #: With l2, the sum of `l2 * learning_rate` over all steps, as float32 high and low parts.
    clock: Array | None
    #: The int32 count of updates so far.
    step: Array
    #: A uint32 that seeds the stochastic rounding of 16-bit rows.
    seed: Array


def context_without_table() -> Context:
    """A context for work that reads and writes no table, and so has nothing to order or decay."""
    return Context(jnp.int32(0), None, jnp.int32(0), jnp.uint32(0))


class Entries(NamedTuple):
    """A batch of bags, as compressed sparse rows. Entries that no bag covers are padding."""

    #: The int32 row of the stack for each entry. One that lies outside its segment's table reads
    #: as zeros and is not updated.
    rows: BatchArray
    #: Bag `b` has the entries `offsets[b]:offsets[b + 1]`. None means that bag `b` is entry `b`.
    offsets: BatchArray | None = None
    #: A float32 factor for each entry. None means 1.
    weights: BatchArray | None = None
    #: A float32 factor for each bag, which is its combiner's. None means 1.
    scales: BatchArray | None = None


class Segment(NamedTuple):
    """The consecutive bags of one feature, and the rows of the table that they read.

    The segments of a call are in the order of their bags, which do not overlap.
    """

    first_bag: int
    bags: int
    first_row: int
    rows: int


class Levels(NamedTuple):
    """The evenly spaced values that a quantized table's rows are rounded to."""

    lower: float
    upper: float
    spacing: float


# It is compared by identity, because jit hashes it and a schedule need not be hashable.
@dataclass(frozen=True, eq=False)
class StackConfig:
    """What the tables of a stack have in common. Kernels take it as a static argument."""

    dtype: np.dtype[np.generic]
    #: None if the tables are not trained.
    optimizer: Optimizer | None
    levels: Levels | None
    #: The back ends to use where they apply, the most preferred first. XLA does the rest.
    backends: tuple["TableKernels", ...]

    @property
    def stored_dtype(self) -> np.dtype[np.generic]:
        """The type of `Storage.weights`."""
        return np.dtype(np.float32 if self.dtype == np.float32 else np.uint16)

    @property
    def has_l2(self) -> bool:
        """Whether the stack has a clock and stamps, to apply l2 decay when a row is next read."""
        return self.optimizer is not None and has_l2(self.optimizer)

    @property
    def updates_idle_rows(self) -> bool:
        """Whether an update also gives a zero gradient to every row outside the batch."""
        return self.optimizer is not None and updates_idle_rows(self.optimizer)


class Availability(NamedTuple):
    """Whether a back end can be used in this installation."""

    is_available: bool
    #: What it runs, or why it cannot, as part of a sentence for the user.
    detail: str


class TableKernels(Protocol):
    """A back end: the lookup and the update of a stack on one device.

    Its methods are traced, and may be traced inside `shard_map`. Their results must agree with the
    XLA back end's up to the order of float32 sums, and no row number may ever make them read or
    write outside a table.
    """

    #: What `Embedding(kernels=...)` calls it.
    name: str
    #: The `jax.Device.platform` that it runs on, or None for all of them.
    platform: str | None
    #: Whether `kernels="auto"` uses it where it is available.
    is_default: bool

    def availability(self) -> Availability:
        """Loads whatever the back end needs, and says whether that worked."""

    def supports_storage(self, storage: Storage) -> bool:
        """Whether `lookup` and `update` can work on these arrays."""

    def supports_optimizer(self, optimizer: Optimizer) -> bool:
        """Whether `update` can run this optimizer."""

    def lookup(
        self,
        config: StackConfig,
        segments: Sequence[Segment],
        storage: Storage,
        context: Context,
        entries: Entries,
    ) -> tuple[list[Array], Array]:
        """Gathers the entries' rows, decayed and quantized, and pools them by bag.

        Returns:
            Each segment's float32 [bags, dim] vectors, and a fence that depends on them.
        """

    def update(
        self,
        config: StackConfig,
        segments: Sequence[Segment],
        storage: Storage,
        context: Context,
        entries: Entries,
        grads: Sequence[Array],
    ) -> Storage:
        """Sums the gradients of each distinct row, and runs the optimizer on it once.

        `grads` has each segment's float32 [bags, dim] gradient. The update must wait for
        `context.fence`, and must let XLA reuse the memory of `storage` for the result.
        """

    def fill(self, shape: tuple[int, ...], value: Array) -> Array:
        """Allocates an array for a `Storage`, filled with a float32 scalar or a uint16 zero."""
