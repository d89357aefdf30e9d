"""Starts a job's processes on this machine, watches them, and leaves none behind."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock._base.checks import check_integer

#: How long an error that may be a peer's doing waits for the real cause to show.
_GRACE_S = 5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Layout:
    """The command's flags for where a job runs."""

    processes: int | None = None
    devices: int | None = None
    coordinator: str | None = None
    rank: int | None = None
    detect_cluster: bool = False
    restarts: int = 3
    stall_limit_s: float = 600

    def __post_init__(self) -> None:
        for flag, value in (("--processes", self.processes), ("--devices", self.devices)):
            if value is not None:
                check_integer(flag, value, 1, 4096)
        if not self.stall_limit_s > 0:
            raise ValueError(f"--stall-limit must be above 0 seconds, got {self.stall_limit_s}.")
        check_integer("--restarts", self.restarts, 0)

    @property
    def spans_hosts(self) -> bool:
        return self.detect_cluster or self.coordinator is not None or self.rank is not None

    def jobs(self) -> list[dict[str, Any]]:
        """The arguments of `initialize` for each process on this machine."""
        if self.spans_hosts:
            given = {"coordinator": self.coordinator, "rank": self.rank}
            gpus = None if self.devices is None else list(range(self.devices))
            rest = {"detect_cluster": self.detect_cluster, "local_device_ids": gpus}
            return [given | {"processes": self.processes} | rest]
        if (self.processes or 1) == 1:
            return [{}]
        assert self.processes is not None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
        each = self.devices or 1
        return [
            {"coordinator": coordinator, "rank": rank, "processes": self.processes}
            | {"local_device_ids": list(range(rank * each, (rank + 1) * each))}
            for rank in range(self.processes)
        ]


class _Outcome(NamedTuple):
    status: int
    text: str = ""
    is_fault: bool = False


class _Worker:
    def __init__(self, index: int, settings: dict[str, Any], arguments: list[str]) -> None:
        rank = settings["job"].get("rank", 0)
        self.name = "This host's process" if rank is None else f"Process {rank}"
        self.line, theirs = socket.socketpair()
        with theirs:
            settings = settings | {"link": theirs.fileno()}
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "oarlock.cli._worker",
                    json.dumps(settings),
                    *arguments,
                ],
                stdin=subprocess.DEVNULL if index else None,
                pass_fds=[theirs.fileno()],
                # So that a terminal's Ctrl-C reaches it once, through us.
                start_new_session=True,
            )
        self.said: dict[str, Any] = {}
        self.is_connected = True
        self.heard_at = self.advanced_at = time.monotonic()
        self._unread = b""

    def listen(self) -> None:
        data = self.line.recv(2**16)
        self.is_connected = bool(data)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            before = self.said.get("progress"), self.said.get("work")
            self.said |= json.loads(line)
            self.heard_at = time.monotonic()
            if before[0] is None or (self.said["progress"], self.said["work"]) != before:
                self.advanced_at = self.heard_at

    def where(self) -> str:
        return "" if self.said.get("step") is None else f" after step {self.said['step']}"

    def kill(self) -> None:
        # The whole group, which includes any processes that a user's script has started.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)


def supervise(layout: Layout, arguments: list[str], is_script: bool) -> int:
    """Run a script, or one of our commands, in every process. Returns the exit status."""
    # Other hosts would not restart with this one; across hosts that is the scheduler's job.
    restarts = 0 if layout.spans_hosts else layout.restarts
    workers: list[_Worker] = []
    with _forwarded_signals(workers) as received:
        for attempt in range(restarts + 1):
            settings = {"devices": layout.devices, "is_script": is_script}
            try:
                for index, job in enumerate(layout.jobs()):
                    workers.append(_Worker(index, settings | {"job": job}, arguments))
                outcome = _watch(workers, layout.stall_limit_s, received)
            finally:
                _end(workers)
            can_resume = not is_script or any(w.said.get("resumable") for w in workers) or attempt
            workers.clear()
            if not outcome.is_fault:
                print(outcome.text, end="", file=sys.stderr)
                return outcome.status
            if not can_resume or attempt == restarts:
                gave_up = f" Giving up after {attempt} restarts." if attempt else ""
                print(outcome.text + gave_up, file=sys.stderr)
                break
            again = f"Restarting from the last checkpoint ({attempt + 1} of {restarts})."
            print(outcome.text, again, file=sys.stderr)
    return 1


def _watch(workers: list[_Worker], stall_limit_s: float, received: list[int]) -> _Outcome:
    deadline, awake_at = None, time.monotonic()
    while True:
        lines = {worker.line: worker for worker in workers if worker.is_connected}
        for line in select.select(list(lines), [], [], 0.05)[0]:
            lines[line].listen()
        if time.monotonic() - awake_at > _GRACE_S:
            # This process was suspended, and that time is not the workers' fault.
            for worker in workers:
                worker.heard_at = worker.advanced_at = time.monotonic()
        awake_at = time.monotonic()
        codes = [worker.process.poll() for worker in workers]
        failed = [worker.said for worker in workers if "failure" in worker.said]
        if causes := [said for said in failed if not said["is_consequence"]]:
            return _Outcome(causes[0]["status"], causes[0]["failure"])
        if dead := [(w, code) for w, code in zip(workers, codes, strict=True) if code]:
            # JAX aborts the survivors of a lost process.
            return _death(*min(dead, key=lambda pair: pair[1] == -signal.SIGABRT), received)
        if all(code == 0 for code in codes):
            return _Outcome(0)
        if failed:
            deadline = deadline or time.monotonic() + _GRACE_S
            if time.monotonic() > deadline:
                return _Outcome(failed[0]["status"], failed[0]["failure"])
        elif text := _stall([w for w in workers if w.is_connected and w.said], stall_limit_s):
            return _Outcome(1, text, is_fault=True)


def _death(worker: _Worker, code: int, received: list[int]) -> _Outcome:
    if received or -code in _STOP_SIGNALS:
        return _Outcome(128 + (received[0] if received else -code))
    if code > 0:
        return _Outcome(code, f"{worker.name} exited with status {code}{worker.where()}.\n")
    return _Outcome(1, f"{worker.name} was killed by signal {-code}{worker.where()}.", True)


def _stall(workers: list[_Worker], limit_s: float) -> str | None:
    since = time.monotonic() - limit_s
    watched = [worker for worker in workers if worker.said.get("progress") is not None]
    if not watched or any(worker.advanced_at > since for worker in watched):
        return None
    quietest = min(watched, key=lambda worker: worker.heard_at)
    if quietest.heard_at < since + limit_s / 2:
        return f"{quietest.name} has sent no heartbeat{quietest.where()}, for about {limit_s:g} s."
    behind = min(watched, key=lambda worker: worker.said["progress"])
    return f"{behind.name} is stuck{behind.where()}: no progress for {limit_s:g} s (--stall-limit)."


def _end(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.process.wait()
        worker.line.close()


@contextlib.contextmanager
def _forwarded_signals(workers: list[_Worker]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        for worker in workers:
            worker.process.send_signal(number)

    before = {number: signal.signal(number, forward) for number in _STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
