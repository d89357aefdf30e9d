"""Completes a schema with what the labels show: the features' priors, the crosses, and leaks."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.data.cells import Chunk, Floats, Integers, evenly_spaced, select_rows
from oarlock.fitting.ingest import _rare_pairs
from oarlock.fitting.ingest._cross_search import find_crosses
from oarlock.fitting.ingest._effects import RandomEffects
from oarlock.fitting.ingest._leaks import find_leaks
from oarlock.models.schema import (
    CategoricalFeature,
    CountedCross,
    Cross,
    Factor,
    NumericFeature,
    Schema,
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
    #: Those of each cross that gives a count. They come last among the priors.
    counted_crosses: list[list[Factor]]
    #: The columns that all but give the label away.
    leaks: list[str]


def analyse(
    schema: Schema,
    sample: Chunk,
    weights: Floats,
    with_crosses: bool,
    periods: Integers | None = None,
    transient_features: Collection[int] = (),
    with_rare_pairs: bool = False,
) -> Analysis:
    """Measures how the features of a schema go with its label.

    Args:
        schema: Its crosses and priors, if it has any, are not looked at.
        sample: Rows that no model is validated on, since their labels are fitted here.
        weights: The weights of those rows.
        with_crosses: Whether to search for crosses.
        periods: If the model is for later rows, a small number for each row's stretch of time.
        transient_features: The features not to cross, since no later row will have their values.
        with_rare_pairs: Whether to try all pairs of ids, with their counts.
    """
    if not with_crosses:
        rows = evenly_spaced(len(weights), _ENOUGH_ROWS_FOR_PRIORS)
        sample = select_rows(sample, rows)
        weights = weights[rows]
        periods = None if periods is None else periods[rows]
    head = schema.head
    values = schema.encode_features(sample)
    levels = schema.discretize(values.ids, values.positions)
    targets = head.screening_targets(head.encode(sample[head.column]), weights)
    measured = [number for number, feature_levels in enumerate(levels) if feature_levels.ndim == 1]
    fits = [RandomEffects(target, head.is_classification, weights, periods) for target in targets]
    for fit in fits:
        fit.fit(levels[number] for number in measured)

    crosses = []
    rare_pairs = []
    if with_crosses:
        factors = {
            factor: levels[factor.feature] // factor.coarseness
            for factor in _crossable_factors(schema)
            if factor.feature not in transient_features
        }
        names = [schema.name_of(number) for number in range(len(levels))]
        crosses = find_crosses(fits[0], factors, names)
        if with_rare_pairs and len(weights) <= _rare_pairs.MAX_ROWS:
            ids = {key: x for key, x in factors.items() if key.feature < schema.num_single}
            rare_pairs = _rare_pairs.find_rare_pairs(fits[0], ids)

    # A feature is as free as the target that it matters most to needs it to be.
    stds_by_target = [fit.standard_deviations() for fit in fits]
    of_features = np.full(len(levels), _PRIOR_STD_OF_LISTS)
    of_features[measured] = np.max([stds[: len(measured)] for stds in stds_by_target], axis=0)
    of_crosses = stds_by_target[0][len(measured) :]
    if rare_pairs:
        of_features = np.minimum(of_features, _rare_pairs.MAX_FEATURE_STD)
        added = [pair for pair in rare_pairs if pair not in crosses]
        crosses += added
        of_crosses += [_rare_pairs.PAIR_STD] * len(added)
        of_crosses += [_rare_pairs.COUNT_STD] * len(rare_pairs)
    prior_stds = np.maximum([*of_features, *of_crosses], _MIN_PRIOR_STD).round(3).tolist()
    leaks = find_leaks(schema, levels, values.item_weights, targets)
    return Analysis(prior_stds, crosses, rare_pairs, leaks)


def apply_analysis(schema: Schema, sample: Chunk, analysis: Analysis) -> Schema:
    """Returns the schema with its priors, and with crosses that know the sample's combinations."""
    crosses: list[Cross | CountedCross] = []
    if analysis.crosses:
        values = schema.encode_features(sample)
        levels = schema.discretize(values.ids, values.positions)
        cross_stds = analysis.prior_stds[len(levels) :]
        for factors, prior_std in zip(analysis.crosses, cross_stds, strict=False):
            crosses.append(Cross.fit([Factor(*factor) for factor in factors], levels, prior_std))
        for factors in analysis.counted_crosses:
            crosses.append(CountedCross.fit([Factor(*factor) for factor in factors], levels))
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
