"""Divides the time on the clock into the parts of a breakdown.

Operations overlap one another and the host's work, so their times do not add up to the time on the
clock. Here each moment on a device goes to exactly one part.
"""

import collections
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from oarlock.profiler.analysis._runs import Operations, Runs
from oarlock.profiler.analysis.intervals import IntervalSet
from oarlock.profiler.analysis.sites import CONTROL_FLOW
from oarlock.profiler.formats.trace import Ints, Mask, Trace, Track

#: The parts for what a GPU does besides operations. A breakdown adds them to copies and compute.
OTHER_COPIES = "other copies"
OTHER_KERNELS = "other kernels"

#: The events in which the host waits for a batch: Oarlock's, tf.data's and PyTorch's.
_INPUT_WAIT = re.compile(r"input wait$|IteratorGetNext|enumerate\(DataLoader\)")
#: The events in which JAX traces, lowers or compiles a function.
_COMPILATION = re.compile(
    r"backend_compile|lower_sharding_computation|trace_to_jaxpr|PjitFunction::Call::CacheMiss"
)


class Clock:
    """Says what one host's devices were doing within any intervals of time.

    Attributes:
        devices: The names of the devices that ran any operation.
        knows_input_wait: Whether the trace marks waits for input. If not, they pass for idle time.
        knows_compilation: Whether the trace would show compilation.
    """

    def __init__(self, operations: Operations) -> None:
        trace = operations.trace
        self._runs = operations.runs
        self._other_work = operations.other_work
        # A loop is kept apart from "compute", so that it does not hide the parts within it.
        self._part_of_site = np.array(
            [CONTROL_FLOW if s.category == CONTROL_FLOW else s.part for s in operations.sites]
        )
        self._host_waits = _events_named(trace, _INPUT_WAIT)
        self._host_compiles = _events_named(trace, _COMPILATION)
        self.devices = list(dict.fromkeys(runs.device for runs in self._runs))
        self.knows_input_wait = not self._host_waits.is_empty or "input_wait" in self._part_of_site
        self.knows_compilation = bool(trace.programs) or not self._host_compiles.is_empty

    @property
    def span(self) -> tuple[int, int]:
        """The first and the last moment of all that it counts, in picoseconds."""
        counted: list[Runs | Track | IntervalSet] = [
            *self._runs,
            *self._other_work.copies,
            *self._other_work.kernels,
            self._host_waits,
            self._host_compiles,
        ]
        first = np.concatenate([intervals.start for intervals in counted]).min()
        last = np.concatenate([intervals.end for intervals in counted]).max()
        return int(first), int(last)

    def split(self, start: Ints, end: Ints) -> dict[str, NDArray[np.float64]]:
        """Each part's picoseconds within each interval, summed over the devices.

        The parts are those of a `Breakdown`, with OTHER_COPIES and OTHER_KERNELS kept apart.
        """
        totals: dict[str, NDArray[np.float64]]
        totals = collections.defaultdict(lambda: np.zeros(len(start)))
        for device in self.devices:
            compute = self._running(device, "compute")
            tables = self._running(device, "tables")
            assigned = compute.union(tables)
            assigned_time = assigned.overlap(start, end)
            # Neither waits for the other, so they each get half of the time in which both run.
            compute_time = compute.overlap(start, end)
            tables_time = tables.overlap(start, end)
            both_time = compute_time + tables_time - assigned_time
            totals["tables"] += tables_time - both_time / 2
            totals["compute"] += compute_time - both_time / 2

            for part, intervals in self._lesser_parts(device):
                time_before = assigned_time
                if not intervals.is_empty:
                    assigned = assigned.union(intervals)
                    assigned_time = assigned.overlap(start, end)
                totals[part] += assigned_time - time_before
            totals["idle"] += end - start - assigned_time
        return totals

    def _lesser_parts(self, device: str) -> list[tuple[str, IntervalSet]]:
        """The parts that get only the moments that computing, and those before them, leave over."""
        return [
            ("copies", self._running(device, "copies")),
            ("collectives", self._running(device, "collectives")),
            (OTHER_KERNELS, _all_moments(self._other_work.kernels, device)),
            (OTHER_COPIES, _all_moments(self._other_work.copies, device)),
            ("input_wait", self._running(device, "input_wait")),
            ("compute", self._running(device, CONTROL_FLOW)),
            ("compilation", self._host_compiles),
            ("input_wait", self._host_waits),
        ]

    def _running(self, device: str, part: str) -> IntervalSet:
        """The moments in which a device runs any operation of one part."""
        is_of_part = self._part_of_site == part
        streams = [runs for runs in self._runs if runs.device == device]
        return _moments_of([(runs, is_of_part[runs.site]) for runs in streams])


def _events_named(trace: Trace, pattern: re.Pattern[str]) -> IntervalSet:
    is_named = trace.labels_named(pattern)
    return _moments_of([(track, is_named[track.label]) for track in trace.tracks])


def _all_moments(tracks: Sequence[Track], device: str) -> IntervalSet:
    """The moments that are covered by any event of one device's tracks."""
    empty = np.zeros(0, np.int64)
    of_device = [track for track in tracks if track.process == device]
    return IntervalSet.of(
        np.concatenate([empty, *(track.start for track in of_device)]),
        np.concatenate([empty, *(track.end for track in of_device)]),
    )


def _moments_of(selections: Sequence[tuple[Runs | Track, Mask]]) -> IntervalSet:
    """The moments that are covered by the events that each mask picks from its track."""
    return IntervalSet.of(
        np.concatenate([events.start[keep] for events, keep in selections]),
        np.concatenate([events.end[keep] for events, keep in selections]),
    )
