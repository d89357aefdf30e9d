"""A profile's events as the rows of a timeline, for the page and for the Chrome trace."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.profiler.analysis._cpu import END_MARK_PREFIX, THREAD_POOL_PREFIX
from oarlock.profiler.analysis._runs import Operations
from oarlock.profiler.analysis.sites import Site
from oarlock.profiler.formats.trace import Ints, Label


class Row(NamedTuple):
    """The operations of one stream, or the other events of one track, sorted by start.

    Attributes:
        process: The name of the device or of the host's process.
        thread: The name of the stream or of the thread.
        descriptions: Sites for a row of operations, and labels for a row of other events.
        description: Each event's index in `descriptions`.
        start: In picoseconds.
        duration: In picoseconds.
    """

    process: str
    thread: str
    descriptions: Sequence[Site] | Sequence[Label]
    description: Ints
    start: Ints
    duration: Ints

    @property
    def end(self) -> Ints:
        return self.start + self.duration

    @property
    def has_operations(self) -> bool:
        return isinstance(self.descriptions[0], Site)


def rows_of_host(operations: Operations, is_cpu: bool) -> Iterator[Row]:
    """The operations of each device, and then every other event. No event is in two rows.

    Args:
        operations: What ran on the host.
        is_cpu: Whether the devices are CPUs, whose operations were taken from the host's threads.
    """
    for runs in operations.runs:
        yield Row(runs.device, runs.stream, operations.sites, runs.site, runs.start, runs.duration)

    trace = operations.trace
    site_names = {site.name for site in operations.sites}
    is_operation = np.array([label.name in site_names for label in trace.labels])
    is_operation |= trace.labels_with("hlo_op")
    is_bookkeeping = trace.labels_named(f"{END_MARK_PREFIX}|{THREAD_POOL_PREFIX}")
    streams = {(runs.device, runs.stream) for runs in operations.runs}
    for track in trace.tracks:
        is_stream = (track.process, track.thread) in streams
        is_hidden = is_bookkeeping | is_operation if is_stream or is_cpu else is_bookkeeping
        rest = track.select(~is_hidden)
        if not rest.is_empty:
            thread = f"{track.thread}, other events" if is_stream else track.thread
            yield Row(track.process, thread, trace.labels, rest.label, rest.start, rest.duration)
