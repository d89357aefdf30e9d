"""Checks one feature's raw ids on the host, and brings all of their forms into one."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import starts_of
from oarlock._base.id_checks import Bags, checked_bags, integers, invalid_ids
from oarlock._compat import is_traced
from oarlock.embedding._specs import MAX_IDS, Feature


class Flat(NamedTuple):
    """One feature's checked ids."""

    name: str
    feature: Feature
    #: Of the vectors, without `dim`.
    shape: tuple[int, ...]
    values: NDArray[Any]
    #: Where `values` hold nothing to look up, or None.
    blank: NDArray[np.bool_] | None = None
    #: None when every bag is one id.
    lengths: NDArray[np.int64] | None = None
    weights: NDArray[np.float32] | None = None
    sequence_lengths: NDArray[np.int32] | None = None
    invalid: int = 0
    truncated: int = 0


def flatten(name: str, feature: Feature, raw: Any) -> Flat:
    what = f"Feature {name!r}"
    if is_traced(raw.values if isinstance(raw, Bags) else raw):
        raise TypeError(f"{what}: prepare runs on the host. Call it before the jitted step.")
    bags = checked_bags(what, raw) if isinstance(raw, Bags) else None
    ids = integers(f"{what}: ids", raw) if bags is None else bags.values
    values, table = ids.ravel(), feature.table
    blank = invalid_ids(what, values, f"table {table.name!r}", table.rows, feature.on_invalid)
    flat = Flat(name, feature, ids.shape, values)
    if blank is not None:
        flat = flat._replace(
            values=np.where(blank, 0, values), blank=blank, invalid=int(blank.sum())
        )
    if bags is None:
        return _dense(what, feature, flat)

    shape, length = bags.lengths.shape, feature.max_sequence_length
    if feature.output_shape is not None:
        shape, size = feature.output_shape, math.prod(feature.output_shape)
        if not bags.lengths.size or size % bags.lengths.size:
            raise ValueError(
                f"{what}: output_shape {shape} holds {size} vectors, which is no multiple of the "
                f"{bags.lengths.size} bags."
            )
        length = size // bags.lengths.size if size > bags.lengths.size else 0
    elif length:
        shape = (*shape, length)
    if length:
        return _sequence(what, bags, length, flat._replace(shape=shape))
    if feature.max_ids_per_batch is not None and len(values) > feature.max_ids_per_batch:
        raise ValueError(
            f"{what}: the batch has {len(values)} ids, over max_ids_per_batch="
            f"{feature.max_ids_per_batch}. Raise that limit or use a smaller batch."
        )
    return flat._replace(shape=shape, lengths=bags.lengths.ravel(), weights=bags.weights)


def _dense(what: str, feature: Feature, flat: Flat) -> Flat:
    if feature.max_sequence_length:
        raise ValueError(
            f"{what} has a max_sequence_length, so it takes Bags(values, lengths), not an array."
        )
    if feature.output_shape is None:
        return flat
    if math.prod(feature.output_shape) != len(flat.values):
        raise ValueError(
            f"{what}: ids of shape {flat.shape} do not fill output_shape {feature.output_shape}."
        )
    return flat._replace(shape=feature.output_shape)


def _sequence(what: str, bags: Bags, length: int, flat: Flat) -> Flat:
    """One single-id bag for each position, blank after the end of its sequence."""
    if bags.weights is not None:
        raise ValueError(f"{what} is a sequence, and a sequence takes no weights.")
    lengths = bags.lengths.ravel()
    check_size(what, len(lengths) * length)
    used = np.arange(length) < lengths[:, None]
    source = (starts_of(lengths)[:, None] + np.arange(length))[used]
    values, blank = np.zeros(used.shape, np.int32), ~used
    values[used] = flat.values[source]
    if flat.blank is not None:
        blank[used] = flat.blank[source]
    return flat._replace(
        values=values.ravel(),
        blank=blank.ravel(),
        sequence_lengths=np.minimum(bags.lengths, length).astype(np.int32),
        truncated=len(flat.values) - len(source),
    )


def check_size(what: str, size: int) -> None:
    if size > MAX_IDS:
        raise ValueError(f"{what}: {size:,} ids in one batch, over the limit of {MAX_IDS:,}.")
