"""Takes a stored keyed table apart into its keys and their rows, and fits those to a capacity.

A stored table is a dict of whole host arrays, by the *parts* of their names in a checkpoint. Each
of its *row parts*, such as "weights", has a row for each slot, and a twin such as "shared_weights".
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import places
from oarlock._base.types import HostArray
from oarlock.embedding._specs import Table
from oarlock.embedding.kernels.keys import BUCKET_SLOTS, hash_keys, tags_of
from oarlock.embedding.keyed._layout import buckets_of
from oarlock.embedding.keyed._tally import Tally

#: What comes before a row part in the name of its shared row.
SHARED = "shared_"


class ScoredKeys(NamedTuple):
    """The contents of the used `Slots` of a table."""

    keys: NDArray[np.uint64]
    scores: NDArray[np.uint32]


class KnownKeys(NamedTuple):
    """All that a table knows of its keys, apart from where they are."""

    resident: ScoredKeys
    waiting: ScoredKeys
    tally: Tally

    @staticmethod
    def new(keys: NDArray[np.uint64], score: int, tally: Tally) -> "KnownKeys":
        """Keys that all have one score, with none waiting."""
        resident = ScoredKeys(keys, np.full(len(keys), score, np.uint32))
        return KnownKeys(resident, ScoredKeys(keys[:0], resident.scores[:0]), tally)


def unpacked(table: str, stored: Mapping[str, HostArray]) -> tuple[KnownKeys, dict[str, HostArray]]:
    """Returns a stored table's keys and, by row part, their rows followed by the shared row."""

    def used(prefix: str) -> ScoredKeys:
        is_used = stored[f"{prefix}tags"] != 0
        keys = stored[f"{prefix}keys"][is_used].view(np.uint64).ravel()
        return ScoredKeys(keys, stored[f"{prefix}scores"][is_used])

    has_key = stored["tags"] != 0
    parts = [name.removeprefix(SHARED) for name in stored if name.startswith(SHARED)]
    rows = {part: np.concatenate([stored[part][has_key], stored[SHARED + part]]) for part in parts}
    return KnownKeys(used(""), used("waiting_"), Tally.of(table, stored["tally"])), rows


def packed(
    table: Table, known: KnownKeys, rows: Mapping[str, HostArray], fresh: Mapping[str, float]
) -> tuple[dict[str, HostArray], int]:
    """The reverse of `unpacked`, for a table of any capacity.

    Args:
        table: What is to be stored.
        known: Distinct keys.
        rows: By row part, a row for each resident key, and then the shared row or nothing.
        fresh: By row part, the value of a row that is not in use, if that is not 0.

    Returns:
        The stored table, and how many keys were dropped for want of room in their bucket. Those
        are the ones with the lowest scores.
    """
    buckets = buckets_of(table)
    widths = table.rows // buckets + (np.arange(buckets) < table.rows % buckets)
    stored, kept, slots = _in_slots(known.resident, widths)
    for part, values in rows.items():
        array = np.full(
            (buckets * BUCKET_SLOTS + 1, *values.shape[1:]), fresh.get(part, 0), values.dtype
        )
        array[slots] = values[kept]
        if len(values) > len(known.resident.keys):
            array[-1] = values[-1]
        stored[part], stored[SHARED + part] = array[:-1], array[-1:]

    waiting, _, waiting_slots = _in_slots(known.waiting, np.full(buckets, BUCKET_SLOTS))
    stored |= {f"waiting_{part}": array for part, array in waiting.items()}
    stored["buckets"] = np.zeros((buckets, 2), np.uint32)
    stored["buckets"][:, 0] = np.bincount(waiting_slots // BUCKET_SLOTS, minlength=buckets)
    dropped = len(known.resident.keys) - len(kept)
    counts = known.tally.counts | {"evictions": known.tally.counts["evictions"] + dropped}
    stored["tally"] = known.tally._replace(counts=counts).stored()
    return stored, dropped


def _in_slots(
    given: ScoredKeys, widths: NDArray[np.int64]
) -> tuple[dict[str, HostArray], NDArray[np.intp], NDArray[np.intp]]:
    """Returns the arrays of `Slots` by name, the keys that fit in them, and the slot of each."""
    words = np.ascontiguousarray(given.keys).view(np.uint32).reshape(-1, 2)
    hashes = hash_keys(words[:, 0], words[:, 1])
    buckets = (hashes % len(widths)).astype(np.intp)
    order = np.lexsort((~given.scores, buckets))
    ranks = places(np.bincount(buckets, minlength=len(widths)))
    fits = ranks < widths[buckets[order]]
    kept = order[fits]
    slots = buckets[kept] * BUCKET_SLOTS + ranks[fits]
    arrays: dict[str, HostArray] = {}
    for part, values in {"tags": tags_of(hashes), "keys": words, "scores": given.scores}.items():
        arrays[part] = np.zeros((len(widths) * BUCKET_SLOTS, *values.shape[1:]), values.dtype)
        arrays[part][slots] = values[kept]
    return arrays, kept, slots
