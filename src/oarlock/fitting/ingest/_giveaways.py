"""Finds columns that all but give the label away, as one that is filled in afterwards does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.fitting.ingest._effects import dense_ids
from oarlock.models.schema._schema import Schema

#: The share of the label's variance that makes a column suspect, given at least so many rows.
_EXPLAINED, _FEWEST_ROWS = 0.9, 50
#: An item's mean label counts half if it has this many other rows, so that rare ones add no noise.
_TRUSTED_ROWS = 20
_MOST_LISTS = 50_000


def giveaways(
    schema: Schema, fields: Sequence[Any], slot_weights: Sequence[Any], targets: Sequence[Any]
) -> list[str]:
    """The names of such columns, once each.

    Args:
        fields, slot_weights: As `Schema.fields` and `Schema.parts` give them.
        targets: The label, or for each of its commonest classes whether a row has it.
    """
    if len(targets[0]) < _FEWEST_ROWS:
        return []

    def explained(number: int, target: NDArray[Any]) -> float:
        if fields[number].ndim == 1:
            return _by_ids(fields[number], target)
        rows = slice(None, None, -(-len(target) // _MOST_LISTS))
        is_item = slot_weights[number - schema.singles][rows] != 0
        return _by_items(fields[number][rows], is_item, target[rows])

    names = [
        schema.column_of(number)
        for number in range(len(fields))
        if min(explained(number, target) for target in targets) > _EXPLAINED
    ]
    return list(dict.fromkeys(names))


def _by_ids(ids: NDArray[Any], target: NDArray[Any]) -> float:
    """The share of the target's variance that the other rows with a row's id account for."""
    ids, centred = dense_ids(ids), target - target.mean(dtype=np.float64)
    others = (np.bincount(ids, centred)[ids] - centred) / np.maximum(np.bincount(ids)[ids] - 1, 1)
    return float(1 - np.square(centred - others).sum() / max(np.square(centred).sum(), 1e-30))


def _by_items(ids: NDArray[Any], is_item: NDArray[np.bool_], target: NDArray[Any]) -> float:
    """The same for a row's most telling item, in whichever direction tells more."""
    centred = target - target.mean(dtype=np.float64)
    if not is_item.any() or not centred.any():
        return 0
    items, own = dense_ids(ids[is_item]), np.broadcast_to(centred[:, None], ids.shape)[is_item]
    others = np.zeros(ids.shape)
    others[is_item] = (np.bincount(items, own)[items] - own) / (
        np.bincount(items)[items] - 1 + _TRUSTED_ROWS
    )
    extremes = [extreme for extreme in (others.max(1), others.min(1)) if np.ptp(extreme)]
    # Leaving a row out makes noise correlate negatively, which is no sign of anything.
    return max([0, *(np.corrcoef(extreme, centred)[0, 1] for extreme in extremes)]) ** 2
