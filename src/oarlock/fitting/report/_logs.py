"""Reads what a trainer has logged of a run, whether it has finished, crashed or is under way."""

import contextlib
import io
import json
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from google.protobuf.message import DecodeError

from oarlock.data.tfrecord import read_record
from oarlock.training.folder import METRICS, Folder

#: The numbers of one line of metrics.jsonl, among them "step", "epoch" and "rows".
Record: TypeAlias = dict[str, float]


class Start(NamedTuple):
    """One call of `Trainer.train`."""

    #: When it began, in seconds since 1970.
    time: float
    seconds: float
    first_step: int
    #: The highest step that it logged.
    last_step: int


def read_records(folder: Folder) -> dict[str, list[Record]]:
    """Returns the records by split, with their finite numbers only.

    A line that a crash has cut off is left out.
    """
    records: dict[str, list[Record]] = {}
    for line in folder.read(METRICS).splitlines():
        with contextlib.suppress(ValueError, LookupError, AttributeError, OverflowError):
            parsed = json.loads(line)
            numbers = {
                name: value
                for name, value in parsed.items()
                if isinstance(value, int | float) and math.isfinite(value)
            }
            if numbers.keys() >= {"step", "epoch", "rows"}:
                records.setdefault(str(parsed["split"]), []).append(numbers)
    return records


def read_starts(folder: Folder, file_names: Iterable[str]) -> list[Start]:
    """Returns the starts in order. Each has a TensorBoard file, which is never rewound."""
    event_files = [name for name in file_names if name.startswith("events.out.tfevents.")]
    starts = [_parse_start(folder.read(name)) for name in event_files]
    return sorted(start for start in starts if start is not None)


def _parse_start(event_file: bytes) -> Start | None:
    """Returns None for a file that does not begin with the start of a training session."""
    from tensorboardX.proto.event_pb2 import Event

    entries = _whole_entries(event_file)
    # The first entry is the file's version.
    next(entries, None)
    try:
        first = Event.FromString(next(entries, b""))
        if not first.HasField("session_log"):
            return None
        first_step = last_step = first.step - 1
        last_time = first.wall_time
        for event in map(Event.FromString, entries):
            # A save logs its step once it has been written, which may be many steps later.
            last_step = max(last_step, event.step)
            last_time = event.wall_time
    except DecodeError:
        return None
    return Start(first.wall_time, last_time - first.wall_time, first_step, last_step)


def _whole_entries(event_file: bytes) -> Iterator[bytes]:
    """Yields the entries up to the first that is cut off or damaged."""
    file = io.BytesIO(event_file)
    with contextlib.suppress(ValueError):
        yield from iter(lambda: read_record(file, max_bytes=len(event_file)), None)
