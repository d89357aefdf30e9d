"""Checks one feature's ids on the host, and brings arrays, bags and sequences into one form."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
from numpy.typing import NDArray

from oarlock._base.bags import Bags, starts_of
from oarlock._base.checks import check_divides
from oarlock._base.id_checks import checked_bags, integers, integers_or_text, invalid_ids
from oarlock._base.keys import Kind, key_bits, kind_of
from oarlock._base.types import HostArray
from oarlock.embedding._specs import MAX_IDS, Feature

#: What a user gives for one feature.
GivenIds: TypeAlias = npt.ArrayLike | Bags


class FeatureIds(NamedTuple):
    """One feature's checked ids, as a list of bags that each give one vector.

    An id of an array, and a position of a sequence, is a bag of one.
    """

    name: str
    feature: Feature
    #: The shape of the vectors, without `dim`.
    shape: tuple[int, ...]
    #: The ids of all bags in a row, in any integer type. Each is a row of the table or, if
    #: that has keys, the uint64 bits of a key.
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
    #: For keys, their kind, or None if there are none.
    kind: Kind | None = None
    #: For keys, how many of the first `values` count as seen. None means all.
    sightings: int | None = None


def check_feature_ids(name: str, feature: Feature, given: GivenIds) -> FeatureIds:
    """Checks the ids that a user gave for a feature, in their own integer type.

    Raises:
        TypeError: If they are not integers, or for a table with keys not all integers or all text.
        ValueError: If they break a limit of the feature or its table, or bags are malformed.
    """
    what = f"Feature {name!r}"
    has_keys = feature.table.keys is not None
    if isinstance(given, Bags):
        bags = checked_bags(what, given, takes_text=has_keys)
        return _from_bags(what, _checked_against_table(what, name, feature, bags.values), bags)
    array = (integers_or_text if has_keys else integers)(f"{what}: ids", given)
    ids = _checked_against_table(what, name, feature, array)
    return ids._replace(shape=shape_of_array(what, feature, array.shape))


def with_real_rows(ids: FeatureIds, real_rows: int, rows: int) -> FeatureIds:
    """Has only the keys of the first of a batch's `rows` count as seen. The others pad it."""
    bags = math.prod(ids.shape) * real_rows // rows
    return ids._replace(sightings=bags if ids.lengths is None else int(ids.lengths[:bags].sum()))


def shape_of_array(what: str, feature: Feature, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of the vectors of an array of ids, without `dim`."""
    if feature.max_sequence_length:
        raise ValueError(
            f"{what} has a max_sequence_length, so it takes Bags(values, lengths), not an array."
        )
    output_shape = feature.output_shape
    if output_shape is None:
        return shape
    if math.prod(output_shape) != math.prod(shape):
        raise ValueError(f"{what}: ids of shape {shape} do not fill output_shape {output_shape}.")
    return output_shape


def shape_of_bags(
    what: str, feature: Feature, lengths_shape: tuple[int, ...], *, has_weights: bool
) -> tuple[tuple[int, ...], int]:
    """Returns the shape of the bags' vectors, and the length of a sequence or 0 if they pool."""
    bags = math.prod(lengths_shape)
    if feature.output_shape is None:
        length = feature.max_sequence_length
        shape = (*lengths_shape, length) if length else lengths_shape
    else:
        shape = feature.output_shape
        vectors = math.prod(shape)
        if not bags or vectors % bags:
            raise ValueError(
                f"{what}: output_shape {shape} holds {vectors} vectors, which is no multiple of "
                f"the {bags} bags."
            )
        length = vectors // bags if vectors > bags else 0
    if length and has_weights:
        raise ValueError(f"{what} is a sequence, and a sequence takes no weights.")
    check_size(what, bags * length)
    return shape, length


def share_shape(name: str, shape: tuple[int, ...], devices: int) -> tuple[int, ...]:
    """Returns the shape of one device's share of a feature's vectors, cut along the first axis."""
    batch = shape[0] if shape else 1
    check_divides(
        f"Feature {name!r}: a batch", batch, devices, ", padding with empty bags if need be"
    )
    return (batch // devices, *shape[1:])


def check_id_limit(what: str, feature: Feature, size: int) -> None:
    """Refuses pooled bags with more ids than the feature allows."""
    limit = feature.max_ids_per_batch
    if limit is not None and size > limit:
        raise ValueError(
            f"{what}: the batch has {size} ids, over max_ids_per_batch={limit}. "
            "Raise that limit or use a smaller batch."
        )


def check_size(what: str, size: int) -> None:
    """Refuses more ids in a batch than the kernels can number."""
    if size > MAX_IDS:
        raise ValueError(f"{what}: {size:,} ids in one batch, over the limit of {MAX_IDS:,}.")


def _checked_against_table(what: str, name: str, feature: Feature, array: HostArray) -> FeatureIds:
    """Makes a bag of each id, and refuses or skips those that lie outside the table."""
    table = feature.table
    values = array.ravel()
    if table.keys is not None:
        return FeatureIds(name, feature, array.shape, key_bits(what, values), kind=kind_of(values))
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


def _from_bags(what: str, ids: FeatureIds, bags: Bags) -> FeatureIds:
    has_weights = bags.weights is not None
    shape, length = shape_of_bags(what, ids.feature, bags.lengths.shape, has_weights=has_weights)
    if length:
        return _as_sequences(ids._replace(shape=shape), bags, length)
    check_id_limit(what, ids.feature, len(ids.values))
    return ids._replace(shape=shape, lengths=bags.lengths.ravel(), weights=bags.weights)


def _as_sequences(ids: FeatureIds, bags: Bags, length: int) -> FeatureIds:
    """Cuts or pads each bag to `length` positions, and makes a bag of one id of each position."""
    lengths = bags.lengths.ravel()
    has_id = np.arange(length) < lengths[:, None]
    dropped = np.maximum(lengths - length, 0) if ids.feature.keep == "last" else 0
    kept = ((starts_of(lengths) + dropped)[:, None] + np.arange(length))[has_id]
    values = np.zeros(has_id.shape, np.int32 if ids.feature.table.keys is None else np.uint64)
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
