"""The engine for a stack that lies whole on one device. It calls the kernels directly."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from oarlock._base.types import HostArray, PyTree
from oarlock._compat import first_device
from oarlock.embedding import _row_io, kernels
from oarlock.embedding._engine import ShardLayout, TablePart
from oarlock.embedding._gradients import GradientBatch, concatenate
from oarlock.embedding._initializers import Initializer
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Context, Entries, Segment, StackConfig, Storage, row_access
from oarlock.embedding.kernels.row_access import StoredArray
from oarlock.embedding.prepare import FeatureIds, count_entries, pack_entries

# These are compiled so that a call outside `jit` is one program, and is traced only once.
_lookup = jax.jit(kernels.lookup, static_argnums=(0, 1))
_update = jax.jit(kernels.update, static_argnums=(0, 1))
_squared_gradient_norm = jax.jit(kernels.squared_gradient_norm, static_argnums=(0, 3))
_draw_rows = jax.jit(_row_io.draw_rows, static_argnums=(2, 4), donate_argnums=0)


class LocalEngine:
    """An `Engine` for one device. It packs a batch as the kernels' `Entries`."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack

    @property
    def shard_layout(self) -> ShardLayout:
        return ShardLayout(jax.P(), num_shards=1, rows=self.stack.rows, width=self.stack.dim)

    def table_part(self, table: Table, shard: int) -> TablePart:
        return TablePart(self.stack.first_rows[table.name], range(table.rows), range(table.dim))

    def signature(self) -> tuple[object, ...]:
        return self.stack.signature()

    def count_entries(self, features: Sequence[FeatureIds]) -> int:
        return count_entries(features)

    def pack(self, features: Sequence[FeatureIds], size: int) -> Entries:
        return pack_entries(self.stack, features, size)

    def route_traced(self, entries: Entries) -> Entries:
        return entries

    def lookup(
        self,
        segments: tuple[Segment, ...],
        shapes: tuple[tuple[int, ...], ...],
        storage: Storage,
        context: Context,
        packed: Entries,
    ) -> tuple[list[Array], Array]:
        pooled, fence = _lookup(self.stack.config, segments, storage, context, packed)
        vectors = [
            array.reshape(*shape, self.stack.dim)
            for array, shape in zip(pooled, shapes, strict=True)
        ]
        return vectors, fence

    def update(
        self, storage: Storage, context: Context, batches: Sequence[GradientBatch]
    ) -> Storage:
        segments, entries, grads = concatenate(batches)
        return _update(self.stack.config, segments, storage, context, entries, grads)

    def squared_gradient_norm(self, batches: Sequence[GradientBatch]) -> Array:
        segments, entries, grads = concatenate(batches)
        return _squared_gradient_norm(segments, entries, grads, self.stack.rows)

    def ids_read(self, packed: Entries, table: Table) -> NDArray[np.integer]:
        ids = np.asarray(packed.rows) - self.stack.first_rows[table.name]
        return np.unique(ids[(ids >= 0) & (ids < table.rows)])

    def allocate(self, value: np.generic, row_shape: tuple[int, ...]) -> StoredArray:
        fill = functools.partial(kernels.fill, self.stack.config.backends, value=value)
        return row_access.allocate(first_device().platform, (self.stack.rows, *row_shape), fill)

    def initialize(self, weights: StoredArray, table: Table, seed: Array) -> StoredArray:
        first_row = self.stack.first_rows[table.name]
        return _draw_rows(weights, first_row, Initializer(table), seed, table.dtype, table.rows)

    def write(
        self, array: StoredArray, table: Table, first_id: int, values: Array | HostArray
    ) -> StoredArray:
        return _row_io.write_rows(array, values, self.stack.first_rows[table.name] + first_id)

    def read(
        self,
        storage: Storage,
        clock: Array | None,
        table: Table,
        ids: NDArray[np.int32] | None,
        *,
        slots: bool,
    ) -> PyTree:
        config = self.stack.config
        first_row = self.stack.first_rows[table.name]
        if ids is None:
            return _read_range(config, slots, table.rows, storage, clock, first_row)
        return _read_ids(config, slots, storage, clock, first_row, ids)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _read_range(
    config: StackConfig,
    slots: bool,
    count: int,
    storage: Storage,
    clock: Array | None,
    first_row: Array,
) -> PyTree:
    def copy(array: StoredArray) -> Array:
        # Even a whole array is copied, so that the result outlives a donated state.
        return jnp.copy(row_access.read_range(array, first_row, count))

    return _row_io.user_values(config, row_access.map_arrays(copy, storage), clock, slots=slots)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _read_ids(
    config: StackConfig,
    slots: bool,
    storage: Storage,
    clock: Array | None,
    first_row: Array,
    ids: Array,
) -> PyTree:
    gathered = kernels.gather_rows(storage, first_row + ids)
    return _row_io.user_values(config, gathered, clock, slots=slots)
