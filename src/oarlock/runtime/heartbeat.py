"""Tells the supervisor that started this process whether it is making progress.

A thread sends the status below over a socket a few times a second. In a process without a
supervisor, these functions only keep the counts.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import select
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

_BEAT_S = 0.25


@dataclasses.dataclass
class Failure:
    """Why a process has given up."""

    text: str
    exit_status: int
    #: Whether it may only be the effect of another process's failure.
    is_consequence: bool


@dataclasses.dataclass
class Status:
    """What each heartbeat says."""

    #: Rises alike in all processes, so that the lowest shows who holds the others up. It is None
    #: while nothing is being watched.
    progress: int | None = None
    #: Rises during long work that differs between processes.
    work: int = 0
    step: int | None = None
    #: Whether a restart would go on from a checkpoint.
    is_resumable: bool = False
    failure: Failure | None = None

    @staticmethod
    def parse(line: bytes) -> "Status":
        """The status in a line that a worker has sent."""
        fields = json.loads(line)
        failure = fields.pop("failure")
        return Status(**fields, failure=None if failure is None else Failure(**failure))


_status = Status()
_progress_counter = itertools.count(1)
_socket: socket.socket | None = None
_sending = threading.Lock()


def attach(descriptor: int) -> None:
    """Start to send heartbeats over the socket that the supervisor has passed down."""
    global _socket
    _socket = socket.socket(fileno=descriptor)
    _socket.set_inheritable(False)
    threading.Thread(target=_beat, args=(_socket,), name="oarlock-heartbeat", daemon=True).start()


def advanced(step: int | None = None) -> None:
    """Count progress. Call it before any wait for other processes."""
    if _status.progress is not None:
        _status.progress = next(_progress_counter)
        if step is not None:
            _status.step = step


def busy() -> None:
    """Show life during long work that differs between processes, such as writing a checkpoint."""
    _status.work += 1


@contextlib.contextmanager
def watched(step: int, resumable: bool) -> Iterator[None]:
    """Within this, the supervisor takes a long time without `advanced` or `busy` for a fault."""
    was_watched = _status.progress is not None
    _status.progress = next(_progress_counter)
    _status.step = step
    _status.is_resumable |= resumable
    _send()
    try:
        yield
    finally:
        _status.progress = next(_progress_counter) if was_watched else None


def fail(text: str, status: int, *, is_consequence: bool = False) -> NoReturn:
    """Report a failure, and wait to be killed. Exiting would make the other processes fail too."""
    sys.stdout.flush()
    sys.stderr.flush()
    _status.failure = Failure(text, status, is_consequence)
    _send()
    while True:
        threading.Event().wait()


def _send() -> None:
    if _socket is not None:
        with _sending, contextlib.suppress(OSError):
            _socket.sendall(json.dumps(dataclasses.asdict(_status)).encode() + b"\n")


def _beat(connection: socket.socket) -> None:
    # The supervisor never writes, so a readable socket means that it has died.
    while not select.select([connection], [], [], _BEAT_S)[0]:
        _send()
    os._exit(1)
