"""Fits the schema of a model that starts from nothing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oarlock.data._cells import Chunk
from oarlock.data._spelling import tidy_name
from oarlock.data._spool import Spool
from oarlock.data.database import out_of_core
from oarlock.fitting import _day_checks
from oarlock.fitting._evidence import Usual
from oarlock.fitting.ingest import _analysis, _inference
from oarlock.fitting.ingest._drift import Drift
from oarlock.fitting.ingest._inference import Decision
from oarlock.fitting.ingest._rows import Rows
from oarlock.fitting.ingest._split import HELD, TRAINED
from oarlock.models.schema._schema import Schema
from oarlock.models.schema._views import Category
from oarlock.runtime.messages import first_of


class FirstSchema(NamedTuple):
    schema: Schema
    decisions: list[Decision]
    drift: Drift
    usual: Usual
    #: The rows of the files to validate on, if there are any.
    validation: Spool | None


def first_schema(rows: Rows, note: Callable[[str], None]) -> FirstSchema:
    """Labels are used only from rows that judge no model. All processes call this together."""
    config, holdout, sample = rows.config, rows.holdout, rows.sample
    spelled = {name.casefold(): name for name in rows.names.inputs}
    declared = [
        own.whole(lambda name: spelled[tidy_name(name).casefold()]) for own in config.features or ()
    ]
    with out_of_core() as connection:
        training = rows.training(holdout.folds != HELD, connection)
        label = rows.unjudged_label()
        schema, decisions = _inference.infer(training, label, rows.names.uses, declared)
    trained, unjudged = sample.where(sample.folds != HELD), sample.where(sample.folds == TRAINED)

    validation, later = None, sample.where(sample.folds == HELD).cells
    if rows.read_validation:
        validation = rows.read_validation(schema.columns)
        later = validation.sample(validation.columns, validation.draw(config.seed))
    has_later = len(later[label.column]) > 0
    drift = _drift(schema, rows, trained.cells, later) if has_later else Drift()

    periods = None
    if holdout.timeline and holdout.kind == "latest":
        periods = holdout.timeline.periods(unjudged.cells[holdout.timeline.name])
    passing = drift.passing_fields(schema)

    def analyse() -> _analysis.Findings:
        cells, _, weights = unjudged
        return _analysis.analyse(schema, cells, weights, config.crosses, periods, passing)

    # Sums of floats may differ in their last bits between two kinds of CPU.
    findings = _analysis.Findings(*first_of(analyse))
    for column in (decision.column for decision in decisions if decision.is_row_id):
        note(f"Warning: {column!r} looks like a row id, so it is left out.")
    for name in findings.giveaways:
        note(
            f"Warning: {name!r} all but gives the label away. If it is not known when a "
            "prediction is made, leave it out with --ignore."
        )
    schema = _analysis.completed(schema, trained.cells, findings)
    usual = _day_checks.oddities(
        schema, drift, later if has_later else sample.cells, config.split_by
    )
    return FirstSchema(schema, decisions, drift, usual, validation)


def days_of(schema: Schema, column: str | None) -> np.ndarray:
    """For each view without slots, whether it is the calendar day of that column."""
    return np.array(
        [
            isinstance(view, Category) and (view.column, view.part) == (column, "day")
            for view in schema.views[: schema.singles]
        ],
        bool,
    )


def _drift(schema: Schema, rows: Rows, earlier: Chunk, later: Chunk) -> Drift:
    drift = Drift.measure(schema, earlier, later)
    if rows.holdout.timeline is None:
        return drift
    # The held-out rows may share a day with the others, but the rows to predict will not.
    days = np.flatnonzero(days_of(schema, rows.config.split_by))
    return drift.with_new(days.tolist(), schema.singles)
