"""Finds the training steps in a trace: from the program's marks, or else from what repeats."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock.profiler.analysis import _pytorch
from oarlock.profiler.analysis._runs import Operations
from oarlock.profiler.analysis.intervals import IntervalSet
from oarlock.profiler.analysis.sites import ProgramKey
from oarlock.profiler.formats.trace import Ints, Label, Mask, Trace, Track

#: The name of the trainer's program, which is a loop of steps.
_TRAINER_PROGRAM = "jit__train"
#: The trainer writes an event with this name after each call, whose "count" is the steps it made.
_STEP_COUNT_EVENT = "steps$"
#: Without marks, a program must have run this often for its runs to be taken as steps.
_MIN_REPEATS = 3
_MILLISECOND_PS = 10**9
#: A time later than any in a trace.
_NEVER = 2**62


class Steps(NamedTuple):
    """Intervals in order, each of which holds one step or several.

    Attributes:
        start: In picoseconds from the beginning of the trace.
        end: Likewise.
        counts: How many steps each holds.
        numbers: The number that the program gave the first of them, if any.
    """

    start: Ints
    end: Ints
    counts: Ints
    numbers: Sequence[int | None]

    def contain(self, times: Ints) -> Mask:
        """Which of some times are within a step."""
        steps_begun = np.searchsorted(self.start, times, "right")
        return times < np.append(-_NEVER, self.end)[steps_begun]


def find_steps(operations: Operations) -> Steps:
    """The steps of a host that ran some operations. There may be none."""
    steps = _marked_steps(operations)
    if steps is None:
        steps = _inferred_steps(operations)
    if steps is None:
        empty = np.zeros(0, np.int64)
        steps = Steps(empty, empty, empty, [])
    return steps


def _marked_steps(operations: Operations) -> Steps | None:
    """Each step lasts from its mark until the next, as what comes between delays training too."""
    trace = operations.trace
    found = _find_marks(trace)
    if found is None:
        return None
    thread, marks = found
    # A mark within another, such as an evaluation's within a step, is part of the outer one.
    is_outermost = np.append(True, marks.end[1:] > np.maximum.accumulate(marks.end)[:-1])
    start = marks.start[is_outermost]
    numbers = [_step_number(trace.labels[label]) for label in marks.label[is_outermost]]
    counts = _step_counts(trace, thread, start)

    marks_end = int(marks.end.max())
    end = _end_of_queued_work(operations, int(start[0]), marks_end)
    if end - marks_end > marks_end - start[0]:
        # The host ran far ahead of the devices, so only the average step means anything.
        return Steps(start[:1], np.array([end]), counts.sum(keepdims=True), numbers[:1])
    return Steps(start, np.append(start[1:], end), counts, numbers)


def _find_marks(trace: Trace) -> tuple[Track, Track] | None:
    """The thread that spends the most time in marks of steps, and those marks."""
    is_mark = trace.labels_with("step_num") | trace.labels_named(_pytorch.STEP_NAME)
    host_threads = [track for track in trace.tracks if "/device:" not in track.process]
    candidates = [(thread, thread.select(is_mark)) for thread in host_threads]
    candidates = [(thread, marks) for thread, marks in candidates if not marks.is_empty]
    if not candidates:
        # XLA may have derived a track of steps for a device.
        candidates = [(track, track) for track in trace.tracks if track.thread == "Steps"]
    return max(candidates, key=lambda pair: int(pair[1].duration.sum()), default=None)


def _step_number(mark: Label) -> int | None:
    from_pytorch = _pytorch.STEP_NAME.match(mark.name)
    return int(from_pytorch[1]) if from_pytorch else mark.integer("step_num")


def _step_counts(trace: Trace, thread: Track, mark_starts: Ints) -> Ints:
    """How many steps each mark holds. It is one, unless the trainer has said otherwise."""
    counts = np.ones(len(mark_starts), np.int64)
    events = thread.select(trace.labels_named(_STEP_COUNT_EVENT))
    for label, time in zip(events.label, events.start, strict=True):
        mark = np.searchsorted(mark_starts, time, "right") - 1
        if mark >= 0:
            counts[mark] = min(trace.labels[label].integer("count") or 1, 2**31)
    return counts


def _end_of_queued_work(operations: Operations, start: int, end: int) -> int:
    """When the devices finished the work that the host queued between two times.

    Queued work follows on without a pause. So if a device is busy at about `end`, its work lasts
    until its next pause.
    """
    shortest_pause = max((end - start) // 20, _MILLISECOND_PS)
    finished = end
    for runs in operations.runs:
        busy = IntervalSet.of(runs.start, runs.end)
        precedes_pause = np.append(busy.start[1:] - busy.end[:-1], _NEVER) > shortest_pause
        current = np.searchsorted(busy.end, end - _MILLISECOND_PS)
        if current < len(busy.end) and busy.start[current] < end + _MILLISECOND_PS:
            last = current + precedes_pause[current:].argmax()
            finished = max(finished, int(busy.end[last]))
    return finished


def _inferred_steps(operations: Operations) -> Steps | None:
    """Takes each run of the program that has most of the time as a step, and notes that it did.

    A step lasts from one run of an operation that runs once a step until its next run.
    """
    sites = operations.sites
    time_by_program = _time_by_program(operations)
    program, time = time_by_program.most_common(1)[0]
    if time < time_by_program.total() / 2:
        return None
    is_once_a_step = np.zeros(len(sites), bool)
    for i, site in enumerate(sites):
        step_loop_depth = 1 if site.program == _TRAINER_PROGRAM else 0
        is_once_a_step[i] = site.program_key == program and site.loop_depth == step_loop_depth

    runs = max(operations.runs, key=lambda r: int(r.self_time[is_once_a_step[r.site]].sum()))
    repeats = np.bincount(runs.site[is_once_a_step[runs.site]], minlength=len(sites))
    if not repeats.any():
        return None
    # The commonest count is the true one, as a branch runs less often and a loop's condition more.
    usual_repeats = int(np.bincount(repeats[repeats > 0]).argmax())
    if usual_repeats < _MIN_REPEATS:
        return None
    first_site = runs.site[(repeats == usual_repeats)[runs.site].argmax()]
    starts = runs.start[runs.site == first_site]
    operations.trace.notes.append(
        f"No steps are marked, so they are taken from the runs of {sites[first_site].program}."
    )
    count = usual_repeats - 1
    return Steps(starts[:-1], starts[1:], np.ones(count, np.int64), [None] * count)


def _time_by_program(operations: Operations) -> collections.Counter[ProgramKey]:
    times = collections.Counter[ProgramKey]()
    for runs in operations.runs:
        time_by_site = np.bincount(runs.site, runs.self_time).tolist()
        for site, time in zip(operations.sites, time_by_site, strict=False):
            times[site.program_key] += time
    return times
