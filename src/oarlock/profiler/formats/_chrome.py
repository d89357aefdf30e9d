"""Reads Chrome's trace event format, the JSON that XLA, XProf, PyTorch and others write.

An event's phase, "ph", is "X" for a whole interval, "B" and "E" for the beginning and the end of
one, and "M" for metadata such as a thread's name. Other phases are ignored. Times in the file are
in microseconds.
"""

import collections
import json
import math
from array import array
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from oarlock._base.types import Json, JsonObject
from oarlock.profiler.formats.trace import (
    DEVICE_DURATION_STAT,
    DEVICE_START_STAT,
    DEVICE_STATS,
    PS_PER_US,
    Column,
    Label,
    Trace,
)

#: A process's id and a thread's, each of which may be a number or text.
_ThreadId: TypeAlias = tuple[Hashable, Hashable]
#: A label's name and its stats as pairs, so that it can be the key of a dictionary.
_LabelKey: TypeAlias = tuple[str, tuple[tuple[str, object], ...]]

#: PyTorch has renamed its categories between releases. These give each of them one name.
_CATEGORY_ALIASES = {
    "operator": "cpu_op",
    "runtime": "cuda_runtime",
    "cuda_driver": "cuda_runtime",
    "memcpy": "gpu_memcpy",
    "memset": "gpu_memset",
}
#: For PyTorch's matrix products, the index among the inputs of the first of the two matrices.
_FIRST_MATRIX = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}


def parse(data: bytes | bytearray, host: str) -> Trace:
    """Reads a list of events, or an object that has the list as "traceEvents"."""
    document = json.loads(data.decode("utf-8-sig", "replace"))
    if isinstance(document, list):
        document = {"traceEvents": document}
    events = document.get("traceEvents")
    if not isinstance(events, list):
        raise ValueError('it has no list of "traceEvents"')

    process_names, thread_names = _names(events)
    tables, labels = _tabulate([event for event in events if event.get("ph") in ("X", "B", "E")])
    trace = Trace(host, labels=labels)
    for (pid, tid), table in tables.items():
        trace.add_track(
            process_names.get(pid, str(pid)),
            thread_names.get((pid, tid), f"Thread {tid}"),
            np.frombuffer(table, np.int64).reshape(-1, len(Column)),
        )
    for device in document.get("deviceProperties", ()):
        trace.devices[f"/device:GPU:{device['id']}"] = {"gpu_device_name": device.get("name")}
    return trace


def _names(events: Sequence[JsonObject]) -> tuple[dict[Hashable, str], dict[_ThreadId, str]]:
    """The names of the processes and of the threads, by their ids."""
    processes: dict[Hashable, str] = {}
    gpus: dict[Hashable, str] = {}
    threads: dict[_ThreadId, str] = {}
    for event in events:
        if event.get("ph") == "M":
            args = event.get("args") or {}
            if event.get("name") == "process_name":
                processes[event.get("pid")] = str(args.get("name"))
            elif event.get("name") == "thread_name":
                threads[event.get("pid"), event.get("tid")] = str(args.get("name")).strip()
        elif event.get("cat") in ("kernel", "Kernel"):
            # PyTorch names a GPU's process after the host's, so only its kernels give it away.
            gpus[event.get("pid")] = f"/device:GPU:{event.get('pid')}"
    return processes | gpus, threads


def _tabulate(events: Sequence[JsonObject]) -> tuple[dict[_ThreadId, "array[int]"], list[Label]]:
    """Each thread's table of events, flattened row by row, and the labels that they refer to."""
    origin_us = min((_microseconds(event, "ts") for event in events), default=0)
    tables: dict[_ThreadId, array[int]] = collections.defaultdict(lambda: array("q"))
    label_indices: dict[_LabelKey, int] = {}
    for thread, event in _intervals(events):
        args = event.get("args") or {}
        start = round((float(event["ts"]) - origin_us) * PS_PER_US)
        duration = round(_microseconds(event, "dur", default=0) * PS_PER_US)
        duration = int(args.get(DEVICE_DURATION_STAT, duration))
        link = args.get("correlation")
        if not isinstance(link, int):
            link = -1
        device_start = int(args.get(DEVICE_START_STAT, -1))
        label = label_indices.setdefault(_label_key(event, args), len(label_indices))
        tables[thread].extend((label, start, duration, link, device_start))
    return tables, [Label(name, dict(stats)) for name, stats in label_indices]


def _intervals(events: Sequence[JsonObject]) -> Iterator[tuple[_ThreadId, JsonObject]]:
    """Each interval with its thread. A beginning and its end are joined into one event."""
    unfinished: dict[_ThreadId, list[JsonObject]] = collections.defaultdict(list)
    for event in events:
        thread = event.get("pid"), event.get("tid")
        if event["ph"] == "X":
            yield thread, event
        elif event["ph"] == "B":
            unfinished[thread].append(event)
        elif unfinished[thread]:
            beginning = unfinished[thread].pop()
            yield thread, beginning | {"dur": float(event["ts"]) - float(beginning["ts"])}


def _microseconds(event: JsonObject, key: str, default: int | None = None) -> float:
    """One of an event's times. Anything but a finite number is a ValueError."""
    value: Json = event.get(key, default)
    try:
        time = float(value)
    except (TypeError, ValueError):
        time = math.nan
    if not math.isfinite(time):
        raise ValueError(
            f'"{key}" of the event {event.get("name")!r:.80} is {json.dumps(value):.80}, '
            "and not a number of microseconds"
        )
    return time


def _label_key(event: JsonObject, args: JsonObject) -> _LabelKey:
    """The event's name and the arguments that are kept, with its category as the stat "cat"."""
    name = str(event.get("name", "unnamed"))
    stats: list[tuple[str, object]] = [
        (key, value)
        for key, value in args.items()
        if key in DEVICE_STATS and isinstance(value, str | int | float)
    ]
    category = str(event.get("cat", "")).lower()
    if category:
        stats.append(("cat", _CATEGORY_ALIASES.get(category, category)))
    if name in _FIRST_MATRIX and "Input Dims" in args and "Input type" in args:
        first = _FIRST_MATRIX[name]
        shapes = tuple(tuple(map(int, shape)) for shape in args["Input Dims"][first : first + 2])
        stats += [("shapes", shapes), ("dtype", str(args["Input type"][first]))]
    return name, tuple(stats)
