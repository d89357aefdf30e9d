"""Joins the features of one stack into the flat arrays that the kernels read, on the host."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import owners
from oarlock.embedding._layout import padded
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries
from oarlock.embedding.prepare._flatten import Flat, check_size


def entry_count(flats: Sequence[Flat]) -> int:
    """Room for these features' ids. Only the total is padded, which keeps shapes few."""
    pooled = [flat for flat in flats if flat.lengths is not None]
    free = [len(flat.values) for flat in pooled if flat.feature.max_ids_per_batch is None]
    size = sum(len(flat.values) for flat in flats if flat.lengths is None)
    size += sum(flat.feature.max_ids_per_batch or 0 for flat in pooled)
    size += padded(sum(free)) if free else 0
    check_size(f"Feature {flats[0].name!r} and those stacked with it", size)
    return size


def pack(stack: Stack, flats: Sequence[Flat], size: int) -> Entries:
    pooled = [flat for flat in flats if flat.lengths is not None]
    bags = sum(math.prod(flat.shape) for flat in flats)

    rows = np.empty(size, np.int32)
    lengths = np.ones(bags + 1, np.int32) if pooled else None
    weights = np.ones(size, np.float32) if any(f.weights is not None for f in pooled) else None
    scales = np.ones(bags, np.float32) if any(f.feature.combiner != "sum" for f in pooled) else None
    entry = bag = 0
    for flat in flats:
        feature = flat.feature
        own = slice(entry, entry + len(flat.values))
        own_bags = slice(bag, bag + math.prod(flat.shape))
        entry, bag = own.stop, own_bags.stop
        rows[own] = flat.values
        rows[own] += stack.first_rows[feature.table.name]
        if flat.blank is not None:
            rows[own][flat.blank] = -1
        if lengths is None or flat.lengths is None:
            continue
        lengths[1:][own_bags] = flat.lengths
        if weights is not None and flat.weights is not None:
            weights[own] = flat.weights
        if scales is not None and feature.combiner != "sum":
            scales[own_bags] = bag_scales(feature.combiner, flat.lengths, flat.weights)
    rows[entry:] = -1
    if lengths is None:
        return Entries(rows)
    lengths[0] = 0
    return Entries(rows, np.cumsum(lengths, dtype=np.int32), weights, scales)


def bag_scales(combiner: str, lengths: NDArray[np.int64], weights: NDArray[Any] | None) -> Any:
    divisors = lengths.astype(np.float64)
    if weights is not None:
        terms = weights if combiner == "mean" else np.square(weights, dtype=np.float64)
        divisors = np.bincount(owners(lengths), terms, len(lengths)).astype(np.float64, copy=False)
    if combiner == "sqrtn":
        divisors = np.sqrt(divisors)
    return np.divide(1, divisors, out=np.zeros_like(divisors), where=divisors != 0)
