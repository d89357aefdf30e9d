"""The server in a job."""

import math
import time
from pathlib import Path

import grpc
import pytest

import oarlock as ol
from oarlock.profiler.capturing import protocol, rpc
from oarlock.profiler.capturing.protocol import messages
from tests.profiler.capturing.calls import call
from tests.profiler.traces import command


def test_xprofs_client_captures_from_our_server(job, xprof, tmp_path):
    xprof.trace(job, str(tmp_path), "", True, 200, 3, {})
    assert ol.profiler.read(tmp_path).ops[0].category == "matmul"
    assert "input wait" in xprof.monitor(job, 200, 2, False)


def test_monitor(job, capsys):
    result = call(job, protocol.PROFILER_SERVICE, "Monitor", duration_ms=200).monitor_result
    assert 5 < result.step_time_ms_min <= result.step_time_ms_avg <= result.step_time_ms_max
    assert 0 < result.infeed_percent_avg <= result.device_idle_time_percent < 100
    assert math.isnan(result.matrix_unit_utilization_percent)
    status, out, _ = command(capsys, "monitor", job, "--duration", 0.1, "--samples", 2)
    assert (status, len(out.splitlines())) == (0, 2)


def test_terminate_ends_a_capture_and_keeps_its_data(server, job, tmp_path):
    request = messages.ProfileRequest(
        opts={"duration_ms": 60_000}, session_id="long", repository_root=str(tmp_path)
    )
    with rpc.connect(job) as channel:
        future = rpc.start_call(channel, "Profile", request, 30)
        while not server._captures:
            time.sleep(0.01)
        call(job, protocol.PROFILER_SERVICE, "Terminate", session_id="another")
        time.sleep(0.3)
        with pytest.raises(grpc.RpcError, match="cannot start") as second:
            call(job, protocol.PROFILER_SERVICE, "Profile", duration_ms=10)
        assert second.value.code() == grpc.StatusCode.INTERNAL and not future.done()
        call(job, protocol.PROFILER_SERVICE, "Terminate", session_id="long")
        (tool,) = future.result().tool_data
    assert tool.name == "xplane.pb" and b"hlo_op" in tool.data
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"duration_ms": 60_001}, "INVALID_ARGUMENT"),
        ({"duration_ms": 1, "opts": {"duration_ms": 2**63}}, "INVALID_ARGUMENT"),
        ({"session_id": "x" * 2**17}, "RESOURCE_EXHAUSTED"),
    ],
)
def test_duration_and_size_are_capped(server, fields, code):
    with pytest.raises(grpc.RpcError) as error:
        call(server.address, protocol.PROFILER_SERVICE, "Profile", **fields)
    assert error.value.code().name == code


def test_a_server_takes_loopback_and_a_port_of_its_own(server):
    host, port = server.address.split(":")
    # The kernel's list of sockets, where an IPv6 one has the address at its end.
    tables = [Path(f"/proc/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()]
    bound = [r[1] for r in rows if r[3] == "0A" and r[1].endswith(f":{int(port):04X}")]
    assert host == "127.0.0.1" and {address[-13:-5] for address in bound} == {"0100007F"}
    with pytest.raises(OSError, match="port is taken"):
        ol.profiler.start_server(port)


@pytest.mark.parametrize("address", ["localhost", "a/b:1", "grpc://a:1", "a:port", "a:70000", ""])
def test_a_bad_address(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        rpc.parse_address(address)
