"""Features as an export describes them, and their lookups in NumPy."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import starts_of
from oarlock.embedding._specs import Feature
from oarlock.embedding.prepare._flatten import flatten
from oarlock.embedding.prepare._packing import bag_scales
from oarlock.storage.exports import Rows


def describe(feature: Feature) -> dict[str, Any]:
    levels = feature.table.quantization
    return {
        "table": feature.table.name,
        "quantization": levels and vars(levels),
        "combiner": feature.combiner,
        "max_sequence_length": int(feature.max_sequence_length),
        "on_invalid": feature.on_invalid,
    }


def dense_inputs(
    batch: Mapping[str, Any], features: Mapping[str, Feature], tables: Mapping[str, Rows]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The vectors and the sequence lengths of `features`, whose ids are in `batch` by name."""
    vectors, lengths = {}, {}
    for name, feature in features.items():
        flat = flatten(name, feature, batch[name])
        rows = tables[feature.table.name].take(flat.values.astype(np.intp))
        if q := feature.table.quantization:
            step = np.float32((q.upper - q.lower) / (q.num_buckets - 1))
            rows = (
                np.floor((np.clip(rows, q.lower, q.upper) - q.lower) / step + 0.5) * step + q.lower
            )
        if flat.blank is not None:
            rows[flat.blank] = 0
        if flat.lengths is not None:
            rows = _pooled(rows, flat.lengths, flat.weights, feature.combiner)
        vectors[name] = rows.reshape(*flat.shape, feature.table.dim)
        if flat.sequence_lengths is not None:
            lengths[name] = flat.sequence_lengths
    return vectors, lengths


def _pooled(rows: NDArray[Any], lengths: NDArray[Any], weights: Any, combiner: str) -> NDArray[Any]:
    sums = np.zeros((math.prod(lengths.shape), rows.shape[1]), np.float32)
    terms = rows if weights is None else rows * weights[:, None]
    sums[lengths > 0] = np.add.reduceat(terms, starts_of(lengths)[lengths > 0])
    if combiner != "sum":
        sums *= bag_scales(combiner, lengths, weights)[:, None]
    return sums
