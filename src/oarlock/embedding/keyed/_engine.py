"""The engine for a keyed stack on one device. It turns keys into rows, and calls the kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from oarlock._base.arithmetic import ceil_div
from oarlock._base.types import PyTree
from oarlock._compat import first_device
from oarlock.embedding import _row_io, kernels
from oarlock.embedding._engine import ShardLayout
from oarlock.embedding._gradients import GradientBatch, concatenate, split_static, step_idle_rows
from oarlock.embedding._initializers import Initializer
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Context, Entries, Segment, Storage, row_access
from oarlock.embedding.kernels.keys import (
    BUCKET_SLOTS,
    EVENTS,
    HIGH,
    LOW,
    SIGHTINGS,
    TABLE,
    Admissions,
    KeyMap,
    Slots,
    hash_keys,
)
from oarlock.embedding.keyed import _tally
from oarlock.embedding.keyed._layout import KeyedLayout, stored_shapes
from oarlock.embedding.prepare import FeatureIds, KeyedEntries, count_entries, pack_keys
from oarlock.runtime.placing import to_host

_Result = TypeVar("_Result")
#: About so many weights of new rows are drawn at a time. A step draws only the blocks it needs.
_NEW_BLOCK_ELEMENTS = 2**16
#: An accelerator pays for each turn of a loop, and hardly for a block's size.
_ACCELERATOR_BLOCK_ELEMENTS = 2**20
#: The arrays of a `GradientBatch`, which are traced while its segments are static.
BatchArrays = tuple[KeyedEntries, list[Array]]


class KeyedStorage(NamedTuple):
    """The arrays of a keyed stack. `KeyedLayout` says where each table is in them."""

    rows: Storage
    key_map: KeyMap
    #: uint32 [tables, counters, 2], on every device.
    tallies: Array


class KeyedEngine:
    """The counterpart of an `Engine` for keyed tables. It packs a batch as `KeyedEntries`."""

    #: How the rows and the map are split along their first axis.
    spec = P()

    def __init__(self, stack: Stack, num_shards: int = 1, platform: str | None = None) -> None:
        self.stack = stack
        self.layout = KeyedLayout(stack, num_shards)
        self._platform = platform
        # Tables share a keyed stack only if their rows are drawn alike.
        self._initializer = Initializer(stack.tables[0])

    @property
    def shard_layout(self) -> ShardLayout:
        return ShardLayout(self.spec, self.layout.num_shards, self.layout.rows, self.stack.dim)

    def signature(self) -> tuple[object, ...]:
        return self.stack.signature(), "keyed"

    def count_entries(self, features: Sequence[FeatureIds]) -> int:
        return max(1, count_entries(features))

    def pack(self, features: Sequence[FeatureIds], size: int) -> KeyedEntries:
        return pack_keys(self.layout.positions, features, size)

    def route_traced(self, entries: Entries) -> PyTree:
        raise AssertionError("Keys are prepared on the host.")

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def lookup(
        self,
        segments: tuple[Segment, ...],
        shapes: tuple[tuple[int, ...], ...],
        storage: KeyedStorage,
        context: Context,
        packed: KeyedEntries,
    ) -> tuple[list[Array], Array]:
        entries = packed.with_rows(self._find(storage.key_map, jnp.asarray(packed.keys)))
        segments = self._over_rows(segments, own=True, shared=True)
        pooled, fence = kernels.lookup(self.stack.config, segments, storage.rows, context, entries)
        dim = self.stack.dim
        return [x.reshape(*shape, dim) for x, shape in zip(pooled, shapes, strict=True)], fence

    def update(
        self, storage: KeyedStorage, context: Context, batches: Sequence[GradientBatch], seed: Array
    ) -> KeyedStorage:
        """Admits keys, and takes one optimizer step. `seed` is for the values of new rows."""
        if not batches:
            return self._update_idle(storage, context)
        segments, arrays = split_static(batches)
        return self._update(segments, storage, context, arrays, seed)

    def squared_gradient_norm(self, batches: Sequence[GradientBatch]) -> Array:
        return self._squared_gradient_norm(*split_static(batches))

    @functools.partial(jax.jit, static_argnums=0)
    def empty(self) -> KeyedStorage:
        """Allocates the arrays of a stack that has no keys. Its shared rows are zeros."""
        config = self.stack.config

        def filled(value: np.generic, shape: tuple[int, ...]) -> Array:
            fill = functools.partial(kernels.fill, config.backends, shape)
            return self._on_shards(fill, (P(),), self.spec, value)

        def rows(value: np.generic, row_shape: tuple[int, ...]) -> PyTree:
            shape = (self.layout.rows, *row_shape)
            return row_access.allocate(self.platform, shape, functools.partial(filled, value))

        width = (self.stack.dim,)
        slots = {
            name: rows(np.float32(slot.initial_value), () if slot.per_row else width)
            for name, slot in self.stack.slots.items()
        }
        stamps = rows(np.float32(0), (2,)) if config.has_l2 else None
        arrays = [
            filled(dtype(0), (self.layout.buckets * rows_per_bucket, *row_shape))
            for rows_per_bucket, row_shape, dtype in stored_shapes().values()
        ]
        shape = (len(self.stack.tables), len(_tally.COUNTERS), 2)
        return KeyedStorage(
            Storage(rows(config.stored_dtype.type(0), width), slots, stamps),
            key_map_of(arrays),
            self._on_shards(lambda: jnp.zeros(shape, jnp.uint32), (), P()),
        )

    @property
    def platform(self) -> str:
        """The platform of the devices that hold the stack."""
        return self._platform or first_device().platform

    def tally(self, storage: KeyedStorage, table: Table) -> _tally.Tally:
        """Copies a table's counters to the host."""
        stored = to_host(storage.tallies)[self.layout.positions[table.name]]
        return _tally.Tally.of(table.name, stored)

    def keys(self, storage: KeyedStorage, table: Table) -> NDArray[np.uint64]:
        """Copies the keys that have a row to the host, in the order of their rows."""
        place = self.layout.place_of(table.name)
        tags, keys = map(to_host, self._slots_of(place.slots_here, storage, place))
        return keys[tags != 0].view(np.uint64).ravel()

    def ids_read(self, packed: KeyedEntries, table: Table) -> NDArray[np.uint64]:
        """Lists the distinct keys of a table in packed batches, from arrays on the host."""
        batch = np.asarray(packed.keys).reshape(-1, 4)
        chosen = batch[batch[:, TABLE] == self.layout.positions[table.name]]
        return np.unique(chosen.view(np.uint64)[:, 0])

    def read(
        self,
        storage: KeyedStorage,
        clock: Array | None,
        table: Table,
        keys: NDArray[np.uint64],
        *,
        slots: bool,
    ) -> PyTree:
        """Copies the weights, or the slots by name, that these keys read, into NumPy arrays."""

        def read_block(positions: NDArray[np.int32]) -> PyTree:
            batch = np.zeros((len(positions), 4), np.int32)
            if len(keys):
                batch[:, :TABLE] = keys[positions].view(np.int32).reshape(-1, 2)
            batch[:, TABLE] = self.layout.positions[table.name]
            return self._read(slots, storage, clock, batch)

        return _row_io.read_in_blocks(read_block, len(keys), table.dim)

    def initial_rows(self, seed: Array, table: Table, keys: NDArray[np.uint64]) -> PyTree:
        """Returns the weights that these keys would be admitted with, as a NumPy array."""

        def draw_block(positions: NDArray[np.int32]) -> Array:
            words = keys[positions].view(np.uint32).reshape(-1, 2)
            salt = self.layout.place_of(table.name).salt
            return self._draw(seed, hash_keys(words[:, LOW], words[:, HIGH]) ^ np.uint32(salt))

        return _row_io.read_in_blocks(draw_block, len(keys), table.dim)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _update(
        self,
        segments: tuple[tuple[Segment, ...], ...],
        storage: KeyedStorage,
        context: Context,
        batches: list[BatchArrays],
        seed: Array,
    ) -> KeyedStorage:
        batch, keys = self._joined(segments, batches)
        found = self._find(storage.key_map, keys)
        rows, admissions = self._admit(storage, context, keys, found, seed)

        # A key's gradient goes to the row that it has now. If it has read the shared row, it goes
        # there too, so that this row learns what an unknown key is like.
        def to_rows(rows: Array, *, own: bool) -> GradientBatch:
            segments = self._over_rows(batch.segments, own=own, shared=not own)
            return GradientBatch(segments, batch.packed._replace(rows=rows), batch.grads)

        parts = [to_rows(admissions.rows, own=True), to_rows(found, own=False)]
        config = self.stack.config
        if config.updates_idle_rows:
            # In two calls, each would take the rows of the other for idle.
            parts = [concatenate(parts)]
        for part in parts:
            rows = kernels.update(config, part.segments, rows, context, part.packed, part.grads)
        kinds = sum(packed.kinds for packed, _ in batches)
        tallies = _tally.added(storage.tallies, jnp.hstack([admissions.events, kinds]))
        return KeyedStorage(rows, admissions.key_map, tallies)

    @functools.partial(jax.jit, static_argnums=0)
    def _update_idle(self, storage: KeyedStorage, context: Context) -> KeyedStorage:
        update = functools.partial(step_idle_rows, self.stack.config)
        rows = self._on_shards(update, (self.spec, P()), self.spec, storage.rows, context)
        return storage._replace(rows=rows)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _squared_gradient_norm(
        self,
        segments: tuple[tuple[Segment, ...], ...],
        batches: list[BatchArrays],
    ) -> Array:
        batch, keys = self._joined(segments, batches)
        return squared_norm_by_key(batch, keys)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _slots_of(self, count: int, storage: KeyedStorage, place: PyTree) -> tuple[Array, Array]:
        def cut(resident: Slots, first_bucket: Array) -> tuple[Array, Array]:
            first = first_bucket * BUCKET_SLOTS
            tags, keys = (lax.dynamic_slice_in_dim(array, first, count) for array in resident[:2])
            return tags, keys

        resident = storage.key_map.resident
        return self._on_shards(cut, (self.spec, P()), self.spec, resident, place.first_bucket)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _read(self, slots: bool, storage: KeyedStorage, clock: Array | None, keys: Array) -> PyTree:
        def read(rows: Storage, key_map: KeyMap, clock: Array | None, keys: Array) -> PyTree:
            found = self._find(key_map, keys)
            gathered = kernels.gather_rows(rows, found)
            values = _row_io.user_values(self.stack.config, gathered, clock, slots=slots)
            return jax.tree.map(lambda array: self._from_owners(array, found >= 0), values)

        in_specs = (self.spec, self.spec, P(), P())
        return self._on_shards(read, in_specs, P(), storage.rows, storage.key_map, clock, keys)

    @functools.partial(jax.jit, static_argnums=0)
    def _draw(self, seed: Array, ids: Array) -> Array:
        """Returns the initial weights of keys. They depend on no row, capacity or sharding."""
        return self._initializer.draw_each(seed, ids).astype(self.stack.config.dtype)

    def _find(self, key_map: KeyMap, keys: Array) -> Array:
        backends = self.stack.config.backends
        return kernels.find_keys(backends, key_map.resident, self._directory(), keys)

    def _admit(
        self, storage: KeyedStorage, context: Context, keys: Array, found: Array, seed: Array
    ) -> tuple[Storage, Admissions]:
        """Admits keys, and gives each row that changes hands the values of a new one."""
        backends = self.stack.config.backends
        admissions = kernels.admit_keys(
            backends, storage.key_map, context, self._directory(), keys, found
        )
        elements = _NEW_BLOCK_ELEMENTS if self.platform == "cpu" else _ACCELERATOR_BLOCK_ELEMENTS
        size = min(len(keys), max(1, elements // self.stack.dim))
        slots = {
            name: jnp.full(
                (1, *storage.rows.slots[name].shape[1:]), slot.initial_value, jnp.float32
            )
            for name, slot in self.stack.slots.items()
        }
        stamps = None if context.clock is None else context.clock[None]

        def start_block(block: Array, rows: Storage) -> Storage:
            # The last block may step back to fit, and then writes some rows a second time.
            targets = lax.dynamic_slice_in_dim(admissions.new_rows, block * size, size)
            ids = lax.dynamic_slice_in_dim(admissions.new_ids, block * size, size)
            weights = self._draw(seed, ids.view(jnp.uint32)).view(rows.weights.dtype)
            new = Storage(weights, dict(slots), stamps)
            return kernels.write_rows(backends, rows, context.fence, targets, new)

        count = admissions.events[:, EVENTS.index("admissions")].sum(dtype=jnp.int32)
        blocks: Array = ceil_div(count, size)  # type: ignore[arg-type,assignment]
        return lax.fori_loop(jnp.int32(0), blocks, start_block, storage.rows), admissions

    def _joined(
        self,
        segments: Sequence[Sequence[Segment]],
        batches: Sequence[BatchArrays],
    ) -> tuple[GradientBatch, Array]:
        """Joins micro-batches into one, whose rows the caller must replace, and gives its keys."""
        parts = []
        keys = []
        for part, (packed, grads) in zip(segments, batches, strict=True):
            keys.append(keys_with_gradient(part, packed))
            parts.append(GradientBatch(tuple(part), packed.with_rows(keys[-1][:, TABLE]), grads))
        return concatenate(parts), jnp.concatenate(keys)

    def _over_rows(
        self, segments: Sequence[Segment], *, own: bool, shared: bool
    ) -> tuple[Segment, ...]:
        """Has each segment cover the rows of its table's slots, its shared row, or both."""
        names = {first_row: name for name, first_row in self.stack.first_rows.items()}
        result = []
        for segment in segments:
            place = self.layout.place_of(names[segment.first_row])
            first = place.first_row if own else place.shared_row
            end = place.shared_row + 1 if shared else place.shared_row
            result.append(segment._replace(first_row=first, rows=end - first))
        return tuple(result)

    # The methods below are those that a mesh has to do in another way.

    def _directory(self) -> Array:
        """This device's `TableBuckets`."""
        return jnp.asarray(self.layout.directories[0])

    def _on_shards(
        self,
        function: Callable[..., _Result],
        in_specs: tuple[P, ...],
        out_specs: P | tuple[P, ...],
        *args: PyTree,
    ) -> _Result:
        """Runs `function` on each device's part of `args`."""
        return function(*args)

    def _from_owners(self, values: Array, is_own: Array) -> Array:
        """Joins what each shard has read for the keys that it holds."""
        return values


def key_map_of(arrays: Sequence[PyTree]) -> KeyMap:
    """The map with these leaves, which are in the order of `stored_shapes`."""
    return KeyMap(Slots(*arrays[:3]), Slots(*arrays[3:6]), arrays[6])


def keys_with_gradient(segments: Sequence[Segment], packed: KeyedEntries) -> Array:
    """Returns a batch's keys, with those of any feature that the update skips made padding."""
    keys = jnp.asarray(packed.keys)
    bags = len(keys) if packed.offsets is None else len(packed.offsets) - 1
    if sum(segment.bags for segment in segments) == bags:
        return keys
    bounds = jnp.array([(s.first_bag, s.first_bag + s.bags) for s in segments], jnp.int32).ravel()
    if packed.offsets is not None:
        bounds = jnp.asarray(packed.offsets)[bounds]
    entries = jnp.arange(len(keys), dtype=jnp.int32)
    is_inside = jnp.searchsorted(bounds, entries, side="right", method="compare_all") % 2 == 1
    return jnp.where(
        is_inside[:, None], keys, jnp.full(4, -1, jnp.int32).at[SIGHTINGS].set(0)[None]
    )


def squared_norm_by_key(batch: GradientBatch, keys: Array) -> Array:
    """The sum of the squares of a batch's gradient, if every key had a row of its own."""
    *_, positions = kernels.distinct_keys(keys, jnp.zeros(len(keys), jnp.int32))
    # Each segment reads a table that has a row for each distinct key.
    segments = [segment._replace(first_row=0, rows=len(keys)) for segment in batch.segments]
    entries = batch.packed._replace(rows=positions)
    return kernels.squared_gradient_norm(segments, entries, batch.grads, len(keys))
