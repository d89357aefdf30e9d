"""The engine for a stack that is split over a mesh.

For a lookup, each device fetches the distinct rows of its share of the batch into a small table of
its own, and pools its bags from that. An update goes the other way: a device sums its gradients
into such a table, and sends one gradient for each row to the shards. So a row travels once for each
device, however often it occurs.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from oarlock._base.types import HostArray, PyTree
from oarlock.embedding import kernels
from oarlock.embedding._engine import ShardLayout, TablePart
from oarlock.embedding._gradients import (
    GradientBatch,
    one_row_per_bag,
    split_static,
    step_idle_rows,
)
from oarlock.embedding._layout import exchange_capacity
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Context, Entries, Segment, StackConfig, Storage
from oarlock.embedding.kernels.bits import GOLDEN_RATIO
from oarlock.embedding.kernels.row_access import StoredArray
from oarlock.embedding.prepare import FeatureIds, count_entries
from oarlock.embedding.sharded import _routing
from oarlock.embedding.sharded._exchange import EXCHANGES, Request, RowGradients
from oarlock.embedding.sharded._placement import Placement
from oarlock.embedding.sharded._routing import RoutedEntries
from oarlock.embedding.sharded._shard_io import ShardIO
from oarlock.embedding.sharded._share import DeviceShare, without_device_axis
from oarlock.optim.tables import for_column_shards

#: The arrays of a `GradientBatch`, which are traced while its segments are static.
_BatchArrays = tuple[RoutedEntries, list[Array]]


class ShardedEngine:
    """An `Engine` for a mesh of several devices. It packs a batch as `RoutedEntries`.

    Raises:
        ValueError: If the stack is split by columns, and its optimizer needs whole rows.
    """

    def __init__(self, stack: Stack, mesh: TableMesh) -> None:
        self.stack = stack
        self._mesh = mesh
        self._placement = Placement(stack, mesh)
        self._exchange = EXCHANGES[self._placement.strategy](self._placement, stack.dim)
        self._io = ShardIO(stack, self._placement)
        self._shard_config = _shard_config(stack, self._placement)
        self._share = DeviceShare(stack, mesh)

    @property
    def shard_layout(self) -> ShardLayout:
        placement = self._placement
        num_shards = 1 if placement.strategy == "replicated" else self._mesh.num_shards
        return ShardLayout(placement.spec, num_shards, placement.rows, placement.width)

    def table_part(self, table: Table, shard: int) -> TablePart:
        return self._placement.table_part(table, shard)

    def signature(self) -> tuple[object, ...]:
        placement = (self._placement.strategy, self._placement.locations)
        return self.stack.signature(), placement, self._mesh.axis, self._mesh.mesh.shape

    def count_entries(self, features: Sequence[FeatureIds]) -> int:
        shares = _routing.split_by_device(features, self._mesh.num_local_devices)
        return max(1, *(count_entries(share) for share in shares))

    def pack(self, features: Sequence[FeatureIds], size: int) -> RoutedEntries:
        shares = _routing.split_by_device(features, self._mesh.num_local_devices)
        return _routing.route(self.stack, self._placement, shares, size)

    def route_traced(self, entries: Entries) -> RoutedEntries:
        return _routing.route_traced(self.stack, self._placement, entries)

    def lookup(
        self,
        segments: tuple[Segment, ...],
        shapes: tuple[tuple[int, ...], ...],
        storage: Storage,
        context: Context,
        packed: RoutedEntries,
    ) -> tuple[list[Array], Array]:
        return self._lookup(segments, shapes, storage, context, packed)

    def update(
        self, storage: Storage, context: Context, batches: Sequence[GradientBatch]
    ) -> Storage:
        segments, arrays = split_static(batches)
        return self._update(segments, storage, context, arrays)

    def squared_gradient_norm(self, batches: Sequence[GradientBatch]) -> Array:
        return self._squared_gradient_norm(*split_static(batches))

    def ids_read(self, packed: RoutedEntries, table: Table) -> NDArray[np.integer]:
        return _routing.ids_read(packed, self._placement, table)

    def allocate(self, value: np.generic, row_shape: tuple[int, ...]) -> StoredArray:
        return self._io.allocate(value, row_shape)

    def initialize(self, weights: StoredArray, table: Table, seed: Array) -> StoredArray:
        return self._io.initialize(weights, table, seed)

    def write(
        self, array: StoredArray, table: Table, first_id: int, values: Array | HostArray
    ) -> StoredArray:
        return self._io.write(array, table, first_id, values)

    def read(
        self,
        storage: Storage,
        clock: Array | None,
        table: Table,
        ids: NDArray[np.int32] | None,
        *,
        slots: bool,
    ) -> PyTree:
        return self._io.read(storage, clock, table, ids, slots=slots)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def _lookup(
        self,
        segments: tuple[Segment, ...],
        shapes: tuple[tuple[int, ...], ...],
        storage: Storage,
        context: Context,
        packed: RoutedEntries,
    ) -> tuple[list[Array], Array]:
        def on_device(
            storage: Storage, context: Context, packed: RoutedEntries
        ) -> tuple[list[Array], Array]:
            routed = without_device_axis(packed)
            request = self._request(segments, routed)
            read = functools.partial(self._read_shard, storage, context)
            fetched, fence = self._exchange.fetch(request, read, context.fence)
            return self._share.pool(segments, shapes, fetched, context, routed.entries), fence

        batch = self._mesh.batch_sharding.spec
        in_specs = (self._placement.spec, P(), batch)
        return self._mesh.on_each_device(
            on_device, in_specs, (batch, P()), storage, context, packed
        )

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _update(
        self,
        segments: tuple[tuple[Segment, ...], ...],
        storage: Storage,
        context: Context,
        batches: list[_BatchArrays],
    ) -> Storage:
        def on_device(storage: Storage, context: Context, batches: list[_BatchArrays]) -> Storage:
            if self._placement.strategy != "replicated":
                # Shards number their rows alike, so each needs rounding noise of its own. Copies
                # of one shard must get the same.
                shard = lax.axis_index(self._mesh.axis).astype(jnp.uint32)
                context = context._replace(seed=context.seed + shard * GOLDEN_RATIO)
            if not batches:
                # There is nothing to exchange, but the optimizer updates idle rows.
                return step_idle_rows(self.stack.config, storage, context)

            def apply(storage: Storage, rows: Array, grads: Array) -> Storage:
                segments, entries, flat_grads = one_row_per_bag(rows, grads, self._placement.rows)
                config = self._shard_config
                return kernels.update(config, segments, storage, context, entries, flat_grads)

            parts = self._sum_on_device(segments, batches, context)
            return self._exchange.deliver(parts, apply, storage)

        spec = self._placement.spec
        in_specs = (spec, P(), self._mesh.batch_sharding.spec)
        return self._mesh.on_each_device(on_device, in_specs, spec, storage, context, batches)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _squared_gradient_norm(
        self, segments: tuple[tuple[Segment, ...], ...], batches: list[_BatchArrays]
    ) -> Array:
        mesh = self._mesh

        def add_squares(total: Array, rows: Array, grads: Array) -> Array:
            batch = one_row_per_bag(rows, grads, self._placement.rows)
            return total + kernels.squared_gradient_norm(*batch, self._placement.rows)

        def on_device(batches: list[_BatchArrays]) -> Array:
            parts = self._sum_on_device(segments, batches, kernels.context_without_table())
            total = self._exchange.deliver(parts, add_squares, jnp.zeros((), jnp.float32))
            is_replicated = self._placement.strategy == "replicated"
            return mesh.sum_once(total, mesh.all_axes if is_replicated else mesh.copy_axes)

        return mesh.on_each_device(on_device, (mesh.batch_sharding.spec,), P(), batches)

    def _sum_on_device(
        self,
        segments: Sequence[Sequence[Segment]],
        batches: Sequence[_BatchArrays],
        context: Context,
    ) -> list[RowGradients]:
        """Sums this device's gradients of each micro-batch into one for each distinct row."""
        parts = []
        for batch_segments, (packed, grads) in zip(segments, batches, strict=True):
            routed = without_device_axis(packed)
            request = self._request(batch_segments, routed)
            size = len(request.rows)
            sums = self._share.sum_gradients(batch_segments, size, context, routed.entries, grads)
            # A row that only a skipped feature reads must not take a step.
            local_segments = self._share.segments(batch_segments, size)
            has_gradient = kernels.touched_rows(local_segments, routed.entries, size)
            parts.append(RowGradients(request, jnp.where(has_gradient, request.rows, -1), sums))
        return parts

    def _request(self, segments: Sequence[Segment], routed: RoutedEntries) -> Request:
        """Returns this device's request, with a capacity that suits the busiest shard."""
        rows, shard_offsets = jnp.asarray(routed.distinct_rows), jnp.asarray(routed.shard_offsets)
        size = len(rows)
        if self.stack.config.updates_idle_rows:
            # There must be only one round: a row that waited for another would be taken for idle.
            return Request(rows, shard_offsets, capacity=size)
        num_shards = self._mesh.num_shards
        locations = {
            first_row: self._placement.locations[table]
            for table, first_row in self.stack.first_rows.items()
        }
        bags_by_shard = np.zeros(num_shards)
        for segment in segments:
            location = locations[segment.first_row]
            shards, _ = location.locate(np.arange(location.stride), num_shards)
            bags_by_shard[shards] += segment.bags / location.stride
        expected_rows = size * bags_by_shard.max() / max(bags_by_shard.sum(), 1)
        capacity = exchange_capacity(expected_rows, size)
        return Request(rows, shard_offsets, capacity)

    def _read_shard(self, storage: Storage, context: Context, rows: Array) -> tuple[Array, Array]:
        """Looks up rows of this device's shard, given in any shape, without pooling them."""
        segments = (Segment(0, rows.size, 0, self._placement.rows),)
        entries = Entries(rows.ravel())
        (vectors,), fence = kernels.lookup(self._shard_config, segments, storage, context, entries)
        return vectors.reshape(*rows.shape, -1), fence


def _shard_config(stack: Stack, placement: Placement) -> StackConfig:
    """Returns the stack's config, with an optimizer that is right for one shard's part of a row."""
    optimizer = stack.config.optimizer
    if placement.strategy != "columns" or optimizer is None:
        return stack.config
    adapted = for_column_shards(optimizer, placement.mesh.axis, stack.dim)
    if adapted is None:
        raise ValueError(
            f"Table {stack.name!r}: {type(optimizer).__name__} keeps state for whole rows, so the "
            'table cannot be split by columns. Use sharding="rows".'
        )
    return dataclasses.replace(stack.config, optimizer=adapted)
