"""Compares a retrain's rows with what the model has seen, to name a day whose data is broken."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Cells, Chunk, rows_in
from oarlock.data._lists import items_of
from oarlock.fitting._evidence import Usual
from oarlock.fitting.ingest._drift import Drift
from oarlock.models._heads import class_probabilities
from oarlock.models.schema._curves import Curve
from oarlock.models.schema._labels import Label, Quantity, classes_of
from oarlock.models.schema._schema import Schema
from oarlock.models.schema._views import UNKNOWN, Category

_ODDITIES = {
    "missing": "is empty or unreadable in {share} of the rows",
    "unknown": "has a value that the model has never seen in {share} of the rows",
    "outside": "is outside the range that the model has seen in {share} of the rows",
    "same": "has one and the same value in {share} of the rows",
}
#: A column is named if a share rises by more than this, over at least so many rows.
_RISE, _FEWEST_ROWS = 0.5, 30
#: Each retrain moves the usual shares this far toward its own, so a lasting change becomes usual.
_ADAPTATION = 0.3
#: A day may well have one value of a column with fewer, such as a month or a weekday.
_MANY_VALUES, _MANY_KNOTS = 50, 30
#: Labels follow a good model's predictions with a slope of 1, and shuffled ones with 0.
_LEAST_SLOPE, _STANDARD_ERRORS = 0.3, 3.5
#: A class is this many times rarer or commoner than predicted, in a count of at least as many.
_CLASS_RATIO = 20
#: Of a quantity's errors, in the training rows' standard deviations.
_MOST_ERROR = 5


def oddities(schema: Schema, drift: Drift, sample: Chunk, split_by: str | None) -> Usual:
    """For each column, the share of the rows that have each of the oddities that it can have."""
    shares = {}
    for column in schema.columns:
        cells = sample[column]
        found = dict(_odd_values(schema, drift, sample, column))
        if column == split_by:
            found = {"missing": found["missing"]}
        shares[column] = {
            name: round(cells.count(own) / len(cells), 3) for name, own in found.items()
        }
    return shares


def odd_columns(today: Usual, usual: Usual, sample: Chunk) -> list[str]:
    """A warning for each column that has changed as real data seldom does overnight."""
    warnings = []
    for column, shares in today.items() if rows_in(sample) >= _FEWEST_ROWS else ():
        for name, share in shares.items():
            before = usual.get(column, {}).get(name)
            # A run of an older format has not stored what is usual, so only a whole column counts.
            if share > (0.99 if before is None else before + _RISE):
                what = _ODDITIES[name].format(share=f"{share:.0%}")
                since = "" if before is None else f", where {before:.0%} is usual"
                warnings.append(f"Warning: {column!r} {what}{since}. Check how they were made.")
                break
    return warnings


def adapted(usual: Usual, today: Usual) -> Usual:
    def moved(column: str, name: str, share: float) -> float:
        before = usual.get(column, {}).get(name, share)
        return round(before + _ADAPTATION * (share - before), 3)

    return {
        column: {name: moved(column, name, share) for name, share in shares.items()}
        for column, shares in today.items()
    }


def odd_labels(
    label: Label, outputs: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any]
) -> str | None:
    """What is wrong with the labels, if the previous model's `outputs` show that something is."""
    if len(labels) < _FEWEST_ROWS:
        return None
    # Unequal weights are less evidence than as many equal ones, by Kish's factor.
    weights = weights * weights.sum() / (weights @ weights)
    outputs = outputs.astype(np.float64)
    if isinstance(label, Quantity):
        errors = np.abs(outputs[:, 0] - labels) / 2
        if np.average(errors, weights=weights) > _MOST_ERROR:
            return "are far from all that the model has seen, as if their unit had changed"
        return _lost_signal(outputs, labels[:, None], weights)
    logits = np.c_[0 * outputs, outputs] if outputs.shape[1] == 1 else outputs
    targets = labels[:, None] == np.arange(logits.shape[1])
    counts, expected = weights @ targets, weights @ class_probabilities(logits)
    for name, count, predicted in zip(classes_of(label), counts, expected, strict=True):
        if max(count, predicted) > _CLASS_RATIO * max(min(count, predicted), 1):
            return (
                f"have the class {name!r} in {count:,.0f} rows, where {predicted:,.0f} are expected"
            )
    if counts.sum() - counts.max() < _CLASS_RATIO / 2:
        return None
    # A day's level may well differ, so the predictions are first brought to it.
    for _ in range(10):
        logits = logits + np.log((counts + 1e-3) / (weights @ class_probabilities(logits) + 1e-3))
    return _lost_signal(class_probabilities(logits), targets, weights)


def _lost_signal(
    predicted: NDArray[Any], actual: NDArray[Any], weights: NDArray[Any]
) -> str | None:
    predicted, actual = (own - np.average(own, 0, weights) for own in (predicted, actual))
    variance = weights @ np.square(predicted).sum(1)
    if variance < 1e-9:
        return None
    slope = weights @ (predicted * actual).sum(1) / variance
    error = np.linalg.norm(weights * (predicted * (actual - slope * predicted)).sum(1)) / variance
    if slope >= _LEAST_SLOPE or 1 - slope <= _STANDARD_ERRORS * error:
        return None
    if slope < -_LEAST_SLOPE and -slope > _STANDARD_ERRORS * error:
        return "run against the previous model's predictions, as if they had been reversed"
    return "do not follow the previous model's predictions, as if they had been shuffled"


def _odd_values(
    schema: Schema, drift: Drift, sample: Chunk, column: str
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Each oddity, with the cells' values that have it."""
    cells = sample[column]
    views = [v for v in schema.views if isinstance(v, Category) and v.column == column]
    views = [view for view in views if not view.part and not view.buckets]
    curves = {
        n: c for n, c in enumerate(schema.curves) if isinstance(c, Curve) and c.column == column
    }
    number, curve = next(iter(curves.items()), (None, None))
    numbers = curve.numbers(sample) if curve else None
    yield "missing", ~cells.is_present if numbers is None else np.isnan(numbers)
    if views:
        yield "unknown", _is_unknown(views[-1], cells) & cells.is_present
    is_steady = curve is not None and curve.part != "time" and number not in drift.trending
    if curve and numbers is not None and is_steady:
        yield "outside", (numbers < curve.knots[0]) | (numbers > curve.knots[-1])
    if views:
        has_many = len(views[-1].values) >= _MANY_VALUES
    else:
        has_many = curve is not None and is_steady and len(curve.knots) >= _MANY_KNOTS
    if has_many:
        yield "same", cells.is_present & (cells.counts > 0.99 * len(cells))


def _is_unknown(view: Category, cells: Cells) -> NDArray[np.bool_]:
    """For each of the cells' values. A list is unknown if all of its items are."""
    if not view.slots:
        return view.rows_of(view.looked_up(cells)) == UNKNOWN
    items, lengths = items_of(cells, view.as_written)
    is_known = view.rows_of(items)[items.codes] != UNKNOWN
    return np.bincount(np.repeat(np.arange(len(lengths)), lengths), is_known, len(lengths)) == 0
