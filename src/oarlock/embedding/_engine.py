"""Everything that is done to one stack's arrays, on one device. `sharded` has the other form."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock._compat import first_device
from oarlock.embedding import kernels
from oarlock.embedding._batches import Batch, join
from oarlock.embedding._initial import Initializer
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Context, Kind, Segment, Storage, _lines
from oarlock.embedding.prepare import _packing
from oarlock.embedding.prepare._flatten import Flat

#: How much moves between the host and a device at a time.
BLOCK_ELEMENTS = 2**20

_lookup = jax.jit(kernels.lookup, static_argnums=(0, 1))
_update = jax.jit(kernels.update, static_argnums=(0, 1))
_squared_gradient_norm = jax.jit(kernels.squared_gradient_norm, static_argnums=(0, 3))


class Engine:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        #: The columns that one device holds.
        self.width = stack.dim

    def layout(self) -> tuple[Any, ...]:
        """Equal for two engines that can use each other's arrays."""
        stack, kind = self.stack, self.stack.kind
        slots = {name: slot.per_row for name, slot in stack.slots.items()}
        return stack.rows, stack.dim, kind.dtype.name, slots, kind.has_l2, stack.first_rows

    def shards(self) -> tuple[jax.P, int, int]:
        """How an array of the stack is split, into how many shards, and the rows of each."""
        return jax.P(), 1, self.stack.rows

    def held(self, table: Table, shard: int) -> tuple[int, range, range]:
        """The row at which a shard's part of a table starts, and that part's ids and columns."""
        return self.stack.first_rows[table.name], range(table.rows), range(table.dim)

    def entry_count(self, flats: Sequence[Flat]) -> int:
        """The least `size` that `pack` can take."""
        return _packing.entry_count(flats)

    def pack(self, flats: Sequence[Flat], size: int) -> Any:
        return _packing.pack(self.stack, flats, size)

    def lookup(
        self,
        segments: tuple[Segment, ...],
        shapes: tuple[tuple[int, ...], ...],
        storage: Storage,
        context: Context,
        entries: Any,
    ) -> tuple[list[Array], Array]:
        """Each segment's [*shape, dim] vectors, and a fence that waits for them."""
        arrays, fence = _lookup(self.stack.kind, segments, storage, context, entries)
        return [x.reshape(*s, self.stack.dim) for x, s in zip(arrays, shapes, strict=True)], fence

    def update(self, storage: Storage, context: Context, batches: Sequence[Batch]) -> Storage:
        segments, entries, grads = join(batches)
        return _update(self.stack.kind, segments, storage, context, entries, grads)

    def squared_gradient_norm(self, batches: Sequence[Batch]) -> Array:
        segments, entries, grads = join(batches)
        return _squared_gradient_norm(segments, entries, grads, self.stack.rows)

    def ids_read(self, entries: Any, table: Table) -> Any:
        """The distinct ids of a table that a packed batch reads. Its arrays are on the host."""
        ids = entries.rows - self.stack.first_rows[table.name]
        return np.unique(ids[(ids >= 0) & (ids < table.rows)])

    def fill(self, value: Any, row_shape: tuple[int, ...]) -> Array:
        """A new array with a row for each of the stack's."""
        fill = functools.partial(kernels.fill, self.stack.kind.native, value=value)
        return _lines.make(first_device().platform, (self.stack.rows, *row_shape), fill)

    def draw(self, stored: Array, table: Table, seed: Array) -> Array:
        """`stored`, which is consumed, with a table's initial values."""
        return _draw(
            stored, self.stack.first_rows[table.name], Initializer(table), seed, table.dtype
        )

    def write(self, stored: Array, table: Table, start: int, values: Any) -> Array:
        """`stored`, which is consumed, with `values` in a table's rows from `start` on."""
        return write_rows(stored, values, self.stack.first_rows[table.name] + start)

    def read(self, storage: Storage, clock: Any, table: Table, slots: bool, ids: Any) -> Any:
        """The weights, or the slots by name, of the rows in `ids`, or of all for None."""
        first, count = self.stack.first_rows[table.name], table.rows if ids is None else 0
        return _read(self.stack.kind, slots, count, storage, clock, first, ids)


def portable(kind: Kind, slots: bool, part: Storage, clock: Array | None) -> Any:
    return part.slots if slots else kernels.settled(kind, part, clock).astype(kind.dtype)


@functools.partial(jax.jit, donate_argnums=0)
def write_rows(stored: Array, values: Array, first: Array) -> Array:
    return _lines.put_run(stored, first, _like(stored, values))


def draw_rows(
    stored: Array,
    first: Array,
    initializer: Initializer,
    seed: Array,
    dtype: Any,
    row: Any = 0,
    stride: int = 1,
    column: Any = 0,
) -> Array:
    """Writes the initial `values[row::stride, column:]`, a block at a time if they allow it."""
    count, width = -(-initializer.shape[0] // stride), stored.shape[1]
    size = min(count, max(1, BLOCK_ELEMENTS // width)) if initializer.has_parts else count

    def draw(block: Any, stored: Array) -> Array:
        # The last block steps back to fit.
        start = jnp.minimum(block * size, count - size)

        def part(turn: int, every: int) -> Array:
            own, shape = row + (start + turn) * stride, (len(range(turn, size, every)), width)
            values = initializer.part(seed, own, every * stride, column, shape)
            return _like(stored, values.astype(dtype))

        return _lines.put_parts(stored, first + start, size, part)

    return draw(0, stored) if size == count else lax.fori_loop(0, -(-count // size), draw, stored)


def _like(stored: Array, values: Array) -> Array:
    values = lax.bitcast_convert_type(values, stored.dtype)
    sharding = jax.typeof(jax.tree.leaves(stored)[0]).sharding
    return jax.reshard(values, sharding) if sharding.mesh.explicit_axes else values


_draw = jax.jit(draw_rows, static_argnums=(2, 4), donate_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _read(
    kind: Kind, slots: bool, count: int, storage: Storage, clock: Any, first: Array, ids: Any
) -> Any:
    if ids is not None:
        return portable(kind, slots, kernels.take(storage, first + ids), clock)
    # A copy even of a whole array, so that the result outlives a donated state.
    part = _lines.map_arrays(lambda x: jnp.copy(_lines.get_run(x, first, count)), storage)
    return portable(kind, slots, part, clock)
