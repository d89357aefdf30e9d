"""The engine for a keyed stack whose buckets are split over a mesh.

It works as `ShardedEngine` does, with keys in place of rows. Each device sends its distinct keys to
the shards that hold their buckets, and only there do they become rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from oarlock._base.types import PyTree
from oarlock.embedding import kernels
from oarlock.embedding._gradients import one_row_per_bag
from oarlock.embedding._layout import exchange_capacity
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Context, Entries, Segment, Storage
from oarlock.embedding.kernels.keys import (
    BUCKET_SLOTS,
    EVENTS,
    HIGH,
    LOW,
    TABLE,
    KeyMap,
    TableBuckets,
    hash_keys,
)
from oarlock.embedding.keyed import _tally
from oarlock.embedding.keyed._engine import (
    BatchArrays,
    KeyedEngine,
    KeyedStorage,
    keys_with_gradient,
    squared_norm_by_key,
)
from oarlock.embedding.prepare import FeatureIds, KeyedEntries
from oarlock.embedding.sharded import (
    DeviceShare,
    Request,
    RowExchange,
    RowGradients,
    split_by_device,
    without_device_axis,
)

_Result = TypeVar("_Result")


class ShardedKeyedEngine(KeyedEngine):
    """A `KeyedEngine` for a mesh of several devices. A batch's arrays have a device axis."""

    def __init__(self, stack: Stack, mesh: TableMesh) -> None:
        super().__init__(stack, mesh.num_shards, mesh.mesh.devices.flat[0].platform)
        self.spec = P(mesh.axis)
        self._mesh = mesh
        self._exchange = RowExchange(mesh, stack.dim)
        self._share = DeviceShare(stack, mesh)

    def signature(self) -> tuple[object, ...]:
        return super().signature(), self._mesh.axis, self._mesh.mesh.shape

    def count_entries(self, features: Sequence[FeatureIds]) -> int:
        shares = split_by_device(features, self._mesh.num_local_devices)
        return max(map(super().count_entries, shares))

    def pack(self, features: Sequence[FeatureIds], size: int) -> KeyedEntries:
        shares = split_by_device(features, self._mesh.num_local_devices)
        packed = [KeyedEngine.pack(self, share, size) for share in shares]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *packed)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def lookup(
        self,
        segments: tuple[Segment, ...],
        shapes: tuple[tuple[int, ...], ...],
        storage: KeyedStorage,
        context: Context,
        packed: KeyedEntries,
    ) -> tuple[list[Array], Array]:
        def on_device(
            rows: Storage, key_map: KeyMap, context: Context, packed: KeyedEntries
        ) -> tuple[list[Array], Array]:
            def read(keys: Array) -> tuple[Array, Array]:
                found = self._find(key_map, keys.reshape(-1, 4))
                segment = Segment(0, len(found), 0, self.layout.rows)
                config = self.stack.config
                (vectors,), fence = kernels.lookup(config, [segment], rows, context, Entries(found))
                return vectors.reshape(*keys.shape[:-1], -1), fence

            packed = without_device_axis(packed)
            request, positions = self._request(jnp.asarray(packed.keys))
            fetched, fence = self._exchange.fetch(request, read, context.fence)
            entries = packed.with_rows(positions)
            return self._share.pool(segments, shapes, fetched, context, entries), fence

        batch = self._mesh.batch_sharding.spec
        arguments = (storage.rows, storage.key_map, context, packed)
        return self._on_shards(
            on_device, (self.spec, self.spec, P(), batch), (batch, P()), *arguments
        )

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _update(
        self,
        segments: tuple[tuple[Segment, ...], ...],
        storage: KeyedStorage,
        context: Context,
        batches: list[BatchArrays],
        seed: Array,
    ) -> KeyedStorage:
        def on_device(
            rows: Storage,
            key_map: KeyMap,
            tallies: Array,
            context: Context,
            batches: list[BatchArrays],
            seed: Array,
        ) -> tuple[Storage, KeyMap, Array]:
            kinds = sum(packed.kinds[0] for packed, _ in batches)
            kinds = jnp.pad(lax.pmax(kinds, self._mesh.all_axes), ((0, 0), (len(EVENTS), 0)))
            storage = KeyedStorage(rows, key_map, _tally.added(tallies, kinds))
            parts = self._sum_on_device(segments, batches, context)
            receive = functools.partial(self._receive, context, seed)
            storage = self._exchange.deliver(parts, receive, storage)
            return storage.rows, storage.key_map, storage.tallies

        specs = (self.spec, self.spec, P())
        in_specs = (*specs, P(), self._mesh.batch_sharding.spec, P())
        arrays = self._on_shards(on_device, in_specs, specs, *storage, context, batches, seed)
        return KeyedStorage(*arrays)

    def _receive(
        self, context: Context, seed: Array, storage: KeyedStorage, keys: Array, grads: Array
    ) -> KeyedStorage:
        """Admits and updates the keys that this shard has been sent.

        Every shard has a copy of each shared row, and all give it the same step.
        """
        keys = keys.reshape(-1, 4)
        grads = grads.reshape(len(keys), -1)
        found = self._find(storage.key_map, keys)
        rows, admissions = self._admit(storage, context, keys, found, seed)

        tables = keys[:, TABLE]
        shared_rows = jnp.asarray(TableBuckets._make(self._directory().T).shared_row)
        missed_tables = jnp.where(found == shared_rows[tables], tables, len(self.stack.tables))
        # An extra column counts the gradients, since their sum may be zero.
        counted = jnp.pad(grads, ((0, 0), (0, 1)), constant_values=1)
        sums = jax.ops.segment_sum(counted, missed_tables, len(self.stack.tables))
        sums, events = lax.psum((sums, admissions.events), self._mesh.axis)

        own = jnp.where(admissions.rows == shared_rows[tables], -1, admissions.rows)
        entries = Entries(jnp.concatenate([own, jnp.where(sums[:, -1] > 0, shared_rows, -1)]))
        segments = [
            Segment(0, len(keys), 0, self.layout.rows),
            Segment(len(keys), len(sums), 0, self.layout.rows),
        ]
        config = self.stack.config
        rows = kernels.update(config, segments, rows, context, entries, [grads, sums[:, :-1]])
        events = jnp.pad(events, ((0, 0), (0, len(_tally.COUNTERS) - len(EVENTS))))
        return KeyedStorage(rows, admissions.key_map, _tally.added(storage.tallies, events))

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _squared_gradient_norm(
        self, segments: tuple[tuple[Segment, ...], ...], batches: list[BatchArrays]
    ) -> Array:
        def add_squares(total: Array, keys: Array, grads: Array) -> Array:
            keys = keys.reshape(-1, 4)
            batch = one_row_per_bag(keys[:, TABLE], grads, len(keys))
            return total + squared_norm_by_key(batch, keys)

        def on_device(batches: list[BatchArrays]) -> Array:
            parts = self._sum_on_device(segments, batches, kernels.context_without_table())
            total = self._exchange.deliver(parts, add_squares, jnp.zeros((), jnp.float32))
            return self._mesh.sum_once(total, self._mesh.copy_axes)

        return self._on_shards(on_device, (self._mesh.batch_sharding.spec,), P(), batches)

    def _sum_on_device(
        self,
        segments: Sequence[Sequence[Segment]],
        batches: Sequence[BatchArrays],
        context: Context,
    ) -> list[RowGradients]:
        """Sums this device's gradients of each micro-batch into one for each distinct key."""
        parts = []
        for part, (packed, grads) in zip(segments, batches, strict=True):
            packed = without_device_axis(packed)
            size = len(packed.keys)
            keys = keys_with_gradient(self._share.segments(part, size), packed)
            request, positions = self._request(keys)
            sums = self._share.sum_gradients(
                part, size, context, packed.with_rows(positions), grads
            )
            assert request.keys is not None
            parts.append(RowGradients(request, request.keys, sums))
        return parts

    def _request(self, keys: Array) -> tuple[Request, Array]:
        """Lists a device's distinct keys by shard and bucket, and gives each entry's position.

        A round of the exchange ends between two buckets, so a bucket sees all of its keys at once.
        """
        layout = self.layout
        tables = keys[:, TABLE]
        place = TableBuckets._make(jnp.asarray(layout.directories[0])[tables].T)
        words = lax.bitcast_convert_type(keys[:, :TABLE], jnp.uint32)
        buckets = hash_keys(words[:, LOW], words[:, HIGH]) % jnp.uint32(place.buckets)
        held = place.slots_here // BUCKET_SLOTS
        ranges, within = jnp.divmod(buckets.astype(jnp.int32), held)
        shards = (ranges + tables) % layout.num_shards
        groups = shards * layout.buckets + place.first_bucket + within
        distinct, groups, positions = kernels.distinct_keys(keys, groups)
        starts = jnp.arange(layout.num_shards + 1, dtype=jnp.int32) * layout.buckets
        size = len(keys)
        capacity = exchange_capacity(size * layout.largest_share, size)
        if self.stack.config.updates_idle_rows:
            # There must be only one round: a row that waited for another would be taken for idle.
            capacity = size
        offsets = jnp.searchsorted(groups, starts).astype(jnp.int32)
        return Request(groups, offsets, capacity, distinct), positions

    def _directory(self) -> Array:
        return jnp.asarray(self.layout.directories)[lax.axis_index(self._mesh.axis)]

    def _on_shards(
        self,
        function: Callable[..., _Result],
        in_specs: tuple[P, ...],
        out_specs: P | tuple[P, ...],
        *args: PyTree,
    ) -> _Result:
        return self._mesh.on_each_device(function, in_specs, out_specs, *args)

    def _from_owners(self, values: Array, is_own: Array) -> Array:
        return self._mesh.from_owners(values, is_own)
