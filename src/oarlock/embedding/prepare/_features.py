"""Checks one feature's ids on the host, and brings arrays, bags and sequences into one form."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from numpy.typing import NDArray

from oarlock._base.bags import Bags, starts_of
from oarlock._base.id_checks import checked_bags, integers, invalid_ids
from oarlock._base.types import HostArray
from oarlock._compat import is_traced
from oarlock.embedding._specs import MAX_IDS, Feature


class FeatureIds(NamedTuple):
    """One feature's checked ids, as a list of bags that each give one vector.

    An id of an array, and a position of a sequence, is a bag of one.
    """

    name: str
    feature: Feature
    #: The shape of the vectors, without `dim`.
    shape: tuple[int, ...]
    #: The ids of all bags in a row, in any integer type. Each is a row of the table.
    values: HostArray
    #: Which of `values` only stand in for an invalid id or a sequence's padding. None means none.
    is_skipped: NDArray[np.bool_] | None = None
    #: The number of ids in each bag. None means one each.
    lengths: NDArray[np.int64] | None = None
    #: A weight for each of `values`. None means 1.
    weights: NDArray[np.float32] | None = None
    #: For a sequence feature, how many positions of each sequence hold an id.
    sequence_lengths: NDArray[np.int32] | None = None
    invalid_count: int = 0
    truncated_count: int = 0


def check_feature_ids(name: str, feature: Feature, given: npt.ArrayLike | Bags) -> FeatureIds:
    """Checks the ids that a user gave for a feature, in their own integer type.

    Raises:
        TypeError: If they are traced, or are not integers.
        ValueError: If they break a limit of the feature or its table, or bags are malformed.
    """
    what = f"Feature {name!r}"
    if is_traced(given.values if isinstance(given, Bags) else given):
        raise TypeError(f"{what}: prepare runs on the host. Call it before the jitted step.")
    if isinstance(given, Bags):
        bags = checked_bags(what, given)
        return _from_bags(what, _checked_against_table(what, name, feature, bags.values), bags)
    array = integers(f"{what}: ids", given)
    return _from_array(what, _checked_against_table(what, name, feature, array))


def check_size(what: str, size: int) -> None:
    """Refuses more ids in a batch than the kernels can number."""
    if size > MAX_IDS:
        raise ValueError(f"{what}: {size:,} ids in one batch, over the limit of {MAX_IDS:,}.")


def _checked_against_table(what: str, name: str, feature: Feature, array: HostArray) -> FeatureIds:
    """Makes a bag of each id, and refuses or skips those that lie outside the table."""
    table = feature.table
    values = array.ravel()
    is_invalid = invalid_ids(what, values, f"table {table.name!r}", table.rows, feature.on_invalid)
    if is_invalid is None:
        return FeatureIds(name, feature, array.shape, values)
    return FeatureIds(
        name,
        feature,
        array.shape,
        values=np.where(is_invalid, 0, values),
        is_skipped=is_invalid,
        invalid_count=int(is_invalid.sum()),
    )


def _from_array(what: str, ids: FeatureIds) -> FeatureIds:
    if ids.feature.max_sequence_length:
        raise ValueError(
            f"{what} has a max_sequence_length, so it takes Bags(values, lengths), not an array."
        )
    output_shape = ids.feature.output_shape
    if output_shape is None:
        return ids
    if math.prod(output_shape) != len(ids.values):
        raise ValueError(
            f"{what}: ids of shape {ids.shape} do not fill output_shape {output_shape}."
        )
    return ids._replace(shape=output_shape)


def _from_bags(what: str, ids: FeatureIds, bags: Bags) -> FeatureIds:
    shape, sequence_length = _vector_shape(what, ids.feature, bags.lengths.shape)
    if sequence_length:
        return _as_sequences(what, ids._replace(shape=shape), bags, sequence_length)
    limit = ids.feature.max_ids_per_batch
    if limit is not None and len(ids.values) > limit:
        raise ValueError(
            f"{what}: the batch has {len(ids.values)} ids, over max_ids_per_batch={limit}. "
            "Raise that limit or use a smaller batch."
        )
    return ids._replace(shape=shape, lengths=bags.lengths.ravel(), weights=bags.weights)


def _vector_shape(
    what: str, feature: Feature, bags_shape: tuple[int, ...]
) -> tuple[tuple[int, ...], int]:
    """Returns the shape of the bags' vectors, and the length of a sequence or 0 if they pool."""
    if feature.output_shape is None:
        if feature.max_sequence_length:
            return (*bags_shape, feature.max_sequence_length), feature.max_sequence_length
        return bags_shape, 0
    vectors = math.prod(feature.output_shape)
    bags = math.prod(bags_shape)
    if not bags or vectors % bags:
        raise ValueError(
            f"{what}: output_shape {feature.output_shape} holds {vectors} vectors, which is no "
            f"multiple of the {bags} bags."
        )
    return feature.output_shape, vectors // bags if vectors > bags else 0


def _as_sequences(what: str, ids: FeatureIds, bags: Bags, length: int) -> FeatureIds:
    """Cuts or pads each bag to `length` positions, and makes a bag of one id of each position."""
    if bags.weights is not None:
        raise ValueError(f"{what} is a sequence, and a sequence takes no weights.")
    lengths = bags.lengths.ravel()
    check_size(what, len(lengths) * length)
    has_id = np.arange(length) < lengths[:, None]
    kept = (starts_of(lengths)[:, None] + np.arange(length))[has_id]
    values = np.zeros(has_id.shape, np.int32)
    values[has_id] = ids.values[kept]
    is_skipped = ~has_id
    if ids.is_skipped is not None:
        is_skipped[has_id] = ids.is_skipped[kept]
    return ids._replace(
        values=values.ravel(),
        is_skipped=is_skipped.ravel(),
        sequence_lengths=np.minimum(bags.lengths, length).astype(np.int32),
        truncated_count=len(ids.values) - len(kept),
    )
