"""Builds a stack's storage, from initializers and from the portable form."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from oarlock._base.checks import suggest
from oarlock._compat import is_traced
from oarlock.embedding._engine import BLOCK_ELEMENTS, Engine
from oarlock.embedding._initial import table_seed
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Storage
from oarlock.optim import Adagrad


def by_name(what: str, given: Any) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by name, got {type(given).__name__}.")
    return given or {}


def check_given(stack: Stack, weights: Mapping[str, Any], slots: Mapping[str, Any]) -> None:
    """Refuse arrays that do not fit their table, before anything is allocated."""
    for table in stack.tables:
        given: list[tuple[str, Any, tuple[int, ...]]] = []
        if table.name in weights:
            given.append(("weights", weights[table.name], (table.dim,)))
        for name, values in by_name(f"slots[{table.name!r}]", slots.get(table.name)).items():
            if name not in stack.slots:
                raise ValueError(
                    f"Table {table.name!r} has no slot {name!r}. {suggest(name, stack.slots)}"
                )
            is_divisor = name == "accumulator" and isinstance(stack.kind.optimizer, Adagrad)
            if is_divisor and not is_traced(values) and not np.min(values, initial=1) > 0:
                raise ValueError(
                    f"Table {table.name!r}: Adagrad has no epsilon, so its accumulator must be "
                    "above 0 everywhere. Add a small value to it."
                )
            given.append(
                (f"slot {name!r}", values, () if stack.slots[name].per_row else (table.dim,))
            )
        for what, values, row_shape in given:
            shape = np.shape(values)
            if not shape or shape[1:] != row_shape or shape[0] > table.rows:
                raise ValueError(
                    f"Table {table.name!r}: {what} must have shape {(table.rows, *row_shape)}, "
                    f"or fewer rows; got {shape}."
                )


def build(
    engine: Engine, key: Array, weights: Mapping[str, Any], slots: Mapping[str, Any]
) -> Storage:
    """A stack's arrays, filled in place. Rows that are not given start afresh."""
    stack, kind = engine.stack, engine.stack.kind
    stored = engine.fill(np.zeros((), kind.stored_dtype), (engine.width,))
    for table in stack.tables:
        given = weights.get(table.name, ())
        if len(given) < table.rows:
            stored = engine.draw(stored, table, table_seed(key, table.name))
        stored = _copy(engine, stored, table, given, kind.dtype)
    filled = {}
    for name, slot in stack.slots.items():
        array = engine.fill(np.float32(slot.initial_value), () if slot.per_row else (engine.width,))
        for table in stack.tables:
            array = _copy(engine, array, table, slots.get(table.name, {}).get(name, ()), np.float32)
        filled[name] = array
    return Storage(stored, filled, engine.fill(np.float32(0), (2,)) if kind.has_l2 else None)


def _copy(engine: Engine, stored: Array, table: Table, values: Any, dtype: Any) -> Array:
    """Write a table's first rows. They go through the host a block at a time, to bound memory."""
    if is_traced(values) or (is_traced(stored) and isinstance(values, jax.Array)):
        return engine.write(stored, table, 0, values.astype(dtype))
    size = max(1, BLOCK_ELEMENTS // table.dim)
    for start in range(0, len(values), size):
        try:
            with np.errstate(over="raise"):
                block = np.asarray(values[start : start + size]).astype(dtype, copy=False)
        except FloatingPointError:
            raise ValueError(
                f"Table {table.name!r}: some values are too large for {np.dtype(dtype)}. "
                "Scale them, or use a wider dtype."
            ) from None
        stored = jax.block_until_ready(engine.write(stored, table, start, block))
    return stored
