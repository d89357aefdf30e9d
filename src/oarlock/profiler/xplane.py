"""Reads the .xplane.pb files of XLA's profiler."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from oarlock.profiler._columns import columns
from oarlock.profiler._trace import (
    DEVICE_DURATION,
    DEVICE_START,
    KEPT,
    KEPT_ON_HOST,
    Ints,
    Label,
    Trace,
)
from oarlock.profiler._wire import messages, text

#: Stats that differ from event to event, and their columns in a table of events. `_p` and `_c`
#: mark the producer and the consumer of some work.
_COLUMNS = {DEVICE_DURATION: 2, "_p": 3, "_c": 3, DEVICE_START: 4}
#: Events are decoded this many at a time, which bounds the memory.
_BATCH = 2**15
#: Lines that a tool has made from the scopes of kernels, which the kernels carry themselves.
_DERIVED = re.compile(rb"(TensorFlow|Framework) (Name Scope|Ops)")
_UNNAMED = messages.XEventMetadata(name=b"unnamed")


def parse(data: bytes | bytearray, host: str) -> Trace:
    space = messages.XSpace.FromString(memoryview(data))
    trace = Trace(host, notes=[f"The profiler reported: {text(e)}" for e in space.errors])
    first_ns = min(
        (line.timestamp_ns for p in space.planes for line in p.lines if line.events), default=0
    )
    for message in space.planes:
        plane = _Plane(message, trace)
        stats = plane.values(message.stats)
        if isinstance(began := stats.get("profile_start_time"), int):
            # Lines count from that time, or in older files from the epoch.
            trace.origin_ns = first_ns + (began if first_ns < began / 2 else 0)
        if plane.name.startswith("/device:"):
            trace.devices[plane.name] = stats
        if plane.name == "/host:metadata":
            trace.programs |= plane.programs()
        for line, table in plane.tables():
            table[:, 1] += (line.timestamp_ns - first_ns) * 1000
            trace.add(plane.name, text(line.display_name or line.name), table)
    return trace


def has_operations(data: bytes) -> bool:
    """Whether anything ran on a device, a CPU included. It does not read the events."""
    for plane in messages.XSpace.FromString(data).planes:
        is_device = plane.name.startswith(b"/device:")
        could_have = is_device or any(e.value.name == b"hlo_op" for e in plane.stat_metadata)
        if could_have and any(line.events for line in plane.lines):
            return True
    return False


class _Plane:
    def __init__(self, message: Any, trace: Trace) -> None:
        self.name, self._message, self._trace = text(message.name), message, trace
        self._stat_names = {e.key: text(e.value.name) for e in message.stat_metadata}
        self._metadata = {e.key: e.value for e in message.event_metadata}
        kept = KEPT if self.name.startswith("/device:") else KEPT_ON_HOST
        self._kept = {key: name for key, name in self._stat_names.items() if name in kept}
        #: Numbers the distinct stats that are kept, by their bytes. 0 stands for none.
        self._codes = collections.defaultdict[bytes, int](itertools.count(1).__next__)
        self._stats: list[tuple[str, Any]] = []
        self._keys: dict[bytes, int] = {}
        self._labels: dict[tuple[int, ...], int] = {}

    def values(self, stats: Iterable[Any]) -> dict[str, Any]:
        return {self._stat_names.get(s.metadata_id, ""): self._value(s) for s in stats}

    def programs(self) -> dict[str, bytes]:
        found = {}
        for metadata in self._metadata.values():
            number = re.search(r"\((\d+)\)$", text(metadata.name))
            proto = self.values(metadata.stats).get("Hlo Proto")
            if number and isinstance(proto, bytes):
                found[number[1]] = proto
        return found

    def tables(self) -> Iterator[tuple[Any, Ints]]:
        """Each line that has events, and their table for `Trace.add`."""
        lines = [ln for ln in self._message.lines if ln.events and not _DERIVED.match(ln.name)]
        ends = np.cumsum([0, *(len(line.events) for line in lines)])
        table = np.full((ends[-1], 5), -1)
        events = itertools.chain.from_iterable(line.events[:] for line in lines)
        for first in range(0, len(table), _BATCH):
            self._fill(table[first : first + _BATCH], list(itertools.islice(events, _BATCH)))
        return zip(lines, np.split(table, ends[1:-1]), strict=False)

    def _fill(self, table: Ints, events: list[bytes]) -> None:
        kind = messages.XEvents if self._kept else messages.XTimes
        (keys, table[:, 1], table[:, 2]), (stats, owners) = columns(kind, events)
        (ids, unsigned, signed), _ = columns(messages.XStats, stats)
        for key, name in self._stat_names.items():
            if name in _COLUMNS:
                own = ids == key
                table[owners[own], _COLUMNS[name]] = (unsigned[own] | signed[own]) & (2**63 - 1)

        # An event's label follows from its metadata and from the code of each stat that is kept.
        parts = np.zeros((1 + len(self._kept), len(events)), np.int64)
        distinct, inverse = np.unique(keys, return_inverse=True)
        parts[0] = np.array(list(map(self._first_alike, distinct.tolist())))[inverse]
        for part, key in zip(parts[1:], self._kept, strict=True):
            own = np.flatnonzero(ids == key)
            part[owners[own]] = [self._codes[stats[i]] for i in own.tolist()]
        for stat in map(messages.XStat.FromString, list(self._codes)[len(self._stats) :]):
            self._stats.append((self._kept[stat.metadata_id], self._value(stat)))
        order = np.lexsort(parts)
        is_new = np.append(True, np.diff(parts[:, order]).any(0))
        labels = list(map(self._label, map(tuple, parts[:, order[is_new]].T.tolist())))
        table[order, 0] = np.array(labels)[np.cumsum(is_new) - 1]

    def _first_alike(self, key: int) -> int:
        """TensorFlow has metadata for each of its operations, but shows only their types."""
        metadata = self._metadata.get(key, _UNNAMED)
        if self._kept and metadata.stats:
            return key
        return self._keys.setdefault(metadata.display_name or metadata.name, key)

    def _label(self, parts: tuple[int, ...]) -> int:
        labels = self._trace.labels
        if (position := self._labels.setdefault(parts, len(labels))) == len(labels):
            metadata, stats = self._metadata.get(parts[0], _UNNAMED), {}
            if self._kept:
                if shared := metadata.stats:
                    stats = self.values(s for s in shared if s.metadata_id in self._kept)
                stats.update([self._stats[code - 1] for code in parts[1:] if code])
            labels.append(Label(text(metadata.display_name or metadata.name), stats))
        return position

    def _value(self, stat: Any) -> Any:
        if reference := stat.ref_value:
            return self._stat_names.get(reference)
        kind = stat.WhichOneof("value")
        return text(stat.str_value) if kind == "str_value" else kind and getattr(stat, kind)
