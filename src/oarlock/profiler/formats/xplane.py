"""Reads the .xplane.pb files of XLA's profiler.

A file is an XSpace message. It has a plane for each device and for the host, and a plane has a line
of events for each stream or thread. Events and stats do not hold their names, but the id of an
entry in their plane's metadata.
"""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np
from google.protobuf.message import Message

from oarlock.profiler.formats._columns import Columns, decode_columns
from oarlock.profiler.formats.protos import messages, text
from oarlock.profiler.formats.trace import (
    DEVICE_DURATION_STAT,
    DEVICE_START_STAT,
    DEVICE_STATS,
    HOST_STATS,
    Column,
    Ints,
    Label,
    StoredProgram,
    Trace,
)

#: These stats differ from event to event, so they go into the table of events and not into labels.
#: XLA gives the producer of some work the stat "_p", and its consumer an equal "_c".
_COLUMN_OF_STAT = {
    DEVICE_DURATION_STAT: Column.DURATION,
    DEVICE_START_STAT: Column.DEVICE_START,
    "_p": Column.LINK,
    "_c": Column.LINK,
}
#: Events are decoded this many at a time, which bounds the memory.
_BATCH_SIZE = 2**15
#: Tools derive these lines from the scopes of kernels. The kernels carry those scopes themselves.
_DERIVED_LINE = re.compile(rb"(TensorFlow|Framework) (Name Scope|Ops)")
_UNNAMED = messages.XEventMetadata(name=b"unnamed")


def parse(data: bytes | bytearray, host: str) -> Trace:
    """Reads a serialized XSpace. Damaged data raises protobuf's DecodeError."""
    space = messages.XSpace.FromString(memoryview(data))
    trace = Trace(host, notes=[f"The profiler reported: {text(error)}" for error in space.errors])
    lines = [line for plane in space.planes for line in plane.lines if line.events]
    first_ns = min((line.timestamp_ns for line in lines), default=0)
    for plane in space.planes:
        reader = _PlaneReader(plane, trace.labels)
        stats = reader.stats_by_name(plane.stats)
        profile_start_ns = stats.get("profile_start_time")
        if isinstance(profile_start_ns, int):
            # Lines count from the start of the profile, but in older files from the epoch.
            is_relative = first_ns < profile_start_ns / 2
            trace.origin_ns = first_ns + profile_start_ns if is_relative else first_ns
        if reader.name.startswith("/device:"):
            trace.devices[reader.name] = stats
        if reader.name == "/host:metadata":
            trace.programs |= reader.programs()
        for line, events in reader.event_tables():
            events[:, Column.START] += (line.timestamp_ns - first_ns) * 1000
            trace.add_track(reader.name, text(line.display_name or line.name), events)
    return trace


def has_operations(data: bytes) -> bool:
    """Whether anything ran on a device or a CPU. It is quick, as it decodes no events."""
    for plane in messages.XSpace.FromString(data).planes:
        is_device = plane.name.startswith(b"/device:")
        # A CPU's operations are events of the host that have the stat "hlo_op".
        names_operations = any(entry.value.name == b"hlo_op" for entry in plane.stat_metadata)
        if (is_device or names_operations) and any(line.events for line in plane.lines):
            return True
    return False


class _PlaneReader:
    """Decodes one XPlane, and appends the labels of its events to a trace's list."""

    def __init__(self, plane: Message, labels: list[Label]) -> None:
        self.name = text(plane.name)
        self._plane = plane
        self._labels = labels
        self._event_metadata = {entry.key: entry.value for entry in plane.event_metadata}
        self._stat_names = {entry.key: text(entry.value.name) for entry in plane.stat_metadata}
        wanted = DEVICE_STATS if self.name.startswith("/device:") else HOST_STATS
        #: The names of the stats that go into labels, by their ids.
        self._label_stats = {key: name for key, name in self._stat_names.items() if name in wanted}
        #: A code from 1 up for each distinct serialized stat. Only one of each is ever decoded.
        self._stat_codes = collections.defaultdict[bytes, int](itertools.count(1).__next__)
        #: The name and the value of the stat with each code, starting with code 1.
        self._decoded_stats: list[tuple[str, object]] = []
        self._metadata_id_by_name: dict[bytes, int] = {}
        self._label_indices: dict[tuple[int, ...], int] = {}

    def stats_by_name(self, stats: Iterable[Message]) -> dict[str, object]:
        """The values of some XStat messages."""
        return {self._stat_names.get(stat.metadata_id, ""): self._value(stat) for stat in stats}

    def programs(self) -> dict[str, StoredProgram]:
        """The programs by id. Each is in metadata with a name like "jit_step(12)"."""
        programs = {}
        for metadata in self._event_metadata.values():
            title = re.fullmatch(r"(?P<name>.*)\((?P<id>\d+)\)", text(metadata.name))
            proto = self.stats_by_name(metadata.stats).get("Hlo Proto")
            if title and isinstance(proto, bytes):
                programs[title["id"]] = StoredProgram(title["name"], proto)
        return programs

    def event_tables(self) -> Iterator[tuple[Message, Ints]]:
        """Each XLine that has events, with their table for `Trace.add_track`."""
        lines = [
            line for line in self._plane.lines if line.events and not _DERIVED_LINE.match(line.name)
        ]
        # Batches run across lines, since a plane may have hundreds of short ones.
        offsets = np.cumsum([0, *(len(line.events) for line in lines)])
        table = np.full((offsets[-1], len(Column)), -1)
        events = itertools.chain.from_iterable(line.events[:] for line in lines)
        for first in range(0, len(table), _BATCH_SIZE):
            batch = list(itertools.islice(events, _BATCH_SIZE))
            self._decode_batch(batch, table[first : first + _BATCH_SIZE])
        return zip(lines, np.split(table, offsets[1:-1]), strict=False)

    def _decode_batch(self, serialized: list[bytes], table: Ints) -> None:
        """Fills a row of `table` from each serialized XEvent."""
        batch_type = messages.XEvents if self._label_stats else messages.XTimes
        events = decode_columns(batch_type, serialized)
        table[:, Column.START] = events.integers["offset_ps"]
        table[:, Column.DURATION] = events.integers["duration_ps"]

        stats = decode_columns(messages.XStats, events.stats).integers
        stat_ids = stats["metadata_id"]
        for stat_id, name in self._stat_names.items():
            if name in _COLUMN_OF_STAT:
                is_this_stat = stat_ids == stat_id
                # A stat sets one of the two fields. The sign bit is cleared, as -1 means "none".
                values = stats["uint64_value"][is_this_stat] | stats["int64_value"][is_this_stat]
                rows = events.stat_owners[is_this_stat]
                table[rows, _COLUMN_OF_STAT[name]] = values & (2**63 - 1)
        table[:, Column.LABEL] = self._label_events(events, stat_ids)

    def _label_events(self, events: Columns, stat_ids: Ints) -> Ints:
        """The index of each event's label. Python only sees the distinct labels of a batch."""
        keys = self._label_keys(events, stat_ids)
        order = np.lexsort(keys)
        differs_from_previous = np.append(True, np.diff(keys[:, order]).any(axis=0))
        distinct_keys = keys[:, order[differs_from_previous]].T.tolist()
        distinct_labels = np.array([self._label_index(tuple(key)) for key in distinct_keys])
        labels = np.empty(len(order), np.int64)
        labels[order] = distinct_labels[np.cumsum(differs_from_previous) - 1]
        return labels

    def _label_keys(self, events: Columns, stat_ids: Ints) -> Ints:
        """A column of integers for each event, which is equal for events with the same label.

        The first row has the id of the event's metadata. Each further row is for one of the stats
        that go into labels, and has the code of its value, or 0 if the event lacks that stat.
        """
        metadata_ids = events.integers["metadata_id"]
        keys = np.zeros((1 + len(self._label_stats), len(metadata_ids)), np.int64)
        distinct_ids, inverse = np.unique(metadata_ids, return_inverse=True)
        keys[0] = np.array([self._canonical_id(key) for key in distinct_ids.tolist()])[inverse]
        serialized, codes = events.stats, self._stat_codes
        for row, stat_id in zip(keys[1:], self._label_stats, strict=True):
            positions = np.flatnonzero(stat_ids == stat_id)
            row[events.stat_owners[positions]] = [codes[serialized[i]] for i in positions.tolist()]
        for new_stat in list(codes)[len(self._decoded_stats) :]:
            stat = messages.XStat.FromString(new_stat)
            self._decoded_stats.append((self._label_stats[stat.metadata_id], self._value(stat)))
        return keys

    def _canonical_id(self, metadata_id: int) -> int:
        """The id of the first metadata that would give the same label as this one.

        TensorFlow has metadata for each of its operations, but displays only their types.
        """
        metadata = self._event_metadata.get(metadata_id, _UNNAMED)
        if self._label_stats and metadata.stats:
            return metadata_id
        name = metadata.display_name or metadata.name
        return self._metadata_id_by_name.setdefault(name, metadata_id)

    def _label_index(self, key: tuple[int, ...]) -> int:
        """The index of the label for one column of `_label_keys`. A new label is appended."""
        index = self._label_indices.setdefault(key, len(self._labels))
        if index < len(self._labels):
            return index
        metadata_id, *codes = key
        metadata = self._event_metadata.get(metadata_id, _UNNAMED)
        stats = {}
        if self._label_stats:
            if metadata.stats:
                shared = (stat for stat in metadata.stats if stat.metadata_id in self._label_stats)
                stats = self.stats_by_name(shared)
            stats.update([self._decoded_stats[code - 1] for code in codes if code])
        self._labels.append(Label(text(metadata.display_name or metadata.name), stats))
        return index

    def _value(self, stat: Message) -> object:
        # Text that recurs is stored once, as the name of another stat.
        if stat.ref_value:
            return self._stat_names.get(stat.ref_value)
        field = stat.WhichOneof("value")
        if field is None:
            return None
        return text(stat.str_value) if field == "str_value" else getattr(stat, field)
