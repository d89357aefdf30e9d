"""What a trainer's logs say of a run, finished or not."""

import contextlib
import json
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from oarlock.training.folder import METRICS, Folder

Record = dict[str, Any]


class Start(NamedTuple):
    """One call of `Trainer.train`."""

    #: In seconds since 1970.
    time: float
    seconds: float
    first_step: int
    #: The highest that it logged.
    last_step: int


def records_of(folder: Folder) -> dict[str, list[Record]]:
    """By split, with their finite numbers only. A line that a crash has cut off is left out."""
    found: dict[str, list[Record]] = {}
    for line in folder.read(METRICS).splitlines():
        with contextlib.suppress(ValueError, LookupError, AttributeError, OverflowError):
            record = json.loads(line)
            numbers = {
                name: value
                for name, value in record.items()
                if isinstance(value, int | float) and math.isfinite(value)
            }
            if numbers.keys() >= {"step", "epoch", "rows"}:
                found.setdefault(str(record["split"]), []).append(numbers)
    return found


def starts_of(folder: Folder, names: set[str]) -> list[Start]:
    """Each has an event file of its own, which unlike the metrics is never rewound."""
    from tensorboardX.proto.event_pb2 import Event

    starts = []
    for name in (name for name in names if name.startswith("events.out.tfevents.")):
        entries = _entries(folder.read(name))
        with contextlib.suppress(DecodeError):
            # The file's version comes first.
            next(entries, None)
            first = Event.FromString(next(entries, b""))
            if first.HasField("session_log"):
                step, time = first.step - 1, first.wall_time
                # A save logs its step when it has been written, which may be many steps later.
                for event in map(Event.FromString, entries):
                    step, time = max(step, event.step), event.wall_time
                starts.append(Start(first.wall_time, time - first.wall_time, first.step - 1, step))
    return sorted(starts)


def _entries(data: bytes) -> Iterator[bytes]:
    """Each has its length and a checksum before it, and another after. The last may be cut off."""
    start = 12
    while start <= len(data):
        end = start + struct.unpack_from("<Q", data, start - 12)[0]
        if start < end <= len(data):
            yield data[start:end]
        start = end + 16
