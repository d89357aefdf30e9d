"""Fits the whole schema of a model that starts from nothing."""

import dataclasses
from typing import NamedTuple

import numpy as np

from oarlock._base import notices
from oarlock._base.options import option
from oarlock.data.cells import Chunk, count_rows
from oarlock.data.column_store import ColumnStore
from oarlock.data.spelling import tidy_name
from oarlock.fitting.config import resolved
from oarlock.fitting.ingest._analysis import Analysis, analyse, apply_analysis
from oarlock.fitting.ingest._column_checks import AnomalyShares, measure_anomalies
from oarlock.fitting.ingest._columns import with_only
from oarlock.fitting.ingest._dataset import Dataset
from oarlock.fitting.ingest._drift import Drift, calendar_day_features
from oarlock.fitting.ingest._inference import ColumnDecision, infer_schema
from oarlock.fitting.ingest._notations import describe_notation
from oarlock.fitting.ingest.splits import TRAIN_ONLY, VALIDATE_ONLY
from oarlock.models.schema import Schema
from oarlock.runtime.messages import first_of


class FirstSchema(NamedTuple):
    """A new schema, and what was learned of the data on the way."""

    schema: Schema
    decisions: list[ColumnDecision]
    drift: Drift
    #: What a retrain compares its rows with.
    usual: AnomalyShares
    #: The rows of the files to validate on, if there are any.
    validation_files: ColumnStore | None
    #: How often a value had to occur to get a row.
    min_count: int


def fit_first_schema(dataset: Dataset, may_lower_min_count: bool) -> FirstSchema:
    """Fits the features, the priors and the crosses. All processes call this together.

    Labels are used only from rows that no model is validated on.
    """
    config = dataset.config
    sample = dataset.sample
    schema, decisions = _fit_features(dataset)
    trained = sample.where(sample.folds != VALIDATE_ONLY).cells

    validation_files = dataset.validation_files(schema.columns)
    if validation_files is None:
        later = sample.where(sample.folds == VALIDATE_ONLY).cells
    else:
        later = validation_files.sample(validation_files.columns, config.seed)
    has_later = count_rows(later) > 0
    drift = _measure_drift(dataset, schema, trained, later) if has_later else Drift()

    analysis = _analyse_labels(dataset, schema, drift)
    if analysis.counted_crosses and may_lower_min_count:
        # Where combinations of one row tell something, so do values of one row.
        lowered = dataclasses.replace(dataset, config=config.replace(min_count=1))
        return fit_first_schema(lowered, may_lower_min_count=False)
    for decision in decisions:
        if decision.is_row_id:
            notices.warn(f"{decision.column!r} looks like a row id, so it is left out.")
    for column in analysis.leaks:
        notices.warn(
            f"{column!r} all but gives the label away. If it is not known when a prediction is "
            f"made, leave it out with {option('ignore')}."
        )
    schema = apply_analysis(schema, trained, analysis)
    compared = later if has_later else sample.cells
    usual = first_of(lambda: measure_anomalies(schema, drift, compared, config.split_by))
    return FirstSchema(
        schema, decisions, drift, usual, validation_files, resolved(config.min_count)
    )


def _fit_features(dataset: Dataset) -> tuple[Schema, list[ColumnDecision]]:
    spellings = {name.casefold(): name for name in dataset.roles.inputs}
    declarations = [
        declaration.resolved(lambda name: spellings[tidy_name(name).casefold()])
        for declaration in dataset.config.features or ()
    ]
    with dataset.training_columns(dataset.holdout.folds != VALIDATE_ONLY) as training:
        head = dataset.head_without_leak()
        schema, decisions = infer_schema(training, head, dataset.roles.uses, declarations)

    schema = dataclasses.replace(
        schema, side_tables=with_only(dataset.roles.side_tables, schema.columns)
    )
    read = {*schema.columns, *schema.request_columns, *head.columns, dataset.config.split_by}
    notations = {name: notation for name, notation in dataset.notations.items() if name in read}
    for number, decision in enumerate(decisions):
        if decision.column in notations:
            detail = f"{decision.detail}, {describe_notation(notations[decision.column])}"
            decisions[number] = dataclasses.replace(decision, detail=detail.strip(", "))
    return dataclasses.replace(schema, notations=notations), decisions


def _measure_drift(dataset: Dataset, schema: Schema, earlier: Chunk, later: Chunk) -> Drift:
    drift = Drift(**first_of(lambda: dataclasses.asdict(Drift.measure(schema, earlier, later))))
    if dataset.holdout.timeline is None:
        return drift
    # The held-out rows may share a day with the others, but the rows to predict will not.
    is_day = calendar_day_features(schema, dataset.config.split_by)
    return drift.with_always_new(np.flatnonzero(is_day).tolist(), schema)


def _analyse_labels(dataset: Dataset, schema: Schema, drift: Drift) -> Analysis:
    holdout = dataset.holdout
    sample = dataset.sample.where(dataset.sample.folds == TRAIN_ONLY)
    periods = None
    if holdout.timeline is not None and holdout.kind == "latest":
        periods = holdout.timeline.periods(sample.cells[holdout.timeline.column])
    with_crosses = resolved(dataset.config.crosses)
    # Counts are taken from the sample, and of dated rows they would count the future too.
    with_pairs = holdout.timeline is None and len(dataset.sample.folds) == dataset.store.rows
    # One process decides, since sums of floats may differ between two kinds of CPU.
    fields = first_of(
        lambda: analyse(
            schema, sample.cells, sample.weights, with_crosses, periods, drift, with_pairs
        )
    )
    return Analysis(*fields)
