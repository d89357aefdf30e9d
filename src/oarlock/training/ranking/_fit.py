"""From files to a trained model in a run folder."""

import contextlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from jax.sharding import Mesh

from oarlock._checks import difference
from oarlock.data._files import open_files
from oarlock.data._schema import Schema
from oarlock.parallel._messages import first_of
from oarlock.serving._batching import LARGEST
from oarlock.serving._ready import TABLE
from oarlock.training._hooks import EarlyStopping, Hook
from oarlock.training._trainer import Trainer
from oarlock.training._warm import WarmStart
from oarlock.training.ranking._config import Config
from oarlock.training.ranking._job import Job, plan
from oarlock.training.ranking._ranker import Batches, trainer_for
from oarlock.training.ranking._run import RunFolder, describe_inputs

#: The settings that give the weights their shapes and their meaning.
_FIXED_BY_WEIGHTS = ("label", "positive", "dim", "hidden", "columns")
#: And those that a run takes over besides, as they do not follow from the day's rows.
_INHERITED = ("validation_fraction", "table_learning_rate", "dense_learning_rate", "unknown_rate")


class Observer(Protocol):
    def note(self, text: str) -> None: ...

    def started(self, job: Job, trainer: Trainer) -> Hook: ...


def fit(
    data: Sequence[Path],
    validation: Sequence[Path],
    out: Path,
    asked: Config,
    mesh: Mesh,
    checkpoint_every: str,
    observer: Observer,
) -> dict[str, Any]:
    """Train, or resume, until the validation log-loss stops falling. Returns the best record."""
    folder, files = RunFolder(out), (open_files(data), open_files(validation))
    inputs = describe_inputs(asked, data, validation)
    if inputs != first_of(lambda: inputs):
        raise ValueError("The processes have different settings or files. Give all the same.")
    with contextlib.ExitStack() as stack:
        if first_of(folder.has_run):
            stack.enter_context(folder.locked())
            folder.check_same(inputs)
            job = plan(*files, folder.config(), observer.note, folder.schema())
        else:
            first_of(folder.check_unused)
            if asked.init_from is None:
                job = plan(*files, asked, observer.note)
            else:
                parent = RunFolder(Path(asked.init_from))
                job = plan(*files, _inherited(asked, parent), observer.note, parent.schema(), True)
            stack.enter_context(folder.locked())
            first_of(lambda: folder.create(job.config, job.schema, inputs))
        return _train(job, folder, mesh, checkpoint_every, observer)


def _train(
    job: Job, folder: RunFolder, mesh: Mesh, checkpoint_every: str, observer: Observer
) -> dict[str, Any]:
    config, start = job.config, None
    if config.init_from is not None and not first_of(folder.checkpoints.steps):
        start = _warm_start(RunFolder(Path(config.init_from)), job.schema)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        rate = float(job.training.labels.mean())
        options = {"folder": folder, "warm_start": start, "save_every": checkpoint_every}
        trainer = trainer_for(job.schema, config, rate, mesh, **options)
    for warning in caught:
        observer.note(f"Warning: {warning.message}")

    def batches(epoch: int) -> Batches:
        assert config.batch_size is not None
        seed = config.seed, epoch
        return Batches(job.schema, job.training, config.batch_size, seed, config.unknown_rate)

    try:
        trainer.train(
            batches,
            epochs=config.epochs,
            validation=Batches(job.schema, job.validation, LARGEST),
            early_stopping=EarlyStopping("log_loss", patience=config.patience),
            hooks=[observer.started(job, trainer)],
        )
        if trainer.best is None:
            raise FloatingPointError
    except FloatingPointError:
        raise ValueError(
            f"Training diverged after step {trainer.step}. Lower the learning rates in a --config."
        ) from None
    # A resumed run's best may have been lost since.
    folder.checkpoints.load("best", lambda checkpoint: None, observer.note)
    return trainer.best


def _inherited(asked: Config, parent: RunFolder) -> Config:
    old = parent.config()
    if not parent.checkpoints.steps():
        raise ValueError(f"{parent.path} has no checkpoint to start from.")
    fixed = old.model_dump(include=set(_FIXED_BY_WEIGHTS))
    given = asked.model_dump(include=set(_FIXED_BY_WEIGHTS), exclude_unset=True, exclude_none=True)
    # Leaving out a column that the model never had is no change.
    named = {k: v for k, v in given.pop("columns", {}).items() if k in old.columns or v != "ignore"}
    if change := difference(fixed, fixed | given | {"columns": old.columns | named}):
        raise ValueError(
            f"{parent.path} has {change}, and its weights fit nothing else. Leave that setting "
            "out, or train without --init-from."
        )
    kept = old.model_dump(include=set(_INHERITED) - asked.model_fields_set)
    return asked.replace(**fixed, **kept)


def _warm_start(parent: RunFolder, schema: Schema) -> WarmStart:
    """Each view has grown at its end, which has moved the views after it."""
    old = parent.schema()
    sources = np.full(schema.first_rows[-1], -1)
    for view, was, now in zip(old.views, old.first_rows, schema.first_rows, strict=False):
        sources[now : now + view.rows] = np.arange(was, was + view.rows)
    vocabularies = {f"table/{TABLE}": (range(old.first_rows[-1]), sources.tolist())}
    return WarmStart(parent.path, vocabularies=vocabularies, with_optimizer_state=True)
