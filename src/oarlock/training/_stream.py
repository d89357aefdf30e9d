"""An iterator of batches that can be read ahead without losing any."""

import base64
import itertools
import threading
from collections.abc import Iterator
from typing import NamedTuple, Protocol, runtime_checkable

from oarlock._base.types import Json, PyTree

#: JSON cannot hold bytes, so such a state is stored in Base64 under this key.
_BYTES_KEY = "oarlock.bytes"


@runtime_checkable
class _HasState(Protocol):
    """An iterator that can say where it is and go back there, as Grain's can."""

    def get_state(self) -> Json | bytes: ...

    def set_state(self, state: Json | bytes) -> None: ...


class _Held(NamedTuple):
    batch: PyTree
    #: The iterator's state after this batch, or None if it has none.
    state: Json


class Stream:
    """Numbers an iterator's batches, and keeps each until it has been trained on.

    So the batches that one call of `train` has prefetched are there for the next.

    Attributes:
        iterator: The user's.
        used: How many batches have been trained on or passed over.
        state: The iterator's state after those, as JSON, or None if it has none.
    """

    def __init__(self, iterator: Iterator[PyTree]) -> None:
        self.iterator = iterator
        self.used = 0
        self.state: Json = None
        self._stateful = iterator if isinstance(iterator, _HasState) else None
        self._held: dict[int, _Held] = {}
        self._pulled = 0
        self._pulling = threading.Lock()

    def read(self, start: int) -> Iterator[PyTree]:
        """The batches from the number `start` on. Any before it that are still to come are lost."""
        for number in itertools.count(start):
            # The thread of the call before may still be waiting for a batch.
            with self._pulling:
                while self._pulled <= number:
                    if not self._pull(keep=self._pulled >= start):
                        return
            yield self._held[number].batch

    def release(self, used: int) -> None:
        """Let go of the first `used` batches."""
        for number in range(self.used, used):
            if number in self._held:
                self.state = self._held.pop(number).state
        self.used = max(self.used, used)

    def jump(self, used: int, state: Json) -> None:
        """Go to where an earlier iterator over the same data was, by its state if it had one."""
        if self._stateful is not None and state is not None and used > self.used:
            is_bytes = isinstance(state, dict) and _BYTES_KEY in state
            self._stateful.set_state(base64.b64decode(state[_BYTES_KEY]) if is_bytes else state)
            self._held.clear()
            self._pulled = used
            self.state = state
        self.release(used)

    def _pull(self, keep: bool) -> bool:
        """Take one batch from the iterator. Returns False at its end."""
        try:
            batch = next(self.iterator)
        except StopIteration:
            return False
        if keep:
            state = None if self._stateful is None else self._stateful.get_state()
            if isinstance(state, bytes):
                state = {_BYTES_KEY: base64.b64encode(state).decode()}
            self._held[self._pulled] = _Held(batch, state)
        self._pulled += 1
        return True
