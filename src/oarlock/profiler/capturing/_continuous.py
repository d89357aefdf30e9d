"""Records this process all the time, in bounded memory, so that a snapshot can show its past.

XLA's recording only grows. So a thread ends it from time to time and begins a new one, and only the
last finished recording is kept. XLA records nothing while it gathers a finished recording. The two
are therefore never joined, as the gap between them would pass for a stall.
"""

import atexit
import contextlib
import threading
import time
from typing import NamedTuple

import jax

from oarlock._compat import profiler_session
from oarlock.profiler.capturing.recording import BusyError, reserve_profiler
from oarlock.profiler.formats.xplane import has_operations

#: The size that a recording should reach. Gathering it takes many times as much memory.
_TARGET_BYTES = 2**24
#: The first recording is short, since the job's rate of events is not known yet.
_FIRST_PERIOD_S = 2.0
_MIN_PERIOD_S = 0.25
_MAX_PERIOD_S = 30.0
#: A recording lasts at most this many times as long as the one before.
_MAX_PERIOD_GROWTH = 4
#: How often the thread looks at the period, which a snapshot may have shortened.
_POLL_S = 1


class Snapshot(NamedTuple):
    """Two serialized XSpace messages. Each is empty if nothing ran in it."""

    earlier: bytes
    latest: bytes


class ContinuousRecorder:
    """Records from its creation until `close`.

    Raises:
        BusyError: Another profile is being taken.
    """

    def __init__(self, options: jax.profiler.ProfileOptions) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._period_s = _FIRST_PERIOD_S
        self._earlier = b""
        with contextlib.ExitStack() as stack:
            stack.enter_context(reserve_profiler())
            try:
                # Only stopping a session shows whether JAX's own profiler is running.
                profiler_session(options).stop()
            except RuntimeError as error:
                raise BusyError(f"The profiler cannot start: {error}") from None
            self._reservation = stack.pop_all()
        self._session = profiler_session(options)
        self._began = time.monotonic()
        # Python aborts if it exits while the thread is gathering a recording.
        atexit.register(self.close)
        self._thread = threading.Thread(
            target=self._renew_periodically, name="oarlock-continuous", daemon=True
        )
        self._thread.start()

    def snapshot(self) -> Snapshot:
        """Hands over the kept recording and the current one, and begins a new one."""
        with self._lock:
            earlier = self._earlier
            self._earlier = b""
            return Snapshot(earlier, self._renew())

    def close(self) -> None:
        """Stops recording, and drops what no snapshot has taken."""
        self._closed.set()
        self._thread.join()
        with self._lock, self._reservation:
            # Dropping the last reference ends a session without the cost of gathering it.
            self._session = None
        atexit.unregister(self.close)

    def _seconds_until_renewal(self) -> float:
        return self._began + self._period_s - time.monotonic()

    def _renew_periodically(self) -> None:
        while not self._closed.wait(min(self._seconds_until_renewal(), _POLL_S)):
            with self._lock:
                if self._seconds_until_renewal() > 0:
                    continue
                finished = self._renew()
                # An empty recording replaces nothing, so a job that hangs keeps its last steps.
                if finished:
                    self._earlier = finished

    def _renew(self) -> bytes:
        """Begins a new recording, and returns the last one, or no bytes if nothing ran in it."""
        seconds = time.monotonic() - self._began
        try:
            data = self._session.stop()
        except RuntimeError:
            # JAX's own profiler began between two recordings. A later one may get its turn again.
            data = b""
        self._session = profiler_session(self._options)
        self._began = time.monotonic()
        if not has_operations(data):
            return b""
        self._adjust_period(seconds, len(data))
        return data

    def _adjust_period(self, seconds: float, size: int) -> None:
        """Sets the time in which a recording would reach the target at the last one's rate."""
        # A small recording that a snapshot cut short is mostly programs, and shows no rate.
        if size <= _TARGET_BYTES / 2 and seconds < self._period_s:
            return
        period_s = min(seconds * _TARGET_BYTES / size, _MAX_PERIOD_GROWTH * self._period_s)
        self._period_s = min(max(period_s, _MIN_PERIOD_S), _MAX_PERIOD_S)
