"""From files to a trained model in a run folder."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.data._examples import hold_out, read_labelled
from oarlock.data._files import DataFile, open_files
from oarlock.data._labels import Label
from oarlock.data._schema import Decision, Schema, infer
from oarlock.data._views import UNKNOWN
from oarlock.training._config import Config
from oarlock.training._metrics import summarize
from oarlock.training._ranker import Ranker
from oarlock.training._run import RunFolder
from oarlock.training._scoring import both_classes


@dataclass(frozen=True)
class Examples:
    ids: NDArray[np.int32]
    labels: NDArray[np.bool_]


@dataclass(frozen=True)
class Job:
    """Everything that is decided before the first step."""

    config: Config
    schema: Schema
    decisions: list[Decision]
    training: Examples
    validation: Examples


class Observer(Protocol):
    def note(self, text: str) -> None: ...

    def started(self, job: Job) -> None: ...

    def advanced(self, rows_done: int, rows_planned: int) -> None:
        """`rows_planned` grows each time that an improvement puts the early stop off."""

    def evaluated(self, record: dict[str, float], is_best: bool) -> None: ...


def fit(
    data: Sequence[Path], validation: Sequence[Path], out: Path, config: Config, observer: Observer
) -> dict[str, float]:
    """Train until the validation log-loss stops falling. Returns the best epoch's record."""
    folder = RunFolder(out)
    folder.check_unused()
    job = _plan(open_files(data), open_files(validation), config, observer)
    folder.create(job.config, job.schema)
    observer.started(job)
    return _train(job, folder, observer)


def _plan(
    files: Sequence[DataFile], held_files: Sequence[DataFile], config: Config, observer: Observer
) -> Job:
    if config.label is None:
        raise ValueError("Name the column to predict with --label.")
    name = files[0].find(config.label)
    uses = {
        next((file for file in files if column in file), files[0]).find(column): use
        for column, use in config.columns.items()
    }
    if name in uses:
        raise ValueError(f"{name!r} is the label, so it cannot also be set to {uses[name]!r}.")
    ignored = [column for column, use in uses.items() if use == "ignore"]
    # By folded name over all files, so that a column which some file lacks is an error.
    everywhere = {column.casefold(): column for file in files[::-1] for column in file.columns}
    columns = [c for _, c in sorted(everywhere.items()) if c != name and c not in ignored]

    table = read_labelled(files, columns, name, observer.note)
    label = Label.infer(name, table[name], config.positive)
    if not held_files:
        held = hold_out(label.encode(table[name]), config.validation_fraction, config.seed)
        table, held_table = table.filter(~held), table.filter(held)
    schema, decisions = infer(table, label, uses)
    decisions += [Decision(column, "ignore", "as asked") for column in ignored]
    if held_files:
        held_table = read_labelled(held_files, schema.columns, name, observer.note)

    def encode(rows: pa.Table) -> Examples:
        return Examples(schema.encode(rows), both_classes(label, rows))

    config = config.resolved(len(table)).replace(
        label=name, positive=label.positive, columns={d.column: d.use for d in decisions}
    )
    return Job(config, schema, decisions, encode(table), encode(held_table))


def _train(job: Job, folder: RunFolder, observer: Observer) -> dict[str, float]:
    config, rows = job.config, len(job.training.labels)
    assert config.batch_size is not None and config.patience is not None
    ranker = Ranker(job.schema, config, trainable=True)
    parameters, moments = ranker.init(float(job.training.labels.mean()))
    best: dict[str, float] = {}
    epoch, last_epoch = 0, min(config.epochs, 1 + config.patience)
    while epoch < last_epoch:
        epoch += 1
        rng = np.random.default_rng([config.seed, epoch])
        order, losses, start_time = rng.permutation(rows), [], time.perf_counter()
        for start in range(0, rows, config.batch_size):
            chosen = order[start : start + config.batch_size]
            ids = job.training.ids[chosen]
            # This trains the unknown rows, and keeps the model from leaning on any one column.
            ids[rng.random(ids.shape, np.float32) < config.unknown_rate] = UNKNOWN
            parameters, moments, loss = ranker.step(
                parameters, moments, ids, job.training.labels[chosen]
            )
            losses.append(loss)
            observer.advanced((epoch - 1) * rows + start + len(chosen), last_epoch * rows)
        train_loss = sum(map(float, losses)) / rows
        rows_per_s = rows / (time.perf_counter() - start_time)
        logits = ranker.logits(parameters, job.validation.ids)
        if not (np.isfinite(train_loss) and np.isfinite(logits).all()):
            raise ValueError(f"Training diverged in epoch {epoch}. Lower the learning rates.")
        record = {"epoch": epoch, "step": int(parameters.tables.step), "train_loss": train_loss}
        record |= summarize(job.validation.labels, logits) | {"rows_per_s": round(rows_per_s)}
        if not best or record["log_loss"] < best["log_loss"]:
            folder.save_model(ranker.to_arrays(parameters))
            best, last_epoch = record, min(config.epochs, epoch + config.patience)
        folder.log(record)
        observer.evaluated(record, record is best)
    return best
