"""Trains a run from its data to its end, or resumes it: the work of `oarlock train`.

The steps are to prepare the job, to create or check the folder, to train the first stage, to decide
which model to keep, and to let that one learn the held-out rows. Each step leaves enough in the
folder for the same call to go on from there. All processes of a job go through them together.
"""

import contextlib
import hashlib
import itertools
import json
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from oarlock._base import notices
from oarlock._base.options import option
from oarlock._base.remote import Location
from oarlock._base.types import Json, JsonObject
from oarlock.data.sources import Data, ReadHints, Source, open_sources
from oarlock.fitting import _history, _prior, _retraining, _saved_job, _verdict, _version_2
from oarlock.fitting._parent import Parent
from oarlock.fitting._preparation import (
    StoredRun,
    StoredStage,
    known_schema,
    prepare_job,
    read_hints,
)
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.config import Config
from oarlock.fitting.job import Job, Stage
from oarlock.fitting.report import Reporter
from oarlock.fitting.run_folder import FINAL, PREVIOUS, Outcome, RunFolder, describe_files
from oarlock.models.evaluation import worse_than_constant
from oarlock.runtime.messages import first_of, gather
from oarlock.training import EarlyStopping, Hook, Trainer

#: A run checks its files by their checksums, so the trainer need not recognise its data itself.
_DATA_NAME = "rows"


class _Given(NamedTuple):
    """A run's data as the user has named it."""

    training: Data
    validation: Data | None
    join: Sequence[Data]


class _Opened(NamedTuple):
    training: list[Source]
    validation: list[Source]
    #: The files of each side table.
    side_files: list[list[Source]]


class Observer:
    """Is told when each stage starts, and may add hooks to its trainer. This one does nothing."""

    def started(self, job: Job, trainer: Trainer) -> Sequence[Hook]:
        return []

    def started_final(self, stage: Stage, trainer: Trainer) -> Sequence[Hook]:
        return []


def train_run(
    data: Data,
    validation: Data | None,
    out: Location,
    asked: Config,
    mesh: Mesh,
    checkpoint_every: str = "10m",
    observer: Observer | None = None,
    with_report: bool = False,
    may_resume: bool = True,
    join: Sequence[Data] = (),
) -> JsonObject:
    """Trains, or resumes, to the end.

    Args:
        data: The rows to train on.
        validation: The rows to validate on, or None to hold some of the others out.
        out: The run's folder.
        asked: The settings as the user has given them.
        mesh: The devices to train on.
        checkpoint_every: A number of steps, or a time such as "30s".
        observer: Follows the training.
        with_report: Whether to measure the model and write its page.
        may_resume: False if `out` is temporary, which spares it a copy of the encoded rows.
        join: The side tables.

    Returns:
        What `oarlock train --json` prints.
    """
    with notices.collecting_warnings() as warnings_so_far:
        run = _Run(RunFolder(out), mesh, checkpoint_every, observer or Observer(), warnings_so_far)
        with run.open(_Given(data, validation, join), asked) as job:
            with run.saving(job) if may_resume else contextlib.nullcontext():
                result = run.train(job, with_report)
            run.remove_saved_job()
            return result


class _Run:
    """The state of one call of `train_run`."""

    def __init__(
        self,
        folder: RunFolder,
        mesh: Mesh,
        save_every: str,
        observer: Observer,
        warnings_so_far: list[str],
    ) -> None:
        self._folder = folder
        self._mesh = mesh
        self._save_every = save_every
        self._observer = observer
        #: Grows with the warnings of this call, and has those of the call that made the folder.
        self._warnings = warnings_so_far
        #: The model that a retrain starts from, for as long as it is needed.
        self._parent: Parent | None = None
        #: Whether a later call could gain from a copy of the encoded rows that it does not have.
        self._needs_saving = True

    def open(self, given: _Given, asked: Config) -> contextlib.AbstractContextManager[Job]:
        """Prepares the job, and holds its folder for the length of the block."""
        if first_of(self._folder.has_run):
            return self._open_existing(given, asked)
        return self._open_new(given, asked)

    @contextlib.contextmanager
    def _open_new(self, given: _Given, asked: Config) -> Iterator[Job]:
        config = asked
        parent_run = None if asked.init_from is None else RunFolder(asked.init_from)
        if parent_run is not None:
            config = _retraining.inherit_settings(asked, parent_run)
            self._parent = Parent.load(parent_run.kept())
        hints = read_hints(config, known_schema(None, self._parent))
        with _open_data(given, hints) as (sources, validation_sources, side_files):
            learned = [] if parent_run is None else first_of(parent_run.learned_files)
            inputs = _agree_on_inputs(asked, sources, validation_sources, side_files, learned)
            first_of(self._folder.check_unused)
            if parent_run is not None:
                skipped = _retraining.find_repeated_files(inputs["training"], learned, parent_run)
                inputs |= {"learned_before": learned, "skipped": skipped}
                sources = _without_skipped(sources, inputs)
                if not validation_sources:
                    config = _retraining.inherit_split(config, asked, parent_run, sources)
            with prepare_job(
                sources, validation_sources, config, None, self._parent, side_files
            ) as job:
                # This raises if the job does not fit in memory. It must then leave no folder,
                # which would refuse the smaller settings that remedy it.
                (job.final or job.first).ranker().embedding(self._mesh)
                with self._folder.locked():
                    inputs["choices"] = _retraining.users_choices(asked, parent_run)
                    if parent_run is not None and first_of(parent_run.is_finished):
                        inputs["history"] = parent_run.outcome().history
                    self._create_folder(job, inputs)
                    yield job

    @contextlib.contextmanager
    def _open_existing(self, given: _Given, asked: Config) -> Iterator[Job]:
        folder = self._folder
        config = folder.config()
        stored = self._read_stored()
        hints = read_hints(config, stored.first.schema)
        with _open_data(given, hints) as (sources, validation_sources, side_files):
            first_inputs = first_of(folder.inputs)
            earlier = first_inputs["training"]
            inputs = _agree_on_inputs(asked, sources, validation_sources, side_files, earlier)
            with folder.locked():
                folder.check_same_inputs(inputs)
                sources = _without_skipped(sources, first_inputs)
                for warning in first_inputs.get("warnings", []):
                    notices.warn(warning)
                if config.init_from is not None and not stored.is_finished:
                    self._load_copy_of_parent(stored)
                with _saved_job.opened(folder) as saved:
                    if saved is not None:
                        self._needs_saving = False
                        yield saved
                        return
                self._needs_saving = not stored.is_finished and not stored.is_version_2
                with prepare_job(sources, validation_sources, config, stored, self._parent) as job:
                    yield job

    def _read_stored(self) -> StoredRun:
        folder = self._folder
        if folder.is_version_2():
            first = StoredStage(folder.schema(), evidence=None)
            return StoredRun(first, final=None, is_finished=False, is_version_2=True)
        first = StoredStage(folder.schema(), folder.evidence())
        final_folder = folder.subfolder(FINAL)
        final = None
        if first_of(final_folder.has_config):
            final = StoredStage(final_folder.schema(), final_folder.evidence())
        return StoredRun(first, final, first_of(folder.is_finished), is_version_2=False)

    def _load_copy_of_parent(self, stored: StoredRun) -> None:
        folder = self._folder
        if not stored.is_version_2:
            self._parent = Parent.load(folder.subfolder(PREVIOUS))
        elif not first_of(folder.checkpoints.steps):
            raise ValueError(
                f"{folder.location} was begun by an older Oarlock, and has not saved a step. "
                "Remove it, and run this command again."
            )

    def _create_folder(self, job: Job, inputs: JsonObject) -> None:
        inputs = inputs | {
            "rows": job.first.examples.training.rows,
            "warnings": self._warnings,
            "has_odd_labels": job.has_suspect_labels,
        }
        parent = self._parent
        # All processes have to look for the step, though only the first one copies it.
        parent_step = 0 if parent is None else parent.folder.best_step()

        def create() -> None:
            self._folder.begin(inputs)
            if parent is not None:
                # With a copy of its own, the run resumes whatever becomes of the other folder.
                parent.folder.copy_model(parent_step, self._folder.subfolder(PREVIOUS))
            _describe_stage(self._folder, job.first)

        first_of(create)

    @contextlib.contextmanager
    def saving(self, job: Job) -> Iterator[None]:
        """Copies the encoded rows into the folder during the block, for a call that resumes."""
        with ThreadPoolExecutor(1) as thread:
            if not self._needs_saving or jax.process_index() != 0:
                yield
                return
            saved = thread.submit(_saved_job.save, job, self._folder)
            yield
            saved.result()

    def remove_saved_job(self) -> None:
        first_of(lambda: _saved_job.remove(self._folder))

    def train(self, job: Job, with_report: bool) -> JsonObject:
        """Trains what is left of the job, and returns the run's result."""
        folder = self._folder
        inputs = first_of(folder.inputs)
        ranker = job.first.ranker(_version_2.first_step(inputs))
        reporter = Reporter(job, ranker, folder) if with_report else None
        best, steps = self._train_first(job, ranker, reporter)
        if first_of(folder.is_finished):
            outcome = folder.outcome()
            for warning in outcome.result["warnings"]:
                notices.warn(warning)
        else:
            outcome = self._finish(job, best, steps, inputs)
        if reporter is not None:
            reporter.write()
        return outcome.result

    def _train_first(
        self, job: Job, ranker: Ranker, reporter: Reporter | None
    ) -> tuple[JsonObject, int]:
        """Returns the best validation record, and how many steps there were."""
        examples = job.first.examples
        settings = ranker.settings
        trainer = self._build_trainer(job.first, ranker, self._folder, self._parent, job.constant)
        with _explaining_divergence(trainer):
            trainer.train(
                ranker.epochs(examples.training),
                name=_DATA_NAME,
                epochs=settings.epochs,
                validation=ranker.validation_batches(examples.validation),
                early_stopping=EarlyStopping(
                    ranker.schema.head.criterion, maximize=False, patience=settings.patience
                ),
                hooks=self._observer.started(job, trainer),
            )
            if trainer.best is None:
                raise FloatingPointError
        # The user is told here if a resumed run has lost its best checkpoint since.
        self._folder.read_best(lambda checkpoint: None)
        best = trainer.best
        steps = trainer.step
        if reporter is not None:
            reporter.measure(trainer)
        return best, steps

    def _finish(self, job: Job, best: JsonObject, steps: int, inputs: JsonObject) -> Outcome:
        """Settles which model is kept, and has a new one learn from the held-out rows."""
        has_suspect_labels = inputs.get("has_odd_labels", False)
        reason = _verdict.reason_to_keep_previous(job, best, has_suspect_labels)
        keeps_previous = reason is not None
        part = None
        if reason is not None:
            notices.warn(reason)
            part = PREVIOUS
        elif job.final is not None:
            steps += self._train_final(job.final)
            part = FINAL

        figures = _verdict.figures_of_kept(best, keeps_previous)
        # On broken labels any model loses to a constant, and those have been named already.
        if not (keeps_previous and has_suspect_labels):
            for warning in worse_than_constant(job.first.schema.head, figures):
                notices.warn(warning)
        history = _history.extended(inputs.get("history", []), best, job.held_out == "latest")
        result = figures | {
            **_history.recent_figures(history),
            "held_out": job.held_out,
            "split_by": job.first.config.split_by,
            "kept": "previous" if keeps_previous else "new",
            "total_steps": steps,
            "warnings": self._warnings,
        }
        outcome = Outcome(part, result, history)
        # A run of format version 2 has no evidence, and its folder stays in that format.
        if job.first.evidence is not None:
            first_of(lambda: self._folder.finish(outcome))
        return outcome

    def _train_final(self, stage: Stage) -> int:
        """Updates the run's best model with the held-out rows, and returns the number of steps."""
        folder = self._folder.subfolder(FINAL)
        ranker = stage.ranker()
        # The models that this stage does not train are let go, to save memory.
        self._parent = None
        if not first_of(folder.has_config):
            first_of(lambda: _describe_stage(folder, stage))
        best = None if first_of(folder.checkpoints.steps) else Parent.load(self._folder)
        trainer = self._build_trainer(stage, ranker, folder, best, constant=None, keep=2)
        del best
        with _explaining_divergence(trainer):
            trainer.train(
                ranker.epochs(stage.examples.training),
                name=_DATA_NAME,
                epochs=ranker.settings.epochs,
                hooks=self._observer.started_final(stage, trainer),
            )
        return trainer.step

    def _build_trainer(
        self,
        stage: Stage,
        ranker: Ranker,
        folder: RunFolder,
        parent: Parent | None,
        constant: list[float] | None,
        **options: object,
    ) -> Trainer:
        """Builds a trainer that resumes from `folder`, or else starts from any `parent`."""
        options |= {"folder": folder, "save_every": self._save_every}
        if parent is not None and not first_of(folder.checkpoints.steps):
            options["warm_start"] = _prior.warm_start(parent, ranker, stage.examples.training)
        # The trainer's warnings, such as of a damaged checkpoint, become the run's own.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            trainer = ranker.trainer(self._mesh, constant, **options)
        for warning in caught:
            notices.warn(str(warning.message))
        return trainer


@contextlib.contextmanager
def _open_data(given: _Given, hints: ReadHints) -> Iterator[_Opened]:
    with contextlib.ExitStack() as stack:
        validation = [] if given.validation is None else given.validation
        opened = _Opened(
            stack.enter_context(open_sources(given.training, hints)),
            stack.enter_context(open_sources(validation, hints)),
            [stack.enter_context(open_sources(table, ReadHints())) for table in given.join],
        )
        if not all(opened.side_files):
            raise ValueError("A side table to join has no file.")
        yield opened


def _agree_on_inputs(
    asked: Config,
    sources: Sequence[Source],
    validation: Sequence[Source],
    side_files: Sequence[Sequence[Source]],
    earlier: Sequence[JsonObject],
) -> JsonObject:
    """Returns what a command must repeat to resume a run, which all processes must have alike.

    The files are described so that they can be compared with the `earlier` ones.
    """
    if not sources:
        raise ValueError("Name one or more files to train on.")
    side = list(itertools.chain(*side_files))
    by_role = {"training": sources, "validation": validation, "side": side}
    check_alike([[source.size for source in files] for files in by_role.values()])
    inputs: JsonObject = {role: describe_files(x, earlier) for role, x in by_role.items()}
    inputs["asked"] = asked.model_dump()
    check_alike(inputs)
    return inputs


def check_alike(value: Json) -> None:
    """Refuses settings or files that are not the same in all processes."""
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
    if len(set(gather(digest))) > 1:
        raise ValueError("The processes have different settings or files. Give all the same.")


def _without_skipped(sources: Sequence[Source], inputs: JsonObject) -> list[Source]:
    skipped = set(inputs.get("skipped", []))
    return [source for position, source in enumerate(sources) if position not in skipped]


def _describe_stage(folder: RunFolder, stage: Stage) -> None:
    assert stage.evidence is not None
    folder.describe_model(stage.config, stage.schema, stage.evidence)


@contextlib.contextmanager
def _explaining_divergence(trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except FloatingPointError:
        raise ValueError(
            f"Training diverged after step {trainer.step}. Lower the settings table_learning_rate "
            f"and dense_learning_rate, for example in a file for {option('config')}."
        ) from None
