"""One call of `Trainer.train`: device loops, and between them hooks, validation and saves."""

import contextlib
import dataclasses
import math
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import jax
import numpy as np

from oarlock.parallel import Infeed
from oarlock.parallel._loops import MAX_STEPS_PER_CALL, filled, take_alike
from oarlock.runtime import heartbeat
from oarlock.runtime.messages import gather
from oarlock.storage.checkpoints import Writer
from oarlock.training._feed import Fed
from oarlock.training._hooks import EarlyStopping, Hook
from oarlock.training._signals import deferred_signals, exception_for
from oarlock.training._state import HostCopy, raw
from oarlock.training._steps import Report
from oarlock.training.periods import Period

if TYPE_CHECKING:
    from oarlock.training._trainer import Trainer

#: A device loop holds all of its batches at once, so large ones go in shorter runs.
_BYTES_PER_CALL = 2**26


class Plan(NamedTuple):
    data: Any
    name: str | None
    last_step: int
    last_epoch: int
    validation: Any
    validate_every: Period | None
    early_stopping: EarlyStopping
    hooks: Sequence[Hook]


class Loop:
    def __init__(self, trainer: "Trainer", plan: Plan) -> None:
        self._trainer, self._plan, self._progress = trainer, plan, trainer._progress
        self._host_calls = [h for h in plan.hooks if type(h).after_step is not Hook.after_step]
        self._writer: Writer | None = None
        self._saved, self._saved_at = trainer._committed, time.monotonic()
        #: This process may ask at any time; `_agree` makes it everyone's decision.
        self.is_asked_to_stop = False
        self._received: list[int] = []
        self._signal, self._must_stop, self._save_is_due = 0, False, False
        self._step_s = math.inf
        #: When the latest save began to hold training up, and when its writing began.
        self._paused_at = self._writing_at = 0.0

    def run(self) -> None:
        trainer, folder = self._trainer, self._trainer._folder
        with contextlib.ExitStack() as stack:
            if folder is not None:
                stack.enter_context(folder.locked())
                stack.enter_context(folder.logging())
                folder.rewind(self._progress)
                self._writer = Writer(
                    folder.checkpoints,
                    trainer._layout.leaves,
                    trainer._keep,
                    trainer._layout.never_finite,
                    before=self._before_save,
                    after=self._after_save,
                )
                # After an error too, a save that is under way gets to finish.
                stack.callback(self._writer.wait)
            stack.enter_context(heartbeat.watched(trainer.step, resumable=folder is not None))
            self._received = stack.enter_context(deferred_signals())
            stack.callback(self._call, "_leave")
            if trainer._tracing is not None:
                stack.enter_context(trainer._tracing.opened())
            trainer._data.select(self._plan.data, self._plan.name, self._progress)
            self._call("begin", trainer)
            self._validate()
            if self._is_over() and not (self._signal or self._must_stop):
                trainer._say(f"Nothing is left to train: {self._limit_reached()}.")
            while not self._is_over():
                self._progress.is_within_a_call = True
                self._run_epoch()
            self._progress.is_within_a_call = bool(self._signal)
            self._save(wait=True)
            if folder is None:
                trainer._check_finite()
            self._agree()
            if self._signal:
                self._say_how_to_resume()
                raise exception_for(self._signal)
        self._call("end", trainer)

    def _run_epoch(self) -> None:
        trainer, plan, progress = self._trainer, self._plan, self._progress
        batches, epoch = trainer._data.rest_of_epoch(progress), progress.epoch
        with trainer._feeder.infeed(batches, progress.batch_size) as infeed:
            if not _has_next(infeed):
                used = f" after the {progress.batch} that are used" if progress.batch else ""
                raise ValueError(f"The data has no batches in epoch {epoch}{used}.")
            while progress.epoch == epoch and not self._is_over():
                record = self._run_loop(infeed)
                if not _has_next(infeed):
                    trainer._data.end_epoch(progress)
                every = plan.validate_every
                is_due = progress.step % every.steps == 0 if every else progress.epoch > epoch
                progress.validation_is_due = plan.validation is not None and (
                    is_due or progress.step == plan.last_step or progress.epoch == plan.last_epoch
                )
                trainer._log(record)
                if record["skipped_steps"] and not record["rows"]:
                    # No batch is to blame if the weights themselves are ruined.
                    trainer._check_finite()
                self._call("after_loop", trainer, record)
                self._agree()
                self._validate()
                if self._save_is_due or progress.step % trainer._save_every.steps == 0:
                    self._save()

    def _run_loop(self, infeed: Infeed) -> dict[str, Any]:
        """Steps until something else is due. Returns their record."""
        trainer, progress, per_loop = self._trainer, self._progress, self._trainer._per_loop
        periods = [trainer._save_every, self._plan.validate_every or Period()]
        ends = [
            self._plan.last_step - progress.step,
            *(p.steps_left(progress.step) for p in periods),
            *(hook._steps_left(progress.step) for hook in self._plan.hooks),
        ]
        last_step = progress.step + min(per_loop.steps, *ends)
        reports: list[Report] = []
        start = time.monotonic()
        while progress.step < last_step and _has_next(infeed):
            count = last_step - progress.step
            if per_loop.seconds < math.inf:
                fitting = (start + per_loop.seconds - time.monotonic()) / self._step_s
                count = min(count, max(round(fitting), int(not reports)))
            count = self._agree(count)
            if reports and (not count or self._signal or self._must_stop):
                break
            with jax.profiler.StepTraceAnnotation("train", step_num=progress.step + 1):
                reports.append(self._run_steps(infeed, count))
        loss_sum, rows, is_finite, _ = jax.tree.map(lambda *x: np.concatenate(x), *reports)
        counted = int(rows[is_finite].sum())
        loss = float(loss_sum[is_finite].sum(dtype=float)) / counted if counted else None
        record = {"loss": loss, "rows": counted, "skipped_steps": int((~is_finite).sum())}
        record["rows_per_s"] = round(int(rows.sum()) / (time.monotonic() - start))
        return {"split": "train", "step": progress.step, "epoch": progress.epoch + 1} | record

    def _run_steps(self, infeed: Infeed, count: int) -> Report:
        trainer, progress, start = self._trainer, self._progress, time.monotonic()
        first = next(infeed)
        infeed._put_back([first])
        own_bytes = sum(x.nbytes for x in jax.tree.leaves(first)) // trainer._feeder.mesh.size
        size = min(
            trainer._per_loop.steps, MAX_STEPS_PER_CALL, max(1, _BYTES_PER_CALL // own_bytes)
        )
        infeed._look_ahead(max(size, 2))
        tracing, with_outputs = trainer._tracing, bool(self._host_calls)
        untraced = tracing.untraced_after(progress.step) if tracing else count
        with jax.profiler.TraceAnnotation("input wait"):
            batches = take_alike(infeed, min(count, size, untraced or 1))
        heartbeat.advanced()
        trace = None
        if tracing and not untraced:
            args = trainer._state, first.values, first.ids, first.is_real, with_outputs
            (trainer._state, result), trace = tracing.traced(*args)
        else:
            trainer._state, result = trainer._steps.train(
                trainer._state, filled(batches, size), np.int32(len(batches)), with_outputs
            )
        used, report = int(result[0]), jax.device_get(result[1])
        has_failed = not (report.is_finite[used - 1] or trainer._skip_non_finite)
        done = used - has_failed
        with jax.profiler.TraceAnnotation("steps", count=done):
            progress.step, progress.batch = progress.step + done, progress.batch + done
        trainer._data.advance(progress)
        progress.batch_size = len(first.is_real) if done else progress.batch_size
        self._step_s = (time.monotonic() - start) / used
        heartbeat.advanced(progress.step)
        if tracing and trace:
            tracing.write(trace, progress.step + has_failed)
        for i in np.flatnonzero(report.is_finite[:done]) if self._host_calls else ():
            outputs, is_real = report.outputs
            own = jax.tree.map(lambda x: x[i][is_real[i]], outputs)  # noqa: B023
            for hook in self._host_calls:
                hook.after_step(progress.step - done + int(i) + 1, own)
        if has_failed:
            self._fail(batches[done])
        return jax.tree.map(lambda x: x[:done], report._replace(outputs=None))

    def _fail(self, fed: Fed) -> NoReturn:
        trainer, step = self._trainer, self._progress.step + 1
        lines = [f"Step {step} has a loss or gradient that is not finite, so it was not applied."]
        # The save comes first, since a replay takes time and memory.
        try:
            self._save(wait=True)
            last = "To pass over such steps, give the Trainer skip_non_finite=True."
        except FloatingPointError as refusal:
            last = str(refusal)
        lines += trainer._diagnosis.explain(trainer._state, fed, step)
        raise FloatingPointError("\n".join([*lines, last]))

    def _validate(self) -> None:
        trainer, plan, progress = self._trainer, self._plan, self._progress
        if not progress.validation_is_due or plan.validation is None:
            return

        def is_cut_off() -> bool:
            self._agree()
            return bool(self._signal)

        # One that a signal cuts off is still due when the run resumes.
        if (metrics := trainer._evaluate(plan.validation, is_cut_off)) is None:
            return
        if metrics["loss"] is None:
            # The run is saved first, so that nothing is lost for a fault in the validation data.
            self._save(wait=True)
            trainer._check_finite()
            raise FloatingPointError(
                f"The validation loss at step {progress.step} is not finite, so no model can be "
                "judged by it. Look for a NaN or an infinity in the validation data, as with "
                "trainer.diagnose(batch)."
            )
        record = trainer._record("validation", metrics)
        plan.early_stopping._judge(progress, record)
        progress.validation_is_due = False
        trainer._log(record)
        if progress.best is record:
            self._save()
            weights = trainer._state.params, trainer._state.tables
            if self._writer is None or sum(x.nbytes for x in jax.tree.leaves(weights)) <= 2**26:
                trainer._best_weights = HostCopy(weights)
        self._call("after_validation", trainer, record)
        self._agree()

    def _save(self, wait: bool = False) -> None:
        if self._writer is None:
            return
        trainer = self._trainer
        trainer._data.note_states(self._progress)
        if self._progress != self._saved:
            notes = {"progress": dataclasses.asdict(self._progress), "config": trainer._config}
            notes["optimizers"] = trainer._optimizers
            paused_at = time.monotonic()
            self._writer.wait()
            self._saved, self._paused_at = dataclasses.replace(self._progress), paused_at
            self._writer.save(trainer.step, list(map(raw, jax.tree.leaves(trainer._state))), notes)
        self._saved_at, self._save_is_due = time.monotonic(), False
        if wait:
            self._writer.wait()

    def _before_save(self, step: int) -> None:
        self._writing_at = time.monotonic()
        self._call("before_save", step)
        assert self._trainer._folder is not None
        self._trainer._folder.push()

    def _after_save(self, step: int, path: str | Path) -> None:
        self._trainer._committed = self._saved
        pause_s, write_s = self._writing_at - self._paused_at, time.monotonic() - self._writing_at
        assert self._trainer._folder is not None
        self._trainer._folder.plot("checkpoint", step, {"pause_s": pause_s, "write_s": write_s})
        self._call("after_save", step, path)

    def _agree(self, count: int = 0) -> int:
        """Make what depends on a clock or a signal the same in every process."""
        if self._writer is not None:
            self._writer.check()
        is_due = time.monotonic() - self._saved_at >= self._trainer._save_every.seconds
        own = count, max(self._received, default=0), self.is_asked_to_stop, is_due
        count, self._signal, self._must_stop, self._save_is_due = map(
            max, zip(*gather(own), strict=True)
        )
        heartbeat.advanced()
        return count

    def _is_over(self) -> bool:
        plan, progress = self._plan, self._progress
        has_ended = progress.step >= plan.last_step or progress.epoch >= plan.last_epoch
        is_stopped = self._signal or self._must_stop or plan.early_stopping._is_over(progress)
        return bool(has_ended or is_stopped)

    def _limit_reached(self) -> str:
        plan, progress = self._plan, self._progress
        if progress.step >= plan.last_step:
            return f"the run has reached its last step, {plan.last_step}"
        if progress.epoch >= plan.last_epoch:
            return f"the run has finished epoch {plan.last_epoch} of this data"
        return f"the run has stopped early on this data, at step {progress.step}"

    def _say_how_to_resume(self) -> None:
        folder = self._trainer._folder
        if jax.process_index() == 0:
            how = "Nothing is saved, as the trainer has no folder."
            if folder is not None:
                how = f"It is saved in {folder.location}; run the same command again to resume."
            name = signal.Signals(self._signal).name
            print(f"Stopped by {name} at step {self._progress.step}. {how}", file=sys.stderr)
        # The first process to leave ends the job.
        gather(None)

    def _call(self, method: str, *args: Any) -> None:
        for hook in self._plan.hooks:
            getattr(hook, method)(*args)


def _has_next(infeed: Infeed) -> bool:
    with jax.profiler.TraceAnnotation("input wait"):
        return infeed._has_next()
