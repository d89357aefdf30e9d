"""Small messages between a job's processes, through JAX's coordination service.

They do not wait for the devices, and a thread with a channel of its own can send them while
another runs a step. Device collectives can do neither.
"""

import contextlib
import itertools
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from oarlock._base.checks import describe_error
from oarlock._compat import coordination_client
from oarlock.runtime import heartbeat

#: A lost process ends the job long before this, and a stuck one is the supervisor's to find.
_WAIT_MS = 24 * 3600 * 1000
_CLOSED = b"closed"

_T = TypeVar("_T")
_local = threading.local()
_opened: dict[str, Iterator[int]] = defaultdict(itertools.count)


class ChannelClosedError(RuntimeError):
    """Another process has stopped sending, for a reason that it reports itself."""


class Channel:
    """All processes must make their channels for one purpose in the same order."""

    def __init__(self, purpose: str) -> None:
        self._name = f"oarlock/{purpose}-{next(_opened[purpose])}"
        self._round = 0

    @contextlib.contextmanager
    def used(self) -> Iterator[None]:
        """Carry this thread's messages. Afterwards, a process that waits for more is told so."""
        _local.channel = self
        try:
            yield
        finally:
            del _local.channel
            if jax.process_count() > 1:
                self._send(_CLOSED)

    def gather(self, data: bytes) -> list[bytes]:
        client, own = coordination_client(), jax.process_index()
        heartbeat.advanced()
        self._send(b"+" + data)
        keys = (self._key(self._round, process) for process in range(jax.process_count()))
        received = [client.blocking_key_value_get_bytes(key, _WAIT_MS) for key in keys]
        if self._round:
            # Everyone has sent in this round, so everyone has finished with the last.
            client.key_value_delete(self._key(self._round - 1, own))
        self._round += 1
        if _CLOSED in received:
            raise ChannelClosedError(f"Process {received.index(_CLOSED)} has stopped.")
        return [message[1:] for message in received]

    def _send(self, data: bytes) -> None:
        key = self._key(self._round, jax.process_index())
        coordination_client().key_value_set_bytes(key, data)

    def _key(self, turn: int, process: int) -> str:
        return f"{self._name}/{turn}/{process}"


_shared = Channel("main")


def gather_bytes(data: bytes) -> list[bytes]:
    """Every process's `data`, by rank. All must call this in the same order."""
    if jax.process_count() == 1:
        return [data]
    return getattr(_local, "channel", _shared).gather(data)


def gather(value: Any) -> list[Any]:
    """Like `gather_bytes`, for what JSON can hold."""
    return [json.loads(message) for message in gather_bytes(json.dumps(value).encode())]


def first_of(function: Callable[[], _T]) -> _T:
    """Run `function` in process 0 alone. All get its JSON result, or its user's error."""
    if jax.process_count() == 1:
        return function()
    result = error = None
    if jax.process_index() == 0:
        try:
            result = function()
        except (OSError, ValueError) as caught:
            error = caught
    said = gather([result, error and [isinstance(error, OSError), describe_error(error)]])[0]
    if said[1]:
        raise error or (OSError if said[1][0] else ValueError)(said[1][1])
    return said[0]


def wait_for_all() -> None:
    """At exit. JAX's own barrier there gives up on a process that works five minutes longer."""
    if jax.distributed.is_initialized():
        _shared._send(_CLOSED)
        with Channel("exit").used():
            gather(None)
