"""Everything that is decided before the first step.

A run has up to two stages. The first trains on some rows and is validated on the others, which
gives the run's figures. If that has left rows untrained, a final stage updates its best model with
those, in the way that a retrain updates yesterday's model.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Chunk
from oarlock.data._shelf import Shelf
from oarlock.data._spool import Spool
from oarlock.data.database import out_of_core
from oarlock.data.sources import Source
from oarlock.fitting import _defaults
from oarlock.fitting._config import FORMAT_VERSION, Config
from oarlock.fitting._evidence import Evidence, Notes
from oarlock.fitting._parent import Parent
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.ingest import _growth, _inference
from oarlock.fitting.ingest._analysis import analyse
from oarlock.fitting.ingest._drift import make_unknown, unknown_shares
from oarlock.fitting.ingest._examples import Examples, Part, encode
from oarlock.fitting.ingest._first_schema import days_of, first_schema
from oarlock.fitting.ingest._holdout import Kind
from oarlock.fitting.ingest._inference import Decision
from oarlock.fitting.ingest._rows import Rows, read_rows
from oarlock.fitting.ingest._split import HELD, TRAINED
from oarlock.models.schema._labels import Binary
from oarlock.models.schema._schema import Encoded, Schema
from oarlock.runtime.messages import first_of
from oarlock.serving._measures import LabelTotals

Note = Callable[[str], None]


class Fitted(NamedTuple):
    """What a stage stores besides its settings and weights. Older formats have no evidence."""

    schema: Schema
    evidence: Evidence | None


class Stored(NamedTuple):
    """What a run that resumes has decided already."""

    version: int
    first: Fitted
    final: Fitted | None
    is_finished: bool


@dataclass(frozen=True)
class Stage:
    config: Config
    schema: Schema
    examples: Examples
    #: With this stage's rows in it.
    evidence: Evidence | None
    #: Whether it starts from a model and its evidence.
    is_update: bool

    def ranker(self, first_step: int = 0) -> Ranker:
        notes = self.evidence.notes if self.evidence else Notes(0)
        rows = self.examples.training.rows
        return Ranker(self.schema, self.config, rows, first_step, notes.drift, self.is_update)


@dataclass(frozen=True)
class Job:
    first: Stage
    final: Stage | None
    decisions: list[Decision]
    held_out: Kind
    #: What the validation rows' figures stand beside. It has not been fitted to those rows.
    constant: list[float] | None
    #: Whether the labels look broken beside the previous model's predictions.
    has_odd_labels: bool = False


@dataclass
class _Plan:
    """The first stage, before its rows are encoded."""

    schema: Schema
    decisions: list[Decision]
    #: Of the rows before this stage's, in the new schema's tables. None if it is stored.
    past: Evidence | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    validation: Spool | None = None
    has_odd_labels: bool = False


@contextlib.contextmanager
def planned(
    sources: Sequence[Source],
    validation: Sequence[Source],
    config: Config,
    note: Note,
    stored: Stored | None = None,
    parent: Parent | None = None,
) -> Iterator[Job]:
    """Reads and encodes the rows, which stay on disk for the length of the block.

    Args:
        stored: For a run that resumes.
        parent: The model that a retrain starts from, for as long as it is needed.
    """
    known = stored.first.schema if stored else parent.model.schema if parent else None
    version = stored.version if stored else FORMAT_VERSION
    with contextlib.closing(Shelf()) as shelf:
        with contextlib.closing(Shelf()) as passing:
            rows = read_rows(sources, validation, config, known, version, passing, note)
            if stored:
                plan = _resumed(rows, stored.first.schema)
            elif parent:
                plan = _retrained(rows, parent, note)
            else:
                plan = _fresh(rows, sources[0], note)
            first = _first_stage(rows, plan, stored, parent, shelf, note)
            final = None
            is_pending = first.evidence is not None and not (stored and stored.is_finished)
            if is_pending and (rows.holdout.folds == HELD).any():
                final = _final_stage(rows, first, stored.final if stored else None, shelf, note)
        constant = parent.constant_for(first.config) if parent else first.schema.constant
        yield Job(first, final, plan.decisions, rows.holdout.kind, constant, plan.has_odd_labels)


def _fresh(rows: Rows, source: Source, note: Note) -> _Plan:
    schema, decisions, drift, usual, validation = first_schema(rows, note)
    if not source.has_header:
        schema = schema.replace(unnamed=len(source.columns))
    notes = {"drift": drift, "usual": usual}
    return _Plan(schema, decisions + _left_out(rows), None, notes, validation)


def _resumed(rows: Rows, schema: Schema) -> _Plan:
    decisions = _inference.described(schema, schema, rows.config.columns)
    validation = rows.read_validation(schema.columns) if rows.read_validation else None
    return _Plan(schema, decisions + _left_out(rows), validation=validation)


def _retrained(rows: Rows, parent: Parent, note: Note) -> _Plan:
    old, evidence, is_trained = parent.model.schema, parent.evidence, rows.holdout.folds != HELD
    usual, has_odd_labels = parent.check(rows.sample, rows.config, note)
    schema, waiting = _grown(rows, old, evidence, is_trained, note)
    if schema.spreads is not None and (rows.holdout.folds == TRAINED).sum() > evidence.notes.rows:
        schema = _with_wider_spreads(schema, rows)
    trained = rows.sample.where(rows.sample.folds != HELD).cells
    drift = evidence.notes.drift.updated(
        unknown_shares(old, old.encode(trained)), unknown_shares(schema, schema.encode(trained))
    )
    return _Plan(
        schema,
        _inference.described(schema, old, rows.config.columns) + _left_out(rows),
        evidence.carried(_growth.row_sources(old, schema), int(is_trained.sum())),
        {"drift": drift, "usual": usual, "waiting": waiting},
        rows.read_validation(schema.columns) if rows.read_validation else None,
        has_odd_labels,
    )


def _with_wider_spreads(schema: Schema, rows: Rows) -> Schema:
    """More rows than all before them may show the effect of a field that had seemed to be noise."""
    assert schema.spreads is not None
    cells, _, weights = rows.sample.where(rows.sample.folds == TRAINED)
    found = first_of(lambda: analyse(schema, cells, weights, with_crosses=False).spreads)
    fields = np.maximum(found, schema.spreads[: len(found)]).tolist()
    return schema.replace(spreads=fields + schema.spreads[len(found) :])


def _first_stage(
    rows: Rows, plan: _Plan, stored: Stored | None, parent: Parent | None, shelf: Shelf, note: Note
) -> Stage:
    schema, holdout, config = plan.schema, rows.holdout, rows.config
    is_old = stored is not None and stored.version < FORMAT_VERSION
    is_update = config.init_from is not None and not is_old

    def parts() -> Iterator[Part]:
        for part in rows.parts(schema.columns, np.ones(rows.spool.rows, bool)):
            yield part if is_update else part._replace(recency=holdout.recency(part.chunk))
        if plan.validation:
            yield from rows.parts_of_files(plan.validation)

    def for_validation(chunk: Chunk, encoded: Encoded) -> None:
        is_new = days_of(schema, config.split_by)[None].repeat(len(encoded["fold"]), 0)
        if parent:
            encoded["previous"], was_unknown = parent.score(chunk, encoded["fold"], config)
            is_new |= was_unknown
        if holdout.shares_a_day:
            # Tomorrow, the day and today's share of the other values will be new again.
            make_unknown(schema, encoded, is_new)

    judged = plan.validation.rows if plan.validation else int((holdout.folds != TRAINED).sum())
    sizes = rows.spool.rows, judged
    examples = encode(schema, parts(), sizes, config.seed, shelf, note, for_validation)
    _check_enough(rows, examples)
    count = examples.training.rows
    if stored:
        evidence = stored.first.evidence
    elif parent and plan.past:
        evidence = _evidence(plan.past, examples, plan.notes)
        schema = schema.replace(
            constant=_mean(parent.constant_for(config), plan.past, examples.trained)
        )
    else:
        notes = Notes(count, **plan.notes)
        evidence = Evidence(examples.counter.result(notes.drift), notes)
        schema = schema.replace(constant=examples.unjudged.best_constant())
    if parent and evidence:
        config = _defaults.for_update(config, count, parent.penalty / evidence.notes.rows)
    else:
        config = _defaults.after_split(config, count, schema.spreads is None)
    config = config.replace(
        task=schema.label.task,
        positive=schema.label.positive if isinstance(schema.label, Binary) else None,
        columns={own.column: own.use for own in plan.decisions if own.use != "declared"},
    )
    return Stage(config, schema, examples, evidence, is_update)


def _final_stage(
    rows: Rows, first: Stage, stored: Fitted | None, shelf: Shelf, note: Note
) -> Stage:
    before, is_held, config = first.evidence, rows.holdout.folds == HELD, rows.config
    assert before is not None and first.config.l2 is not None
    count, waiting = int(is_held.sum()), before.notes.waiting
    if stored:
        schema = stored.schema
    else:
        schema, waiting = _grown(rows, first.schema, before, is_held, note)
    parts = (
        part._replace(folds=np.full_like(part.folds, TRAINED))
        for part in rows.parts(schema.columns, is_held)
    )
    # What is odd about these rows has been said when they were encoded for validation.
    examples = encode(schema, parts, (count, 0), config.seed, shelf, lambda text: None)
    past = before.carried(_growth.row_sources(first.schema, schema), count)
    evidence = _evidence(past, examples, {"waiting": waiting})
    schema = schema.replace(constant=_mean(first.schema.constant, past, examples.trained))
    l2 = first.config.l2 * before.notes.rows / evidence.notes.rows
    config = _defaults.for_update(
        first.config.without("batch_size", "epochs", "patience", "l2"), count, l2
    )
    # The first stage's batches may be as large as the devices can take.
    assert config.batch_size is not None and first.config.batch_size is not None
    config = config.replace(batch_size=min(config.batch_size, first.config.batch_size))
    return Stage(config, schema, examples, stored.evidence if stored else evidence, is_update=True)


def _grown(
    rows: Rows, schema: Schema, evidence: Evidence, is_chosen: NDArray[np.bool_], note: Note
) -> _growth.Grown:
    chunks = (part.chunk for part in rows.parts(schema.columns, is_chosen))
    with out_of_core() as connection:
        training = rows.training(is_chosen, connection)
        return _growth.grown(
            schema, evidence.counts, evidence.notes.waiting, training, chunks, note
        )


def _evidence(past: Evidence, examples: Examples, notes: dict[str, Any]) -> Evidence:
    drift = notes.get("drift", past.notes.drift)
    return past.plus(examples.counter.result(drift), examples.trained.weight, **notes)


def _mean(constant: list[float] | None, past: Evidence, today: LabelTotals) -> list[float]:
    """The constant for the past's rows and today's together."""
    both = [constant or today.best_constant(), today.best_constant()]
    return [float(f"{own:.6g}") for own in np.average(both, 0, [past.notes.rows, today.weight])]


def _left_out(rows: Rows) -> list[Decision]:
    return [Decision(name, "ignore", why) for name, why in rows.names.left_out.items()]


def _check_enough(rows: Rows, examples: Examples) -> None:
    """A retrain may have a single class, as the model has seen the other before."""
    needs_both = isinstance(rows.label, Binary) and rows.config.init_from is None
    for role, totals in (("training", examples.trained), ("validation", examples.validated)):
        if totals.weight and (totals.sums.all() or not needs_both):
            continue
        if rows.holdout.kind == "random" and not rows.config.weight_is_count:
            raise ValueError(
                "One of the label's classes has a single row, so none can be held out for "
                "validation. Add rows, or pass --eval."
            )
        raise ValueError(
            f"The label {rows.label.column!r} has only one class, or none, in the {role} rows "
            "that have a weight. Add rows, or pick other ones to validate on."
        )
