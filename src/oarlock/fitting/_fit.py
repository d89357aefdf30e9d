"""From data to a trained model in a run folder."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from jax.sharding import Mesh

from oarlock._base.remote import Location
from oarlock.data.sources import Expected, Source, opened
from oarlock.fitting import _history, _prior, _retraining, _verdict
from oarlock.fitting._config import FORMAT_VERSION, Config
from oarlock.fitting._job import Fitted, Job, Stage, Stored, planned
from oarlock.fitting._parent import Parent
from oarlock.fitting._ranker import Ranker
from oarlock.fitting._run import FINAL, PREVIOUS, Outcome, RunFolder, describe_inputs
from oarlock.fitting.report._writing import Reporting
from oarlock.models.schema._schema import Schema
from oarlock.runtime.batching import LARGEST
from oarlock.runtime.messages import first_of
from oarlock.serving._measures import against_constant, judged_by
from oarlock.training import EarlyStopping, Hook, Trainer

#: A run checks its files by their checksums, so the trainer need not recognise its data.
_ROWS = "rows"


class Observer(Protocol):
    def note(self, text: str) -> None: ...

    def started(self, job: Job, trainer: Trainer) -> Sequence[Hook]: ...

    def started_final(self, stage: Stage, trainer: Trainer) -> Sequence[Hook]: ...


def fit(
    data: Any,
    validation: Any,
    out: Location,
    asked: Config,
    mesh: Mesh,
    checkpoint_every: str,
    observer: Observer,
    with_report: bool = False,
) -> dict[str, Any]:
    """Train, or resume, to the end. Returns what `oarlock train --json` prints."""
    run = _Run(RunFolder(out), mesh, checkpoint_every, observer)
    with run.opened(data, validation, asked) as job:
        return run.train(job, with_report)


def expected(config: Config, known: Schema | None = None) -> Expected:
    return Expected([config.label] if config.label else [], None, known.unnamed if known else 0)


class _Run:
    """One call of the command. All processes go through it together."""

    def __init__(self, folder: RunFolder, mesh: Mesh, save_every: str, observer: Observer) -> None:
        self._folder, self._mesh, self._save_every = folder, mesh, save_every
        self._observer = observer
        self._parent: Parent | None = None
        #: Of this call, and of the one that made the folder.
        self._warnings: list[str] = []

    def note(self, text: str) -> None:
        if text.startswith("Warning: "):
            if text.removeprefix("Warning: ") in self._warnings:
                return
            self._warnings.append(text.removeprefix("Warning: "))
        self._observer.note(text)

    @contextlib.contextmanager
    def opened(self, data: Any, validation: Any, asked: Config) -> Iterator[Job]:
        """Plans the job, and holds its folder for the length of the block."""
        folder, config, stored = self._folder, asked, None
        source = None if asked.init_from is None else RunFolder(asked.init_from)
        if first_of(folder.has_run):
            config, stored = folder.config(), self._stored()
        elif source is not None:
            config = _retraining.inherited(asked, source)
            self._parent = Parent.load(source.kept(self.note), self.note)
        known = self._parent.model.schema if self._parent else None
        known = stored.first.schema if stored else known
        with contextlib.ExitStack() as stack:
            sources, held = (
                stack.enter_context(opened(own, expected(config, known), self.note))
                for own in (data, [] if validation is None else validation)
            )
            inputs = _agreed_inputs(asked, sources, held)
            if stored:
                stack.enter_context(folder.locked())
                folder.check_same(inputs)
                self._resume(config, stored)
            else:
                first_of(folder.check_unused)
                if source is not None and not held:
                    config = _retraining.with_inherited_split(config, asked, source, sources)
            job = stack.enter_context(
                planned(sources, held, config, self.note, stored, self._parent)
            )
            if not stored:
                # A job that does not fit must leave no folder that would refuse its remedy.
                (job.final or job.first).ranker().embedding(self._mesh)
                stack.enter_context(folder.locked())
                inputs["choices"] = _retraining.choices(asked, source)
                if source is not None and first_of(source.is_finished):
                    inputs["history"] = source.outcome().history
                self._create(job, inputs)
            yield job

    def train(self, job: Job, with_report: bool) -> dict[str, Any]:
        folder, inputs = self._folder, first_of(self._folder.inputs)
        ranker = job.first.ranker(inputs.get("first_step", 0))
        report = Reporting(job, ranker, folder, self._observer.note) if with_report else None
        best, steps = self._train_first(job, ranker, report)
        outcome = folder.outcome() if first_of(folder.is_finished) else None
        if outcome is None:
            outcome = self._finish(job, best, steps, inputs)
        else:
            for text in outcome.result["warnings"]:
                self.note(f"Warning: {text}")
        if report:
            report.write()
        return outcome.result

    def _stored(self) -> Stored:
        folder, final = self._folder, self._folder.part(FINAL)
        version = folder.version()
        if version < FORMAT_VERSION:
            return Stored(version, Fitted(folder.schema(), None), None, False)
        has_final = first_of(final.has_config)
        return Stored(
            version,
            Fitted(folder.schema(), folder.evidence(self.note)),
            Fitted(final.schema(), final.evidence(self.note)) if has_final else None,
            first_of(folder.is_finished),
        )

    def _resume(self, config: Config, stored: Stored) -> None:
        folder = self._folder
        for text in first_of(folder.inputs).get("warnings", []):
            self.note(f"Warning: {text}")
        if config.init_from is None or stored.is_finished:
            return
        if stored.version == FORMAT_VERSION:
            self._parent = Parent.load(folder.part(PREVIOUS), self.note)
        elif not first_of(folder.checkpoints.steps):
            raise ValueError(
                f"{folder.location} was begun by an older Oarlock, and has not saved a step. "
                "Remove it, and run this command again."
            )

    def _create(self, job: Job, inputs: dict[str, Any]) -> None:
        inputs = inputs | {
            "rows": job.first.examples.training.rows,
            "warnings": self._warnings,
            "has_odd_labels": job.has_odd_labels,
        }
        previous = self._parent.folder if self._parent else None
        step = previous.best_step() if previous else None

        def create() -> None:
            self._folder.begin(inputs)
            if previous and step is not None:
                # With a copy of its own, the run resumes whatever becomes of the other folder.
                previous.copy_model(step, self._folder.part(PREVIOUS))
            _write_stage(self._folder, job.first)

        first_of(create)

    def _train_first(
        self, job: Job, ranker: Ranker, report: Reporting | None
    ) -> tuple[dict[str, Any], int]:
        """Returns the best validation, and how many steps there were."""
        stage, config = job.first, ranker.config
        trainer = self._trainer(stage, ranker, self._folder, self._parent, job.constant)
        with _explained_divergence(trainer):
            trainer.train(
                ranker.epochs(stage.examples.training),
                name=_ROWS,
                epochs=config.epochs,
                validation=ranker.batches(stage.examples.validation, LARGEST),
                early_stopping=EarlyStopping(
                    judged_by(stage.schema.label), patience=config.patience
                ),
                hooks=self._observer.started(job, trainer),
            )
            if trainer.best is None:
                raise FloatingPointError
        # A resumed run's best may have been lost since.
        self._folder.checkpoints.load("best", lambda checkpoint: None, self.note)
        best, steps = trainer.best, trainer.step
        if report:
            report.measure(trainer)
        return best, steps

    def _finish(
        self, job: Job, best: dict[str, Any], steps: int, inputs: dict[str, Any]
    ) -> Outcome:
        """Settles which model is kept, and has it learn from the held-out rows."""
        has_odd_labels = inputs.get("has_odd_labels", False)
        reason = _verdict.reason_to_keep_previous(job, best, has_odd_labels)
        part = None
        if reason:
            self.note(reason)
            part = PREVIOUS
        elif job.final:
            steps += self._train_final(job.final)
            part = FINAL
        figures = _verdict.figures_of_kept(best, keeps_previous=reason is not None)
        worse = against_constant(figures)
        if worse and not (reason and has_odd_labels):
            self.note(worse)
        history = _history.extended(inputs.get("history", []), best, job.held_out == "latest")
        result = figures | {
            **_history.recent_figures(history),
            "held_out": job.held_out,
            "split_by": job.first.config.split_by,
            "kept": "previous" if reason else "new",
            "total_steps": steps,
            "warnings": self._warnings,
        }
        outcome = Outcome(part, result, history)
        # An older run's folder stays in its own format.
        if job.first.evidence is not None:
            first_of(lambda: self._folder.finish(outcome))
        return outcome

    def _train_final(self, stage: Stage) -> int:
        folder, ranker = self._folder.part(FINAL), stage.ranker()
        self._parent = None
        if not first_of(folder.has_config):
            first_of(lambda: _write_stage(folder, stage))
        start = None if first_of(folder.checkpoints.steps) else Parent.load(self._folder, self.note)
        trainer = self._trainer(stage, ranker, folder, start, None, keep=2)
        del start
        with _explained_divergence(trainer):
            hooks = self._observer.started_final(stage, trainer)
            batches = ranker.epochs(stage.examples.training)
            trainer.train(batches, name=_ROWS, epochs=ranker.config.epochs, hooks=hooks)
        return trainer.step

    def _trainer(
        self,
        stage: Stage,
        ranker: Ranker,
        folder: RunFolder,
        parent: Parent | None,
        constant: list[float] | None,
        **options: Any,
    ) -> Trainer:
        if parent is not None and not first_of(folder.checkpoints.steps):
            options["warm_start"] = _prior.warm_start(
                parent.model, parent.evidence, ranker, stage.examples.training
            )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            options |= {"folder": folder, "save_every": self._save_every}
            trainer = ranker.trainer(self._mesh, constant, **options)
        for warning in caught:
            self.note(f"Warning: {warning.message}")
        return trainer


def _agreed_inputs(
    asked: Config, sources: Sequence[Source], held: Sequence[Source]
) -> dict[str, Any]:
    if not sources:
        raise ValueError("Name one or more files to train on.")
    inputs = describe_inputs(asked, sources, held)
    if inputs != first_of(lambda: inputs):
        raise ValueError("The processes have different settings or files. Give all the same.")
    return inputs


def _write_stage(folder: RunFolder, stage: Stage) -> None:
    assert stage.evidence is not None
    folder.describe(stage.config, stage.schema, stage.evidence)


@contextlib.contextmanager
def _explained_divergence(trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except FloatingPointError:
        raise ValueError(
            f"Training diverged after step {trainer.step}. Lower the learning rates in a --config."
        ) from None
