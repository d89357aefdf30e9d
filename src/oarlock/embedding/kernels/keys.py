"""The map from keys to rows as the kernels see it, and the rules by which it changes.

A key is hashed to one *bucket* of its table, and can have any of that bucket's slots. Slot `s` of
bucket `b` stands for the table's row `b * BUCKET_SLOTS + s`. Each bucket also has a waiting list of
the same length, which counts the sightings of keys that have no slot.

A step changes a bucket in this order, whatever the order of the batch:

1. Each key that has a slot adds its sightings to its count, and is marked with the step.
2. The others add theirs to what the waiting list has. They are ranked by that count, the highest
   first, and then by key.
3. In that order, each with at least `min_count` takes a free slot. If there is none, it takes that
   of the key with the lowest count, and of those the one that was seen longest ago, provided that
   this count is not above its own. A key that was seen in this step keeps its slot.
4. The rest wait. One that is new to the list replaces the entry that is oldest.
5. Each key that was seen more than once, reached `min_count` and found no free slot adds its count
   to the bucket's pressure. At `PRESSURE_PER_SLOT` for each slot, the pressure is released, and the
   counts of the keys that have a slot are halved, but not below 2.

So counts fade as quickly as the table is contested, and a key that was seen only once neither
evicts one that was seen twice nor makes it fade. `cpu/keys.h` has the same constants.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array
from numpy.typing import NDArray

from oarlock.embedding._specs import MAX_KEY_COUNT
from oarlock.embedding.kernels.bits import GOLDEN_RATIO, mix

BUCKET_SLOTS = 128
#: A score has a key's count above this many low bits of the step at which it was last seen.
STEP_BITS = 32 - MAX_KEY_COUNT.bit_length()
STEP_MASK = 2**STEP_BITS - 1
PRESSURE_PER_SLOT = 4

#: The columns of a *key batch*, which is int32 [entries, 4]: the two halves of each key, the
#: position of its table in the stack or -1 for padding, and how many sightings it stands for.
LOW, HIGH, TABLE, SIGHTINGS = range(4)
#: What `admit_keys` counts for each table. An overflow is a sighting of a key that had reached
#: `min_count` and found no free slot.
EVENTS = ("sightings", "misses", "admissions", "evictions", "overflows")

_Words = TypeVar("_Words", Array, NDArray[np.uint32])


class Slots(NamedTuple):
    """Keys in buckets. Each array has `BUCKET_SLOTS` rows for each bucket."""

    #: uint8: a byte of the key's hash, by which a search skips most slots, or 0 for a free slot.
    tags: Array
    #: uint32 [slots, 2]: the low and the high half of the key.
    keys: Array
    #: uint32: the score of a key that has a row, or the plain count of one that waits.
    scores: Array


class KeyMap(NamedTuple):
    """One device's buckets of all tables of a stack. A new one is all zeros."""

    resident: Slots
    waiting: Slots
    #: uint32 [buckets, 2]: how many keys have joined the waiting list, and the pressure.
    buckets: Array


class TableBuckets(NamedTuple):
    """Where one device has a keyed table. A *directory* is int32 [tables, 8] with these columns."""

    #: The row of the stack that stands for the first slot here.
    first_row: int
    #: The row that all keys without a slot share. It follows that of the last slot here.
    shared_row: int
    #: Where the table starts among the buckets of the `KeyMap`.
    first_bucket: int
    #: How many of the table's buckets come before those of this device.
    skipped_buckets: int
    #: The buckets and the usable slots of the whole table. The slots are shared out evenly.
    buckets: int
    capacity: int
    min_count: int
    #: Tells its keys from equal ones of other tables, when their first weights are drawn.
    salt: int

    @property
    def slots_here(self) -> int:
        """How many of the table's slots each device has, in whole buckets."""
        return self.shared_row - self.first_row


class Admissions(NamedTuple):
    """The result of `admit_keys`."""

    key_map: KeyMap
    #: int32 [entries]: as `find_keys` would give them with the new map.
    rows: Array
    #: int32 [entries]: the rows that have changed hands, rising, and then -1.
    new_rows: Array
    #: int32 [entries]: for each of those, its key's hash XOR its table's salt, and then -1.
    new_ids: Array
    #: int32 [tables, len(EVENTS)].
    events: Array


def hash_keys(low: _Words, high: _Words) -> _Words:
    """Hashes the halves of each key. Its bucket is the result modulo the table's buckets."""
    return mix(low ^ mix(high + GOLDEN_RATIO))  # type: ignore[arg-type,return-value]


def tags_of(hashes: _Words) -> _Words:
    """The byte from 1 to 255 that marks each key's slot."""
    return (hashes >> 24).clip(1).astype(np.uint8)
