"""Fits the features of each column to the training rows. No label is looked at here."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np

from oarlock.data.cells import Cells, Integers, TimePart
from oarlock.data.lists import items_of
from oarlock.data.threads import in_parallel
from oarlock.fitting.config import Use
from oarlock.fitting.ingest._column_uses import Guess, guess_use
from oarlock.fitting.ingest._counting import TrainingColumns
from oarlock.models.heads import JointHead, StoredHead
from oarlock.models.schema import (
    CategoricalFeature,
    Declaration,
    DeclaredFeature,
    FrequencyFeature,
    IdFeature,
    ModelConstants,
    NumericFeature,
    PositionFeature,
    Schema,
)

#: Lists are cut at the length that this share of them is within, kept between these two lengths.
_UNCUT_LIST_SHARE = 0.999
_MIN_LIST_CUT = 16
_MAX_LIST_CUT = 64
#: A frequency feature helps where there are at least this many ids, the median one occurs fewer
#: than this many times, and the data has fewer than this many rows.
_MANY_IDS = 50
_RARE_COUNT = 300
_PLENTY_OF_ROWS = 800_000
#: A feature without values is kept if one occurs this often in the sample, as it will get a row.
_REPEATS_IN_SAMPLE = 5


@dataclass(frozen=True)
class ColumnDecision:
    """How a column is used, as the user is told.

    Attributes:
        column: Its name.
        use: A `Use`, or "declared".
        detail: A phrase such as "8 values, 2.0% missing".
        is_row_id: Whether it is left out for looking like a row id.
    """

    column: str
    use: str
    detail: str
    is_row_id: bool = False


class _CountedFeature(NamedTuple):
    feature: IdFeature
    #: How often each value of its vocabulary occurs. It is empty without a fitted vocabulary.
    counts: Integers


class _ColumnFit(NamedTuple):
    decision: ColumnDecision
    categorical: Sequence[_CountedFeature] = ()
    numeric: Sequence[NumericFeature] = ()


def infer_schema(
    training: TrainingColumns,
    head: StoredHead | JointHead,
    uses: Mapping[str, Use | None],
    declarations: Sequence[Declaration],
) -> tuple[Schema, list[ColumnDecision]]:
    """Fits a schema that has no crosses or priors yet.

    Args:
        training: The rows.
        head: The label's head.
        uses: The columns to fit, with None where the data is to decide how.
        declarations: The features that the user has declared.

    Raises:
        ValueError: If no column is of any use.
    """
    constants = ModelConstants()
    pieces = constants.pieces
    fits = _fit_columns(training, uses, pieces)
    fits += [_fit_declared(training, declaration, pieces) for declaration in declarations]
    decisions = [fit.decision for fit in fits]
    counted = [feature for fit in fits for feature in fit.categorical]
    numeric: list[PositionFeature] = [feature for fit in fits for feature in fit.numeric]
    if not counted and not numeric:
        reasons = "; ".join(f"{d.column!r}: {d.detail}" for d in decisions[:5])
        raise ValueError(f"No column besides the label can be learned from. {reasons}".strip())

    # A schema has its single-valued features first.
    counted.sort(key=lambda entry: entry.feature.max_items > 0)
    categorical = [entry.feature for entry in counted]
    _check_shared_tables(categorical)
    for number, (feature, counts) in enumerate(counted):
        if _is_long_tailed(counts) and not feature.max_items and training.rows < _PLENTY_OF_ROWS:
            numeric.append(FrequencyFeature.fit(number, counts, pieces))
    return Schema(head, categorical, numeric, model_constants=constants), decisions


def describe_columns(
    schema: Schema, before: Schema, uses: Mapping[str, Use]
) -> list[ColumnDecision]:
    """Says how a fitted schema uses each column, and what it has gained since `before`."""
    details: dict[str, list[str]] = {column: [] for column in schema.columns}
    for feature, old in zip(schema.categorical, before.categorical, strict=True):
        gained = feature.num_ids - old.num_ids
        detail = f"{feature.summary} ({gained:,} new)" if gained > 0 else feature.summary
        details[feature.columns[0]].append(detail)
    return [
        ColumnDecision(column, uses.get(column, "declared"), ", ".join(parts))
        for column, parts in details.items()
    ]


def _fit_columns(
    training: TrainingColumns, uses: Mapping[str, Use | None], pieces: int
) -> list[_ColumnFit]:
    def guess(column: str) -> Guess:
        asked = uses[column]
        return Guess(asked) if asked else guess_use(column, training.sample[column], training.rows)

    guesses = dict(zip(uses, in_parallel(guess, uses), strict=True))
    unfitted = (_categorical_features(x, guesses[x].use, training.sample[x]) for x in uses)
    counted: dict[str, list[_CountedFeature]] = {column: [] for column in uses}
    for feature, counts in training.fit_vocabularies(list(itertools.chain(*unfitted))):
        is_asked_for = uses[feature.column] in ("category", "both")
        if is_asked_for or _tells_rows_apart(feature, counts, training.sample[feature.column]):
            counted[feature.column].append(_CountedFeature(feature, counts))
    return in_parallel(lambda x: _fit_column(training, x, guesses[x], counted[x], pieces), uses)


def _fit_column(
    training: TrainingColumns,
    column: str,
    guess: Guess,
    categorical: Sequence[_CountedFeature],
    pieces: int,
) -> _ColumnFit:
    cells = training.sample[column]
    use, remark = guess
    if use == "ignore":
        return _ColumnFit(ColumnDecision(column, use, remark, is_row_id=True))

    numeric = []
    if use in ("number", "both", "time"):
        numeric.append(
            NumericFeature.fit(
                training.sample,
                column,
                pieces,
                part="time" if use == "time" else None,
                weights=training.sample_weights,
            )
        )
    if not categorical and not numeric:
        return _ColumnFit(_useless(column, cells, remark))

    details = [entry.feature.summary for entry in categorical] + [x.summary for x in numeric]
    missing = cells.count(~cells.is_present)
    if missing:
        details.append(f"{missing / len(cells):.1%} missing")
    if use == "both" and not categorical:
        use = "number"
    decision = ColumnDecision(column, use, ", ".join(filter(None, [*details, remark])))
    return _ColumnFit(decision, categorical, numeric)


def _useless(column: str, cells: Cells, remark: str) -> ColumnDecision:
    """Explains why a column gives no feature."""
    is_constant = len(cells.values) == 1
    if not is_constant:
        reason = "no value repeats"
    elif cells.is_present.any():
        reason = "always the same"
    else:
        reason = "always missing"
    detail = f"{reason}, {remark}" if remark else reason
    return ColumnDecision(column, "ignore", detail, is_row_id=not is_constant and not remark)


def _fit_declared(training: TrainingColumns, declaration: Declaration, pieces: int) -> _ColumnFit:
    if declaration.kind != "numeric":
        feature = DeclaredFeature.fit(declaration, training.sample)
        decision = ColumnDecision(" and ".join(feature.columns), "declared", feature.summary)
        return _ColumnFit(decision, categorical=[_CountedFeature(feature, np.zeros(0, np.int64))])
    column = declaration.columns[0]
    numeric = [
        NumericFeature.fit(
            training.sample,
            column,
            pieces,
            part=position,
            default=declaration.default,
            weights=training.sample_weights,
        )
        for position in range(declaration.width or 1)
    ]
    return _ColumnFit(ColumnDecision(column, "declared", "numeric"), numeric=numeric)


def _categorical_features(column: str, use: Use, sample: Cells) -> list[CategoricalFeature]:
    """Returns the features that a use calls for, as yet without their values."""
    if use in ("number", "ignore"):
        return []
    if use == "time":
        return [CategoricalFeature(column, [], part) for part in get_args(TimePart)]
    if use == "list":
        lengths = items_of(sample).lengths[sample.codes]
        cut = max(np.quantile(lengths, _UNCUT_LIST_SHARE, method="higher"), _MIN_LIST_CUT)
        max_items = int(max(1, min(lengths.max(), cut, _MAX_LIST_CUT)))
        return [
            CategoricalFeature(column, [], of_sets=True),
            CategoricalFeature(column, [], max_items=max_items),
        ]
    return [CategoricalFeature(column, [])]


def _tells_rows_apart(feature: CategoricalFeature, counts: Integers, sample: Cells) -> bool:
    """Returns whether some value repeats, and some row has another value or none."""
    repeats = bool(feature.buckets) or counts.max(initial=0) > 1
    if repeats and len(feature.values) > 1:
        return True
    values, sample_counts = feature.count_values(sample)
    totals = np.bincount(Cells.from_arrow(values).codes, sample_counts, minlength=1)
    repeats = repeats or totals.max() >= _REPEATS_IN_SAMPLE
    varies = len(feature.values) > 1 or np.count_nonzero(totals) > 1 or totals.max() < len(sample)
    return bool(repeats and varies)


def _is_long_tailed(counts: Integers) -> bool:
    return bool(len(counts) >= _MANY_IDS and np.median(counts) < _RARE_COUNT and counts.max() > 1)


def _check_shared_tables(features: Sequence[IdFeature]) -> None:
    sizes: dict[str, int] = {}
    for feature in features:
        table = feature.declaration.table if isinstance(feature, DeclaredFeature) else None
        if table and sizes.setdefault(table, feature.num_ids) != feature.num_ids:
            raise ValueError(
                f"Features that share the table {table!r} need equal buckets, got "
                f"{sizes[table]:,} and {feature.num_ids:,}."
            )
