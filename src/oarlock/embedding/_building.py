"""Builds a stack's arrays for `Embedding.init`, from initializers and from the user's values."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from oarlock._base.checks import suggest
from oarlock._base.types import HostArray
from oarlock._compat import is_traced
from oarlock.embedding._engine import Engine
from oarlock.embedding._initializers import size_class, table_seed
from oarlock.embedding._row_io import rows_per_block
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Storage
from oarlock.embedding.kernels.row_access import PackedRows, StoredArray
from oarlock.embedding.keyed import KnownKeys
from oarlock.optim import Adagrad

#: Rows that a user gives. Whatever has a length and slices as these do, such as a list, works too.
GivenRows: TypeAlias = Array | HostArray

_NO_ROWS = np.empty(0)


class GivenValues(NamedTuple):
    """The values that replace the first rows of some tables."""

    #: By table name.
    weights: Mapping[str, GivenRows]
    #: By table name, and then by slot name.
    slots: Mapping[str, Mapping[str, GivenRows]]
    #: By the name of a table with keys, those that its given rows are for.
    keys: Mapping[str, KnownKeys]

    @staticmethod
    def of(
        weights: Mapping[str, GivenRows] | None,
        slots: Mapping[str, Mapping[str, GivenRows]] | None,
    ) -> "GivenValues":
        """Takes the arguments of `Embedding.init`, in which None stands for an empty dict."""
        check_is_dict("weights", weights)
        check_is_dict("slots", slots)
        return GivenValues({} if weights is None else weights, {} if slots is None else slots, {})

    def slots_of(self, table: Table) -> Mapping[str, GivenRows]:
        slots = self.slots.get(table.name)
        check_is_dict(f"slots[{table.name!r}]", slots)
        return {} if slots is None else slots


def check_given(stack: Stack, given: GivenValues) -> None:
    """Refuses values that do not fit the stack's tables, before anything is allocated."""
    for table in stack.tables:
        slots = given.slots_of(table)
        for name, values in slots.items():
            _check_slot(stack, table, name, values)
        if table.name in given.weights:
            _check_shape(table, "weights", given.weights[table.name], (table.dim,), given)
        for name, values in slots.items():
            row_shape = () if stack.slots[name].per_row else (table.dim,)
            _check_shape(table, f"slot {name!r}", values, row_shape, given)


def build_storage(engine: Engine, key: Array, given: GivenValues) -> Storage:
    """Allocates a stack's arrays and fills them in place. Rows that are not given start afresh."""
    stack = engine.stack
    config = stack.config
    width = engine.shard_layout.width

    weights = engine.allocate(config.stored_dtype.type(0), (width,))
    for table in stack.tables:
        values = given.weights.get(table.name, _NO_ROWS)
        if len(values) < table.rows:
            weights = engine.initialize(weights, table, table_seed(key, table.name))
        weights = _copy_rows(engine, weights, table, values, config.dtype)

    slots = {}
    for name, slot in stack.slots.items():
        array = engine.allocate(np.float32(slot.initial_value), () if slot.per_row else (width,))
        for table in stack.tables:
            values = given.slots_of(table).get(name, _NO_ROWS)
            array = _copy_rows(engine, array, table, values, np.float32)
        slots[name] = array

    stamps = engine.allocate(np.float32(0), (2,)) if config.has_l2 else None
    assert not isinstance(stamps, PackedRows)
    return Storage(weights, slots, stamps)


def as_table_type(table: Table, values: GivenRows, dtype: DTypeLike) -> HostArray:
    """Converts given rows to a NumPy array of `dtype`, and refuses those that it cannot hold."""
    try:
        with np.errstate(over="raise"):
            return np.asarray(values).astype(dtype, copy=False)
    except FloatingPointError:
        raise ValueError(
            f"Table {table.name!r}: some values are too large for {np.dtype(dtype)}. "
            "Scale them, or use a wider dtype."
        ) from None


def _copy_rows(
    engine: Engine, array: StoredArray, table: Table, values: GivenRows, dtype: DTypeLike
) -> StoredArray:
    """Writes a table's first rows. They go through the host a block at a time, to bound memory."""
    if is_traced(values) or (is_traced(array) and isinstance(values, jax.Array)):
        return engine.write(array, table, 0, values.astype(dtype))
    # Each size of block is compiled. So there are few, and the last block steps back to fit.
    count = len(values)
    size = min(rows_per_block(table.dim), size_class(max(count, 1)))
    for start in (min(start, count - size) for start in range(0, count, size)):
        block = as_table_type(table, values[start : start + size], dtype)
        # Without waiting, all of the blocks could be queued in memory at once.
        array = jax.block_until_ready(engine.write(array, table, start, block))
    return array


def check_is_dict(what: str, value: object) -> None:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict by name, got {type(value).__name__}.")


def _check_slot(stack: Stack, table: Table, name: str, values: GivenRows) -> None:
    if name not in stack.slots:
        raise ValueError(f"Table {table.name!r} has no slot {name!r}. {suggest(name, stack.slots)}")
    is_divisor = name == "accumulator" and isinstance(stack.config.optimizer, Adagrad)
    # Written with `not`, the comparison refuses NaN too.
    if is_divisor and not is_traced(values) and not np.min(values, initial=1) > 0:
        raise ValueError(
            f"Table {table.name!r}: Adagrad has no epsilon, so its accumulator must be "
            "above 0 everywhere. Add a small value to it."
        )


def _check_shape(
    table: Table, what: str, values: GivenRows, row_shape: tuple[int, ...], given: GivenValues
) -> None:
    shape = np.shape(values)
    if table.keys is not None:
        if table.name not in given.keys:
            raise ValueError(
                f"Table {table.name!r} has keys, so say whose {what} these are with "
                f"keys={{{table.name!r}: ...}}."
            )
        count = len(given.keys[table.name].resident.keys)
        if shape not in ((count, *row_shape), (count + 1, *row_shape)):
            raise ValueError(
                f"Table {table.name!r}: for {count} keys, {what} must have shape "
                f"{(count, *row_shape)}, or one more row for the shared one; got {shape}."
            )
    elif not shape or shape[1:] != row_shape or shape[0] > table.rows:
        raise ValueError(
            f"Table {table.name!r}: {what} must have shape {(table.rows, *row_shape)}, "
            f"or fewer rows; got {shape}."
        )
