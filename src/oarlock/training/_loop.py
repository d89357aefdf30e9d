"""One call of `Trainer.train`: loops of steps, and between them hooks, validations and saves.

Every process runs this code and must take the same turns. So whatever depends on a clock, a signal
or a request to stop goes through `_agree` first.
"""

import contextlib
import math
import signal
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from oarlock._base.types import JsonObject
from oarlock.runtime import heartbeat
from oarlock.runtime.messages import gather
from oarlock.runtime.prefetching import Prefetcher
from oarlock.runtime.signals import deferred_signals, exception_for
from oarlock.tracer.session import Session
from oarlock.training._best import BestWeights
from oarlock.training._data import Data, DataTracker
from oarlock.training._diagnosis import Diagnosis
from oarlock.training._early_stopping import EarlyStopping, has_run_out, judge
from oarlock.training._feed import DeviceBatch
from oarlock.training._hooks import AnyTrainer, Hook
from oarlock.training._key_traffic import KeyTraffic
from oarlock.training._run import LossMeans, Run, finite_or_none, rows_of
from oarlock.training._saving import Checkpoints, Saver
from oarlock.training._stepping import Stepper
from oarlock.training._steps import StepReport
from oarlock.training.periods import Period


class Parts(NamedTuple):
    """What a trainer lends to each of its calls."""

    run: Run
    data: DataTracker
    #: None without a folder.
    checkpoints: Checkpoints | None
    best: BestWeights
    diagnosis: Diagnosis
    #: None unless the environment asks for traces.
    tracing: Session | None
    steps_per_loop: Period
    save_every: Period
    quiet: bool


class Call(NamedTuple):
    """The arguments of one call, checked."""

    data: Data
    name: str | None
    #: The call ends when the run has this many steps, or this many epochs of the data.
    last_step: int
    last_epoch: int
    validation: Data | None
    #: None validates after each epoch.
    validate_every: Period | None
    early_stopping: EarlyStopping
    hooks: Sequence[Hook]


class _Decisions(NamedTuple):
    """What each process wants. They agree on the maximum of each field."""

    steps: int = 0
    #: The number of a signal that has arrived, or 0.
    signal: int = 0
    must_stop: bool = False
    save_is_due: bool = False


class Loop:
    """Carries one call out.

    Args:
        parts: The trainer's.
        call: What to do.
        trainer: Is only passed on to the hooks.
    """

    def __init__(self, parts: Parts, call: Call, trainer: AnyTrainer) -> None:
        self._parts = parts
        self._call = call
        self._trainer = trainer
        self._run = parts.run
        self._progress = parts.run.progress
        self._stepper = Stepper(parts.run, parts.steps_per_loop.steps, parts.tracing, call.hooks)
        self._saver = None if parts.checkpoints is None else Saver(parts.checkpoints, call.hooks)
        self._key_traffic = KeyTraffic(parts.run)
        self._signals: list[int] = []
        self._is_asked_to_stop = False
        self._agreed = _Decisions()
        self._has_validated = False

    def stop(self) -> None:
        """Ask, from any thread of any process, that the call saves and returns."""
        self._is_asked_to_stop = True

    def run(self) -> None:
        """Train until a limit is reached. A signal ends this with its exception, after a save."""
        with contextlib.ExitStack() as stack:
            self._enter(stack)
            self._parts.data.select(self._call.data, self._call.name, self._progress)
            for hook in self._call.hooks:
                hook.begin(self._trainer)
            self._validate_if_due()
            limit = self._limit_reached()
            if limit and not self._is_interrupted() and not self._parts.quiet:
                _say(f"Nothing is left to train: {limit}.")
            while not self._is_over():
                self._progress.is_within_a_call = True
                self._run_epoch()
            self._finish()
        for hook in self._call.hooks:
            hook.end(self._trainer)

    def _enter(self, stack: contextlib.ExitStack) -> None:
        """Take hold of what the call needs. `stack` lets go of it on every way out."""
        folder = self._run.folder
        if folder is not None and self._saver is not None:
            stack.enter_context(folder.locked())
            stack.enter_context(folder.logging())
            folder.rewind(self._progress)
            # After an error too, a save that is under way gets to finish.
            stack.callback(self._saver.wait)
        stack.enter_context(heartbeat.watched(self._progress.step, resumable=folder is not None))
        self._signals = stack.enter_context(deferred_signals())
        for hook in reversed(self._call.hooks):
            stack.callback(hook._leave)
        if self._parts.tracing is not None:
            stack.enter_context(self._parts.tracing.opened())

    def _finish(self) -> None:
        self._progress.is_within_a_call = bool(self._agreed.signal)
        self._save(wait=True)
        if self._saver is None:
            # A save would have made this check.
            self._run.check_finite()
        self._agree()
        if self._agreed.signal:
            self._say_how_to_resume()
            # The first process to leave ends the job, so none may leave before that is said.
            gather(None)
            raise exception_for(self._agreed.signal)

    def _run_epoch(self) -> None:
        progress = self._progress
        epoch = progress.epoch
        host_batches = self._parts.data.rest_of_epoch(progress)
        with self._run.feeder.prefetched(host_batches, progress.batch_size) as batches:
            if not _has_next(batches):
                used = f" after the {progress.batch} that are used" if progress.batch else ""
                raise ValueError(f"The data has no batches in epoch {epoch}{used}.")
            while progress.epoch == epoch and not self._is_over():
                record = self._run_loop(batches)
                has_ended_epoch = not _has_next(batches)
                if has_ended_epoch:
                    self._parts.data.end_epoch(progress)
                progress.validation_is_due = self._is_time_to_validate(has_ended_epoch)
                self._after_loop(record)

    def _run_loop(self, batches: Prefetcher[DeviceBatch]) -> JsonObject:
        """Take steps until something else is due, and return their record."""
        progress = self._progress
        last_step = progress.step + self._steps_until_due()
        seconds = self._parts.steps_per_loop.seconds
        started_at = time.monotonic()
        reports: list[StepReport] = []
        while progress.step < last_step and _has_next(batches):
            count = last_step - progress.step
            if seconds < math.inf:
                fitting = (started_at + seconds - time.monotonic()) / self._stepper.step_time_s
                # A loop has at least one step.
                count = min(count, max(round(fitting), 0 if reports else 1))
            count = self._agree(count)
            if reports and (count == 0 or self._is_interrupted()):
                break
            with jax.profiler.StepTraceAnnotation("train", step_num=progress.step + 1):
                reports.append(self._take_steps(batches, count))
        position = {"split": "train", "step": progress.step, "epoch": progress.epoch + 1}
        summary = _summary(reports, time.monotonic() - started_at)
        return position | summary | self._key_traffic.figures()

    def _take_steps(self, batches: Prefetcher[DeviceBatch], count: int) -> StepReport:
        report, failed_batch = self._stepper.take_steps(batches, count)
        self._parts.data.note_steps(self._progress)
        self._stepper.make_host_calls(report)
        if failed_batch is not None:
            self._fail(failed_batch)
        return report._replace(outputs=None, is_real=None)

    def _after_loop(self, record: JsonObject) -> None:
        self._run.log(record)
        if record["skipped_steps"] and not record["rows"]:
            # No batch is to blame if the weights themselves are ruined.
            self._run.check_finite()
        for hook in self._call.hooks:
            hook.after_loop(self._trainer, record)
        self._agree()
        self._validate_if_due()
        if self._agreed.save_is_due or self._progress.step % self._parts.save_every.steps == 0:
            self._save()

    def _steps_until_due(self) -> int:
        """Until the end of the loop or of the call, a save, a validation or a hook."""
        step = self._progress.step
        periods = [self._parts.save_every, self._call.validate_every or Period()]
        return min(
            self._parts.steps_per_loop.steps,
            self._call.last_step - step,
            *(period.steps_left(step) for period in periods),
            *(hook._steps_left(step) for hook in self._call.hooks),
        )

    def _is_time_to_validate(self, has_ended_epoch: bool) -> bool:
        call = self._call
        progress = self._progress
        if call.validation is None:
            return False
        if progress.step == call.last_step or progress.epoch == call.last_epoch:
            return True
        if call.validate_every is None:
            return has_ended_epoch
        return progress.step % call.validate_every.steps == 0

    def _validate_if_due(self) -> None:
        progress = self._progress
        if not progress.validation_is_due or self._call.validation is None:
            return

        def is_cut_off() -> bool:
            self._agree()
            return bool(self._agreed.signal)

        evaluation = self._run.evaluate(self._call.validation, is_cut_off)
        if evaluation is None:
            # It is still due when the run resumes.
            return
        if evaluation.metrics["loss"] is None:
            self._fail_validation()
        if not self._has_validated:
            progress.validate_on(evaluation.checksum)
            self._has_validated = True
        record = self._run.record("validation", evaluation.metrics)
        is_best = judge(self._call.early_stopping, progress, record)
        progress.validation_is_due = False
        self._run.log(record)
        if is_best:
            self._save()
            self._parts.best.note_new_best()
        for hook in self._call.hooks:
            hook.after_validation(self._trainer, record)
        self._agree()

    def _fail(self, batch: DeviceBatch) -> NoReturn:
        """Raise the error for a step that was not finite, which has left the state as it was."""
        step = self._progress.step + 1
        # The save comes first, since a replay takes time and memory.
        try:
            self._save(wait=True)
            way_out = "To pass over such steps, give the Trainer skip_non_finite=True."
        except FloatingPointError as refusal:
            way_out = str(refusal)
        lines = [
            f"Step {step} has a loss or gradient that is not finite, so it was not applied.",
            *self._parts.diagnosis.explain(batch, step),
            way_out,
        ]
        raise FloatingPointError("\n".join(lines))

    def _fail_validation(self) -> NoReturn:
        # The run is saved first, so that nothing is lost for a fault in the validation data.
        self._save(wait=True)
        self._run.check_finite()
        raise FloatingPointError(
            f"The validation loss at step {self._progress.step} is not finite, so no model can be "
            "judged by it. Look for a NaN or an infinity in the validation data, as with "
            "trainer.diagnose(batch)."
        )

    def _save(self, wait: bool = False) -> None:
        if self._saver is None:
            return
        self._parts.data.store_states(self._progress)
        self._saver.save()
        self._agreed = self._agreed._replace(save_is_due=False)
        if wait:
            self._saver.wait()

    def _agree(self, steps: int = 0) -> int:
        """Make this process's wishes everyone's decisions, and return the agreed `steps`."""
        save_is_due = False
        if self._saver is not None:
            self._saver.check()
            save_is_due = self._saver.seconds_since_save() >= self._parts.save_every.seconds
        wish = _Decisions(steps, max(self._signals, default=0), self._is_asked_to_stop, save_is_due)
        by_field = zip(*gather(wish), strict=True)
        self._agreed = _Decisions(*map(max, by_field))
        heartbeat.advanced()
        return self._agreed.steps

    def _is_interrupted(self) -> bool:
        return bool(self._agreed.signal or self._agreed.must_stop)

    def _is_over(self) -> bool:
        return self._is_interrupted() or self._limit_reached() is not None

    def _limit_reached(self) -> str | None:
        """In words, the limit at which the call ends, if the run is there."""
        call = self._call
        progress = self._progress
        if progress.step >= call.last_step:
            return f"the run has reached its last step, {call.last_step}"
        if progress.epoch >= call.last_epoch:
            return f"the run has finished epoch {call.last_epoch} of this data"
        if has_run_out(call.early_stopping, progress):
            return f"the run has stopped early on this data, at step {progress.step}"
        return None

    def _say_how_to_resume(self) -> None:
        folder = self._run.folder
        if folder is None:
            how = "Nothing is saved, as the trainer has no folder."
        else:
            how = f"It is saved in {folder.location}; run the same command again to resume."
        name = signal.Signals(self._agreed.signal).name
        _say(f"Stopped by {name} at step {self._progress.step}. {how}")


def _summary(reports: list[StepReport], seconds: float) -> JsonObject:
    """A loop's figures. Skipped steps count in its rate, but not in its loss or its rows."""
    steps = jax.tree.map(lambda *parts: np.concatenate(parts), *reports)
    rows = int(steps.real_rows[steps.is_finite].sum())
    means = LossMeans()
    means.add(*rows_of((steps.loss_sum, steps.real_rows, steps.tallies), steps.is_finite))
    return {
        **{name: finite_or_none(mean) for name, mean in means.result().items()},
        "rows": rows,
        "skipped_steps": int(np.count_nonzero(~steps.is_finite)),
        "rows_per_s": round(int(steps.real_rows.sum()) / seconds),
    }


def _has_next(batches: Prefetcher[DeviceBatch]) -> bool:
    # The profiler counts the time under this name as the devices' wait for input.
    with jax.profiler.TraceAnnotation("input wait"):
        return batches.has_next()


def _say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, file=sys.stderr)
