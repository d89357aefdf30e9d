"""Finds the operations among a trace's events.

Each kind of device records its operations in its own way, so each has a finder. To support another
kind, write a finder and list it in `_FINDERS`.
"""

from collections.abc import Callable
from typing import TypeAlias

from oarlock.profiler.analysis import _cpu, _gpu, _pytorch
from oarlock.profiler.analysis._runs import Operations, Runs
from oarlock.profiler.analysis._site_index import SiteIndex
from oarlock.profiler.analysis.sites import Site
from oarlock.profiler.formats.trace import Label, Trace

#: It adds the sites that it finds to the index, and returns their runs. It returns no runs for a
#: trace of another kind of device.
_Finder: TypeAlias = Callable[[Trace, SiteIndex], list[Runs]]


def find_operations(trace: Trace) -> Operations:
    """The operations that the first finder to recognise the trace finds. There may be none."""
    index = SiteIndex(trace)
    for find_runs in _FINDERS:
        runs = find_runs(trace, index)
        if runs:
            break
    other_work = _gpu.find_other_work(trace, devices={each.device for each in runs})
    return Operations(trace, index.sites, runs, other_work)


def _find_tpu_runs(trace: Trace, index: SiteIndex) -> list[Runs]:
    """A TPU has a track of its operations, on which a loop's event spans those of its body."""
    tracks = trace.tracks_named(r".*/device:TPU:\d+$", r"XLA Ops$")
    site_of_label = index.add_labels(tracks, index.describe_instruction)
    return [Runs.nested(track, site_of_label[track.label]) for track in tracks]


def _find_thread_runs(trace: Trace, index: SiteIndex) -> list[Runs]:
    """In a trace that XLA did not write, takes PyTorch's operators, or else every event."""
    is_from_xla = any(track.process.startswith("/host:") for track in trace.tracks)
    if is_from_xla:
        return []
    tracks = trace.tracks
    is_operator = trace.labels_in_category("cpu_op")
    if is_operator.any():
        tracks = [track.select(is_operator) for track in tracks]
    site_of_label = index.add_labels(tracks, _describe_event)
    return [Runs.nested(t, site_of_label[t.label]) for t in tracks if not t.is_empty]


def _describe_event(label: Label) -> Site:
    if label.stats.get("cat") == "cpu_op":
        return _pytorch.describe(label.name, operator=label, scope=label.name)
    return Site(label.name, label.text("cat") or "other")


#: Accelerators come first, since their hosts may run small programs on the CPU as well.
_FINDERS: tuple[_Finder, ...] = _find_tpu_runs, _gpu.find_runs, _cpu.find_runs, _find_thread_runs
