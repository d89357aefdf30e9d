"""Compares a retrain's columns with what the model has seen, to name one whose data is broken.

An *anomaly* is a property that some rows of a column may well have, such as being empty. It is a
sign of trouble only if far more rows have it than usual.
"""

from typing import TypeAlias

import numpy as np

from oarlock._base import notices
from oarlock._base.bags import owners
from oarlock.data.cells import Cells, Chunk, Mask
from oarlock.data.lists import items_of
from oarlock.fitting.ingest._drift import Drift
from oarlock.models.schema import UNKNOWN_ID, CategoricalFeature, NumericFeature, Schema

#: By column and by anomaly, the share of the rows that have it.
AnomalyShares: TypeAlias = dict[str, dict[str, float]]

_DESCRIPTIONS = {
    "missing": "is empty or unreadable in {share} of the rows",
    "unknown": "has a value that the model has never seen in {share} of the rows",
    "outside": "is outside the range that the model has seen in {share} of the rows",
    "same": "has one and the same value in {share} of the rows",
}
#: A column is named if a share rises by more than this, in at least so many rows.
_ALARMING_RISE = 0.5
_MIN_ROWS = 30
_NEARLY_ALL = 0.99
#: Each retrain moves the usual shares this far toward its own, so a lasting change becomes usual.
_ADAPTATION = 0.3
#: A day may well have a single value of a column with fewer than these, such as a month.
_MANY_VALUES = 50
_MANY_KNOTS = 30


def measure_anomalies(
    schema: Schema, drift: Drift, sample: Chunk, split_by: str | None
) -> AnomalyShares:
    """Returns the share of a sample's rows that have each anomaly that their column can have."""
    shares = {}
    for column in schema.columns:
        cells = sample[column]
        anomalies = _find_anomalies(schema, drift, sample, column)
        if column == split_by:
            # The time, or the group, is meant to be new.
            anomalies = {"missing": anomalies["missing"]}
        shares[column] = {
            name: round(cells.count(has_anomaly) / len(cells), 3)
            for name, has_anomaly in anomalies.items()
        }
    return shares


def warn_of_changed_columns(today: AnomalyShares, usual: AnomalyShares, rows: int) -> None:
    """Warns of each column that has changed as real data seldom does overnight."""
    if rows < _MIN_ROWS:
        return
    for column, shares in today.items():
        for name, share in shares.items():
            before = usual.get(column, {}).get(name)
            # A run of format version 2 has not stored what is usual, so only a whole column counts.
            if share > (_NEARLY_ALL if before is None else before + _ALARMING_RISE):
                what = _DESCRIPTIONS[name].format(share=f"{share:.0%}")
                comparison = "" if before is None else f", where {before:.0%} is usual"
                notices.warn(f"{column!r} {what}{comparison}. Check how they were made.")
                break


def adapt_usual_shares(usual: AnomalyShares, today: AnomalyShares) -> AnomalyShares:
    """Returns what counts as usual from now on."""
    adapted: AnomalyShares = {}
    for column, shares in today.items():
        adapted[column] = {}
        for name, share in shares.items():
            before = usual.get(column, {}).get(name, share)
            adapted[column][name] = round(before + _ADAPTATION * (share - before), 3)
    return adapted


def _find_anomalies(schema: Schema, drift: Drift, sample: Chunk, column: str) -> dict[str, Mask]:
    """Returns, for each anomaly that the column can have, which of its values have it."""
    cells = sample[column]
    vocabulary = _vocabulary_feature(schema, column)
    numeric, is_trending = _numeric_feature(schema, drift, column)
    anomalies = {"missing": ~cells.is_present}
    has_many_values = False
    if vocabulary is not None:
        anomalies["unknown"] = _is_unknown(vocabulary, cells) & cells.is_present
        has_many_values = len(vocabulary.values) >= _MANY_VALUES
    if numeric is not None:
        numbers = numeric.numbers(sample)
        anomalies["missing"] = np.isnan(numbers)
        if numeric.part != "time" and not is_trending:
            anomalies["outside"] = (numbers < numeric.knots[0]) | (numbers > numeric.knots[-1])
            if vocabulary is None:
                has_many_values = len(numeric.knots) >= _MANY_KNOTS
    if has_many_values:
        anomalies["same"] = cells.is_present & (cells.counts > _NEARLY_ALL * len(cells))
    return anomalies


def _vocabulary_feature(schema: Schema, column: str) -> CategoricalFeature | None:
    """Returns the feature that knows the column's values. Of a list, it is the one for items."""
    for feature in reversed(schema.categorical):
        if not isinstance(feature, CategoricalFeature) or feature.part or feature.buckets:
            continue
        if feature.column == column:
            return feature
    return None


def _numeric_feature(
    schema: Schema, drift: Drift, column: str
) -> tuple[NumericFeature | None, bool]:
    """Returns the column's first numeric feature, and whether it only grows with time."""
    for number, feature in enumerate(schema.numeric):
        if isinstance(feature, NumericFeature) and feature.column == column:
            return feature, number in drift.trending
    return None, False


def _is_unknown(feature: CategoricalFeature, cells: Cells) -> Mask:
    """Returns whether each value is unknown. A list is if all of its items are."""
    if not feature.max_items:
        return feature.ids_of(feature.keys(cells)) == UNKNOWN_ID
    items, lengths = items_of(cells, feature.as_written)
    is_known = feature.ids_of(items)[items.codes] != UNKNOWN_ID
    return np.bincount(owners(lengths), is_known, len(lengths)) == 0
