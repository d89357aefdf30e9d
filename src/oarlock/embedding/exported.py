"""Features as an export describes them, and their lookup in NumPy.

An exported model keeps its tables outside its compiled program, so that they can be mapped from
disk. These lookups run on the host, and give what `Embedding.lookup` would.
"""

from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
from numpy.typing import NDArray

from oarlock._base.bags import Bags, starts_of
from oarlock._base.types import JsonObject
from oarlock.embedding._specs import Feature
from oarlock.embedding._stack import quantization_levels
from oarlock.embedding.kernels import Levels
from oarlock.embedding.prepare import FeatureIds, bag_scales, check_feature_ids
from oarlock.storage.exports import Rows


def describe(feature: Feature) -> JsonObject:
    """Returns what an export stores of a feature. The keys are part of the export format."""
    quantization = feature.table.quantization
    return {
        "table": feature.table.name,
        "quantization": None if quantization is None else vars(quantization),
        "combiner": feature.combiner,
        "max_sequence_length": int(feature.max_sequence_length),
        "on_invalid": feature.on_invalid,
    }


def dense_inputs(
    batch: Mapping[str, npt.ArrayLike | Bags],
    features: Mapping[str, Feature],
    tables: Mapping[str, Rows],
) -> tuple[dict[str, NDArray[np.float32]], dict[str, NDArray[np.int32]]]:
    """Looks features up in an export's tables.

    Args:
        batch: By feature name, the ids. They get the checks of `Embedding.prepare`.
        features: The features to look up, by name.
        tables: By table name, the stored rows.

    Returns:
        By feature name, the vectors of every feature, and the lengths of those that are sequences.
    """
    vectors = {}
    sequence_lengths = {}
    for name, feature in features.items():
        ids = check_feature_ids(name, feature, batch[name])
        vectors[name] = _look_up(ids, tables[feature.table.name])
        if ids.sequence_lengths is not None:
            sequence_lengths[name] = ids.sequence_lengths
    return vectors, sequence_lengths


def _look_up(ids: FeatureIds, stored: Rows) -> NDArray[np.float32]:
    table = ids.feature.table
    rows = stored.take(ids.values.astype(np.intp))
    levels = quantization_levels(table)
    if levels is not None:
        rows = _quantize(rows, levels)
    if ids.is_skipped is not None:
        rows[ids.is_skipped] = 0
    if ids.lengths is not None:
        rows = _pool(rows, ids.lengths, ids.weights, ids.feature.combiner)
    return rows.reshape(*ids.shape, table.dim)


def _quantize(rows: NDArray[np.float32], levels: Levels) -> NDArray[np.float32]:
    """Rounds each value to the nearest level. Halves go up."""
    spacing = np.float32(levels.spacing)
    level = np.floor((np.clip(rows, levels.lower, levels.upper) - levels.lower) / spacing + 0.5)
    return level * spacing + levels.lower


def _pool(
    rows: NDArray[np.float32],
    lengths: NDArray[np.int64],
    weights: NDArray[np.float32] | None,
    combiner: str,
) -> NDArray[np.float32]:
    pooled = np.zeros((len(lengths), rows.shape[1]), np.float32)
    terms = rows if weights is None else rows * weights[:, None]
    # `reduceat` would give an empty bag the next bag's first row.
    has_ids = lengths > 0
    pooled[has_ids] = np.add.reduceat(terms, starts_of(lengths)[has_ids])
    if combiner != "sum":
        pooled *= bag_scales(combiner, lengths, weights)[:, None]
    return pooled
