"""The readers of .xplane.pb files and of Chrome traces."""

import gzip
import json

from hypothesis import given
from hypothesis import strategies as st

import oarlock as ol
from oarlock.profiler.formats._columns import decode_columns
from oarlock.profiler.formats.protos import messages
from tests.profiler.traces import (
    complete,
    self_times,
)


def test_batches_of_events_change_nothing(steps, monkeypatch):
    whole = ol.profiler.read(steps).to_dict()
    monkeypatch.setattr("oarlock.profiler.formats.xplane._BATCH_SIZE", 2)
    assert ol.profiler.read(steps).to_dict() == whole


INTEGERS = st.sampled_from([0, 1, -1, 2**63 - 1, -(2**63)]) | st.integers(0, 2**40)


@given(
    st.lists(st.tuples(INTEGERS, INTEGERS, INTEGERS, st.lists(INTEGERS, max_size=2)), max_size=4)
)
def test_columns_hold_what_each_message_does(rows):
    stats = [[messages.XStat(int64_value=value) for value in row[3]] for row in rows]
    events = [
        messages.XEvent(metadata_id=key, offset_ps=start, duration_ps=duration, stats=event_stats)
        for (key, start, duration, _), event_stats in zip(rows, stats, strict=True)
    ]
    serialized = [event.SerializeToString() for event in events]
    integers, found, owners = decode_columns(messages.XEvents, serialized)
    assert list(zip(*integers.values(), strict=True)) == [row[:3] for row in rows]
    assert list(zip(owners, map(messages.XStat.FromString, found), strict=True)) == [
        (position, stat) for position, listed in enumerate(stats) for stat in listed
    ]


def test_any_chrome_trace(tmp_path):
    place = {"pid": 1, "tid": "main"}
    events = [
        {"ph": "E", "ts": 0, **place},
        {"ph": "B", "name": "outer", "ts": 1.5, **place},
        complete("inner", 2, 3, **place),
        {"ph": "i", "name": "mark", "ts": 3, **place},
        {"ph": "E", "ts": 11.5, **place},
        {},
    ]
    (path := tmp_path / "trace").write_bytes(gzip.compress(json.dumps(events).encode("utf-8-sig")))
    assert self_times(ol.profiler.read(path).ops) == {"outer": 7, "inner": 3}
