"""The times at which operations ran. This is what the finders for each kind of device produce."""

from typing import NamedTuple

from oarlock.profiler.analysis.intervals import parents, subtract_children
from oarlock.profiler.analysis.sites import Site
from oarlock.profiler.formats.trace import Ints, Trace, Track


class Runs(NamedTuple):
    """The runs of operations on a device, or on one of its streams, sorted by start.

    Attributes:
        device: Such as "/device:GPU:0".
        stream: Such as "XLA Ops" or "Stream #7".
        site: Each run's index in `Operations.sites`.
        start: In picoseconds from the beginning of the trace.
        duration: In picoseconds.
        self_time: The duration, less the time of the operations that ran within this one.
        parent: The index of the run directly around each, or -1. It is None if the times show no
            nesting, in which case `Site.enclosing` gives all that there is.
    """

    device: str
    stream: str
    site: Ints
    start: Ints
    duration: Ints
    self_time: Ints
    parent: Ints | None = None

    @staticmethod
    def flat(track: Track, site: Ints) -> "Runs":
        """Takes each of a track's events as a run that has no other within it."""
        return Runs(track.process, track.thread, site, track.start, track.duration, track.duration)

    @staticmethod
    def nested(track: Track, site: Ints) -> "Runs":
        """Takes each of a track's events as a run, and one within another's time as part of it."""
        parent = parents(track.start, track.duration)
        runs = Runs.flat(track, site)
        if (parent < 0).all():
            return runs
        return runs._replace(self_time=subtract_children(track.duration, parent), parent=parent)

    @property
    def end(self) -> Ints:
        return self.start + self.duration


class OtherWork(NamedTuple):
    """What GPUs did besides operations. Each track has some of the events of one stream.

    Attributes:
        copies: Copies and fills of memory that belong to no HLO instruction.
        kernels: Kernels outside any program, in a trace whose operations are HLO instructions.
    """

    copies: list[Track]
    kernels: list[Track]


class Operations(NamedTuple):
    """All that ran on one host's devices.

    Attributes:
        trace: The host's events, of which the operations are some.
        sites: Each distinct operation.
        runs: Their runs, for each device or stream that has any.
        other_work: What else kept those devices busy.
    """

    trace: Trace
    sites: list[Site]
    runs: list[Runs]
    other_work: OtherWork
