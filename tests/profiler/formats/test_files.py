"""Files that are piped, damaged or foreign."""

import gzip
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from tests.profiler.traces import (
    STEPS,
    command,
    event,
    on_tpu,
    xspace,
)


def test_a_pipe_is_read():
    out, into = os.pipe()
    os.write(into, gzip.compress(xspace(STEPS)))
    os.close(into)
    with open(out):
        assert ol.profiler.read(f"/dev/fd/{out}").total_self_time_us == 100


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"id,label\n1,0\n", "neither an .xplane.pb file nor a Chrome trace"),
        (gzip.compress(b"\x89PNG"), "neither"),
        (xspace(STEPS)[:-9], "cut short"),
        (gzip.compress(xspace(STEPS))[:-9], "cut short"),
        (b'{"traceEvents": [{"ph": "X", ', "cut short or damaged at line 1, column 30"),
        (b'{"name": "a package"}', 'no list of "traceEvents"'),
        (b"[1, 2]", "not a valid trace"),
        (b'[{"ph": "X", "ts": NaN}]', '"ts" of the event None is NaN'),
        (b'[{"ph": "X", "name": "a", "ts": 0, "dur": null}]', "of the event 'a' is null"),
        (b"[" * 100_000, "not a valid trace"),
        (b"[]", "No operation ran"),
        (xspace(on_tpu(host=[event("sleep", 0, 9)])), "No operation ran"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(tmp_path, capsys, data, message):
    (path := tmp_path / "bad.xplane.pb").write_bytes(data)
    status, out, error = command(capsys, "report", path)
    assert (status, out) == (2, "")
    assert message in error and str(path) in error


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, len(xspace(STEPS)) - 1), st.integers(0, 255)), max_size=3))
def test_a_damaged_file_is_refused_or_reported(tmp_path, changes):
    data = bytearray(xspace(STEPS))
    for position, value in changes:
        data[position] = value
    (path := tmp_path / "a.xplane.pb").write_bytes(data)
    try:
        profile = ol.profiler.read(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert "Largest costs" in str(profile) and json.dumps(profile.to_dict(), allow_nan=False)
        profile.write_html(tmp_path / "a.html")
