"""Capturing from running jobs."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc
import pytest

import oarlock as ol
from tests.profiler.capturing.calls import reply
from tests.profiler.traces import command, xspace


def test_capture_from_our_server(job, tmp_path, capsys):
    status, out, _ = command(capsys, "capture", job, "--out", tmp_path, "--duration", 0.2, "--json")
    path = Path(json.loads(out)["path"])
    assert (status, path.parent) == (0, tmp_path / "plugins" / "profile")
    profile = ol.profiler.read(path)
    assert profile.ops[0].flops == profile.ops[0].occurrences * 2 * 64**3
    assert profile.step_time_us > 5000


def test_our_client_captures_from_jaxs_server(tmp_path):
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    script = Path(__file__).with_name("jax_server.py")
    out = subprocess.check_output([*isolated, sys.executable, script, tmp_path], text=True)
    for name in "capture", "snapshot":
        assert ol.profiler.read(tmp_path / name).ops[0].category == "matmul"
    assert " ms" in out and "input wait unknown" in out


def test_an_idle_job_is_an_error_and_writes_nothing(server, tmp_path, capsys):
    options = "--out", tmp_path, "--duration", 0.01
    status, _, error = command(capsys, "capture", server.address, *options)
    assert status == 2 and "No operation ran" in error
    assert not list(tmp_path.rglob("*.pb"))


def test_a_bad_number_is_named_as_it_was_given(server, tmp_path, capsys):
    flags = {"capture": ["--duration", "--attempts"], "monitor": ["--duration", "--samples"]}
    for name in flags:
        for flag in flags[name]:
            status, _, error = command(capsys, name, server.address, flag, 0)
            assert status == 2 and f"{flag} must be" in error
    for argument in "duration_s", "attempts":
        with pytest.raises(ValueError, match=f"^{argument} must be"):
            ol.profiler.capture(server.address, tmp_path, **{argument: 0})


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
    monkeypatch.setattr("oarlock.profiler.capturing._workers._ANSWER_TIMEOUT_S", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if is_listening:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        status, _, error = command(capsys, "capture", address, "--out", tmp_path / "new")
    assert status == 2 and f"No profile server answers at {address}" in error
    assert not list(tmp_path.iterdir())
