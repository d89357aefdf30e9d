"""Tables and the features that read them, as plain data."""

import enum
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from oarlock._base.checks import check_choice, check_integer
from oarlock.optim import Optimizer

COMBINERS = ("sum", "mean", "sqrtn")
ON_INVALID = ("error", "zero")
#: Rows are int32, and the kernels number a batch's padding after the last row.
MAX_ROWS = 2**31 - 2**27
MAX_IDS = 2**27 - 1


class Unset(enum.Enum):
    UNSET = enum.auto()


@dataclass(frozen=True)
class Quantization:
    """Rounds looked-up rows to `num_buckets` even levels from `lower` to `upper`; halves go up.

    The table itself keeps full precision, and gradients pass straight through.
    """

    num_buckets: int
    lower: float
    upper: float

    def __post_init__(self) -> None:
        check_integer("Quantization's num_buckets", self.num_buckets, 2)
        if not -math.inf < self.lower < self.upper < math.inf:
            raise ValueError(
                f"Quantization needs finite lower < upper, got {self.lower} and {self.upper}."
            )


@dataclass(frozen=True)
class Table:
    """`rows` vectors of width `dim`. Features that name the same table share it.

    Attributes:
        optimizer: One of `oarlock.optim`, or None for a frozen table. A table that names neither
            can be looked up but not updated.
        sharding: How a mesh holds the table: a copy on each device ("replicated"), whole on one
            ("table"), or split by "rows" or "columns". None leaves it to the planner.
        initializer: A JAX initializer, `(key, (rows, dim), float32) -> array`. The default is a
            normal of deviation `1/sqrt(dim)`, cut off at two deviations.
        dtype: float32, bfloat16 or float16. Slots, arithmetic and looked-up vectors are float32
            whatever it is; 16-bit rows are rounded stochastically.
    """

    name: str
    rows: int
    dim: int
    optimizer: Optimizer | Unset | None = Unset.UNSET
    _: KW_ONLY
    sharding: Literal["replicated", "table", "rows", "columns"] | None = None
    initializer: Callable[[jax.Array, tuple[int, int], Any], Any] | None = None
    dtype: Any = "float32"
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"A table's name must be a non-empty string, got {self.name!r}.")
        what = f"Table {self.name!r}:"
        object.__setattr__(self, "rows", check_integer(f"{what} rows", self.rows, 1, MAX_ROWS))
        object.__setattr__(self, "dim", check_integer(f"{what} dim", self.dim, 1))
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))
        check_choice(f"{what} dtype", self.dtype.name, ("float32", "bfloat16", "float16"))
        shardings = (None, "replicated", "table", "rows", "columns")
        check_choice(f"{what} sharding", self.sharding, shardings)
        if not isinstance(self.optimizer, Optimizer | Unset | None):
            raise TypeError(
                f"{what} optimizer must come from oarlock.optim, such as Adagrad(0.05), or be "
                f"None; got {type(self.optimizer).__name__}. Optax's rules are dense."
            )
        if self.initializer is not None and not callable(self.initializer):
            raise TypeError(
                f"{what} initializer must be a function of (key, shape, dtype). "
                "To start from an array, use Embedding.init(key, weights={name: array})."
            )
        if not isinstance(self.quantization, Quantization | None):
            raise TypeError(f"{what} quantization must be an oarlock.Quantization or None.")


@dataclass(frozen=True)
class Feature:
    """One input that is looked up in `table`.

    Attributes:
        combiner: How a bag's weighted sum is scaled: not at all ("sum"), by the sum of its
            weights ("mean"), or by the root of the sum of their squares ("sqrtn").
        max_sequence_length: Above 0, bags are not combined: their first ids fill this many
            positions, and zero vectors fill the rest.
        output_shape: The vectors' shape without `dim`. If its product is k times the number of
            bags, with k > 1, each bag is a sequence of length k.
        max_ids_per_batch: Pads every batch of bags to this many ids, so that all have one shape.
        on_invalid: An id outside the table is an "error", or with "zero" a counted zero vector.
    """

    table: Table
    combiner: Literal["sum", "mean", "sqrtn"] = "mean"
    _: KW_ONLY
    max_sequence_length: int = 0
    output_shape: tuple[int, ...] | None = None
    max_ids_per_batch: int | None = None
    on_invalid: Literal["error", "zero"] = "error"

    def __post_init__(self) -> None:
        if not isinstance(self.table, Table):
            raise TypeError(f"A Feature's table must be an oarlock.Table, got {self.table!r}.")
        what = f"Feature of table {self.table.name!r}:"
        check_choice(f"{what} combiner", self.combiner, COMBINERS)
        check_choice(f"{what} on_invalid", self.on_invalid, ON_INVALID)
        check_integer(f"{what} max_sequence_length", self.max_sequence_length, 0, MAX_IDS)
        if self.max_ids_per_batch is not None:
            check_integer(f"{what} max_ids_per_batch", self.max_ids_per_batch, 1, MAX_IDS)
        if self.output_shape is not None:
            if not isinstance(self.output_shape, tuple | list):
                raise TypeError(f"{what} output_shape must be a tuple, got {self.output_shape!r}.")
            sizes = (check_integer(f"{what} output_shape's sizes", n, 1) for n in self.output_shape)
            object.__setattr__(self, "output_shape", tuple(sizes))
