"""One host's events, whichever format they came from.

A profile may hold millions of events, so they are kept in NumPy columns. What events have in common
(a name and some stats) is stored once, as a `Label`. Events are picked in two steps: a method of
`Trace` makes a mask over the labels, and `Track.select` applies it.
"""

import enum
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

#: Times in a trace are whole picoseconds, while users see microseconds.
PS_PER_US = 1e6

#: The stats that readers keep of the host's events. Each takes few values, so that many events can
#: share a label.
HOST_STATS = frozenset(
    {"hlo_op", "hlo_module", "program_id", "device_ordinal", "step_num", "count"}
)
#: The stats that readers keep of an accelerator's events, and of all events in a Chrome trace.
DEVICE_STATS = HOST_STATS | {
    "name",
    "tf_op",
    "annotation",
    "hlo_category",
    "source",
    "flops",
    "model_flops",
    "bytes_accessed",
    "memcpy_details",
    "memset_details",
    "undonated_argument",
}
#: The stats with an event's times by a TPU's own clock. XLA stretches the ordinary times to fit the
#: host's clock, so much that events overlap. So the host's clock only places a track's first event.
DEVICE_START_STAT = "device_offset_ps"
DEVICE_DURATION_STAT = "device_duration_ps"
#: About 13 days. It leaves room to add times without overflowing 64 bits.
_MAX_TIME_PS = 2**60


class Column(enum.IntEnum):
    """The columns of the table of events that a reader passes to `Trace.add_track`."""

    LABEL = 0
    START = 1
    DURATION = 2
    LINK = 3
    #: The start by the device's own clock, or -1 if there is none.
    DEVICE_START = 4


class Label(NamedTuple):
    """An event's name, and its stats, which is XLA's word for the values attached to an event."""

    name: str
    stats: Mapping[str, object]

    def text(self, key: str) -> str | None:
        """A stat as text, or None if it is absent or empty."""
        value = self.stats.get(key)
        return None if value in (None, "") else str(value)

    def integer(self, key: str) -> int | None:
        """A stat as a count, or None if it is absent or is not one."""
        value = self.stats.get(key)
        # XLA's Chrome traces hold their numbers as text.
        if not isinstance(value, int | float | str | bytes):
            return None
        try:
            number = float(value)
        except (OverflowError, ValueError):
            return None
        return int(number) if 0 <= number < 2**96 else None


class Track(NamedTuple):
    """The events of one thread or stream, sorted by start and then with the longer first.

    Attributes:
        process: Such as "/host:CPU" or "/device:GPU:0".
        thread: Such as "XLA Ops" or "Stream #7".
        label: Each event's index in `Trace.labels`.
        start: In picoseconds from the beginning of the trace.
        duration: In picoseconds.
        link: An id that an event shares with one that it causes, such as a launch with its kernel.
            It is -1 for an event without one.
    """

    process: str
    thread: str
    label: Ints
    start: Ints
    duration: Ints
    link: Ints

    @property
    def end(self) -> Ints:
        return self.start + self.duration

    @property
    def is_empty(self) -> bool:
        return len(self.label) == 0

    def select(self, labels: Mask) -> "Track":
        """The events whose label is set in a mask over `Trace.labels`."""
        keep = labels[self.label]
        return self._replace(
            label=self.label[keep],
            start=self.start[keep],
            duration=self.duration[keep],
            link=self.link[keep],
        )


class StoredProgram(NamedTuple):
    """A compiled program's name, such as "jit_step", and its serialized HloProto."""

    name: str
    serialized: bytes


@dataclass
class Trace:
    """All that one file holds.

    Attributes:
        host: The name of the machine, taken from the file's name.
        file: The path that it was read from, or None if it came over the network.
        origin_ns: The time since the epoch at which the trace begins, if the file gives it.
        tracks: The threads and streams that have any events.
        labels: The distinct labels of those events.
        programs: The compiled programs that the file holds, by id.
        devices: The stats of each device, such as its name and peak rates, by its process's name.
        notes: Sentences for the user about what was left out or assumed. The analysis adds to them.
    """

    host: str
    file: str | None = None
    origin_ns: int | None = None
    tracks: list[Track] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    programs: dict[str, StoredProgram] = field(default_factory=dict)
    devices: dict[str, Mapping[str, object]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_track(self, process: str, thread: str, events: Ints) -> None:
        """Adds a track from a table of shape (events, len(Column)), whose rows may be unsorted."""
        label, start, duration, link, device_start = events.T
        if max(-int(start.min()), start.max(), duration.max(), device_start.max()) > _MAX_TIME_PS:
            raise OverflowError("its events span over 13 days")
        on_device_clock = np.flatnonzero(device_start >= 0)
        if len(on_device_clock):
            first = on_device_clock[0]
            clock_offset = start[first] - device_start[first]
            start[on_device_clock] = device_start[on_device_clock] + clock_offset
        # An event that never ended may have a duration of -1.
        duration = np.maximum(duration, 0)
        order = np.lexsort((-duration, start))
        self.tracks.append(
            Track(process, thread, label[order], start[order], duration[order], link[order])
        )

    def tracks_named(self, process: str, thread: str = "") -> list[Track]:
        """The tracks whose names begin with matches of two regular expressions."""
        return [
            track
            for track in self.tracks
            if re.match(process, track.process) and re.match(thread, track.thread)
        ]

    def labels_named(self, pattern: str | re.Pattern[str]) -> Mask:
        """Which labels have a name that begins with a match of a regular expression."""
        names = map(operator.attrgetter("name"), self.labels)
        matches = map(re.compile(pattern).match, names)
        return np.fromiter(map(bool, matches), bool)

    def labels_with(self, stat: str) -> Mask:
        """Which labels have a stat."""
        return np.array([stat in label.stats for label in self.labels], bool)

    def labels_in_category(self, *categories: str) -> Mask:
        """Which labels are in one of these categories of a Chrome trace."""
        return np.array([label.stats.get("cat") in categories for label in self.labels], bool)
