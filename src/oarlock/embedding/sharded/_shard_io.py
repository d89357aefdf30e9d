"""Initialises, writes and reads the tables of a sharded stack, outside a training step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from oarlock._base.types import HostArray, PyTree
from oarlock.embedding import _row_io, kernels
from oarlock.embedding._initializers import Initializer
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Storage, row_access
from oarlock.embedding.kernels.row_access import StoredArray
from oarlock.embedding.sharded._placement import Placement, TableLocation
from oarlock.runtime.placing import from_local


class ShardIO:
    """The methods of `Engine` that move values into and out of a sharded stack's arrays.

    A table's location is passed to the compiled functions as data, so that the tables of a stack
    share their programs.
    """

    def __init__(self, stack: Stack, placement: Placement) -> None:
        self._stack = stack
        self._placement = placement
        self._mesh = placement.mesh

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def allocate(self, value: Array, row_shape: tuple[int, ...]) -> StoredArray:
        """Makes an array full of `value`. Each device allocates only its own shard."""

        def fill(shard_shape: tuple[int, ...]) -> Array:
            on_device = functools.partial(kernels.fill, self._stack.config.backends, shard_shape)
            return self._mesh.on_each_device(on_device, (P(),), self._placement.spec, value)

        platform = self._mesh.mesh.devices.flat[0].platform
        return row_access.allocate(platform, (self._placement.rows, *row_shape), fill)

    def initialize(self, weights: StoredArray, table: Table, seed: Array) -> StoredArray:
        """Has each device draw its part of a table's initial values. It consumes `weights`."""
        first_row, first_shard, stride = self._placement.locations[table.name]
        seed = from_local(seed, self._mesh.replicated)
        start = np.array([first_row, first_shard, table.rows], np.int32)
        return self._initialize(Initializer(table), stride, weights, seed, start)

    def write(
        self, array: StoredArray, table: Table, first_id: int, values: Array | HostArray
    ) -> StoredArray:
        """Sends `values` to every device, and each keeps its part. It consumes `array`."""
        ids = np.arange(first_id, first_id + len(values), dtype=np.int32)
        return self._write(array, values, self._placement.locations[table.name], ids)

    def read(
        self,
        storage: Storage,
        clock: Array | None,
        table: Table,
        ids: NDArray[np.int32] | None,
        *,
        slots: bool,
    ) -> PyTree:
        """Copies rows into NumPy arrays, as they may not fit on one device."""
        location = self._placement.locations[table.name]

        def read_block(positions: NDArray[np.int32]) -> PyTree:
            block_ids = ids[positions] if ids is not None and len(ids) else positions
            return self._read(slots, storage, clock, location, block_ids)

        return _row_io.read_in_blocks(
            read_block, table.rows if ids is None else len(ids), table.dim
        )

    @functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
    def _initialize(
        self, initializer: Initializer, stride: int, weights: StoredArray, seed: Array, start: Array
    ) -> StoredArray:
        placement = self._placement

        def on_device(weights: StoredArray, seed: Array, start: Array) -> StoredArray:
            shard = lax.axis_index(self._mesh.axis)
            shards_after_first = (shard - start[1]) % self._mesh.num_shards
            first_column = shard * placement.width if placement.strategy == "columns" else 0

            def draw(weights: StoredArray) -> StoredArray:
                return _row_io.draw_rows(
                    weights,
                    first_id=shards_after_first % stride,
                    id_stride=stride,
                    first_column=first_column,
                    first_row=start[0],
                    table_rows=start[2],
                    initializer=initializer,
                    seed=seed,
                    dtype=self._stack.config.dtype,
                )

            is_on_one_shard = placement.strategy == "rows" and stride == 1
            if is_on_one_shard:
                return lax.cond(shards_after_first == 0, draw, lambda weights: weights, weights)
            return draw(weights)

        in_specs = (placement.spec, P(), P())
        return self._mesh.on_each_device(on_device, in_specs, placement.spec, weights, seed, start)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def _write(
        self, array: StoredArray, values: Array, location: TableLocation, ids: Array
    ) -> StoredArray:
        def on_device(
            array: StoredArray, values: Array, location: TableLocation, ids: Array
        ) -> StoredArray:
            is_local, rows = self._local_rows(location, ids)
            values = lax.bitcast_convert_type(self._local_columns(values), array.dtype)
            # The scatter needs distinct, rising rows, and drops those past the end.
            rows = jnp.where(is_local, rows, len(array) + jnp.arange(len(rows), dtype=jnp.int32))
            order = jnp.argsort(rows)
            return row_access.scatter(array, rows[order], values[order])

        spec = self._placement.spec
        in_specs = (spec, P(), P(), P())
        return self._mesh.on_each_device(on_device, in_specs, spec, array, values, location, ids)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _read(
        self,
        slots: bool,
        storage: Storage,
        clock: Array | None,
        location: TableLocation,
        ids: Array,
    ) -> PyTree:
        def on_device(
            storage: Storage, clock: Array | None, location: TableLocation, ids: Array
        ) -> PyTree:
            is_local, rows = self._local_rows(location, ids)
            gathered = kernels.gather_rows(storage, rows)
            values = _row_io.user_values(self._stack.config, gathered, clock, slots=slots)
            return jax.tree.map(lambda array: self._assemble(array, is_local), values)

        in_specs = (self._placement.spec, P(), P(), P())
        return self._mesh.on_each_device(on_device, in_specs, P(), storage, clock, location, ids)

    def _local_rows(self, location: TableLocation, ids: Array) -> tuple[Array, Array]:
        """Returns which of `ids` this device holds, and the row of each within its shard."""
        shards, rows = location.locate(ids, self._mesh.num_shards)
        if self._placement.strategy != "rows":
            return jnp.ones(len(ids), bool), rows
        return shards == lax.axis_index(self._mesh.axis), rows

    def _local_columns(self, values: Array) -> Array:
        """Returns the columns of whole rows that this device holds."""
        if self._placement.strategy != "columns" or values.ndim == 1:
            return values
        width = self._placement.width
        padding = self._mesh.num_shards * width - self._stack.dim
        first_column = lax.axis_index(self._mesh.axis) * width
        # Padding with ones keeps an accumulator's unused columns finite.
        padded = jnp.pad(values, ((0, 0), (0, padding)), constant_values=1)
        return lax.dynamic_slice_in_dim(padded, first_column, width, 1)

    def _assemble(self, values: Array, is_local: Array) -> Array:
        """Joins what each shard has read into whole rows, which every device gets."""
        axis = self._mesh.axis
        if self._placement.strategy == "rows":
            return self._mesh.from_owners(values, is_local)
        if self._placement.strategy == "columns" and values.ndim == 2:
            return lax.all_gather(values, axis, axis=1, tiled=True)[:, : self._stack.dim]
        return values
