"""Completes a schema with what the labels show: the features' priors, crosses, trees and leaks."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.data.cells import Chunk, Floats, Integers, Mask, evenly_spaced, select_rows
from oarlock.fitting.ingest import _boosting, _rare_pairs
from oarlock.fitting.ingest._cross_search import find_crosses
from oarlock.fitting.ingest._drift import Drift
from oarlock.fitting.ingest._effects import RandomEffects
from oarlock.fitting.ingest._leaks import find_leaks
from oarlock.models.heads import Head
from oarlock.models.schema import (
    AnyCross,
    CategoricalFeature,
    CountedCross,
    Cross,
    Factor,
    NumericFeature,
    Schema,
    Split,
    Tree,
)

#: The effects of list features are not measured, and are taken to be this large.
_PRIOR_STD_OF_LISTS = 0.3
#: No feature is quite shut off.
_MIN_PRIOR_STD = 0.02
#: A numeric feature is crossed by its pieces, and also by runs of this many.
_COARSE = 4
#: Only the search for crosses gains from more rows than this.
_ENOUGH_ROWS_FOR_PRIORS = 2**16


class Analysis(NamedTuple):
    """What the labels show. It survives a trip through JSON, so one process can find it for all."""

    #: As `Schema.prior_stds`.
    prior_stds: list[float]
    #: The factors of each cross.
    crosses: list[list[Factor]]
    #: Those of each cross that gives a count. They follow the others among the priors.
    counted_crosses: list[list[Factor]]
    #: The splits of each tree. Their priors come last.
    trees: list[list[Split]]
    #: The columns that all but give the label away.
    leaks: list[str]


def analyse(
    schema: Schema,
    sample: Chunk,
    weights: Floats,
    with_crosses: bool,
    periods: Integers | None = None,
    drift: Drift | None = None,
    with_rare_pairs: bool = False,
) -> Analysis:
    """Measures how the features of a schema go with its label.

    Args:
        schema: Its crosses and priors, if it has any, are not looked at.
        sample: Rows that no model is validated on, since their labels are fitted here.
        weights: The weights of those rows.
        with_crosses: Whether to search for crosses and trees.
        periods: If the model is for later rows, a small number for each row's stretch of time.
        drift: What is new in later rows. Features whose values will not return are not crossed.
        with_rare_pairs: Whether to try all pairs of ids, with their counts.
    """
    if not with_crosses:
        kept = evenly_spaced(len(weights), _ENOUGH_ROWS_FOR_PRIORS)
        sample = select_rows(sample, kept)
        weights = weights[kept]
        periods = None if periods is None else periods[kept]
    values = schema.encode_features(sample)
    levels = schema.discretize(values.ids, values.positions)
    factors = {}
    splittable = []
    if with_crosses:
        drift = drift or Drift()
        transient = drift.transient_features(schema)
        crossable = [x for x in _crossable_factors(schema) if x.feature not in transient]
        factors = {factor: levels[factor.feature] // factor.coarseness for factor in crossable}
        # A tree has no leaf for a new value, so it keeps to features whose values all return.
        changing = transient | drift.hidden_features(schema)
        splittable = [n for n, x in enumerate(levels) if x.ndim == 1 and n not in changing]
    rows = _Rows(levels, values.item_weights, factors, splittable, weights, periods)
    labels = schema.head.encode_rows(sample).reshape(len(weights), -1)
    findings = []
    for head, own in zip(schema.head.parts, labels.T, strict=True):
        has_label = ~np.isnan(own)
        if has_label.any():
            chosen = rows if has_label.all() else rows.where(has_label)
            findings.append(_analyse_label(schema, head, own[has_label], chosen, with_rare_pairs))

    # A feature or a cross is as free as the label that it matters most to needs it to be.
    crosses = _largest(found.crosses for found in findings)
    counted = _largest(found.counted_crosses for found in findings)
    of_features = np.max([found.feature_stds for found in findings], axis=0)
    trees = [tree for found in findings for tree in found.trees]
    stds = [*of_features, *crosses.values(), *counted.values(), *(x.prior_std for x in trees)]
    leaks = list(dict.fromkeys(column for found in findings for column in found.leaks))
    return Analysis(
        prior_stds=np.maximum(stds, _MIN_PRIOR_STD).round(3).tolist(),
        crosses=list(map(list, crosses)),
        counted_crosses=list(map(list, counted)),
        trees=[tree.splits for tree in trees],
        leaks=leaks,
    )


class _Rows(NamedTuple):
    """The rows that labels are fitted in."""

    levels: list[Integers]
    item_weights: list[Floats]
    #: What may be crossed, with each row's level.
    factors: dict[Factor, Integers]
    #: The numbers of the features that trees may split on.
    splittable: list[int]
    weights: Floats
    periods: Integers | None

    def where(self, is_chosen: Mask) -> "_Rows":
        return _Rows(
            [levels[is_chosen] for levels in self.levels],
            [weights[is_chosen] for weights in self.item_weights],
            {factor: levels[is_chosen] for factor, levels in self.factors.items()},
            self.splittable,
            self.weights[is_chosen],
            None if self.periods is None else self.periods[is_chosen],
        )


class _Findings(NamedTuple):
    """What one label shows. Each cross is given by its factors, with its prior."""

    feature_stds: Floats
    crosses: dict[tuple[Factor, ...], float]
    counted_crosses: dict[tuple[Factor, ...], float]
    trees: list[_boosting.FoundTree]
    leaks: list[str]


def _analyse_label(
    schema: Schema, head: Head, labels: Floats, rows: _Rows, with_rare_pairs: bool
) -> _Findings:
    levels = rows.levels
    targets = head.screening_targets(labels, rows.weights)
    measured = [number for number, feature_levels in enumerate(levels) if feature_levels.ndim == 1]
    fits = [RandomEffects(x, head.is_classification, rows.weights, rows.periods) for x in targets]
    for fit in fits:
        fit.fit(levels[number] for number in measured)
    names = [schema.name_of(number) for number in range(len(levels))]
    found = find_crosses(fits[0], rows.factors, names)

    # A feature is as free as the target that it matters most to needs it to be.
    stds_by_target = [fit.standard_deviations() for fit in fits]
    of_features = np.full(len(levels), _PRIOR_STD_OF_LISTS)
    of_features[measured] = np.max([stds[: len(measured)] for stds in stds_by_target], axis=0)
    crosses = dict(zip(map(tuple, found), stds_by_target[0][len(measured) :], strict=True))

    pairs = []
    if with_rare_pairs and len(labels) <= _rare_pairs.MAX_ROWS:
        ids = {key: x for key, x in rows.factors.items() if key.feature < schema.num_single}
        pairs = _rare_pairs.find_rare_pairs(fits[0], ids)
    if pairs:
        of_features = np.minimum(of_features, _rare_pairs.MAX_FEATURE_STD)
    for pair in pairs:
        crosses.setdefault(pair, _rare_pairs.PAIR_STD)
    counted = dict.fromkeys(pairs, _rare_pairs.COUNT_STD)

    trees = []
    # The fits lack the rare pairs, so trees would get credit for what those explain.
    if rows.splittable and not pairs and len(labels) <= _boosting.MAX_ROWS:
        numeric = {n: levels[n] for n in rows.splittable if n >= len(schema.categorical)}
        categorical = {n: levels[n] for n in rows.splittable if n not in numeric}
        max_trees = _boosting.MAX_TREES // len(schema.head.parts)
        trees = _boosting.find_trees(fits, numeric, categorical, rows.periods, max_trees)
    leaks = find_leaks(schema, levels, rows.item_weights, targets)
    return _Findings(of_features, crosses, counted, trees, leaks)


def _largest(
    by_label: Iterable[Mapping[tuple[Factor, ...], float]],
) -> dict[tuple[Factor, ...], float]:
    merged: dict[tuple[Factor, ...], float] = {}
    for stds in by_label:
        for factors, std in stds.items():
            merged[factors] = max(std, merged.get(factors, 0))
    return merged


def apply_analysis(schema: Schema, sample: Chunk, analysis: Analysis) -> Schema:
    """Returns the schema with its priors, and with crosses that know the sample's combinations."""
    crosses: list[AnyCross] = []
    if analysis.crosses:
        values = schema.encode_features(sample)
        levels = schema.discretize(values.ids, values.positions)
        cross_stds = analysis.prior_stds[len(levels) :][: len(analysis.crosses)]
        for factors, prior_std in zip(analysis.crosses, cross_stds, strict=True):
            crosses.append(Cross.fit([Factor(*factor) for factor in factors], levels, prior_std))
        for factors in analysis.counted_crosses:
            crosses.append(CountedCross.fit([Factor(*factor) for factor in factors], levels))
    crosses += [Tree([Split(*split) for split in splits]) for splits in analysis.trees]
    return dataclasses.replace(schema, crosses=crosses, prior_stds=analysis.prior_stds)


def _crossable_factors(schema: Schema) -> Sequence[Factor]:
    pieces = schema.model_constants.pieces
    factors = [Factor(number, 1) for number in range(schema.num_single)]
    # Where a column is also a small category, its pieces would say nothing new.
    small_categories = {
        feature.column
        for feature in schema.categorical
        if isinstance(feature, CategoricalFeature) and feature.num_ids <= 2 * pieces
    }
    for number, feature in enumerate(schema.numeric, len(schema.categorical)):
        if isinstance(feature, NumericFeature):
            is_small_category = feature.column in small_categories
            if not is_small_category or len(feature.knots) > pieces // _COARSE:
                factors.append(Factor(number, _COARSE))
            if not is_small_category:
                factors.append(Factor(number, 1))
    return factors
