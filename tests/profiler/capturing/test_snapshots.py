"""Continuous profiling, at both ends."""

import errno
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import grpc
import jax
import pytest

import oarlock as ol
from oarlock._base import remote
from oarlock.profiler.capturing import _continuous, protocol
from tests.profiler.capturing.calls import call
from tests.profiler.jobs import ONES, STEP
from tests.profiler.traces import command


class TestContinuous:
    @pytest.fixture
    def address(self, monkeypatch):
        for name in "_FIRST_PERIOD_S", "_MIN_PERIOD_S", "_MAX_PERIOD_S":
            monkeypatch.setattr(_continuous, name, 1000)
        STEP(ONES).block_until_ready()
        with ol.profiler.start_server(0) as self.server:
            yield self.server.address

    def run(self, steps):
        for _ in range(steps):
            STEP(ONES).block_until_ready()

    def renew(self):
        """Lets the job's own thread do it, as if the time had come."""
        continuous = self.server._continuous
        began = continuous._began = time.monotonic() - 2000
        threading.Thread(target=continuous._renew_periodically).start()
        while continuous._began == began:
            time.sleep(0.001)
        with continuous._lock:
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
        [pytest.param([1, 2, 3, 4], [3, 4], marks=pytest.mark.wide), ([2, 0, 1], [2, 1])],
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

    @pytest.mark.parametrize(("target_bytes", "period_s"), [(1, 0.01), (2**40, 0.2)])
    def test_a_recording_lasts_as_its_size_allows(
        self, address, monkeypatch, target_bytes, period_s
    ):
        limits = {
            "_FIRST_PERIOD_S": 0.05,
            "_MIN_PERIOD_S": 0.01,
            "_MAX_PERIOD_S": 0.2,
            "_TARGET_BYTES": target_bytes,
        }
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
from oarlock.profiler.capturing import _continuous
_continuous._FIRST_PERIOD_S = 0.3
server, step = ol.profiler.start_server(0), jax.jit(abs)
x = step(1.0)
ol.profiler.start_continuous(server.address)
while not server._continuous._lock.locked():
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
                call(address, protocol.PROFILER_SERVICE, method)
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
