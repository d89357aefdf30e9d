"""An iterator of batches that can be read ahead without losing any."""

import base64
import itertools
import threading
from collections.abc import Iterator
from typing import Any

_BYTES = "oarlock.bytes"


class Stream:
    """Numbers the batches, and keeps each until it has been trained on.

    An iterator with `get_state` and `set_state`, as Grain's has, can also jump to a position.
    """

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator: Any = iterator
        self._has_state = hasattr(iterator, "get_state") and hasattr(iterator, "set_state")
        #: By number, each batch with the iterator's state after it.
        self._held: dict[int, tuple[Any, Any]] = {}
        self._pulled, self._lock = 0, threading.Lock()
        #: How many have been trained on or passed over, and the state after those, as JSON.
        self.used, self.state = 0, None

    def read(self, start: int) -> Iterator[Any]:
        for number in itertools.count(start):
            # The reader of the call before may still be waiting for a batch.
            with self._lock:
                while self._pulled <= number:
                    if not self._pull(keep=self._pulled >= start):
                        return
            yield self._held[number][0]

    def release(self, used: int) -> None:
        for number in range(self.used, used):
            self.state = self._held.pop(number, (None, self.state))[1]
        self.used = max(self.used, used)

    def jump(self, used: int, state: Any) -> None:
        """To where an earlier iterator over the same data was. `state` is None if it had none."""
        if self._has_state and state is not None and used > self.used:
            is_bytes = isinstance(state, dict) and _BYTES in state
            self.iterator.set_state(base64.b64decode(state[_BYTES]) if is_bytes else state)
            self._held.clear()
            self._pulled, self.state = used, state
        self.release(used)

    def _pull(self, keep: bool) -> bool:
        try:
            batch = next(self.iterator)
        except StopIteration:
            return False
        if keep:
            state = self.iterator.get_state() if self._has_state else None
            if isinstance(state, bytes):
                state = {_BYTES: base64.b64encode(state).decode()}
            self._held[self._pulled] = batch, state
        self._pulled += 1
        return True
