"""Joins the features of one stack into the few flat arrays that the kernels read, on the host."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import owners
from oarlock.embedding._layout import padded_size
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries
from oarlock.embedding.prepare._features import FeatureIds, check_size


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
    pooled = [ids for ids in features if ids.lengths is not None]
    total_bags = sum(math.prod(ids.shape) for ids in features)
    rows = np.empty(size, np.int32)
    lengths = np.ones(total_bags, np.int32) if pooled else None
    has_weights = any(ids.weights is not None for ids in pooled)
    weights = np.ones(size, np.float32) if has_weights else None
    has_scales = any(ids.feature.combiner != "sum" for ids in pooled)
    scales = np.ones(total_bags, np.float32) if has_scales else None

    entries = bags = slice(0, 0)
    for ids in features:
        entries = slice(entries.stop, entries.stop + len(ids.values))
        bags = slice(bags.stop, bags.stop + math.prod(ids.shape))
        # The ids are widened first, as the sum might not fit in their own type.
        rows[entries] = ids.values
        rows[entries] += stack.first_rows[ids.feature.table.name]
        if ids.is_skipped is not None:
            rows[entries][ids.is_skipped] = -1
        if lengths is None or ids.lengths is None:
            continue
        lengths[bags] = ids.lengths
        if weights is not None and ids.weights is not None:
            weights[entries] = ids.weights
        if scales is not None and ids.feature.combiner != "sum":
            scales[bags] = bag_scales(ids.feature.combiner, ids.lengths, ids.weights)
    rows[entries.stop :] = -1

    if lengths is None:
        return Entries(rows)
    offsets = np.zeros(total_bags + 1, np.int32)
    np.cumsum(lengths, dtype=np.int32, out=offsets[1:])
    return Entries(rows, offsets, weights, scales)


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
