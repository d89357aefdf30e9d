import json

import pytest

import oarlock as ol
from tests.profiler.jobs import ONES, STEP, stepping
from tests.profiler.traces import command


def test_record_read_and_write(bucket, s3, tmp_path):
    STEP(ONES).block_until_ready()
    for session, count in ("b", 2), ("a", 3):
        with ol.profiler.record(f"{bucket}/logs", session=session) as path:
            for _ in range(count):
                STEP(ONES).block_until_ready()
        assert {op.occurrences for op in ol.profiler.read(path).ops} == {count}
    s3.get(path, str(tmp_path / "copy"), recursive=True)
    profile = ol.profiler.read(path)
    assert profile.ops == ol.profiler.read(tmp_path / "copy").ops
    assert ol.profiler.read(f"{bucket}/logs").ops
    profile.write_html(f"{bucket}/page.html")
    assert profile.ops[0].name.encode() in s3.cat_file(f"{bucket}/page.html")


def test_capture_and_report(bucket, capsys):
    with ol.profiler.start_server(0) as server, stepping():
        result = command(capsys, "capture", server.address, "--out", bucket, "--duration", 0.2)
    assert result[0] == 0, result
    status, out, _ = command(capsys, "report", bucket, "--json")
    assert status == 0 and json.loads(out)["total_self_time_us"] > 0


def test_a_store_that_is_out_of_reach(bucket, server, capsys):
    with pytest.raises(OSError, match="no bucket"), ol.profiler.record(f"{bucket}-absent/logs"):
        pytest.fail("the block must not run")
    status, _, error = command(capsys, "report", f"{bucket}-absent/logs")
    assert status == 2 and "no bucket" in error
    server.refuses = lambda method, path: True
    status, _, error = command(capsys, "report", f"{bucket}/logs")
    assert status == 2 and f"{bucket}/logs" in error and "AWS_ACCESS_KEY_ID" in error
