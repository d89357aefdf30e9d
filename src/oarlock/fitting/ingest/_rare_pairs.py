"""Tries all pairs of a table's id columns at once, and keeps them if held-out rows gain by it.

Where most combinations have a row or two, no single cross shows enough for the greedy search to
take it. Together they may still tell much, and so may how often each combination occurs.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from oarlock.data.cells import Floats, Integers
from oarlock.data.threads import in_parallel
from oarlock.fitting.ingest._effects import DenseIds, RandomEffects, dense_ids, is_significant
from oarlock.models.schema import Factor, count_ids

#: With more rows than this, the greedy search has enough to go by.
MAX_ROWS = 100_000
#: The standard deviation of the effects of a combination, and of the effects of its count.
PAIR_STD = 0.45
COUNT_STD = 0.25
#: The pairs take over some of a column's own effect, which is then held within this.
MAX_FEATURE_STD = 0.6
#: Only so many columns are paired, of those that have at least so many ids.
_MAX_COLUMNS = 9
_MIN_IDS = 30
#: A pair is tried if at least this share of the rows have a combination that another row has.
_MIN_REPEATED_SHARE = 0.1
_FOLDS = 3
_SWEEPS = 4


class _Pair(NamedTuple):
    factors: tuple[Factor, ...]
    ids: DenseIds
    #: For each row, how many other rows have its combination.
    others: Integers


def find_rare_pairs(fit: RandomEffects, ids: Mapping[Factor, Integers]) -> list[tuple[Factor, ...]]:
    """Returns the pairs to add both as crosses and as counts, which are all or none.

    Args:
        fit: Has been fitted with all features, and with the crosses that have been found.
        ids: The categorical features, with each row's level.
    """
    pairs = _candidates(fit, ids)
    if len(pairs) < 2:
        return []
    unit = fit.unit_variance
    terms = [(own, min(variance, unit * MAX_FEATURE_STD**2)) for own, variance in fit.terms()]
    terms += [(count_ids(pair.others).astype(np.intp), unit * COUNT_STD**2) for pair in pairs]
    terms += [(pair.ids, unit * PAIR_STD**2) for pair in pairs]
    folds = np.random.default_rng(0).integers(_FOLDS, size=len(pairs[0].ids))

    def held_out_gains(fold: int) -> Floats:
        losses = []
        for given in fit.terms(), terms:
            part = fit.without_features(is_fitted=folds != fold)
            part.fit_with_variances(given, _SWEEPS)
            losses.append(part.losses(like=fit)[folds == fold])
        return losses[0] - losses[1]

    gains = np.concatenate(in_parallel(held_out_gains, range(_FOLDS)))
    return [pair.factors for pair in pairs] if is_significant(gains) else []


def _candidates(fit: RandomEffects, levels: Mapping[Factor, Integers]) -> list[_Pair]:
    ids = {factor: dense_ids(values) for factor, values in levels.items()}
    sizes = {factor: np.count_nonzero(np.bincount(values)) for factor, values in ids.items()}
    alone = fit.without_features()
    many = [factor for factor in ids if sizes[factor] >= _MIN_IDS]
    chosen = sorted(many, key=lambda factor: -alone.gain(ids[factor]))[:_MAX_COLUMNS]
    pairs = []
    for first, second in itertools.combinations(sorted(chosen), 2):
        combined = dense_ids(ids[first] * (ids[second].max() + 1) + ids[second])
        counts = np.bincount(combined)
        others = counts[combined] - 1
        # Where one column follows from the other, the pair is that column again.
        is_new = np.count_nonzero(counts) > 1.05 * max(sizes[first], sizes[second])
        if is_new and np.mean(others > 0) >= _MIN_REPEATED_SHARE:
            pairs.append(_Pair((first, second), combined, others))
    return pairs
