"""Small messages between a job's processes, through JAX's coordination service.

They do not wait for the devices, and a thread with a channel of its own can send them while
another runs a step. Device collectives can do neither. Every function here is collective: all
processes must call it, in the same order. In a job of one process none of them sends anything.
"""

import contextlib
import itertools
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

from oarlock._base.checks import describe_error
from oarlock._base.types import Json
from oarlock._compat import coordination_client
from oarlock.runtime import heartbeat

#: A lost process ends the job long before this, and a stuck one is the supervisor's to find.
_WAIT_MS = 24 * 3600 * 1000
#: A message is either this, or `_DATA` followed by the data.
_CLOSED = b"closed"
_DATA = b"+"

_Result = TypeVar("_Result")
_this_thread = threading.local()
#: By purpose, the number that its next channel gets.
_channel_numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)


class ChannelClosedError(RuntimeError):
    """Another process has stopped sending, for a reason that it reports itself."""


class Channel:
    """A sequence of rounds, in each of which every process sends one message to all.

    All processes must make their channels for one `purpose` in the same order.
    """

    def __init__(self, purpose: str) -> None:
        self._name = f"oarlock/{purpose}-{next(_channel_numbers[purpose])}"
        self._round = 0

    @contextlib.contextmanager
    def used(self) -> Iterator[None]:
        """Carry this thread's messages within the block, and close the channel at its end."""
        _this_thread.channel = self
        try:
            yield
        finally:
            del _this_thread.channel
            self.close()

    def gather(self, data: bytes) -> list[bytes]:
        """One round: send `data`, and return every process's by rank."""
        client = coordination_client()
        heartbeat.advanced()
        self._send(_DATA + data)
        received = [
            _DATA + data
            if process == jax.process_index()
            else client.blocking_key_value_get_bytes(self._key(self._round, process), _WAIT_MS)
            for process in range(jax.process_count())
        ]
        if self._round > 0:
            # Everyone has sent in this round, so everyone has finished with the last.
            client.key_value_delete(self._key(self._round - 1, jax.process_index()))
        self._round += 1
        if _CLOSED in received:
            raise ChannelClosedError(f"Process {received.index(_CLOSED)} has stopped.")
        return [message.removeprefix(_DATA) for message in received]

    def close(self) -> None:
        """Tell any process that waits for another round that none will come."""
        if jax.process_count() > 1:
            self._send(_CLOSED)

    def _send(self, message: bytes) -> None:
        key = self._key(self._round, jax.process_index())
        coordination_client().key_value_set_bytes(key, message)

    def _key(self, round_number: int, process: int) -> str:
        return f"{self._name}/{round_number}/{process}"


_main_channel = Channel("main")


def gather_bytes(data: bytes) -> list[bytes]:
    """Every process's `data`, by rank."""
    if jax.process_count() == 1:
        return [data]
    return getattr(_this_thread, "channel", _main_channel).gather(data)


def gather(value: Json) -> list[Json]:
    """Every process's `value`, by rank, after a trip through JSON. With None it is a barrier."""
    return [json.loads(message) for message in gather_bytes(json.dumps(value).encode())]


def first_reported(problem: str | None) -> str | None:
    """The problem of the first process that has one, so that all can raise the same error."""
    return next((reported for reported in gather(problem) if reported is not None), None)


def first_of(function: Callable[[], _Result]) -> _Result:
    """Run `function` in process 0 alone, and give its result to all.

    The result must be JSON. An OSError or a ValueError is raised in every process.
    """
    if jax.process_count() == 1:
        return function()
    outcome = {}
    original = None
    if jax.process_index() == 0:
        try:
            outcome = {"result": function()}
        except (OSError, ValueError) as error:
            original = error
    failure = None
    if original is not None:
        failure = {"is_os_error": isinstance(original, OSError), "text": describe_error(original)}
    outcome, failure = gather([outcome, failure])[0]
    if original is not None:
        raise original
    if failure is not None:
        raise OSError(failure["text"]) if failure["is_os_error"] else ValueError(failure["text"])
    return outcome["result"]


def wait_for_all() -> None:
    """Call at exit. JAX's own barrier there gives up on a process that needs five more minutes."""
    if jax.distributed.is_initialized():
        _main_channel.close()
        with Channel("exit").used():
            gather(None)
