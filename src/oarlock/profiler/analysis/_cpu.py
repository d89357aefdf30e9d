"""Finds and times the operations that XLA ran on a CPU.

They are events of the host's threads. An operation may hand pieces of its work to a thread pool,
and its event covers only what ran on the thread that started it. So its true end has to be found on
the other threads.
"""

from collections.abc import Sequence

import numpy as np

from oarlock.profiler.analysis._runs import Runs
from oarlock.profiler.analysis._site_index import SiteIndex
from oarlock.profiler.analysis.intervals import IntervalSet, parents, subtract_children
from oarlock.profiler.analysis.sites import CONTROL_FLOW
from oarlock.profiler.formats.trace import Ints, Mask, Trace

#: XLA marks an operation's end with an event that has this prefix and the operation's link.
END_MARK_PREFIX = "end: "
#: The events of the thread pool itself have this prefix.
THREAD_POOL_PREFIX = "ThreadpoolListener::"
#: A time later than any in a trace.
_NEVER = 2**62


def find_runs(trace: Trace, index: SiteIndex) -> list[Runs]:
    """The runs on each CPU device, from all threads together."""
    # A launch on a GPU has the stat too, but under the name of the driver's function.
    is_operation = np.array([stats.get("hlo_op") == name for name, stats in trace.labels], bool)
    tracks = [track.select(is_operation) for track in trace.tracks]
    site_of_label = index.add_labels(tracks, index.describe_instruction)
    sites = index.sites
    if not sites:
        return []
    label = np.concatenate([track.label for track in tracks])
    start = np.concatenate([track.start for track in tracks])
    end = np.concatenate([track.end for track in tracks])
    link = np.concatenate([track.link for track in tracks])
    site = site_of_label[label]
    is_control_flow = np.array([each.category == CONTROL_FLOW for each in sites])

    # The start of a waiting operation shows that the one before it has ended. Only an operation
    # outside a loop shows that of the loop, while any may show it of an ordinary operation.
    depth = np.array([len(each.enclosing) for each in sites])
    successor_depth = np.where(is_control_flow, depth, depth.max())[site]
    for max_depth in np.unique(successor_depth).tolist():
        successor_starts = [t.start[depth[site_of_label[t.label]] <= max_depth] for t in tracks]
        chosen = successor_depth == max_depth
        end[chosen] = np.maximum(end[chosen], _true_ends(trace, successor_starts, link[chosen]))

    ordinal = np.array([each.integer("device_ordinal") or 0 for each in trace.labels])[label]
    runs = []
    for device in np.unique(ordinal).tolist():
        order = np.flatnonzero(ordinal == device)
        order = order[np.lexsort((-end[order], start[order]))]
        runs.append(_device_runs(device, site[order], start[order], end[order], is_control_flow))
    # Without the programs, only the times can tell what ran within a loop.
    if any(each.category == CONTROL_FLOW and each.loop_depth is None for each in sites):
        for i, each_device in enumerate(runs):
            can_enclose = is_control_flow[each_device.site]
            parent = parents(each_device.start, each_device.duration, can_enclose)
            runs[i] = each_device._replace(parent=parent)
    return runs


def _true_ends(trace: Trace, successor_starts: Sequence[Ints], links: Ints) -> Ints:
    """When the operations with some links ended, or 0 where the trace does not say.

    The thread that does an operation's last piece marks its end, but only after it has gone on to
    run the operations that were waiting for it. So the true end is the start of the first operation
    within that task of the thread pool, if that comes before the mark.

    Args:
        trace: The host's events.
        successor_starts: For each track, the starts of the operations that may have been waiting.
        links: The links of the operations to time.
    """
    is_end_mark = trace.labels_named(END_MARK_PREFIX)
    is_task_start = trace.labels_named(f"{THREAD_POOL_PREFIX}StartRegion")
    # The largest possible link comes first, so that every search below finds an entry.
    links_by_track = [np.array([2**63 - 1])]
    ends_by_track = [np.array([0])]
    for track, starts in zip(trace.tracks, successor_starts, strict=True):
        marks = track.select(is_end_mark)
        tasks = track.select(is_task_start).start
        task_start = np.append(_NEVER, tasks)[np.searchsorted(tasks, marks.start, "right")]
        first_successor = np.append(starts, _NEVER)[np.searchsorted(starts, task_start)]
        links_by_track.append(marks.link)
        ends_by_track.append(np.minimum(marks.start, first_successor))
    marked_links = np.concatenate(links_by_track)
    marked_ends = np.concatenate(ends_by_track)
    order = np.argsort(marked_links)
    nearest = order[np.searchsorted(marked_links[order], links)]
    is_marked = (marked_links[nearest] == links) & (links >= 0)
    return np.where(is_marked, marked_ends[nearest], 0)


def _device_runs(device: int, site: Ints, start: Ints, end: Ints, is_control_flow: Mask) -> Runs:
    """One device's runs, with their self times. `is_control_flow` is a mask over the sites.

    Operations run side by side, so one within another's time is not part of it. The exception is a
    loop, branch or call, whose self time is the time in which nothing else runs.
    """
    duration = end - start
    is_outer = is_control_flow[site]
    busy = IntervalSet.of(start[~is_outer], end[~is_outer])
    uncovered = duration[is_outer] - busy.overlap(start[is_outer], end[is_outer])
    self_time = duration.copy()
    self_time[is_outer] = subtract_children(uncovered, parents(start[is_outer], duration[is_outer]))
    return Runs(f"/device:CPU:{device}", "XLA Ops", site, start, duration, self_time)
