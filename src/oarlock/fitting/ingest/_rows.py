"""A job's rows as they were read: on disk by column, weighed, and split for validation."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data import _weights
from oarlock.data._cells import Cells, Chunk, rows_in
from oarlock.data._examples import labelled
from oarlock.data._shelf import Shelf
from oarlock.data._spool import Spool
from oarlock.data._weights import Weights
from oarlock.data.sources import Source
from oarlock.fitting import _defaults
from oarlock.fitting._config import FORMAT_VERSION, Config
from oarlock.fitting.ingest import _holdout
from oarlock.fitting.ingest._examples import Part
from oarlock.fitting.ingest._holdout import Holdout
from oarlock.fitting.ingest._inference import Training
from oarlock.fitting.ingest._names import Names, names_in, unused_times
from oarlock.fitting.ingest._split import HELD, TRAINED, Folds
from oarlock.models.schema._labels import Binary, Label, Quantity, infer_label
from oarlock.models.schema._schema import Schema

Note = Callable[[str], None]


class Sample(NamedTuple):
    cells: Chunk
    folds: Folds
    weights: NDArray[Any]

    def where(self, is_chosen: NDArray[np.bool_]) -> "Sample":
        cells = {name: own[is_chosen] for name, own in self.cells.items()}
        return Sample(cells, self.folds[is_chosen], self.weights[is_chosen])


@dataclass(frozen=True)
class Rows:
    #: With all settings but those that follow from the number of training rows.
    config: Any
    names: Names
    label: Label
    spool: Spool
    weights: Weights
    holdout: Holdout
    #: Reads the named columns of the files to validate on, if there are any.
    read_validation: Callable[[Sequence[str]], Spool] | None

    @functools.cached_property
    def sample(self) -> Sample:
        chosen = self.spool.draw(self.config.seed)
        cells = self.spool.sample(self.spool.columns, chosen)
        return Sample(cells, self.holdout.folds[chosen], self.weights.of(cells))

    def parts(self, columns: Sequence[str], is_chosen: NDArray[np.bool_]) -> Iterator[Part]:
        """The chosen rows, with these columns and those that weigh and split them."""
        extra = [self.label.column, *self.weights.columns, *filter(None, [self.config.split_by])]
        for rows, chunk in self.spool.chunks(list(dict.fromkeys([*extra, *columns]))):
            own = is_chosen[rows]
            if own.any():
                chunk = chunk if own.all() else {name: cells[own] for name, cells in chunk.items()}
                yield Part(chunk, self.holdout.folds[rows][own], self.weights.of(chunk))

    def parts_of_files(self, spool: Spool) -> Iterator[Part]:
        """Rows of the files to validate on, which are never repeated."""
        weights = Weights(self.weights.column).with_mean_of_one(spool)
        for _, chunk in spool.chunks(spool.columns):
            yield Part(chunk, np.full(rows_in(chunk), HELD, np.int8), weights.of(chunk))

    def training(self, is_chosen: NDArray[np.bool_], connection: Any) -> Training:
        """The chosen rows, to count their values."""

        def read(name: str) -> Iterator[tuple[Cells, NDArray[Any]]]:
            for rows, chunk in self.spool.chunks([name, *self.weights.columns]):
                yield chunk[name][is_chosen[rows]], self.weights.of(chunk)[is_chosen[rows]]

        limits = self.config.min_count, self.config.max_values
        sample = self.sample
        return Training(
            read, int(is_chosen.sum()), sample.cells, sample.weights, connection, *limits
        )

    def unjudged_label(self) -> Label:
        """The label, with a quantity's mean and unit taken from rows that judge no model."""
        label, is_unjudged = self.label, self.holdout.folds == TRAINED
        if not isinstance(label, Quantity):
            return label

        def read() -> Iterator[tuple[Cells, NDArray[Any]]]:
            return (
                (part.chunk[label.column], part.weights) for part in self.parts([], is_unjudged)
            )

        return Quantity.fit(label.column, read, unit_if_constant=label.unit)


def read_rows(
    sources: Sequence[Source],
    validation: Sequence[Source],
    config: Config,
    known: Schema | None,
    version: int,
    shelf: Shelf,
    note: Note,
) -> Rows:
    """Reads the files onto the shelf, and decides the label, the weights and the split.

    Args:
        known: The schema of the run that resumes, or of the model that is retrained.
        version: The run's format version, whose rules for picking rows must hold if it resumes.
    """
    names = names_in(sources, config, known)
    config, is_old = names.config, version < FORMAT_VERSION
    looks_for_time = not (is_old or validation or config.split_by or config.split == "random")
    unused = unused_times(sources, names) if looks_for_time else []
    columns = list(dict.fromkeys([*names.inputs, *unused, *filter(None, [config.split_by])]))

    def spooled(files: Sequence[Source], columns: Sequence[str]) -> Spool:
        return Spool(labelled(files, columns, names.label, config.weight, note, is_old), shelf)

    spool, weights = spooled(sources, columns), Weights(config.weight)
    if config.weight and not is_old:
        config, spool, weights = _with_counts_spelled_out(config, spool, columns, shelf, note)
    elif config.weight_is_count:
        raise ValueError("weight_is_count needs a column. Name it with --weight.")
    label = known.label if known else _label(spool, config, sources[0].holds_text(names.label))
    config = _defaults.before_split(config, spool.rows, label.outputs)
    if is_old:
        is_old_network = known is not None and known.spreads is None
        holdout = _holdout.as_when_stored(spool, label, config, bool(validation), is_old_network)
    else:
        config, holdout = _holdout.hold_out(
            spool, label, config, bool(validation), [names.inputs, unused], note
        )
    read_validation = functools.partial(spooled, validation) if validation else None
    return Rows(
        config, names, label, spool, weights.with_mean_of_one(spool), holdout, read_validation
    )


def _with_counts_spelled_out(
    config: Any, spool: Spool, columns: Sequence[str], shelf: Shelf, note: Note
) -> tuple[Config, Spool, Weights]:
    if config.weight_is_count is None:
        others = [name for name in columns if name != config.weight]
        config = config.replace(weight_is_count=_weights.is_summed(spool, config.label, others))
    if not config.weight_is_count:
        return config, spool, Weights(config.weight)
    weights = _weights.as_counts(spool, config.weight)
    repeated = Spool(_weights.repeated(spool, weights), shelf)
    note(
        f"{config.weight!r} counts equal rows of a log, so the {spool.rows:,} rows are trained on "
        f"as {repeated.rows:,}. If it does not, set weight_is_count = false in a --config."
    )
    return config, repeated, weights


def _label(spool: Spool, config: Any, is_text: bool) -> Label:
    read = functools.partial(spool.cells, config.label)
    label = infer_label(config.label, read, config.task, config.positive, is_text)
    if config.negative_rate is not None and not isinstance(label, Binary):
        raise ValueError(
            f"--negative-rate is for two classes, and {label.column!r} is {label.task}."
        )
    return label
