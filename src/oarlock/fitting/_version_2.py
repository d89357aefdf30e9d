"""What it takes to resume, or to retrain from, a run of format version 2.

Such a run stored no evidence and no outcome, had no final stage, and picked its validation rows by
other rules. Its checkpoints have a table for each stack, and not for each feature. It resumes under
those rules and stays in its own format. Its schema is upgraded when it is read, by `models.schema`.
"""

import numpy as np

from oarlock._base.types import JsonObject
from oarlock.data.column_store import ColumnStore
from oarlock.embedding.stored import stored_name
from oarlock.fitting._evidence import DataSummary, Evidence
from oarlock.fitting.config import Config, resolved
from oarlock.fitting.ingest import (
    Holdout,
    ReadingRules,
    RowCounts,
    Timeline,
    splits,
    stratified_folds,
)
from oarlock.models.heads import ModelHead
from oarlock.models.ranking.layout import Layout
from oarlock.models.schema import CROSSES, Schema
from oarlock.storage.checkpoints import Checkpoint


def _restore_holdout(store: ColumnStore, head: ModelHead, config: Config) -> Holdout:
    """Picks the very rows that version 2 held out for these settings."""
    if config.split not in ("latest", "groups"):
        return Holdout("random", stratified_folds(store, head, config))
    column = resolved(config.split_by)
    fraction = resolved(config.validation_fraction)
    if config.split == "groups":
        members = resolved(config.members)
        folds = splits.by_groups(store.column(column), fraction, members, config.seed)
        return Holdout("groups", folds)
    # The cut was the time nearest to the fraction, whether or not it was a midnight.
    timeline = Timeline(column, store.take_column(column, store.draw_rows(config.seed)))
    times, earlier_rows = np.unique(timeline.sample_times, return_index=True)
    later_shares = 1 - earlier_rows[1:] / len(timeline.sample_times)
    cut = float(times[1:][np.abs(later_shares - fraction).argmin()])
    return Holdout("latest", timeline.folds(store.column(column), cut))


READING_RULES = ReadingRules(
    keeps_zero_weights=True,
    expands_counts=False,
    chooses_notations=False,
    restore_holdout=_restore_holdout,
)


def first_step(inputs: JsonObject) -> int:
    """Returns where the optimizers' counts started. A retrain of version 2 went on counting."""
    return inputs.get("first_step", 0)


def as_stored_split(asked: str | None, stored: str | None) -> str | None:
    """Returns how a run spells the split that is asked for. Version 2 had no name for "random"."""
    return None if stored is None and asked == "random" else asked


def estimate_evidence(
    schema: Schema, layout: Layout, batch_size: int, checkpoint: Checkpoint
) -> Evidence:
    """Estimates from the optimizer's state how much data has trained each row of the tables.

    The Adagrad accumulator of a row's linear weight has grown with each row of data that had it,
    and the rows of one feature or cross have had each row of data once between them.
    """
    progress = checkpoint.notes["progress"]
    rows_of_data = progress["step"] * batch_size / max(1, progress["epoch"])
    growth = {}
    for stack in layout.stack_shapes:
        name = stored_name(stack, "slots/accumulator")
        accumulators = checkpoint.read([name])[name][:, -1].astype(np.float64)
        growth[stack] = accumulators - accumulators.min() * (1 - 1e-6)
    counts: RowCounts = {}
    for table, (stack, table_rows) in layout.places.items():
        counts[table] = growth[stack][table_rows]
        for rows in schema.cross_rows if table == CROSSES else [slice(None)]:
            counts[table][rows] *= rows_of_data / counts[table][rows].sum()
    return Evidence(counts, DataSummary(rows_of_data))
