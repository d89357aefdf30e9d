"""Starts a job's processes on this machine, watches their heartbeats, and leaves none behind.

An error in a worker ends the job with that worker's message. A *fault*, which is a worker that
was killed or is stuck, restarts all workers, which then resume from their last checkpoint.
"""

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
from typing import NamedTuple, TypedDict

from oarlock.runtime.heartbeat import Status
from oarlock.runtime.layout import Joining, Layout
from oarlock.runtime.signals import STOP_SIGNALS, handling_stop_signals

__all__ = ["Layout", "WorkerSettings", "supervise"]

#: The module that each worker runs, with its settings as JSON and then the user's arguments.
_WORKER_MODULE = "oarlock.cli._worker"
#: How long an error that may be a peer's doing waits for the real cause to show.
_GRACE_S = 5
_POLL_S = 0.05


class WorkerSettings(TypedDict):
    """What a worker is told on its command line."""

    joining: Joining
    #: The number of virtual CPU devices, if the user has asked for one.
    devices: int | None
    #: Whether the arguments name a user's script, and not one of our commands.
    is_script: bool
    #: The file descriptor of its socket to the supervisor.
    heartbeat: int


class _Outcome(NamedTuple):
    exit_status: int
    text: str = ""
    is_fault: bool = False


class _Worker:
    """A running process, and the last that was heard from it."""

    def __init__(
        self, joining: Joining, layout: Layout, arguments: list[str], is_script: bool
    ) -> None:
        rank = joining.get("rank", 0)
        self.name = "This host's process" if rank is None else f"Process {rank}"
        has_input = layout.spans_hosts or rank == 0
        self.connection, theirs = socket.socketpair()
        with theirs:
            settings = WorkerSettings(
                joining=joining,
                devices=layout.devices,
                is_script=is_script,
                heartbeat=theirs.fileno(),
            )
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", _WORKER_MODULE, json.dumps(settings), *arguments],
                stdin=None if has_input else subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # In a session of its own, a terminal's Ctrl-C reaches it only once, through us.
                start_new_session=True,
            )
        self.status = Status()
        self.is_connected = True
        self.heard_at = self.advanced_at = time.monotonic()
        self._partial_line = b""

    def listen(self) -> None:
        """Take in the heartbeats that have arrived."""
        data = self.connection.recv(2**16)
        self.is_connected = bool(data)
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            before = self.status
            self.status = Status.parse(line)
            self.heard_at = time.monotonic()
            has_moved = (self.status.progress, self.status.work) != (before.progress, before.work)
            if has_moved or before.progress is None:
                self.advanced_at = self.heard_at

    def after_step(self) -> str:
        """Words for a message, which say how far it had come."""
        return "" if self.status.step is None else f" after step {self.status.step}"

    def kill(self) -> None:
        """Kill its whole group, which includes any processes that a user's script has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)


def supervise(layout: Layout, arguments: list[str], is_script: bool) -> int:
    """Run a script, or one of our commands, in every process. Returns the exit status."""
    # Other hosts would not restart with this one; across hosts that is the scheduler's job.
    restarts = 0 if layout.spans_hosts else layout.restarts
    can_resume = not is_script
    workers: list[_Worker] = []
    with _forwarded_signals(workers) as signals:
        for attempt in range(restarts + 1):
            try:
                for joining in layout.local_processes():
                    workers.append(_Worker(joining, layout, arguments, is_script))
                outcome = _watch(workers, layout.stall_limit_s, signals)
            finally:
                _end(workers)
            can_resume |= any(worker.status.is_resumable for worker in workers)
            workers.clear()
            if not outcome.is_fault:
                print(outcome.text, end="", file=sys.stderr)
                return outcome.exit_status
            if not can_resume or attempt == restarts:
                gave_up = f" Giving up after {attempt} restarts." if attempt else ""
                print(outcome.text + gave_up, file=sys.stderr)
                break
            again = f"Restarting from the last checkpoint ({attempt + 1} of {restarts})."
            print(outcome.text, again, file=sys.stderr)
    return 1


def _watch(workers: list[_Worker], stall_limit_s: float, signals: list[int]) -> _Outcome:
    """Wait until the workers have ended, or until one has failed or is stuck."""
    failed_at = None
    awake_at = time.monotonic()
    while True:
        _listen(workers)
        if time.monotonic() - awake_at > _GRACE_S:
            # This process was suspended, and that time is not the workers' fault.
            for worker in workers:
                worker.heard_at = worker.advanced_at = time.monotonic()
        awake_at = time.monotonic()
        failures = [worker.status.failure for worker in workers if worker.status.failure]
        for failure in failures:
            if not failure.is_consequence:
                return _Outcome(failure.exit_status, failure.text)
        codes = {worker: worker.process.poll() for worker in workers}
        dead = {worker: code for worker, code in codes.items() if code}
        if dead:
            # JAX aborts the survivors of a lost process, so an aborted one is the last to blame.
            first = min(dead, key=lambda worker: dead[worker] == -signal.SIGABRT)
            return _death(first, dead[first], signals)
        if all(code == 0 for code in codes.values()):
            return _Outcome(0)
        if not failures:
            stall = _stall(workers, stall_limit_s)
            if stall is not None:
                return _Outcome(1, stall, is_fault=True)
        elif failed_at is None:
            failed_at = time.monotonic()
        elif time.monotonic() > failed_at + _GRACE_S:
            return _Outcome(failures[0].exit_status, failures[0].text)


def _listen(workers: list[_Worker]) -> None:
    by_connection = {worker.connection: worker for worker in workers if worker.is_connected}
    readable, _, _ = select.select(list(by_connection), [], [], _POLL_S)
    for connection in readable:
        by_connection[connection].listen()


def _death(worker: _Worker, code: int, signals: list[int]) -> _Outcome:
    """`code` is the worker's exit status, or minus the signal that ended it."""
    if signals:
        return _Outcome(128 + signals[0])
    if -code in STOP_SIGNALS:
        return _Outcome(128 - code)
    if code > 0:
        return _Outcome(code, f"{worker.name} exited with status {code}{worker.after_step()}.\n")
    text = f"{worker.name} was killed by signal {-code}{worker.after_step()}."
    return _Outcome(1, text, is_fault=True)


def _stall(workers: list[_Worker], limit_s: float) -> str | None:
    """If no worker has advanced within the limit, a sentence that names the one to blame."""
    now = time.monotonic()
    watched = [w for w in workers if w.is_connected and w.status.progress is not None]
    if not watched or any(now - worker.advanced_at < limit_s for worker in watched):
        return None
    quietest = min(watched, key=lambda worker: worker.heard_at)
    if now - quietest.heard_at > limit_s / 2:
        return (
            f"{quietest.name} has sent no heartbeat{quietest.after_step()}, "
            f"for about {limit_s:g} s."
        )
    behind = min(watched, key=lambda worker: worker.status.progress or 0)
    return (
        f"{behind.name} is stuck{behind.after_step()}: no progress for {limit_s:g} s "
        "(--stall-limit)."
    )


def _end(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.process.wait()
        worker.connection.close()


@contextlib.contextmanager
def _forwarded_signals(workers: list[_Worker]) -> Iterator[list[int]]:
    """Pass SIGINT and SIGTERM on to the workers, and list those that arrive."""
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        for worker in workers:
            worker.process.send_signal(number)

    with handling_stop_signals(forward):
        yield received
