"""Reads a job's files once, and settles the label's head, the weights and the validation rows."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oarlock._base import notices
from oarlock._base.options import option
from oarlock.data.cells import Cells, Chunk, Floats, Integers, Mask, count_rows, select_rows
from oarlock.data.column_store import ColumnStore
from oarlock.data.database import out_of_core
from oarlock.data.notations import UNDECIDED, Notation, Notations
from oarlock.data.scanning import read_labelled_chunks
from oarlock.data.scratch import ScratchFile
from oarlock.data.sources import Source
from oarlock.data.weights import RowWeights
from oarlock.fitting import _defaults
from oarlock.fitting.config import Config, resolved
from oarlock.fitting.ingest import _summed_logs
from oarlock.fitting.ingest._columns import ColumnRoles, assign_roles, unused_time_columns
from oarlock.fitting.ingest._counting import TrainingColumns
from oarlock.fitting.ingest._encoding import LabelledChunk
from oarlock.fitting.ingest._holdout import Holdout, choose_holdout
from oarlock.fitting.ingest._notations import settle_notations
from oarlock.fitting.ingest._reading import scan_together
from oarlock.fitting.ingest.splits import TRAIN_ONLY, VALIDATE_ONLY, Folds
from oarlock.models.heads import BinaryHead, JointHead, ModelHead, StoredHead, infer_head
from oarlock.models.schema import NO_ROW, Join, Schema, joined


class ReadingRules(NamedTuple):
    """How rows are read. A run of an older format resumes under the rules that it began with."""

    keeps_zero_weights: bool = False
    #: Whether weights may be counts, by which the rows are then repeated.
    expands_counts: bool = True
    chooses_notations: bool = True
    #: Picks the validation rows from stored settings, in place of `choose_holdout`.
    restore_holdout: Callable[[ColumnStore, ModelHead, Config], Holdout] | None = None


class Sample(NamedTuple):
    """Some rows in memory, in the order of the files."""

    cells: Chunk
    folds: Folds
    weights: Floats

    def where(self, rows: Mask | Integers) -> "Sample":
        return Sample(select_rows(self.cells, rows), self.folds[rows], self.weights[rows])


@dataclass(frozen=True)
class Dataset:
    """The rows of a job, parsed but not yet encoded.

    Attributes:
        config: The settings, with all worked out but those that follow from the training rows.
        roles: The part that each column plays.
        notations: Those of the columns that do not have the standard one.
        head: The label's head.
        store: The rows of the training files.
        weights: Their weights, which have a mean of 1.
        holdout: Which of them are validated on.
        read_validation_files: If there are files to validate on, it reads some of their columns.
    """

    config: Config
    roles: ColumnRoles
    notations: dict[str, Notation]
    head: StoredHead | JointHead
    store: ColumnStore
    weights: RowWeights
    holdout: Holdout
    read_validation_files: Callable[[Sequence[str]], ColumnStore] | None

    @functools.cached_property
    def sample(self) -> Sample:
        rows = self.store.draw_rows(self.config.seed)
        cells = self.store.sample(self.store.columns, self.config.seed)
        return Sample(cells, self.holdout.folds[rows], self.weights.read(cells))

    def validation_files(self, columns: Sequence[str]) -> ColumnStore | None:
        """Reads these columns of the files to validate on, or returns None if there are none."""
        return None if self.read_validation_files is None else self.read_validation_files(columns)

    def chunks(self, columns: Sequence[str], is_chosen: Mask) -> Iterator[LabelledChunk]:
        """Yields the chosen rows, with these columns and those that label, weigh, split or join."""
        extra = [*self.head.columns, *self.weights.columns, *filter(None, [self.config.split_by])]
        extra += [table.key for table in self.roles.side_tables]
        for rows, chunk in self.store.chunks(list(dict.fromkeys([*extra, *columns]))):
            is_kept = is_chosen[rows]
            if is_kept.any():
                kept = _select(chunk, is_kept)
                yield LabelledChunk(
                    kept, self.holdout.folds[rows][is_kept], self.weights.read(kept)
                )

    def validation_chunks(self, files: ColumnStore) -> Iterator[LabelledChunk]:
        """Yields the rows of `validation_files`, which are never repeated by their counts."""
        weights = RowWeights(self.weights.column).with_mean_of_one(files)
        for _, chunk in files.chunks(files.columns):
            folds = np.full(count_rows(chunk), VALIDATE_ONLY, np.int8)
            yield LabelledChunk(chunk, folds, weights.read(chunk))

    @contextlib.contextmanager
    def training_columns(self, is_chosen: Mask) -> Iterator[TrainingColumns]:
        """Yields the chosen rows in the form in which their values are counted."""

        def read(name: str) -> Iterator[tuple[Cells, Floats | None]]:
            for rows, chunk in self.store.chunks([name, *self.weights.columns]):
                if (is_kept := is_chosen[rows]).any():
                    kept = _select(chunk, is_kept)
                    yield kept[name], self.weights.read(kept) if self.weights.column else None

        with out_of_core() as connection:
            yield TrainingColumns(
                read=read,
                rows=int(is_chosen.sum()),
                sample=self.sample.cells,
                sample_weights=self.sample.weights,
                connection=connection,
                min_count=resolved(self.config.min_count),
                max_values=resolved(self.config.max_values),
            )

    def head_without_leak(self) -> StoredHead | JointHead:
        """Returns the head with its statistics taken from rows that are never validated on."""

        def read(label: str) -> Iterator[tuple[Cells, Floats]]:
            for chunk in self.chunks([], self.holdout.folds == TRAIN_ONLY):
                cells = chunk.cells[label]
                has_label = cells.filled_rows()
                yield cells[has_label], chunk.weights[has_label]

        for label in self.head.columns:
            if not any(len(cells) for cells, _ in read(label)):
                raise ValueError(
                    f"Only held-out rows have the label {label!r}. Add rows, or pick other ones to "
                    "validate on."
                )
        return self.head.refitted_by(lambda label: functools.partial(read, label))


def _select(chunk: Chunk, is_kept: Mask) -> Chunk:
    return chunk if is_kept.all() else select_rows(chunk, is_kept)


def read_dataset(
    sources: Sequence[Source],
    validation: Sequence[Source],
    side_files: Sequence[Sequence[Source]],
    config: Config,
    schema: Schema | None,
    rules: ReadingRules,
    file: ScratchFile,
) -> Dataset:
    """Parses the training files, and makes the decisions that need no features.

    All processes call this together, and each ends with all rows.

    Args:
        sources: The files to train on.
        validation: The files to validate on. Without any, some training rows are held out.
        side_files: The files of each table to join.
        config: The settings so far.
        schema: That of the run that resumes, or of the model that is retrained.
        rules: Those of the run's format version.
        file: Where to keep the rows. It must stay open for as long as the result is used.
    """
    roles = assign_roles(sources, side_files, config, schema)
    labels = roles.labels
    label = labels[0] if len(labels) == 1 else labels
    config = config.replace(label=label, weight=roles.weight, split_by=roles.split_by)
    is_split_settled = (
        rules.restore_holdout is not None
        or bool(validation)
        or bool(roles.split_by)
        or config.split == "random"
    )
    unused_times = [] if is_split_settled else unused_time_columns(sources, roles)
    keys = [table.key for table in roles.side_tables]
    columns = [*roles.inputs, *keys, *unused_times, *filter(None, [roles.split_by])]
    columns = list(dict.fromkeys(columns))

    notations = {} if schema is None else dict(schema.notations)
    undecided = _undecided_columns(roles, columns, schema) if rules.chooses_notations else []

    def read(files: Sequence[Source], notations: Notations, columns: Sequence[str]) -> ColumnStore:
        own = [name for name in [*columns, *keys] if name not in roles.side_columns]
        chunks = read_labelled_chunks(
            files, own, notations, labels, roles.weight, rules.keeps_zero_weights, scan_together
        )
        joins = [Join(table, notations) for table in roles.side_tables]
        store = ColumnStore((joined(chunk, joins) for chunk in chunks), file)
        if schema is None and files is sources:
            _check_matches(store, joins)
        return store

    # A label of NA is missing in any case, and has to be refused while its row is known.
    provisional = {name: UNDECIDED for name in undecided if name not in labels}
    store = read(sources, notations | provisional, columns)
    categories = [name for name, use in roles.uses.items() if use == "category"]
    notations |= settle_notations(store, undecided, categories, labels, config.seed)
    weights = RowWeights(roles.weight)
    if roles.weight and rules.expands_counts:
        if config.weight_is_count is None:
            others = [name for name in columns if name != roles.weight]
            is_summed = _summed_logs.is_summed(store, labels, others)
            config = config.replace(weight_is_count=is_summed)
        if config.weight_is_count:
            store, weights = _expand_counts(store, roles.weight, file)
    elif config.weight_is_count:
        raise ValueError(f"weight_is_count needs a column. Name it with {option('weight')}.")

    if schema is None:
        heads = [_fit_head(store, config, name, sources[0].holds_text(name)) for name in labels]
        head = heads[0] if len(heads) == 1 else JointHead(heads)
    else:
        head = schema.head
    config = _defaults.for_model(config, store.rows, head.num_outputs)

    if validation:
        if roles.split_by and rules.restore_holdout is None:
            raise ValueError(
                f"Give {option('validation')} or {option('split_by')}, not both: each picks the "
                "validation rows."
            )
        holdout = Holdout.for_validation_files(store.rows)
    elif rules.restore_holdout is not None:
        holdout = rules.restore_holdout(store, head, config)
    else:
        # A side table's dates are those of a user or an item, and not the row's.
        own_inputs = [name for name in roles.inputs if name not in roles.side_columns]
        config, holdout = choose_holdout(store, head, config, [own_inputs, unused_times])
    read_validation = functools.partial(read, validation, notations) if validation else None
    weights = weights.with_mean_of_one(store)
    return Dataset(config, roles, notations, head, store, weights, holdout, read_validation)


def _undecided_columns(
    roles: ColumnRoles, columns: Sequence[str], schema: Schema | None
) -> list[str]:
    """Returns the columns whose notation is for these rows to decide."""
    if schema is not None:
        fixed: set[str | None] = {*schema.columns, *schema.request_columns, *schema.notations}
        fixed |= {*roles.labels, roles.weight}
    else:
        # A declared feature gives TensorFlow's ids, which are those of the text as it is.
        fixed = {*roles.declared, roles.weight}
    return [name for name in [*roles.labels, *columns] if name not in fixed]


def _expand_counts(
    store: ColumnStore, column: str, file: ScratchFile
) -> tuple[ColumnStore, RowWeights]:
    weights = _summed_logs.weights_of_copies(store, column)
    expanded = ColumnStore(_summed_logs.repeat_rows(store, weights), file)
    notices.inform(
        f"{column!r} counts equal rows of a log, so the {store.rows:,} rows are trained on as "
        f"{expanded.rows:,}. If it does not, give the setting weight_is_count the value false."
    )
    return expanded, weights


def _check_matches(store: ColumnStore, joins: Sequence[Join]) -> None:
    for join in joins:
        table = join.table
        if not any((join.rows_of(keys) != NO_ROW).any() for keys in store.column(table.key)):
            example = next(store.column(table.key)).to_list()[0]
            raise ValueError(
                f"No {table.key!r} of the rows is in {table.name}. They have {example!r:.40}, "
                f"and it has {table.keys[0]!r:.40}. Spell them alike."
            )


def _fit_head(store: ColumnStore, config: Config, label: str, is_text: bool) -> StoredHead:
    def read() -> Iterator[Cells]:
        # Only one of several labels may be missing.
        return (cells[cells.filled_rows()].compacted() for cells in store.column(label))

    if not any(map(len, read())):
        raise ValueError(f"The label {label!r} is missing in every row.")
    task = config.for_label(config.task, label)
    head = infer_head(label, read, task, config.for_label(config.positive, label), is_text)
    if config.negative_rate is not None and len(config.labels) > 1:
        raise ValueError(
            f"{option('negative_rate')} is for one label. With several, weigh rows by "
            f"{option('weight')}."
        )
    if config.negative_rate is not None and not isinstance(head, BinaryHead):
        raise ValueError(
            f"{option('negative_rate')} is for two classes, and {label!r} is {head.task}."
        )
    return head
