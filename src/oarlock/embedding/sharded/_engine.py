"""An Engine whose stack is spread over a mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from oarlock.embedding import kernels
from oarlock.embedding._batches import Batch
from oarlock.embedding._engine import BLOCK_ELEMENTS, Engine, draw_rows, portable
from oarlock.embedding._initial import Initializer
from oarlock.embedding._layout import capacity_for
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Context, Kind, Segment, Storage, _lines
from oarlock.embedding.prepare._flatten import Flat
from oarlock.embedding.prepare._packing import entry_count
from oarlock.embedding.sharded._exchange import STRATEGIES, Request
from oarlock.embedding.sharded._placement import Grid, Home, Placement
from oarlock.embedding.sharded._routing import Routed, route, split
from oarlock.optim import SGD
from oarlock.optim._base import by_row
from oarlock.runtime.placing import from_local


class ShardedEngine(Engine):
    """Each device fetches the distinct rows of its bags into a small table, and pools from that.

    An update goes the other way, so a row travels once per device however often it occurs.
    """

    def __init__(self, stack: Stack, grid: Grid) -> None:
        super().__init__(stack)
        self._grid = grid
        self._placement = Placement(stack, grid)
        self._exchange = STRATEGIES[self._placement.strategy](stack, self._placement)
        self.width = self._placement.width
        # One step of this rule on zeros leaves minus the sum of each row's gradients.
        self._fetched = Kind(np.dtype(np.float32), SGD(1.0), None, stack.kind.native)

    def layout(self) -> tuple[Any, ...]:
        placement, grid = self._placement, self._grid
        return *super().layout(), placement.strategy, placement.homes, grid.axis, grid.mesh.shape

    def shards(self) -> tuple[P, int, int]:
        count = 1 if self._placement.strategy == "replicated" else self._grid.shards
        return self._placement.spec, count, self._placement.rows

    def held(self, table: Table, shard: int) -> tuple[int, range, range]:
        first_row, first_shard, spread = self._placement.homes[table.name]
        ids, columns = range(table.rows), range(table.dim)
        if self._placement.strategy == "columns":
            columns = range(shard * self.width, min((shard + 1) * self.width, table.dim))
        elif self._placement.strategy == "rows":
            turn = (shard - first_shard) % self._grid.shards
            ids = ids[turn::spread] if turn < spread else range(0)
        return first_row, ids, columns

    def entry_count(self, flats: Sequence[Flat]) -> int:
        return max(1, *map(entry_count, split(flats, self._grid.local_devices)))

    def pack(self, flats: Sequence[Flat], size: int) -> Routed:
        return route(self.stack, self._placement, split(flats, self._grid.local_devices), size)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def lookup(
        self,
        segments: tuple[Segment, ...],
        shapes: tuple[tuple[int, ...], ...],
        storage: Storage,
        context: Context,
        entries: Routed,
    ) -> tuple[list[Array], Array]:
        def on_device(storage: Storage, context: Context, routed: Routed) -> Any:
            own_segments, request = self._request(segments, routed)
            fetched, fence = self._exchange.fetch(storage, context, request)
            arrays, _ = kernels.lookup(
                self._fetched,
                own_segments,
                Storage(fetched, {}, None),
                context._replace(clock=None),
                request.routed.entries,
            )
            own = [(s[0] // self._grid.devices, *s[1:], self.stack.dim) for s in shapes]
            return list(map(jnp.reshape, arrays, own)), fence

        batch = self._grid.by_device.spec
        specs = self._placement.spec, P(), batch
        return self._grid.run(on_device, specs, (batch, P()), storage, context, entries)

    def update(self, storage: Storage, context: Context, batches: Sequence[Batch]) -> Storage:
        segments = tuple(batch.segments for batch in batches)
        return self._update(segments, storage, context, [batch[1:] for batch in batches])

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _update(
        self,
        segments: Sequence[tuple[Segment, ...]],
        storage: Storage,
        context: Context,
        parts: Any,
    ) -> Storage:
        def on_device(storage: Storage, context: Context, parts: Any) -> Storage:
            if self._placement.strategy != "replicated":
                shard = lax.axis_index(self._grid.axis).astype(jnp.uint32)
                context = context._replace(seed=context.seed + shard * np.uint32(0x9E3779B9))
            if not parts:
                return super(ShardedEngine, self).update(storage, context, [])
            requests = [
                self._summed(s, context, part) for s, part in zip(segments, parts, strict=True)
            ]
            return self._exchange.apply(storage, context, requests)

        spec = self._placement.spec
        specs = spec, P(), self._grid.by_device.spec
        return self._grid.run(on_device, specs, spec, storage, context, parts)

    def _summed(self, segments: tuple[Segment, ...], context: Context, part: Any) -> Request:
        own_segments, request = self._request(segments, part[0])
        entries, wanted = request.routed.entries, request.routed.wanted
        grads = [grad.reshape(-1, self.stack.dim) for grad in part[1]]
        zeros = Storage(jnp.zeros((len(wanted), self.stack.dim), jnp.float32), {}, None)
        sums = kernels.update(
            self._fetched, own_segments, zeros, context._replace(clock=None), entries, grads
        )
        counted = kernels.counted_rows(own_segments, entries, len(wanted))
        return request._replace(rows=jnp.where(counted, wanted, -1), grads=-sums.weights)

    def squared_gradient_norm(self, batches: Sequence[Batch]) -> Array:
        segments = tuple(batch.segments for batch in batches)
        return self._squared_gradient_norm(segments, [batch[1:] for batch in batches])

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _squared_gradient_norm(self, segments: Sequence[tuple[Segment, ...]], parts: Any) -> Array:
        def on_device(parts: Any) -> Array:
            context = Context(jnp.int32(0), None, jnp.int32(0), jnp.uint32(0))
            requests = [
                self._summed(s, context, part) for s, part in zip(segments, parts, strict=True)
            ]
            return self._exchange.squared_gradient_norm(requests)

        return self._grid.run(on_device, (self._grid.by_device.spec,), P(), parts)

    def ids_read(self, entries: Routed, table: Table) -> Any:
        positions = np.arange(entries.wanted.shape[-1])
        owners = (positions[:, None] >= entries.starts[..., None, 1:]).sum(-1)
        first_row, first_shard, spread = self._placement.homes[table.name]
        turns = (owners - first_shard) % self._grid.shards
        ids = (entries.wanted.astype(np.int64) - first_row) * spread + turns
        return np.unique(ids[(ids >= 0) & (ids < table.rows) & (turns < spread)])

    def _request(
        self, segments: Sequence[Segment], routed: Routed
    ) -> tuple[tuple[Segment, ...], Request]:
        """One device's segments, over its fetched rows, and its request for those."""
        routed = jax.tree.map(lambda x: x[0], routed)
        size, devices, shards = len(routed.wanted), self._grid.devices, self._grid.shards
        own = tuple(Segment(s.first_bag // devices, s.bags // devices, 0, size) for s in segments)
        optimizer = self.stack.kind.optimizer
        if optimizer is not None and optimizer._moves_idle_rows:
            # A row that waits for a later round would be taken for an idle one.
            return own, Request(routed, size)
        homes = {
            first: self._placement.homes[name] for name, first in self.stack.first_rows.items()
        }
        bags = np.zeros(shards)
        for segment in segments:
            home = homes[segment.first_row]
            bags[home.locate(np.arange(home.spread), shards)[0]] += segment.bags / home.spread
        return own, Request(routed, capacity_for(size * bags.max() / max(bags.sum(), 1), size))

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def fill(self, value: Any, row_shape: tuple[int, ...]) -> Array:
        def fill(shape: tuple[int, ...]) -> Array:
            on_device = functools.partial(kernels.fill, self.stack.kind.native, shape)
            return self._grid.run(on_device, (P(),), self._placement.spec, value)

        platform = self._grid.mesh.devices.flat[0].platform
        return _lines.make(platform, (self._placement.rows, *row_shape), fill)

    def draw(self, stored: Array, table: Table, seed: Array) -> Array:
        first_row, shard, spread = self._placement.homes[table.name]
        seed = from_local(seed, self._grid.replicated)
        return self._draw(
            Initializer(table), spread, stored, seed, np.array([first_row, shard], np.int32)
        )

    @functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
    def _draw(
        self, initializer: Initializer, spread: int, stored: Array, seed: Array, home: Array
    ) -> Array:
        def on_device(stored: Array, seed: Array, home: Array) -> Array:
            shard = lax.axis_index(self._grid.axis)
            turn = (shard - home[1]) % self._grid.shards
            column = shard * self.width if self._placement.strategy == "columns" else 0

            def write(stored: Array) -> Array:
                dtype, row = self.stack.kind.dtype, turn % spread
                return draw_rows(stored, home[0], initializer, seed, dtype, row, spread, column)

            if self._placement.strategy == "rows" and spread == 1:
                return lax.cond(turn == 0, write, lambda stored: stored, stored)
            return write(stored)

        spec = self._placement.spec
        return self._grid.run(on_device, (spec, P(), P()), spec, stored, seed, home)

    def write(self, stored: Array, table: Table, start: int, values: Any) -> Array:
        ids = np.arange(start, start + len(values), dtype=np.int32)
        return self._write(stored, values, self._placement.homes[table.name], ids)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def _write(self, stored: Array, values: Array, home: Home, ids: Array) -> Array:
        def on_device(stored: Array, values: Array, home: Home, ids: Array) -> Array:
            is_own, rows = self._locate(home, ids)
            values = lax.bitcast_convert_type(self._own_columns(values), stored.dtype)
            rows = jnp.where(is_own, rows, len(stored) + jnp.arange(len(rows), dtype=jnp.int32))
            order = jnp.argsort(rows)
            return _lines.put(stored, rows[order], values[order])

        spec = self._placement.spec
        return self._grid.run(on_device, (spec, P(), P(), P()), spec, stored, values, home, ids)

    def read(self, storage: Storage, clock: Any, table: Table, slots: bool, ids: Any) -> Any:
        count = table.rows if ids is None else len(ids)
        size = min(max(1, BLOCK_ELEMENTS // table.dim), 1 << max(count - 1, 1).bit_length())
        home, result = self._placement.homes[table.name], None
        for start in range(0, max(count, 1), size):
            own = slice(start, min(start + size, count))
            block = np.arange(own.start, own.stop, dtype=np.int32) if ids is None else ids[own]
            part = self._read(slots, storage, clock, home, np.pad(block, (0, size - len(block))))
            if result is None:
                result = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), part)
            for whole, values in zip(jax.tree.leaves(result), jax.tree.leaves(part), strict=True):
                whole[own] = np.asarray(values)[: len(block)]
        return result

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _read(self, slots: bool, storage: Storage, clock: Any, home: Home, ids: Array) -> Any:
        def on_device(storage: Storage, clock: Any, home: Home, ids: Array) -> Any:
            is_own, rows = self._locate(home, ids)

            def assemble(x: Array) -> Array:
                if self._placement.strategy == "rows":
                    own = jnp.where(by_row(is_own, x), x.astype(jnp.float32), 0)
                    return lax.psum(own, self._grid.axis).astype(x.dtype)
                if self._placement.strategy == "columns" and x.ndim == 2:
                    whole = lax.all_gather(x, self._grid.axis, axis=1, tiled=True)
                    return whole[:, : self.stack.dim]
                return x

            part = kernels.take(storage, rows)
            return jax.tree.map(assemble, portable(self.stack.kind, slots, part, clock))

        specs = self._placement.spec, P(), P(), P()
        return self._grid.run(on_device, specs, P(), storage, clock, home, ids)

    def _locate(self, home: Home, ids: Array) -> tuple[Array, Array]:
        """Which of `ids` this device holds, and in which rows."""
        owners, rows = home.locate(ids, self._grid.shards)
        if self._placement.strategy != "rows":
            return jnp.ones(len(ids), bool), rows
        return owners == lax.axis_index(self._grid.axis), rows

    def _own_columns(self, values: Array) -> Array:
        if self._placement.strategy != "columns" or values.ndim == 1:
            return values
        # Padding with ones keeps an accumulator's unused columns finite.
        padding = (0, 0), (0, self._grid.shards * self.width - self.stack.dim)
        start = lax.axis_index(self._grid.axis) * self.width
        padded = jnp.pad(values, padding, constant_values=1)
        return lax.dynamic_slice_in_dim(padded, start, self.width, 1)
