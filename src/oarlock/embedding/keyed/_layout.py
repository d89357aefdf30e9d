"""Says which shard holds each bucket of a keyed stack, and what its arrays are called."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock._base.arithmetic import ceil_div
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels.keys import BUCKET_SLOTS, TableBuckets


class MapArray(NamedTuple):
    """Describes one array of a `KeyMap`."""

    rows_per_bucket: int
    row_shape: tuple[int, ...]
    dtype: type[np.generic]


def stored_shapes() -> dict[str, MapArray]:
    """The leaves of a `KeyMap` in order, by the name that each has within a stored table."""
    slots = {
        "tags": MapArray(BUCKET_SLOTS, (), np.uint8),
        "keys": MapArray(BUCKET_SLOTS, (2,), np.uint32),
        "scores": MapArray(BUCKET_SLOTS, (), np.uint32),
    }
    waiting = {f"waiting_{name}": array for name, array in slots.items()}
    return slots | waiting | {"buckets": MapArray(1, (2,), np.uint32)}


def buckets_of(table: Table) -> int:
    """How many buckets a keyed table has, on any number of devices."""
    return ceil_div(table.rows, BUCKET_SLOTS)


class KeyedLayout:
    """Gives each shard an equal range of each table's buckets, and a copy of its shared row.

    The hash keeps the ranges equally busy. Each table starts at another shard, so that the tables
    with few buckets do not meet on one.

    Attributes:
        directories: int32 [shards, tables, 8]: each shard's `TableBuckets`.
        rows: The rows of the stack in one shard.
        buckets: The buckets of the map in one shard.
        largest_share: The most that one shard holds of any table's buckets, as a fraction.
    """

    def __init__(self, stack: Stack, num_shards: int) -> None:
        self.num_shards = num_shards
        self.rows = self.buckets = 0
        self.largest_share = 0.0
        self.positions = {table.name: index for index, table in enumerate(stack.tables)}
        by_table = []
        for index, table in enumerate(stack.tables):
            assert table.keys is not None
            total = buckets_of(table)
            held = ceil_div(total, num_shards)
            first = TableBuckets(
                first_row=self.rows,
                shared_row=self.rows + held * BUCKET_SLOTS,
                first_bucket=self.buckets,
                skipped_buckets=0,
                buckets=total,
                capacity=table.rows,
                min_count=table.keys.min_count,
                salt=zlib.crc32(table.name.encode()) >> 1,
            )
            skipped = [(shard - index) % num_shards * held for shard in range(num_shards)]
            by_table.append([first._replace(skipped_buckets=count) for count in skipped])
            self.rows = first.shared_row + 1
            self.buckets += held
            self.largest_share = max(self.largest_share, held / total)
        self.directories: NDArray[np.int32] = np.array(by_table, np.int32).swapaxes(0, 1)

    def place_of(self, table: str, shard: int = 0) -> TableBuckets:
        """Where a shard has a table. Only `skipped_buckets` differs between shards."""
        return TableBuckets._make(self.directories[shard, self.positions[table]].tolist())

    def buckets_in(self, table: str, shard: int) -> range:
        """Those of a table's buckets that a shard holds."""
        place = self.place_of(table, shard)
        held = place.slots_here // BUCKET_SLOTS
        return range(place.buckets)[place.skipped_buckets : place.skipped_buckets + held]
