"""Describes a stack's arrays as regions of the named arrays that a checkpoint stores."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from oarlock._base.types import HostArray, PyTree
from oarlock.embedding import kernels
from oarlock.embedding._engine import Engine, ShardLayout, TablePart
from oarlock.embedding._layout import packed_pitch
from oarlock.embedding._row_io import rows_per_block, write_rows
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import row_access
from oarlock.embedding.kernels.keys import BUCKET_SLOTS
from oarlock.embedding.keyed import (
    COUNTERS,
    SHARED,
    KeyedEngine,
    KeyedStorage,
    key_map_of,
    stored_shapes,
)
from oarlock.storage.regions import Named, Region, Sharded

#: A restore moves this many blocks of rows to a device at a time.
_RESTORED_BLOCKS = 8


def stored_name(table: str, part: str) -> str:
    """The name of a table's part in a checkpoint, such as "weights", "clock" or "slots/NAME"."""
    return f"table/{table}/{part}"


def describe_storage(engine: Engine | KeyedEngine, replicated: NamedSharding) -> PyTree:
    """Returns a stack's storage with a `Sharded` in place of each array."""
    stack = engine.stack
    if not isinstance(engine, KeyedEngine):

        def whole(table: Table, shard: int) -> list[_Held]:
            return [_Held("", table.rows, engine.table_part(table, shard))]

        # Padding with ones keeps an accumulator's unused columns finite.
        return _describe_rows(engine, replicated, whole, dict.fromkeys(stack.slots, 1.0))

    initial_values = {name: slot.initial_value for name, slot in stack.slots.items()}
    rows = _describe_rows(
        engine, replicated, functools.partial(_keyed_rows, engine), initial_values
    )
    arrays = []
    for part, (rows_per_bucket, row_shape, dtype) in stored_shapes().items():
        layout = engine.shard_layout._replace(rows=engine.layout.buckets * rows_per_bucket)
        held = functools.partial(_keyed_buckets, engine, rows_per_bucket)
        array = _StackArray(stack, layout, replicated, held, part, row_shape, np.dtype(dtype))
        arrays.append(array.describe())
    shape = (len(COUNTERS), 2)
    tallies = [
        Named(stored_name(t.name, "tally"), shape, np.dtype(np.uint32)) for t in stack.tables
    ]
    regions = [Region(tally, tally.whole, (index,)) for index, tally in enumerate(tallies)]
    described = Sharded((len(tallies), *shape), np.dtype(np.uint32), replicated, lambda _: regions)
    return KeyedStorage(rows, key_map_of(arrays), described)  # type: ignore[arg-type]


def platform_of(sharding: NamedSharding) -> str:
    """The platform of the devices that a sharding is over."""
    return sharding.mesh.devices.flat[0].platform


class _Held(NamedTuple):
    """What a shard holds of one stored array of a table."""

    #: What comes before the part in the stored array's name.
    prefix: str
    #: The rows of the whole stored array.
    rows: int
    part: TablePart
    is_copy: bool = False


_HeldBy = Callable[[Table, int], Sequence[_Held]]


def _keyed_buckets(engine: KeyedEngine, rows: int, table: Table, shard: int) -> list[_Held]:
    """What a shard holds of an array that has so many rows for each bucket."""
    place = engine.layout.place_of(table.name)
    buckets = engine.layout.buckets_in(table.name, shard)
    ids = range(buckets.start * rows, buckets.stop * rows)
    return [
        _Held("", place.buckets * rows, TablePart(place.first_bucket * rows, ids, range(table.dim)))
    ]


def _keyed_rows(engine: KeyedEngine, table: Table, shard: int) -> list[_Held]:
    place = engine.layout.place_of(table.name)
    (slots,) = _keyed_buckets(engine, BUCKET_SLOTS, table, shard)
    shared = TablePart(place.shared_row, range(1), range(table.dim))
    return [
        slots._replace(part=slots.part._replace(first_row=place.first_row)),
        _Held(SHARED, 1, shared, is_copy=shard > 0),
    ]


def _describe_rows(
    engine: Engine | KeyedEngine,
    replicated: NamedSharding,
    held: _HeldBy,
    paddings: dict[str, float],
) -> kernels.Storage:
    stack = engine.stack
    array = functools.partial(_StackArray, stack, engine.shard_layout, replicated, held)
    float32 = np.dtype(np.float32)
    slots = {
        name: array(f"slots/{name}", () if slot.per_row else None, float32).describe(paddings[name])
        for name, slot in stack.slots.items()
    }
    stamps = array("stamps", (2,), float32).describe() if stack.config.has_l2 else None
    return kernels.Storage(array("weights", None, stack.config.dtype).describe(), slots, stamps)


@dataclass(frozen=True)
class _StackArray:
    """One of a stack's arrays, each of whose shards holds parts of several tables."""

    stack: Stack
    layout: ShardLayout
    replicated: NamedSharding
    held: _HeldBy
    #: Such as "weights", "stamps" or "slots/NAME".
    part: str
    #: The shape of what it holds for each row, or None if it holds a value for each weight.
    row_shape: tuple[int, ...] | None
    #: Its type in a checkpoint.
    dtype: np.dtype[np.generic]

    def describe(self, padding: float = 0) -> PyTree:
        """Returns a `Sharded`, inside `PackedRows` if the platform packs this array."""
        layout = self.layout
        rows, *rest = self._shard_shape
        sharded: PyTree = Sharded(
            (layout.num_shards * rows, *rest),
            self.stack.config.stored_dtype if self.part == "weights" else self.dtype,
            self.replicated.update(spec=layout.spec),
            self._regions,
            padding,
            self._put,
        )
        return row_access.PackedRows(sharded, layout.width) if self._is_packed else sharded

    @property
    def _unpacked_shard_shape(self) -> tuple[int, ...]:
        row_shape = (self.layout.width,) if self.row_shape is None else self.row_shape
        return (self.layout.rows, *row_shape)

    @property
    def _is_packed(self) -> bool:
        return row_access.is_packed(platform_of(self.replicated), self._unpacked_shard_shape)

    @property
    def _shard_shape(self) -> tuple[int, ...]:
        shape = self._unpacked_shard_shape
        return row_access.packed_shape(shape) if self._is_packed else shape

    def _regions(self, slices: tuple[slice, ...]) -> list[Region]:
        """Lists what each table has in the shard that holds these slices of the array."""
        start = slices[0].start
        shard = 0 if start is None else start // self._shard_shape[0]
        tables = self.stack.tables
        return [self._region(table, held) for table in tables for held in self.held(table, shard)]

    def _region(self, table: Table, held: _Held) -> Region:
        row_shape = (self.stack.dim,) if self.row_shape is None else self.row_shape
        name = stored_name(table.name, held.prefix + self.part)
        array = Named(name, (held.rows, *row_shape), self.dtype)
        first_row, ids, columns = held.part
        rows = slice(first_row, first_row + len(ids))
        if self.row_shape is None:
            pitch = packed_pitch(self.layout.width) if self._is_packed else None
            return Region(array, (ids, columns), (rows, slice(len(columns))), held.is_copy, pitch)
        # If the columns are split, every shard has the same values for whole rows.
        return Region(array, (ids, *array.whole[1:]), (rows,), held.is_copy or columns.start > 0)

    def _put(self, values: HostArray, device: jax.Device) -> jax.Array:
        """Moves a restored shard to its device, into memory that is allocated as `init` does.

        On a CPU, that gives a resumed run its huge pages too.
        """
        size = rows_per_block(values[:1].size, _RESTORED_BLOCKS)
        with jax.default_device(device):
            array = kernels.fill(
                self.stack.config.backends, values.shape, np.zeros((), values.dtype)
            )
            for start in range(0, len(values), size):
                array = write_rows(array, values[start : start + size], np.int32(start))
                array.block_until_ready()
        return jax.device_put(array, device)
