"""A profile's events as a Chrome trace, which Perfetto opens and Oarlock can read back."""

import json
from collections.abc import Iterator

from oarlock._base.types import JsonObject
from oarlock.profiler.analysis.intervals import lanes, nesting_lanes
from oarlock.profiler.analysis.sites import Site
from oarlock.profiler.analysis.summary import Summary, timeline_rows
from oarlock.profiler.analysis.timeline import Row
from oarlock.profiler.formats.trace import DEVICE_DURATION_STAT, Ints, Label

_OPENING = '{"displayTimeUnit":"ns","metadata":{"highres-ticks":true},"traceEvents":[\n'
_CLOSING = "\n]}\n"


def chrome_trace(profile: Summary) -> bytes:
    """The JSON of a trace with a process for each device or host, and a thread for each row.

    Perfetto drops the events of a thread that overlap without nesting. So a row that has such
    events is spread over several threads with the same name.
    """
    pids: dict[str, int] = {}
    next_tid = 1
    metadata: list[JsonObject] = []
    events: list[str] = []
    for row in timeline_rows(profile):
        if row.process not in pids:
            pids[row.process] = len(pids) + 1
            metadata += _naming_events("process", row.process, pid=pids[row.process])
        pid = pids[row.process]
        tids = next_tid + _lanes_of(row)
        last_tid = int(tids.max())
        for tid in range(next_tid, last_tid + 1):
            metadata += _naming_events("thread", row.thread, pid=pid, tid=tid)
        events += _serialized_events(row, pid, tids)
        next_tid = last_tid + 1
    listed = ",\n".join([*map(json.dumps, metadata), *events])
    return f"{_OPENING}{listed}{_CLOSING}".encode()


def _nanoseconds(picoseconds: Ints) -> Ints:
    """Perfetto rounds times to nanoseconds, so events are laid out and written that way."""
    return (picoseconds + 500) // 1000


def _lanes_of(row: Row) -> Ints:
    # On a CPU, an operation that runs within another's time is no part of it.
    lay_out = lanes if "/device:CPU" in row.process else nesting_lanes
    return lay_out(_nanoseconds(row.start), _nanoseconds(row.end))


def _naming_events(kind: str, name: str, **ids: int) -> list[JsonObject]:
    """The events that name a process or a thread, and sort it by its id."""
    position = ids.get("tid", ids["pid"])
    return [
        {"ph": "M", "name": f"{kind}_name", **ids, "args": {"name": name}},
        {"ph": "M", "name": f"{kind}_sort_index", **ids, "args": {"sort_index": position}},
    ]


def _serialized_events(row: Row, pid: int, tids: Ints) -> Iterator[str]:
    """The JSON of each event of a row.

    There may be millions, so the fields that events share are serialized once. Those end within
    "args", which is left open so that an event can add to it.
    """
    shared_fields = {
        index: json.dumps(_shared_fields(row.descriptions[index])).removesuffix("}}")
        for index in set(row.description.tolist())
    }
    starts_ns = _nanoseconds(row.start)
    durations_ns = _nanoseconds(row.end) - starts_ns
    columns = [each.tolist() for each in (row.description, tids, starts_ns, durations_ns)]
    for index, tid, start_ns, duration_ns, duration_ps in zip(
        *columns, row.duration.tolist(), strict=True
    ):
        fields = shared_fields[index]
        if duration_ps != 1000 * duration_ns:
            # The exact time lets the trace be read back with the same totals.
            comma = "" if fields.endswith("{") else ","
            fields += f'{comma}"{DEVICE_DURATION_STAT}":{duration_ps}'
        # An event that takes no time is written as an instant.
        phase = f'"ph":"X","dur":{duration_ns / 1000}' if duration_ps else '"ph":"i","s":"t"'
        yield f'{fields}}},{phase},"pid":{pid},"tid":{tid},"ts":{start_ns / 1000}}}'


def _shared_fields(description: Site | Label) -> JsonObject:
    """An event's name, its category and, last, its arguments, by XLA's names if it has any."""
    if isinstance(description, Label):
        stats = {key: str(value) for key, value in description.stats.items()}
        return {"name": description.name, "cat": stats.pop("cat", ""), "args": stats}
    site = description
    args = {
        "hlo_op": site.name if site.program or site.program_id else None,
        "hlo_module": site.program,
        "program_id": site.program_id,
        "name": site.scope,
        "source": site.source,
        "shape": site.shape,
        "flops": site.flops,
        "bytes_accessed": site.bytes,
        "undonated_argument": site.undonated_argument,
    }
    known_args = {key: value for key, value in args.items() if value is not None}
    return {"name": site.name, "cat": site.category, "args": known_args}
