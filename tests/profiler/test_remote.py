"""Both services and the client. All traffic is between this process's own loopback ports."""

import contextlib
import errno
import gc
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

import grpc
import jax
import pytest

import oarlock as ol
from oarlock._base import remote
from oarlock.profiler import _continuous, rpc
from oarlock.profiler._analysis import AnalysisServer
from oarlock.profiler._wire import messages
from tests import hosts
from tests.profiler.jobs import ONES, STEP, stepping
from tests.profiler.traces import command, on_tpu, op, write, xspace


@pytest.fixture(scope="module")
def server():
    # A user need not keep it.
    kept = weakref.ref(ol.profiler.start_server(0))
    gc.collect()
    with kept() as server:
        yield server


@pytest.fixture
def job(server):
    """The address of this process, while a thread takes steps."""
    with stepping():
        yield server.address


@pytest.fixture
def worker():
    """Makes stand-ins for other jobs, as a process takes one profile at a time."""
    with contextlib.ExitStack() as stack:

        def make(profile, terminate=lambda request: None):
            methods = {
                "Profile": lambda request, context: messages.ProfileResponse(**profile(context)),
                "Terminate": lambda request, _: terminate(request) or messages.TerminateResponse(),
            }
            return stack.enter_context(rpc.Server(0, rpc.PROFILER, methods)).address

        yield make


@pytest.fixture
def xprof(monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    return pytest.importorskip("xprof.convert._pywrap_profiler_plugin")


def reply(name="dot.1"):
    return {"xspace": xspace(on_tpu(op(name, 0, 5)))}


def call(address, service, method, **fields):
    request, response = rpc.messages_of(method)
    with rpc.connect(address) as channel:
        data = channel.unary_unary(f"/{service}/{method}")(
            request(**fields).SerializeToString(), 30
        )
    return response.FromString(data)


def test_capture_from_our_server(job, tmp_path, capsys):
    status, out, _ = command(capsys, "capture", job, "--out", tmp_path, "--duration", 0.2, "--json")
    path = Path(json.loads(out)["path"])
    assert (status, path.parent) == (0, tmp_path / "plugins" / "profile")
    profile = ol.profiler.read(path)
    assert profile.ops[0].flops == profile.ops[0].occurrences * 2 * 64**3
    assert profile.step_time_us > 5000


def test_xprofs_client_captures_from_our_server(job, xprof, tmp_path):
    xprof.trace(job, str(tmp_path), "", True, 200, 3, {})
    assert ol.profiler.read(tmp_path).ops[0].category == "matmul"
    assert "input wait" in xprof.monitor(job, 200, 2, False)


@pytest.mark.skipif(not hosts.are_possible(), reason="needs iproute2 and network namespaces")
def test_our_client_captures_from_jaxs_server(tmp_path):
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    script = Path(__file__).with_name("jax_server.py")
    out = subprocess.check_output([*isolated, sys.executable, script, tmp_path], text=True)
    for name in "capture", "snapshot":
        assert ol.profiler.read(tmp_path / name).ops[0].category == "matmul"
    assert " ms" in out and "input wait unknown" in out


def test_monitor(job, capsys):
    result = call(job, rpc.PROFILER, "Monitor", duration_ms=200).monitor_result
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
        future = rpc.call(channel, "Profile", request, 30)
        while not server._captures:
            time.sleep(0.01)
        call(job, rpc.PROFILER, "Terminate", session_id="another")
        time.sleep(0.3)
        with pytest.raises(grpc.RpcError, match="cannot start") as second:
            call(job, rpc.PROFILER, "Profile", duration_ms=10)
        assert second.value.code() == grpc.StatusCode.INTERNAL and not future.done()
        call(job, rpc.PROFILER, "Terminate", session_id="long")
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
        call(server.address, rpc.PROFILER, "Profile", **fields)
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


def test_an_idle_job_is_an_error_and_writes_nothing(server, tmp_path, capsys):
    options = "--out", tmp_path, "--duration", 0.01
    status, _, error = command(capsys, "capture", server.address, *options)
    assert status == 2 and "No operation ran" in error
    assert not list(tmp_path.rglob("*.pb"))


def test_an_empty_trace_is_tried_again(worker, tmp_path):
    replies = iter([{"empty_trace": True}, {"xspace": xspace({"/host:CPU": {}})}, reply()])
    path = ol.profiler.capture(worker(lambda _: next(replies)), tmp_path, attempts=3)
    assert ol.profiler.read(path).ops[0].name == "dot.1"


def test_workers_are_captured_at_once_and_one_that_fails_is_named(worker, tmp_path):
    together = threading.Barrier(2, timeout=20)
    good = [worker(lambda _: reply(f"dot.{together.wait()}")) for _ in range(2)]
    bad = worker(lambda context: context.abort(grpc.StatusCode.INTERNAL, "no tracer"))
    with pytest.warns(UserWarning, match=f"{bad}: no tracer") as warned:
        path = ol.profiler.capture([",".join(good), bad], tmp_path)
    assert warned[0].filename == __file__
    assert {op.name for op in ol.profiler.read(path).ops} == {"dot.0", "dot.1"}
    with pytest.raises(ConnectionError, match="damaged"):
        ol.profiler.capture(worker(lambda _: {"xspace": b"\n\x09"}), tmp_path)


def test_ctrl_c_keeps_what_there_is(worker, tmp_path):
    ended = threading.Event()

    def profile(context):
        ended.clear()
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)
        return reply() if ended.wait(20) else {}

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        path = ol.profiler.capture(worker(profile, lambda _: ended.set()), tmp_path, attempts=1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert ol.profiler.read(path).ops


@pytest.mark.parametrize("is_listening", [False, True])
def test_an_address_that_does_not_answer(tmp_path, capsys, monkeypatch, is_listening):
    monkeypatch.setattr("oarlock.profiler._client._ANSWER_S", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if is_listening:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        status, _, error = command(capsys, "capture", address, "--out", tmp_path / "new")
    assert status == 2 and f"No profile server answers at {address}" in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("address", ["localhost", "a/b:1", "grpc://a:1", "a:port", "a:70000", ""])
def test_a_bad_address(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        rpc.split(address)


class TestContinuous:
    @pytest.fixture
    def address(self, monkeypatch):
        for name in "_FIRST_S", "_LEAST_S", "_MOST_S":
            monkeypatch.setattr(_continuous, name, 1000)
        STEP(ONES)
        with ol.profiler.start_server(0) as self.server:
            yield self.server.address

    def run(self, steps):
        for _ in range(steps):
            STEP(ONES).block_until_ready()

    def renew(self):
        """Lets the job's own thread do it, as if the time had come."""
        continuous = self.server._continuous
        began = continuous._began = time.monotonic() - 2000
        threading.Thread(target=continuous._follow).start()
        while continuous._began == began:
            time.sleep(0.001)
        with continuous._turn:
            pass

    def steps_in(self, paths):
        return [ol.profiler.read(path).ops[0].occurrences for path in paths]

    def test_a_snapshot_has_what_ran_since_the_last(self, address, tmp_path, capsys):
        for _ in range(2):
            assert command(capsys, "start", address)[0] == 0
        self.run(3)
        _, out, _ = command(capsys, "snapshot", address, "--out", tmp_path, "--json")
        assert self.steps_in(json.loads(out)["paths"]) == [3]
        self.run(2)
        assert self.steps_in(ol.profiler.snapshot(address, tmp_path)) == [2]
        with pytest.raises(ValueError, match="No operation has run"):
            ol.profiler.snapshot(address, tmp_path)
        with pytest.raises(ConnectionError, match="Take a snapshot"):
            ol.profiler.capture(address, tmp_path)
        for _ in range(2):
            assert command(capsys, "stop", address)[0] == 0
        status, _, error = command(capsys, "snapshot", address, "--out", tmp_path)
        assert status == 2 and "oarlock profile start" in error

    @pytest.mark.parametrize(
        ("between_renewals", "kept"),
        [([1, 2, 3, 4], [3, 4]), ([2, 0, 1], [2, 1])],
    )
    def test_it_keeps_the_last_recordings_in_which_anything_ran(
        self, address, tmp_path, between_renewals, kept
    ):
        ol.profiler.start_continuous(address)
        for steps in between_renewals:
            self.renew()
            self.run(steps)
        assert self.steps_in(ol.profiler.snapshot(address, tmp_path)) == kept
        assert self.steps_in([tmp_path]) == kept[-1:]

    def test_workers_that_hang_or_have_died_are_named(self, address, tmp_path):
        ol.profiler.start_continuous(address)
        for steps in 5, 0:
            self.run(steps)
            self.renew()
        with socket.socket() as dead:
            dead.bind(("127.0.0.1", 0))
            workers = [address, f"127.0.0.1:{dead.getsockname()[1]}"]
            with pytest.warns(UserWarning) as warned:
                assert self.steps_in(ol.profiler.snapshot(workers, tmp_path)) == [5]
            with pytest.raises(ConnectionError, match=workers[1]):
                ol.profiler.stop_continuous(workers)
        hangs, is_dead = (str(warning.message) for warning in warned)
        assert f"Nothing has run on {address} since" in hangs and "No profile server" in is_dead
        assert self.server._continuous is None

    @pytest.mark.parametrize(("usual_bytes", "period_s"), [(1, 0.01), (2**40, 0.2)])
    def test_a_recording_lasts_as_its_size_allows(
        self, address, monkeypatch, usual_bytes, period_s
    ):
        limits = {"_FIRST_S": 0.05, "_LEAST_S": 0.01, "_MOST_S": 0.2, "_USUAL_BYTES": usual_bytes}
        for name, value in limits.items():
            monkeypatch.setattr(_continuous, name, value)
        ol.profiler.start_continuous(address)
        deadline = time.monotonic() + 30
        while self.server._continuous._period_s != period_s:
            self.run(1)
            assert time.monotonic() < deadline

    def test_a_job_may_exit_while_it_gathers(self):
        code = """
import time, jax, oarlock as ol
from oarlock.profiler import _continuous
_continuous._FIRST_S = 0.3
server, step = ol.profiler.start_server(0), jax.jit(abs)
x = step(1.0)
ol.profiler.start_continuous(server.address)
while not server._continuous._turn.locked():
    x = step(x)
"""
        subprocess.run([sys.executable, "-c", code], check=True, timeout=60)

    def test_a_folder_that_cannot_be_made_costs_no_data(self, address, tmp_path):
        ol.profiler.start_continuous(address)
        self.run(2)
        (tmp_path / "file").touch()
        with pytest.raises(NotADirectoryError):
            ol.profiler.snapshot(address, tmp_path / "file")
        assert self.steps_in(ol.profiler.snapshot(address, tmp_path)) == [2]

    @pytest.mark.parametrize("has_room_elsewhere", [True, False])
    def test_a_failed_write_costs_no_data(self, address, tmp_path, monkeypatch, has_room_elsewhere):
        def write(file, data, write=remote.write):
            if not (has_room_elsewhere and str(file).startswith(str(spare))):
                raise OSError(errno.ENOSPC, "Full", file)
            write(file, data)

        def record():
            with ol.profiler.record(tmp_path):
                self.run(1)

        def snapshot():
            ol.profiler.start_continuous(address)
            self.run(2)
            self.renew()
            self.run(3)
            ol.profiler.snapshot(address, tmp_path)

        (spare := tmp_path / "spare").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(spare))
        monkeypatch.setattr(remote, "write", write)
        for take, steps in (record, [1]), (snapshot, [2, 3]):
            with pytest.raises(OSError, match="Full") as raised:
                take()
            if kept := raised.value.strerror.partition("kept in ")[2]:
                assert self.steps_in(sorted(Path(kept).rglob("*.pb"))) == steps
            assert bool(kept) == any(spare.iterdir()) == has_room_elsewhere

    def test_it_shares_the_profiler(self, address, tmp_path):
        with ol.profiler.record(tmp_path), pytest.raises(ConnectionError, match="cannot start"):
            ol.profiler.start_continuous(address)
        with jax.profiler.trace(tmp_path), pytest.raises(ConnectionError, match="cannot start"):
            ol.profiler.start_continuous(address)
        ol.profiler.start_continuous(address)
        with pytest.raises(RuntimeError, match="cannot start"), ol.profiler.record(tmp_path):
            pass
        self.server.close()
        with ol.profiler.record(tmp_path) as path:
            self.run(1)
        assert self.steps_in([path]) == [1]

    def test_xprofs_client_and_xlas_status_codes(self, address, xprof, tmp_path):
        def refusal(method):
            with pytest.raises(grpc.RpcError) as error:
                call(address, rpc.PROFILER, method)
            return error.value.code().name

        xprof.start_continuous_profiling(address, {})
        assert refusal("StartContinuousProfiling") == "ALREADY_EXISTS"
        self.run(1)
        self.renew()
        self.run(4)
        xprof.get_snapshot(address, str(tmp_path))
        assert self.steps_in([tmp_path]) == [4]
        xprof.stop_continuous_profiling(address)
        assert refusal("StopContinuousProfiling") == refusal("GetSnapshot") == "NOT_FOUND"


class TestAnalysis:
    @pytest.fixture
    def front(self, worker, tmp_path):
        self.workers = [worker(lambda _, name=name: reply(name)) for name in ("first", "second")]
        with AnalysisServer("0", str(tmp_path / "own"), self.workers) as server:
            self.address = server.address
            yield lambda method, **fields: call(server.address, rpc.ANALYSIS, method, **fields)

    def test_a_session_is_captured_listed_and_converted(self, front, tmp_path):
        made = front("NewSession", session_id="a", repository_root=str(tmp_path / "elsewhere"))
        assert (made.error_message, made.empty_trace) == ("", False)
        assert [path.name for path in tmp_path.iterdir()] == ["own"]
        assert "exists already" in front("NewSession", session_id="a").error_message
        (session,) = front("EnumSessions").sessions
        outputs = {
            tool: front(
                "GetSessionToolData", session_id="a", tool_name=tool, host_name=self.workers[1]
            )
            for tool in session.available_tools
        }
        assert {output.error_message for output in outputs.values()} == {""}
        assert outputs["xplane.pb"].output == reply("second")["xspace"]
        assert all(b"second" in output.output for output in outputs.values())
        both = front("GetSessionToolData", session_id="a", tool_name="report")
        assert (both.output_format, json.loads(both.output)["total_self_time_us"]) == ("json", 10)
        wrong = front("GetSessionToolData", session_id="a", tool_name="op_profil")
        assert "Did you mean 'op_profile'" in wrong.error_message

    def test_xprofs_client_starts_a_session(self, front, xprof, tmp_path):
        listed = f"{self.address},{self.workers[0]}"
        xprof.trace(self.address, str(tmp_path / "elsewhere"), listed, True, 100, 1, {})
        assert [op.name for op in ol.profiler.read(tmp_path / "own").ops] == ["first"]

    def test_only_listed_workers_are_contacted(self, front, worker):
        calls = []
        stranger = worker(calls.append, calls.append)
        refused = front("NewSession", hosts=[self.workers[0], stranger])
        assert "not among this server's workers" in refused.error_message and not calls
        assert (
            "A capture lasts" in front("NewSession", request={"duration_ms": 10**6}).error_message
        )

    def test_nothing_outside_its_folder_is_read_or_written(self, front, tmp_path):
        outside = write(tmp_path / "other/plugins/profile/s/h.xplane.pb", on_tpu(op("x", 0, 1)))
        captures = tmp_path / "own" / "plugins" / "profile"
        (captures / "link").symlink_to(outside.parent)
        front("NewSession", session_id="a")
        root = {"repository_root": str(outside.parent.parent)}
        for session in "../../../other/plugins/profile/s", str(outside.parent), "..", "link":
            assert front("NewSession", session_id=session).error_message
            got = front("GetSessionToolData", session_id=session, tool_name="xplane.pb")
            assert got.error_message and not got.output
        for fields in {"session_id": "s", **root}, {"session_id": "a", "host_name": "../link/h"}:
            assert not front("GetSessionToolData", tool_name="xplane.pb", **fields).output
        assert [s.session_id for s in front("EnumSessions", **root).sessions] == ["a"]
        assert list(outside.parent.iterdir()) == [outside]

    def test_there_must_be_something_to_serve(self, tmp_path, capsys):
        status, _, error = command(capsys, "serve", tmp_path, "--address", 0)
        assert status == 2 and "has no captures" in error
