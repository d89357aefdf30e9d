"""Tables and the features that read them, as plain data that checks itself."""

import enum
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import ArrayLike, DTypeLike

from oarlock._base.checks import check_choice, check_integer
from oarlock._base.keys import FINGERPRINT, fingerprints
from oarlock.optim import Optimizer

Combiner: TypeAlias = Literal["sum", "mean", "sqrtn"]
OnInvalid: TypeAlias = Literal["error", "zero"]
TableSharding: TypeAlias = Literal["replicated", "table", "rows", "columns"]

COMBINERS = get_args(Combiner)
ON_INVALID = get_args(OnInvalid)
#: Rows are int32, and the kernels number a batch's padding after the last row.
MAX_ROWS = 2**31 - 2**27
#: The most ids that one stack of tables takes in a batch.
MAX_IDS = 2**27 - 1
#: A keyed table counts up to this many sightings of a key.
MAX_KEY_COUNT = 2**12 - 1


class Unset(enum.Enum):
    """Marks a table that has been given no optimizer, which None would freeze."""

    UNSET = enum.auto()


@dataclass(frozen=True)
class Quantization:
    """Rounds a table's rows to evenly spaced levels as they are looked up, before any pooling.

    The table itself keeps its precision, and gradients pass straight through the rounding. A value
    halfway between two levels goes up, and one outside them goes to the nearest end.

    Args:
        num_buckets: The number of levels, at least 2.
        lower: The lowest level.
        upper: The highest level.

    Raises:
        TypeError: If `num_buckets` is not an integer.
        ValueError: If there are fewer than 2 levels, or the ends are not finite and in order.

    Example:
        >>> import jax
        >>> import oarlock as ol
        >>> table = ol.Table("item", 1, 3, quantization=ol.Quantization(5, lower=0, upper=1))
        >>> embedding = ol.Embedding(ol.Feature(table))
        >>> state = embedding.init(jax.random.key(0), weights={"item": [[0.2, 0.6, 7.0]]})
        >>> embedding.lookup(state, embedding.prepare([0])).tolist()
        [[0.25, 0.5, 1.0]]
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
class Keys:
    """Makes a table take any 64-bit integers, or any text, in place of row numbers.

    `Embedding.update` gives a key a row of its own, and a full table evicts the keys that were seen
    least and longest ago. All keys without a row share one more.

    Args:
        min_count: How often `update` has to see a key before it gets a row, from 1 to 4,095.

    Raises:
        TypeError: If `min_count` is not an integer.
        ValueError: If it is out of range.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> import oarlock as ol
        >>> users = ol.Table("user", 1000, 4, ol.optim.SGD(), keys=ol.Keys(min_count=2))
        >>> embedding = ol.Embedding(ol.Feature(users))
        >>> ids = embedding.prepare([-5, 2**40, 7, 2**40, -5])
        >>> state = embedding.update(embedding.init(jax.random.key(0)), ids, np.ones((5, 4)))
        >>> embedding.keys(state, "user").tolist()
        [-5, 1099511627776]
    """

    min_count: int = 1

    def __post_init__(self) -> None:
        min_count = check_integer("Keys' min_count", self.min_count, 1, MAX_KEY_COUNT)
        object.__setattr__(self, "min_count", min_count)

    @staticmethod
    def fingerprints(texts: npt.ArrayLike) -> npt.NDArray[np.void]:
        """Returns the 64-bit hashes by which a table knows texts, as `Embedding.keys` gives them.

        Args:
            texts: Strings or their UTF-8 bytes, in any shape.

        Returns:
            An array of that shape, with the single field "fingerprint". It stands for the texts
            wherever keys are taken, and spares hashing them again.

        Raises:
            TypeError: If a value is not text.

        Example:
            >>> import oarlock as ol
            >>> first, second, third = ol.Keys.fingerprints(["ann", b"ann", "bob"])
            >>> bool(first == second), bool(first == third)
            (True, False)
        """
        hashed = fingerprints("texts", texts)
        if hashed is None and np.size(texts):
            raise TypeError(f"texts must be strings or bytes, got {np.asarray(texts).dtype}.")
        return np.empty(np.shape(texts), FINGERPRINT) if hashed is None else hashed


@dataclass(frozen=True)
class Table:
    """Describes an embedding table: one vector for each id. It holds no values.

    Features that name the same table share it, and their gradients add up.

    Args:
        name: Identifies the table in an `Embedding`, in checkpoints and in errors.
        rows: The number of vectors, up to 2,013,265,920. Ids run from 0 to `rows - 1`. With
            `keys`, it is the most keys that have a row at once.
        dim: The width of each vector.
        optimizer: One of `oarlock.optim`, or None for a frozen table. A table that is given
            neither can be looked up but not updated.
        sharding: How a mesh holds the table: a copy on each device ("replicated"), whole on one
            ("table"), or split by "rows" or by "columns". None leaves it to the planner.
        initializer: A JAX initializer, `(key, (rows, dim), float32) -> array`. The default is a
            normal of deviation `1/sqrt(dim)`, cut off at two deviations.
        dtype: float32, bfloat16 or float16. Slots, arithmetic and looked-up vectors are float32
            whatever it is, and 16-bit rows are rounded stochastically.
        quantization: Rounds the rows that are looked up.
        keys: Makes the ids any 64-bit integers or text. A mesh splits such a table by rows.

    Raises:
        TypeError: If an argument has the wrong type, such as an Optax optimizer.
        ValueError: If a size is out of range, or `dtype` or `sharding` is none of the above.

    Example:
        >>> import oarlock as ol
        >>> items = ol.Table("item", rows=1000, dim=8, optimizer=ol.optim.Adagrad(0.05))
        >>> embedding = ol.Embedding({"clicked": ol.Feature(items), "bought": ol.Feature(items)})
        >>> list(embedding.tables)
        ['item']
    """

    name: str
    rows: int
    dim: int
    optimizer: Optimizer | Unset | None = Unset.UNSET
    _: KW_ONLY
    sharding: TableSharding | None = None
    initializer: Callable[[jax.Array, tuple[int, int], DTypeLike], ArrayLike] | None = None
    #: Whatever form it is given in, it is kept as a NumPy dtype.
    dtype: DTypeLike = "float32"
    quantization: Quantization | None = None
    keys: Keys | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"A table's name must be a non-empty string, got {self.name!r}.")
        what = f"Table {self.name!r}:"
        object.__setattr__(self, "rows", check_integer(f"{what} rows", self.rows, 1, MAX_ROWS))
        object.__setattr__(self, "dim", check_integer(f"{what} dim", self.dim, 1))
        dtype = jnp.dtype(self.dtype)
        object.__setattr__(self, "dtype", dtype)
        check_choice(f"{what} dtype", dtype.name, ("float32", "bfloat16", "float16"))
        check_choice(f"{what} sharding", self.sharding, (None, *get_args(TableSharding)))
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
        if not isinstance(self.keys, Keys | None):
            raise TypeError(f"{what} keys must be an oarlock.Keys or None, got {self.keys!r}.")
        if self.keys is not None and self.sharding not in (None, "rows"):
            raise ValueError(
                f'{what} a table with keys is split by "rows", not {self.sharding!r}. Leave '
                "sharding out."
            )


@dataclass(frozen=True)
class Feature:
    """Describes one input that is looked up in a table.

    Its ids are an integer array of any shape, which gives one vector for each id, or `Bags`, which
    gives one vector for each bag of ids.

    Args:
        table: The table to read.
        combiner: What a bag's weighted sum of rows is divided by: nothing ("sum"), the sum of its
            weights ("mean"), or the root of the sum of their squares ("sqrtn").
        max_sequence_length: If above 0, bags are not combined. Their first ids fill this many
            positions and zero vectors fill the rest, which gives [bags, length, dim].
        keep: Which ids stay of a sequence that is too long: the "first", or the "last", which are
            the newest of a history. Either way they fill the positions from the start.
        output_shape: The shape of the vectors, without `dim`. If it holds k > 1 vectors for each
            bag, each bag is a sequence of length k.
        max_ids_per_batch: Pads every batch of bags to this many ids, so that all have one shape. A
            batch with more is an error.
        on_invalid: An id outside the table is an "error" in `Embedding.prepare`. With "zero" it is
            a zero vector that updates nothing, and is counted in `invalid_counts`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a size is out of range, or a choice is none of the above.

    Example:
        >>> import jax
        >>> import oarlock as ol
        >>> items = ol.Table("item", rows=3, dim=1)
        >>> embedding = ol.Embedding(
        ...     {"mean": ol.Feature(items), "sequence": ol.Feature(items, max_sequence_length=3)}
        ... )
        >>> state = embedding.init(jax.random.key(0), weights={"item": [[1.0], [2.0], [4.0]]})
        >>> bags = ol.Bags(values=[1, 2], lengths=[2])
        >>> vectors = embedding.lookup(state, embedding.prepare({"mean": bags, "sequence": bags}))
        >>> vectors["mean"].tolist(), vectors["sequence"].tolist()
        ([[3.0]], [[[2.0], [4.0], [0.0]]])
    """

    table: Table
    combiner: Combiner = "mean"
    _: KW_ONLY
    max_sequence_length: int = 0
    keep: Literal["first", "last"] = "first"
    output_shape: tuple[int, ...] | None = None
    max_ids_per_batch: int | None = None
    on_invalid: OnInvalid = "error"

    def __post_init__(self) -> None:
        if not isinstance(self.table, Table):
            raise TypeError(f"A Feature's table must be an oarlock.Table, got {self.table!r}.")
        what = f"Feature of table {self.table.name!r}:"
        check_choice(f"{what} combiner", self.combiner, COMBINERS)
        check_choice(f"{what} keep", self.keep, ("first", "last"))
        check_choice(f"{what} on_invalid", self.on_invalid, ON_INVALID)
        check_integer(f"{what} max_sequence_length", self.max_sequence_length, 0, MAX_IDS)
        if self.max_ids_per_batch is not None:
            check_integer(f"{what} max_ids_per_batch", self.max_ids_per_batch, 1, MAX_IDS)
        if self.output_shape is not None:
            if not isinstance(self.output_shape, tuple | list):
                raise TypeError(f"{what} output_shape must be a tuple, got {self.output_shape!r}.")
            sizes = (check_integer(f"{what} output_shape's sizes", n, 1) for n in self.output_shape)
            object.__setattr__(self, "output_shape", tuple(sizes))
