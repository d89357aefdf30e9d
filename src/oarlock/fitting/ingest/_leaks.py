"""Finds columns that all but give the label away, as one that is filled in afterwards does."""

from collections.abc import Sequence

import numpy as np

from oarlock.data.cells import Floats, Integers, Mask, evenly_spaced
from oarlock.fitting.ingest._effects import dense_ids
from oarlock.models.schema import Schema

#: A column is suspect if it explains more than this share of the label's variance.
_SUSPECT_SHARE = 0.9
#: Fewer rows than this tell nothing.
_MIN_ROWS = 50
#: An item's mean label counts half if it has this many other rows, so that rare ones add no noise.
_TRUSTED_ROWS = 20
#: List features are judged by this many rows at most.
_MAX_LISTS = 50_000


def find_leaks(
    schema: Schema,
    levels: Sequence[Integers],
    item_weights: Sequence[Floats],
    targets: Sequence[Floats | Mask],
) -> list[str]:
    """Returns the names of the columns that explain nearly all of every target.

    Args:
        schema: The features.
        levels: Each feature's levels in some rows, from `Schema.discretize`.
        item_weights: For each list feature, its weights in those rows.
        targets: The head's `screening_targets` for those rows.
    """
    rows = len(targets[0])
    if rows < _MIN_ROWS:
        return []

    def explained_share(number: int, target: Floats | Mask) -> float:
        if levels[number].ndim == 1:
            return _explained_by_ids(levels[number], target)
        thinned = evenly_spaced(rows, _MAX_LISTS)
        is_item = item_weights[number - schema.num_single][thinned] != 0
        return _explained_by_items(levels[number][thinned], is_item, target[thinned])

    columns = [
        schema.column_of(number)
        for number in range(len(levels))
        if min(explained_share(number, target) for target in targets) > _SUSPECT_SHARE
    ]
    return list(dict.fromkeys(columns))


def _explained_by_ids(levels: Integers, target: Floats | Mask) -> float:
    """Returns the share of the target's variance that the other rows with a row's id explain."""
    ids = dense_ids(levels)
    centred = target - target.mean(dtype=np.float64)
    other_rows = np.maximum(np.bincount(ids)[ids] - 1, 1)
    mean_of_others = (np.bincount(ids, centred)[ids] - centred) / other_rows
    unexplained = np.square(centred - mean_of_others).sum()
    return float(1 - unexplained / max(np.square(centred).sum(), 1e-30))


def _explained_by_items(ids: Integers, is_item: Mask, target: Floats | Mask) -> float:
    """Does the same with each row's most telling item, in whichever direction tells more."""
    centred = target - target.mean(dtype=np.float64)
    if not is_item.any() or not centred.any():
        return 0
    items = dense_ids(ids[is_item])
    item_targets = np.broadcast_to(centred[:, None], ids.shape)[is_item]
    sum_of_others = np.bincount(items, item_targets)[items] - item_targets
    mean_of_others = np.zeros(ids.shape)
    mean_of_others[is_item] = sum_of_others / (np.bincount(items)[items] - 1 + _TRUSTED_ROWS)
    extremes = mean_of_others.max(1), mean_of_others.min(1)
    correlations = [np.corrcoef(extreme, centred)[0, 1] for extreme in extremes if np.ptp(extreme)]
    # Leaving a row out makes noise correlate negatively, which is no sign of anything.
    return max([0, *correlations]) ** 2
