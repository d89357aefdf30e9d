"""Keeps this process's recent past, in bounded memory, for snapshots."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable

from oarlock.profiler._record import BusyError, Recording
from oarlock.profiler._xplane import has_operations

#: XLA's recording only grows, so it is begun anew this often.
_RENEWAL_S = 30


class Continuous:
    """Records from its creation until `close`.

    XLA records nothing while it gathers a recording. So two are never joined: the time between
    them would pass for a stall.
    """

    def __init__(self, begin: Callable[[], Recording]) -> None:
        self._begin, self._turn, self._closed = begin, threading.Lock(), threading.Event()
        self._recording: Recording | None = begin()
        self._due = time.monotonic() + _RENEWAL_S
        self._earlier = collections.deque[bytes](maxlen=1)
        threading.Thread(target=self._follow, name="oarlock-continuous", daemon=True).start()

    def snapshot(self) -> list[bytes]:
        """Up to two XSpaces in which anything ran, oldest first. Each is given out once."""
        with self._turn:
            taken = [*self._earlier, *self._renew()]
            self._earlier.clear()
            if not taken and self._recording is None:
                raise BusyError("Another profile is being taken. Try again when it has ended.")
            return taken

    def close(self) -> None:
        self._closed.set()
        with self._turn:
            self._renew()

    def _follow(self) -> None:
        while not self._closed.wait(self._due - time.monotonic()):
            # A full temporary folder costs this recording, and the next may fit again.
            with self._turn, contextlib.suppress(OSError):
                if time.monotonic() >= self._due:
                    # An empty one replaces nothing, so a job that hangs keeps its last steps.
                    self._earlier.extend(self._renew())

    def _renew(self) -> list[bytes]:
        recording, self._recording = self._recording, None
        try:
            data = recording.stop() if recording else b""
        finally:
            self._due = time.monotonic() + _RENEWAL_S
            # Another profile may have begun in between. The next renewal tries again.
            with contextlib.suppress(BusyError):
                self._recording = None if self._closed.is_set() else self._begin()
        return [data] if has_operations(data) else []
