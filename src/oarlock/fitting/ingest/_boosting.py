"""Grows gradient-boosted trees on what the features and the crosses leave unexplained.

A cross gives each combination of whole levels its own effect, which takes many rows. A rule such as
"over 4 calls, and under 160 minutes" needs few, and trees find such rules. Only their splits are
kept. Each leaf becomes a table row, whose weight the model learns with all its others.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.data.cells import Floats, Integers
from oarlock.fitting.ingest._effects import DenseIds, RandomEffects, is_significant
from oarlock.models.schema import MAX_SPLIT_LEVELS, Split

#: With more rows than this, the crosses and the network find the rules, and trees only cost time.
MAX_ROWS = 100_000
MAX_TREES = 64
_DEPTH = 5
_LEARNING_RATE = 0.25
#: A leaf's value is shrunk as if it had this much more curvature, which 10 rows have at even odds.
_LEAF_PENALTY = 2.5
#: Growing stops after this many trees without a gain on the held-out rows.
_PATIENCE = 8
#: One row in this many is held out, or one period.
_HELD_OUT_ONE_IN = 5
#: Only so many features are split on: those that tell most alone.
_MAX_FEATURES = 32
#: Boosting takes small steps, so leaves that are fitted together may do better with more freedom.
#: These factors on the sizes of the steps are tried as their priors.
_PRIOR_FACTORS = 1, 2, 4
_SWEEPS = 4


class FoundTree(NamedTuple):
    splits: list[Split]
    #: The size of its leaves' effects, as in `Schema.prior_stds`.
    prior_std: float


class _Candidate(NamedTuple):
    """A feature to split on, with its levels in the order in which a split may cut them."""

    feature: int
    levels: Integers
    #: For each row, the position of its level in `levels`.
    ranks: DenseIds
    is_numeric: bool

    def split(self, cut: int) -> Split:
        """Returns the condition that parts the first `cut` levels from the others.

        A level that no row here has must still go somewhere. A number goes where its size puts it,
        and a new category goes with most of the rows.
        """
        if self.is_numeric:
            return Split(self.feature, list(range(self.levels[cut - 1] + 1)))
        is_minority_first = np.mean(self.ranks < cut) < 0.5
        minority = self.levels[:cut] if is_minority_first else self.levels[cut:]
        return Split(self.feature, sorted(minority.tolist()))


class _Grown(NamedTuple):
    tree: FoundTree
    #: The leaf of each row.
    leaves: DenseIds


def find_trees(
    fits: Sequence[RandomEffects],
    numeric: Mapping[int, Integers],
    categorical: Mapping[int, Integers],
    periods: Integers | None,
    max_trees: int,
) -> list[FoundTree]:
    """Returns trees if they gain on held-out rows, and otherwise none.

    Args:
        fits: One for each target, fitted with all features and crosses. They share the trees.
        numeric: By feature number, each row's level of the numeric features that may be split on.
        categorical: The same for categorical features. Those with many ids are passed over.
        periods: If the rows are dated, each one's stretch of time. Whole periods are then held out.
        max_trees: The most to return.
    """
    rows = len(fits[0].slopes)
    groups = np.random.default_rng(0).permutation(rows) if periods is None else periods
    is_held_out = groups % _HELD_OUT_ONE_IN == 0
    if is_held_out.all() or not is_held_out.any():
        return []
    if not all(fit.curvatures[~is_held_out].any() for fit in fits):
        return []
    candidates = _candidates(fits[0].without_features(~is_held_out), numeric, categorical)
    if not candidates:
        return []

    def refitted(trees: Sequence[_Grown], prior_factor: float = 1) -> list[RandomEffects]:
        parts = [fit.without_features(~is_held_out) for fit in fits]
        for part, fit in zip(parts, fits, strict=True):
            unit = fit.unit_variance * prior_factor**2
            terms = [(grown.leaves, unit * grown.tree.prior_std**2) for grown in trees]
            part.fit_with_variances(fit.terms() + terms, _SWEEPS)
        return parts

    def held_out_losses(parts: Sequence[RandomEffects]) -> Floats:
        losses = [part.losses(like=fit) for part, fit in zip(parts, fits, strict=True)]
        return np.sum(losses, axis=0)[is_held_out]

    boosted = refitted([])
    without_trees = held_out_losses(boosted)
    trees: list[_Grown] = []
    totals = [without_trees.sum()]
    for grown in itertools.islice(_boost(boosted, candidates), max_trees):
        trees.append(grown)
        totals.append(held_out_losses(boosted).sum())
        if len(trees) >= np.argmin(totals) + _PATIENCE:
            break
    trees = trees[: np.argmin(totals)]
    if not trees:
        return []

    gains = {x: without_trees - held_out_losses(refitted(trees, x)) for x in _PRIOR_FACTORS}
    factor = max(gains, key=lambda x: gains[x].sum())
    if not is_significant(gains[factor]):
        return []
    return [FoundTree(tree.splits, factor * tree.prior_std) for tree, _ in trees]


def _candidates(
    alone: RandomEffects, numeric: Mapping[int, Integers], categorical: Mapping[int, Integers]
) -> list[_Candidate]:
    """A number's levels are in their own order, and a category's in that of their effects."""
    candidates = []
    for feature, row_levels in {**numeric, **categorical}.items():
        if row_levels.max() >= MAX_SPLIT_LEVELS:
            continue
        levels, ranks = np.unique(row_levels, return_inverse=True)
        if feature in categorical:
            order = np.argsort(_leaf_values(alone, ranks), kind="stable")
            levels, ranks = levels[order], np.argsort(order)[ranks]
        if len(levels) > 1:
            candidates.append(_Candidate(feature, levels, ranks, feature in numeric))
    candidates.sort(key=lambda candidate: -alone.gain(candidate.ranks))
    return candidates[:_MAX_FEATURES]


def _boost(fits: Sequence[RandomEffects], candidates: Sequence[_Candidate]) -> Iterator[_Grown]:
    """Yields one tree after another, and adds each one's step to the predictions of `fits`."""
    while True:
        leaves = np.zeros(len(candidates[0].ranks), np.intp)
        splits = []
        for depth in range(_DEPTH):
            scores = [_split_scores(fits, leaves, 2**depth, x) for x in candidates]
            best = int(np.argmax([x.max() for x in scores]))
            cut = int(scores[best].argmax()) + 1
            leaves[candidates[best].ranks >= cut] += 2**depth
            splits.append(candidates[best].split(cut))
        variances = []
        for fit in fits:
            curvatures = np.bincount(leaves, fit.curvatures)
            step = fit.take_step(leaves, _LEARNING_RATE * _leaf_values(fit, leaves))
            variances.append(np.average(np.square(step), weights=curvatures) / fit.unit_variance)
        yield _Grown(FoundTree(splits, float(np.sqrt(max(variances)))), leaves)


def _split_scores(
    fits: Sequence[RandomEffects], leaves: DenseIds, num_leaves: int, candidate: _Candidate
) -> Floats:
    """Scores each cut between two of a feature's levels, if it were made in every leaf."""
    num_levels = len(candidate.levels)
    cells = leaves * num_levels + candidate.ranks
    scores = np.zeros(num_levels - 1)
    for fit in fits:
        slopes, curvatures = (
            np.bincount(cells, x, num_leaves * num_levels).reshape(num_leaves, -1).cumsum(1)
            for x in (fit.slopes, fit.curvatures)
        )
        penalty = _LEAF_PENALTY / fit.unit_variance
        below = np.square(slopes) / (curvatures + penalty)
        above = np.square(slopes[:, -1:] - slopes) / (curvatures[:, -1:] - curvatures + penalty)
        scores += (below + above)[:, :-1].sum(0)
    return scores


def _leaf_values(fit: RandomEffects, leaves: DenseIds) -> Floats:
    """Returns the Newton step for each leaf."""
    penalty = _LEAF_PENALTY / fit.unit_variance
    return np.bincount(leaves, fit.slopes) / (np.bincount(leaves, fit.curvatures) + penalty)
