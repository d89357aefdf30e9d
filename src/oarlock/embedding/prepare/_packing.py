"""Joins the features of one stack into the few flat arrays that the kernels read, on the host."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import owners
from oarlock._base.keys import KINDS
from oarlock._base.types import HostArray
from oarlock.embedding._layout import padded_size
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries
from oarlock.embedding.kernels.base import BatchArray
from oarlock.embedding.prepare._buffer import new_buffer
from oarlock.embedding.prepare._features import FeatureIds, check_size


class KeyedEntries(NamedTuple):
    """A batch of bags of keys. The last three members are those of `Entries`."""

    #: A key batch, as `kernels/keys.py` describes it.
    keys: BatchArray
    #: int32 [tables, kinds]: 1 for each kind of key that the batch has for a table.
    kinds: BatchArray
    offsets: BatchArray | None = None
    weights: BatchArray | None = None
    scales: BatchArray | None = None

    def with_rows(self, rows: BatchArray) -> Entries:
        """The same bags, with a row in place of each key."""
        return Entries(rows, self.offsets, self.weights, self.scales)


def count_entries(features: Sequence[FeatureIds]) -> int:
    """Returns the room that the features' ids take, with padding.

    Bags without a `max_ids_per_batch` vary in size from batch to batch. Only their total is padded,
    so that a stack of many features still has few shapes to compile for.
    """
    size = 0
    varying = []
    for ids in features:
        if ids.lengths is None:
            size += len(ids.values)
        elif ids.feature.max_ids_per_batch is not None:
            size += ids.feature.max_ids_per_batch
        else:
            varying.append(len(ids.values))
    if varying:
        size += padded_size(sum(varying))
    check_size(f"Feature {features[0].name!r} and those stacked with it", size)
    return size


def pack_entries(stack: Stack, features: Sequence[FeatureIds], size: int) -> Entries:
    """Packs the features' bags one after another, into `size` entries.

    Ids become rows of the stack, and skipped ids and the padding at the end become -1. An array
    that no feature needs is left out.
    """
    rows = np.empty(size, np.int32)
    entries = slice(0, 0)
    for ids in features:
        entries = slice(entries.stop, entries.stop + len(ids.values))
        # The ids are widened first, as the sum might not fit in their own type.
        rows[entries] = ids.values
        rows[entries] += stack.first_rows[ids.feature.table.name]
        if ids.is_skipped is not None:
            rows[entries][ids.is_skipped] = -1
    rows[entries.stop :] = -1
    return Entries(rows, *_pack_bags(features, size))


def pack_keys(tables: Mapping[str, int], features: Sequence[FeatureIds], size: int) -> KeyedEntries:
    """Like `pack_entries`, for a keyed stack. `tables` has the position of each table in it."""
    # Each entry is written as two words: its key, and its table below its sightings.
    pairs = new_buffer(4 * size).view(np.uint64).reshape(size, 2)
    padding = 2**32 - 1
    kinds = np.zeros((len(tables), len(KINDS)), np.int32)
    entries = slice(0, 0)
    for ids in features:
        entries = slice(entries.stop, entries.stop + len(ids.values))
        table = tables[ids.feature.table.name]
        pairs[entries, 0] = ids.values
        labels = pairs[entries, 1]
        labels[:] = 2**32 + table
        if ids.sightings is not None:
            labels[ids.sightings :] = table
        if ids.is_skipped is not None:
            labels[ids.is_skipped] = padding
        if ids.kind is not None:
            kinds[table, KINDS.index(ids.kind)] = 1
    pairs[entries.stop :] = 0, padding
    return KeyedEntries(pairs.view(np.int32), kinds, *_pack_bags(features, size))


def _pack_bags(features: Sequence[FeatureIds], size: int) -> tuple[HostArray | None, ...]:
    """Returns the offsets, the weights and the scales of `Entries`."""
    pooled = [ids for ids in features if ids.lengths is not None]
    if not pooled:
        return None, None, None
    total_bags = sum(math.prod(ids.shape) for ids in features)
    lengths = np.ones(total_bags, np.int32)
    has_weights = any(ids.weights is not None for ids in pooled)
    weights = np.ones(size, np.float32) if has_weights else None
    has_scales = any(ids.feature.combiner != "sum" for ids in pooled)
    scales = np.ones(total_bags, np.float32) if has_scales else None

    entries = bags = slice(0, 0)
    for ids in features:
        entries = slice(entries.stop, entries.stop + len(ids.values))
        bags = slice(bags.stop, bags.stop + math.prod(ids.shape))
        if ids.lengths is None:
            continue
        lengths[bags] = ids.lengths
        if weights is not None and ids.weights is not None:
            weights[entries] = ids.weights
        if scales is not None and ids.feature.combiner != "sum":
            scales[bags] = bag_scales(ids.feature.combiner, ids.lengths, ids.weights)
    offsets = np.zeros(total_bags + 1, np.int32)
    np.cumsum(lengths, dtype=np.int32, out=offsets[1:])
    return offsets, weights, scales


def bag_scales(
    combiner: str, lengths: NDArray[np.int64], weights: NDArray[np.float32] | None
) -> NDArray[np.float64]:
    """Returns the factor of each bag under "mean" or "sqrtn". It is 0 where the divisor is 0."""
    if weights is None:
        divisors = lengths.astype(np.float64)
    else:
        terms = weights if combiner == "mean" else np.square(weights, dtype=np.float64)
        divisors = np.bincount(owners(lengths), terms, len(lengths)).astype(np.float64, copy=False)
    if combiner == "sqrtn":
        divisors = np.sqrt(divisors)
    return np.divide(1, divisors, out=np.zeros_like(divisors), where=divisors != 0)
