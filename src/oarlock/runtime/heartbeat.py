"""A worker's line to the supervisor that started it. Without one, this only keeps counts."""

import contextlib
import itertools
import json
import os
import select
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

_BEAT_S = 0.25

_socket: socket.socket | None = None
_sending = threading.Lock()
_counter = itertools.count(1)
#: What each heartbeat says. `progress` is None while nothing is being watched.
_status: dict[str, Any] = {"progress": None, "step": None, "work": 0, "resumable": False}


def attach(descriptor: int) -> None:
    global _socket
    _socket = socket.socket(fileno=descriptor)
    _socket.set_inheritable(False)
    threading.Thread(target=_beat, args=(_socket,), name="oarlock-heartbeat", daemon=True).start()


def advanced(step: int | None = None) -> None:
    """Call before any wait for other processes: the one with the lowest count holds them up."""
    if _status["progress"] is not None:
        _status["progress"] = next(_counter)
        if step is not None:
            _status["step"] = step


def busy() -> None:
    """Call during long work that differs between processes, such as writing a checkpoint."""
    _status["work"] += 1


@contextlib.contextmanager
def watched(step: int, resumable: bool) -> Iterator[None]:
    """Meanwhile, the supervisor takes a long time without `advanced` for a fault."""
    outer = _status["progress"]
    _status.update(progress=next(_counter), step=step, resumable=resumable or _status["resumable"])
    _send(_status)
    try:
        yield
    finally:
        _status["progress"] = None if outer is None else next(_counter)


def fail(text: str, status: int, *, is_consequence: bool = False) -> NoReturn:
    """Report, and wait to be killed. Exiting would make every other process fail as well."""
    sys.stdout.flush()
    sys.stderr.flush()
    _send({"failure": text, "status": status, "is_consequence": is_consequence})
    while True:
        threading.Event().wait()


def _send(message: dict[str, Any]) -> None:
    if _socket is not None:
        with _sending, contextlib.suppress(OSError):
            _socket.sendall(json.dumps(message).encode() + b"\n")


def _beat(line: socket.socket) -> None:
    # The supervisor never writes, so a readable socket means that it has died.
    while not select.select([line], [], [], _BEAT_S)[0]:
        _send(_status)
    os._exit(1)
