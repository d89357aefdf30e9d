"""Between a stack's storage and the portable form: weights and slots by table, in id order."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock._checks import suggest
from oarlock._compat import is_traced
from oarlock.embedding import kernels
from oarlock.embedding._random import table_key
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Kind, Storage
from oarlock.optim import Adagrad

_COPY_ELEMENTS = 2**20


def check_given(stack: Stack, weights: Mapping[str, Any], slots: Mapping[str, Any]) -> None:
    """Refuse arrays that do not fit their table, before anything is allocated."""
    for table in stack.tables:
        given: list[tuple[str, Any, tuple[int, ...]]] = []
        if table.name in weights:
            given.append(("weights", weights[table.name], (table.dim,)))
        for name, values in slots.get(table.name, {}).items():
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
            given.append((f"slot {name!r}", values, stack.slot_shape(name, 1)[1:]))
        for what, values, row_shape in given:
            shape = np.shape(values)
            if not shape or shape[1:] != row_shape or shape[0] > table.rows:
                raise ValueError(
                    f"Table {table.name!r}: {what} must have shape {(table.rows, *row_shape)}, "
                    f"or fewer rows; got {shape}."
                )


def build(
    stack: Stack, key: Array, weights: Mapping[str, Any], slots: Mapping[str, Any]
) -> Storage:
    """A stack's arrays, filled in place. Rows that are not given start afresh."""
    kind = stack.kind
    fill = functools.partial(kernels.fill, kind.native)
    stored = fill((stack.rows, stack.dim), np.zeros((), kind.stored_dtype))
    for table in stack.tables:
        first = stack.first_rows[table.name]
        given = weights.get(table.name, ())
        if len(given) < table.rows:
            shape = (table.rows, table.dim)
            initializer = _Named(table.initializer or _default_initializer, table.name)
            stored = _draw(
                stored, table_key(key, table.name), first, initializer, shape, kind.dtype
            )
        stored = _copy(stored, given, first, kind.dtype)
    filled = {}
    for name, slot in stack.slots.items():
        array = fill(stack.slot_shape(name, stack.rows), np.float32(slot.initial_value))
        for table in stack.tables:
            given = slots.get(table.name, {}).get(name, ())
            array = _copy(array, given, stack.first_rows[table.name], np.dtype(np.float32))
        filled[name] = array
    return Storage(stored, filled, fill((stack.rows, 2), np.float32(0)) if kind.has_l2 else None)


@functools.partial(jax.jit, static_argnums=(0, 4))
def read_weights(
    kind: Kind, storage: Storage, clock: Array | None, first: Array, count: int, ids: Array | None
) -> Array:
    return kernels.settled(kind, _part(storage, first, count, ids), clock).astype(kind.dtype)


@functools.partial(jax.jit, static_argnums=2)
def read_slots(storage: Storage, first: Array, count: int, ids: Array | None) -> dict[str, Array]:
    return _part(storage, first, count, ids).slots


def _part(storage: Storage, first: Array, count: int, ids: Array | None) -> Storage:
    if ids is not None:
        return kernels.take(storage, first + ids)
    # A copy even of a whole array, so that the result outlives a donated state.
    return jax.tree.map(lambda x: jnp.copy(lax.dynamic_slice_in_dim(x, first, count)), storage)


def _default_initializer(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
    return jax.random.truncated_normal(key, -2, 2, shape, dtype) * shape[1] ** -0.5


class _Named:
    """An initializer as a static argument: tables that share one share a compiled program."""

    def __init__(self, function: Any, table: str) -> None:
        self.function, self.table = function, table

    def __hash__(self) -> int:
        return id(self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Named) and other.function is self.function


@functools.partial(jax.jit, static_argnums=(3, 4, 5), donate_argnums=0)
def _draw(
    stored: Array, key: Array, first: Array, initializer: _Named, shape: tuple[int, int], dtype: Any
) -> Array:
    values = initializer.function(key, shape, jnp.float32)
    if jnp.shape(values) != shape:
        raise ValueError(
            f"Table {initializer.table!r}: the initializer gave shape {jnp.shape(values)}, "
            f"not {shape}."
        )
    return _write(stored, values, first, dtype)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _write(stored: Array, values: Array, first: Array, dtype: Any) -> Array:
    values = lax.bitcast_convert_type(values.astype(dtype), stored.dtype)
    return lax.dynamic_update_slice_in_dim(stored, values, first, 0)


def _copy(stored: Array, values: Any, first: int, dtype: Any) -> Array:
    """Write `values` from row `first` on. Host arrays go a block at a time, to bound memory."""
    if isinstance(values, jax.Array):
        return _write(stored, values, first, dtype)
    size = max(1, _COPY_ELEMENTS * len(stored) // stored.size)
    for start in range(0, len(values), size):
        block = np.asarray(values[start : start + size], dtype)
        stored = jax.block_until_ready(_write(stored, block, first + start, dtype))
    return stored
