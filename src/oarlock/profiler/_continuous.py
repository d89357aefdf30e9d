"""Keeps this process's recent past, in bounded memory, for snapshots."""

import atexit
import contextlib
import threading
import time
from typing import Any

from oarlock._compat import profiler_session
from oarlock.profiler.recording import BusyError, taken
from oarlock.profiler.xplane import has_operations

#: XLA's recording only grows, so it is begun anew: at first soon, and then as its size allows.
_FIRST_S, _LEAST_S, _MOST_S, _MOST_GROWTH = 2.0, 0.25, 30.0, 4
#: Gathering takes many times this much memory.
_USUAL_BYTES = 2**24


class Continuous:
    """Records from its creation until `close`.

    XLA records nothing while it gathers a recording. So two are never joined: the time between
    them would pass for a stall.
    """

    def __init__(self, options: Any) -> None:
        self._options, self._turn, self._closed = options, threading.Lock(), threading.Event()
        self._period_s, self._earlier = _FIRST_S, b""
        with contextlib.ExitStack() as stack:
            stack.enter_context(taken())
            try:
                profiler_session(options).stop()
            except RuntimeError as error:
                raise BusyError(f"The profiler cannot start: {error}") from None
            self._release = stack.pop_all()
        self._session, self._began = profiler_session(options), time.monotonic()
        # Python aborts if it ends a thread that is gathering.
        atexit.register(self.close)
        self._thread = threading.Thread(target=self._follow, name="oarlock-continuous", daemon=True)
        self._thread.start()

    def snapshot(self) -> tuple[bytes, bytes]:
        """The kept XSpace and the current one, each given out once, and empty if nothing ran."""
        with self._turn:
            earlier, self._earlier = self._earlier, b""
            return earlier, self._renew()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        with self._turn, self._release:
            # Without its last reference a session ends, and gathers nothing.
            self._session = None
        atexit.unregister(self.close)

    def _follow(self) -> None:
        while not self._closed.wait(min(self._began + self._period_s - time.monotonic(), 1)):
            with self._turn:
                if time.monotonic() >= self._began + self._period_s:
                    # An empty one replaces nothing, so a job that hangs keeps its last steps.
                    self._earlier = self._renew() or self._earlier

    def _renew(self) -> bytes:
        seconds, data = time.monotonic() - self._began, b""
        # JAX's own profiler may have begun between two of these. The next may have its turn again.
        with contextlib.suppress(RuntimeError):
            data = self._session.stop()
        self._session, self._began = profiler_session(self._options), time.monotonic()
        if not has_operations(data):
            return b""
        fitting_s = min(seconds * _USUAL_BYTES / len(data), _MOST_GROWTH * self._period_s)
        # A short recording is mostly programs, and says little about the rate of events.
        if len(data) > _USUAL_BYTES / 2 or seconds >= self._period_s:
            self._period_s = min(max(fitting_s, _LEAST_S), _MOST_S)
        return data
