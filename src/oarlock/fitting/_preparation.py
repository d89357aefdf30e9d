"""Prepares a `Job` from opened data: for a new model, for a retrain, or for a run that resumes.

The three differ in where the first stage's schema comes from. After that, all encode the rows in
the same way and work out the remaining settings.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oarlock._base.options import option
from oarlock.data.cells import Chunk
from oarlock.data.column_store import ColumnStore
from oarlock.data.scratch import ScratchFile
from oarlock.data.sources import ReadHints, Source
from oarlock.fitting import _defaults, _version_2, ingest
from oarlock.fitting._evidence import DataSummary, Evidence
from oarlock.fitting._parent import Parent
from oarlock.fitting._ranker import PREVIOUS_OUTPUTS
from oarlock.fitting.config import Config, resolved
from oarlock.fitting.ingest import ColumnDecision, Dataset, Examples, LabelledChunk
from oarlock.fitting.ingest.splits import TRAIN_ONLY, VALIDATE_ONLY
from oarlock.fitting.job import Job, Stage
from oarlock.models.evaluation import LabelTotals
from oarlock.models.heads import BinaryHead, Head
from oarlock.models.schema import Encoded, Schema
from oarlock.runtime.messages import first_of


class StoredStage(NamedTuple):
    schema: Schema
    #: A run of format version 2 has none.
    evidence: Evidence | None


class StoredRun(NamedTuple):
    """What a run that resumes has decided already."""

    first: StoredStage
    #: None if the run has not reached a final stage.
    final: StoredStage | None
    is_finished: bool
    is_version_2: bool


@dataclass(frozen=True)
class _Draft:
    """The first stage, before its rows are encoded.

    Attributes:
        past: The evidence from before this stage's rows, for the tables of `schema`. A new model
            has a summary but no counts, and a run that resumes has None.
        validation_files: The rows of the files to validate on, if there are any.
    """

    schema: Schema
    decisions: list[ColumnDecision]
    past: Evidence | None
    validation_files: ColumnStore | None
    has_suspect_labels: bool = False


def read_hints(config: Config, schema: Schema | None = None) -> ReadHints:
    """Returns what is known of a job's files before they are opened."""
    return ReadHints(
        names=config.labels,
        headerless_columns=0 if schema is None else schema.headerless_columns,
    )


def known_schema(stored: StoredRun | None, parent: Parent | None) -> Schema | None:
    """Returns the schema that fixes a job's label and columns, or None for a new model."""
    if stored is not None:
        return stored.first.schema
    return None if parent is None else parent.model.schema


@contextlib.contextmanager
def prepare_job(
    sources: Sequence[Source],
    validation: Sequence[Source],
    config: Config,
    stored: StoredRun | None = None,
    parent: Parent | None = None,
    side_files: Sequence[Sequence[Source]] = (),
) -> Iterator[Job]:
    """Reads and encodes the rows, which stay on disk for the length of the block.

    Args:
        sources: The files to train on.
        validation: The files to validate on. Without any, some training rows are held out.
        config: The settings so far.
        stored: For a run that resumes.
        parent: The model that a retrain starts from, for as long as the run needs it.
        side_files: The files of each table to join. A run that resumes has stored them.
    """
    is_version_2 = stored is not None and stored.is_version_2
    rules = _version_2.READING_RULES if is_version_2 else ingest.ReadingRules()
    with contextlib.closing(ScratchFile()) as encoded_file:
        with contextlib.closing(ScratchFile()) as parsed_file:
            schema = known_schema(stored, parent)
            dataset = ingest.read_dataset(
                sources, validation, side_files, config, schema, rules, parsed_file
            )
            if stored is not None:
                draft = _draft_resumed(dataset, stored.first.schema)
            elif parent is not None:
                draft = _draft_retrain(dataset, parent)
            else:
                fitted = ingest.fit_first_schema(dataset, config.min_count is None)
                dataset = dataclasses.replace(
                    dataset, config=dataset.config.replace(min_count=fitted.min_count)
                )
                draft = _draft_new(fitted, sources[0])
            first = _first_stage(dataset, draft, stored, parent, encoded_file)

            final = None
            held_out_rows = int((dataset.holdout.folds == VALIDATE_ONLY).sum())
            has_final = _defaults.has_final_stage(
                dataset.holdout.kind, dataset.store.rows, held_out_rows
            )
            if has_final and not is_version_2 and not (stored and stored.is_finished):
                stored_final = None if stored is None else stored.final
                final = _final_stage(dataset, first, stored_final, encoded_file)
        yield Job(
            first,
            final,
            draft.decisions + _left_out(dataset),
            held_out=dataset.holdout.kind,
            constant=first.schema.constant if parent is None else parent.constant_for(first.config),
            has_suspect_labels=draft.has_suspect_labels,
        )


def _draft_new(fitted: ingest.FirstSchema, first_source: Source) -> _Draft:
    schema = fitted.schema
    if not first_source.has_header:
        schema = dataclasses.replace(schema, headerless_columns=len(first_source.columns))
    past = Evidence({}, DataSummary(rows=0, drift=fitted.drift, usual=fitted.usual))
    return _Draft(schema, fitted.decisions, past, fitted.validation_files)


def _draft_resumed(dataset: Dataset, schema: Schema) -> _Draft:
    decisions = ingest.describe_columns(schema, schema, dataset.config.columns)
    return _Draft(schema, decisions, None, dataset.validation_files(schema.columns))


def _draft_retrain(dataset: Dataset, parent: Parent) -> _Draft:
    old_schema = parent.model.schema
    evidence = parent.evidence
    sample = dataset.sample
    usual = parent.check_columns(sample, dataset.config)
    has_suspect_labels = parent.check_labels(sample, dataset.config)

    is_trained = dataset.holdout.folds != VALIDATE_ONLY
    schema, waiting = ingest.grow_schema(
        old_schema, evidence.counts, evidence.summary.waiting, dataset, is_trained
    )
    if (dataset.holdout.folds == TRAIN_ONLY).sum() > evidence.summary.rows:
        schema = _with_wider_priors(schema, dataset)

    trained = sample.where(sample.folds != VALIDATE_ONLY).cells
    drift = evidence.summary.drift.updated(
        ingest.unknown_shares(old_schema, old_schema.encode(trained)),
        ingest.unknown_shares(schema, schema.encode(trained)),
    )
    past = evidence.carried_over(ingest.old_rows(old_schema, schema), int(is_trained.sum()))
    return _Draft(
        schema,
        ingest.describe_columns(schema, old_schema, dataset.config.columns),
        Evidence(past.counts, DataSummary(past.summary.rows, drift, waiting, usual)),
        dataset.validation_files(schema.columns),
        has_suspect_labels,
    )


def _with_wider_priors(schema: Schema, dataset: Dataset) -> Schema:
    """More rows than all before them may show the effect of a feature that had seemed noise."""
    cells, _, weights = dataset.sample.where(dataset.sample.folds == TRAIN_ONLY)
    today = first_of(lambda: ingest.analyse(schema, cells, weights, with_crosses=False).prior_stds)
    of_features = np.maximum(today, schema.prior_stds[: len(today)]).tolist()
    return dataclasses.replace(schema, prior_stds=of_features + schema.prior_stds[len(today) :])


def _first_stage(
    dataset: Dataset,
    draft: _Draft,
    stored: StoredRun | None,
    parent: Parent | None,
    file: ScratchFile,
) -> Stage:
    config = dataset.config
    schema = draft.schema
    # A retrain of format version 2 went on as a first fit does.
    is_update = config.init_from is not None and not (stored and stored.is_version_2)
    examples = _encode_first_stage(dataset, draft, parent, is_update, file)
    _check_both_sides_have_rows(dataset, examples)
    rows = examples.training.rows

    if draft.past is None:
        assert stored is not None
        evidence = stored.first.evidence
    elif parent is None:
        summary = dataclasses.replace(draft.past.summary, rows=rows)
        evidence = Evidence(examples.row_counter.result(summary.drift), summary)
        config = _defaults.for_columns(config, schema)
        schema = dataclasses.replace(schema, constant=examples.train_only_labels.best_constant())
    else:
        evidence = _add_evidence(draft.past, examples)
        constant = _merge_constants(
            parent.constant_for(config), draft.past, examples.training_labels
        )
        schema = dataclasses.replace(schema, constant=constant)

    if parent is not None and evidence is not None:
        config = _defaults.for_update(config, rows, l2=parent.penalty / evidence.summary.rows)
    else:
        config = _defaults.for_first_fit(config, rows, schema.model_constants.penalty)
    decisions = draft.decisions + _left_out(dataset)
    config = config.replace(
        task=_by_label({head.column: head.task for head in schema.head.parts}, schema),
        positive=_by_label(
            {x.column: x.positive for x in schema.head.parts if isinstance(x, BinaryHead)}, schema
        ),
        columns={d.column: d.use for d in decisions if d.use != "declared"},
    )
    return Stage(config, schema, examples, evidence, is_update)


def _by_label(values: dict[str, str], schema: Schema) -> str | dict[str, str] | None:
    """Returns a setting as a config has it: the value for one label, and a dict for several."""
    return values.get(schema.head.column) if isinstance(schema.head, Head) else values or None


def _encode_first_stage(
    dataset: Dataset, draft: _Draft, parent: Parent | None, is_update: bool, file: ScratchFile
) -> Examples:
    schema = draft.schema
    holdout = dataset.holdout
    config = dataset.config

    def chunks() -> Iterator[LabelledChunk]:
        for chunk in dataset.chunks(schema.columns, np.ones(dataset.store.rows, bool)):
            yield (
                chunk if is_update else chunk._replace(recency=holdout.recency_weights(chunk.cells))
            )
        if draft.validation_files is not None:
            yield from dataset.validation_chunks(draft.validation_files)

    def adjust_validation(cells: Chunk, encoded: Encoded) -> None:
        folds = encoded[ingest.FOLD]
        is_new = np.tile(ingest.calendar_day_features(schema, config.split_by), (len(folds), 1))
        if parent is not None:
            scores = parent.score(cells, folds, config)
            encoded[PREVIOUS_OUTPUTS] = scores.outputs
            is_new |= scores.is_unknown
        if holdout.shares_a_day:
            # Tomorrow, the day and today's share of the other values will be new again.
            ingest.make_unknown(schema, encoded, is_new)

    if draft.validation_files is None:
        validation_rows = int((holdout.folds != TRAIN_ONLY).sum())
    else:
        validation_rows = draft.validation_files.rows
    examples = Examples(schema, file, dataset.store.rows, validation_rows, config.seed)
    examples.add_all(chunks(), adjust_validation)
    examples.audit.report()
    return examples


def _final_stage(
    dataset: Dataset, first: Stage, stored: StoredStage | None, file: ScratchFile
) -> Stage:
    before = first.evidence
    assert before is not None
    is_held_out = dataset.holdout.folds == VALIDATE_ONLY
    rows = int(is_held_out.sum())
    waiting = before.summary.waiting
    if stored is None:
        schema, waiting = ingest.grow_schema(
            first.schema, before.counts, waiting, dataset, is_held_out
        )
    else:
        schema = stored.schema

    # The audit of these rows was reported when they were encoded for validation.
    examples = Examples(schema, file, rows, max_validation_rows=0, seed=dataset.config.seed)
    examples.add_all(
        chunk._replace(folds=np.full_like(chunk.folds, TRAIN_ONLY))
        for chunk in dataset.chunks(schema.columns, is_held_out)
    )
    past = before.carried_over(ingest.old_rows(first.schema, schema), rows)
    past = Evidence(past.counts, dataclasses.replace(past.summary, waiting=waiting))
    evidence = _add_evidence(past, examples)
    constant = _merge_constants(first.schema.constant, past, examples.training_labels)

    first_settings = first.config.hyperparameters()
    l2 = first_settings.l2 * before.summary.rows / evidence.summary.rows
    config = first.config.without("batch_size", "epochs", "patience", "l2")
    config = _defaults.for_update(config, rows, l2)
    # The first stage's batches may be as large as the devices can take.
    config = config.replace(batch_size=min(resolved(config.batch_size), first_settings.batch_size))
    return Stage(
        config,
        dataclasses.replace(schema, constant=constant),
        examples,
        evidence if stored is None else stored.evidence,
        is_update=True,
    )


def _add_evidence(past: Evidence, examples: Examples) -> Evidence:
    counts = examples.row_counter.result(past.summary.drift)
    return past.plus(counts, examples.training_labels.weight)


def _merge_constants(
    past_constant: list[float] | None, past: Evidence, today: LabelTotals
) -> list[float]:
    """Returns the constant for the past's rows and today's together."""
    if past_constant is None:
        past_constant = today.best_constant()
    return today.merged_with(past_constant, past.summary.rows)


def _left_out(dataset: Dataset) -> list[ColumnDecision]:
    return [ColumnDecision(name, "ignore", why) for name, why in dataset.roles.left_out.items()]


def _check_both_sides_have_rows(dataset: Dataset, examples: Examples) -> None:
    # A retrain may have a single class, as the model has seen the other before.
    needs_both_classes = isinstance(dataset.head, BinaryHead) and dataset.config.init_from is None
    sides = {"training": examples.training_labels, "validation": examples.validation_labels}
    for side, totals in sides.items():
        if totals.weight and (totals.sums.all() or not needs_both_classes):
            continue
        if dataset.holdout.kind == "random" and not dataset.config.weight_is_count:
            raise ValueError(
                "One of the label's classes has a single row, so none can be held out for "
                f"validation. Add rows, or pass {option('validation')}."
            )
        label = dataset.head.columns[0]
        raise ValueError(
            f"The label {label!r} has only one class, or none, in the {side} rows "
            "that have a weight. Add rows, or pick other ones to validate on."
        )
