"""Sends one run of steps to the devices, and brings their reports back to the host."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from oarlock.runtime import heartbeat
from oarlock.runtime.device_loops import MAX_STEPS_PER_CALL, filled, take_alike
from oarlock.runtime.prefetching import Prefetcher
from oarlock.tracer.session import Session
from oarlock.training._feed import DeviceBatch
from oarlock.training._hooks import Hook
from oarlock.training._run import Run, rows_of
from oarlock.training._steps import StepReport, Variant

#: A compiled loop holds all of its batches at once, so it gets only this much on each device.
_BYTES_PER_CALL = 2**26


class StepsTaken(NamedTuple):
    """What one call of a compiled program has done."""

    #: NumPy arrays with an entry for each step that counts.
    report: StepReport
    #: The batch of a step that was not finite and has ended the call, or None.
    failed_batch: DeviceBatch | None


class Stepper:
    """Takes steps on a run, and counts them in its progress.

    Args:
        run: Whose state the steps consume and replace.
        most_steps: No call has to take more steps than this.
        tracing: Records some of the steps, if the user has asked for that.
        hooks: Those that override `after_step` get each step's outputs.

    Attributes:
        step_time_s: The time of a step in the last call, or infinity before the first.
    """

    def __init__(
        self, run: Run, most_steps: int, tracing: Session | None, hooks: Sequence[Hook]
    ) -> None:
        self.step_time_s = math.inf
        self._run = run
        self._most_steps = most_steps
        self._tracing = tracing
        self._host_calls = [hook for hook in hooks if type(hook).after_step is not Hook.after_step]

    def take_steps(self, batches: Prefetcher[DeviceBatch], count: int) -> StepsTaken:
        """Take at least one step and at most `count`. There must be a next batch."""
        run = self._run
        progress = run.progress
        started_at = time.monotonic()
        length = self._program_length(batches)
        batches.set_depth(max(length, 2))
        if run.averager is not None:
            count = min(count, run.averager.period.steps_left(progress.step))
        untraced = count
        if self._tracing is not None:
            untraced = self._tracing.steps_until_trace(progress.step)
        with jax.profiler.TraceAnnotation("input wait"):
            chosen = take_alike(batches, min(count, length, max(untraced, 1)))
        chosen, variant = self._with_one_variant(chosen, batches)
        heartbeat.advanced()

        trace = None
        state, average = run.state._replace(average=None), run.state.average
        if self._tracing is not None and untraced == 0:
            (batch,) = chosen
            arguments = (state, batch.values, batch.ids, batch.is_real, variant)
            (state, taken, report), trace = self._tracing.traced(*arguments)
        else:
            state, taken, report = run.steps.train(
                state, filled(chosen, length), np.int32(len(chosen)), variant
            )
        run.state = state._replace(average=average)
        taken, report = jax.device_get((taken, report))
        taken = int(taken)

        has_failed = not (report.is_finite[taken - 1] or run.steps.settings.skip_non_finite)
        counted = taken - 1 if has_failed else taken
        first_step = progress.step + 1
        # The profiler reads the number of steps in a call from this annotation.
        with jax.profiler.TraceAnnotation("steps", count=counted):
            progress.step += counted
            progress.batch += counted
        if counted:
            progress.batch_size = len(chosen[0].is_real)
            if run.averager is not None and progress.step % run.averager.period.steps == 0:
                run.state = run.averager.updated(run.state, progress.step)
        self.step_time_s = (time.monotonic() - started_at) / taken
        heartbeat.advanced(progress.step)
        if self._tracing is not None and trace is not None:
            self._tracing.write(trace, first_step)
        report = rows_of(report, slice(counted))
        return StepsTaken(report, chosen[counted] if has_failed else None)

    def make_host_calls(self, report: StepReport) -> None:
        """Give the hooks the outputs of the steps just taken, but for any that were skipped."""
        if not self._host_calls:
            return
        first_step = self._run.progress.step - len(report.is_finite) + 1
        for position in np.flatnonzero(report.is_finite).tolist():
            step_report = rows_of(report, position)
            outputs = rows_of(step_report.outputs, step_report.is_real)
            for hook in self._host_calls:
                hook.after_step(first_step + position, outputs)

    def _program_length(self, batches: Prefetcher[DeviceBatch]) -> int:
        """How many batches the compiled loop takes, judging by the size of the next."""
        batch = next(batches)
        batches.put_back([batch])
        bytes_per_device = (
            sum(x.nbytes for x in jax.tree.leaves(batch)) // self._run.feeder.mesh.size
        )
        fitting = max(1, _BYTES_PER_CALL // bytes_per_device)
        return min(self._most_steps, MAX_STEPS_PER_CALL, fitting)

    def _with_one_variant(
        self, chosen: list[DeviceBatch], batches: Prefetcher[DeviceBatch]
    ) -> tuple[list[DeviceBatch], Variant]:
        """The first of the chosen batches that one program can take. The others go back."""
        run = self._run
        cut_to = run.steps.training_cut(run.state, chosen[0])
        for position, batch in enumerate(chosen):
            is_alike = batch.real_rows == chosen[0].real_rows
            if not is_alike and run.steps.training_cut(run.state, batch) != cut_to:
                batches.put_back(chosen[position:])
                chosen = chosen[:position]
                break
        return chosen, Variant(with_outputs=bool(self._host_calls), cut_to=cut_to)
