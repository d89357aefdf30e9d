"""ProfilerService, through which others profile this process."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc

from oarlock.profiler import rpc, xplane
from oarlock.profiler._continuous import Continuous
from oarlock.profiler._monitor import summarize
from oarlock.profiler._wire import messages
from oarlock.profiler.recording import BusyError, Recording, options_for

#: Clients name a time at which all workers start, by a clock that may be wrong.
_MAX_DELAY_S = 10


def start_server(address: str | int) -> rpc.Server:
    """Let `oarlock profile capture`, XProf and TensorBoard profile this process.

    The data goes back in the reply, so a client cannot make the job write anywhere. There is no
    authentication or encryption, and a profile shows your program and the names of its files.

    Args:
        address: A port on loopback, or HOST:PORT. Port 0 takes a free one.

    Returns:
        A context manager with `address` and `close()`. Until then it serves, kept or not.
    """
    return _JobServer(address)


class _JobServer(rpc.Server):
    def __init__(self, address: str | int) -> None:
        #: The session's name and the way to end it, for each call that waits or records.
        self._captures: dict[threading.Event, str] = {}
        self._continuous: Continuous | None = None
        self._turn = threading.Lock()
        methods = {
            "Profile": self._profile,
            "Terminate": self._terminate,
            "Monitor": self._monitor,
            rpc.START: self._start,
            rpc.STOP: self._stop,
            rpc.SNAPSHOT: self._snapshot,
        }
        super().__init__(address, rpc.PROFILER, methods)

    def close(self) -> None:
        # A capture that is under way ends now, and its client gets what there is.
        for ended in list(self._captures):
            ended.set()
        super().close()
        if self._continuous:
            self._continuous.close()

    def _profile(self, request: Any, context: Any) -> Any:
        data = self._record(request, context)
        if not xplane.has_operations(data):
            return messages.ProfileResponse(empty_trace=True)
        if request.emit_xspace:
            return messages.ProfileResponse(xspace=data)
        return messages.ProfileResponse(tool_data=[{"name": rpc.LATEST, "data": data}])

    def _terminate(self, request: Any, context: Any) -> Any:
        for ended, session in list(self._captures.items()):
            if session == request.session_id:
                ended.set()
        return messages.TerminateResponse()

    def _monitor(self, request: Any, context: Any) -> Any:
        sample = messages.ProfileRequest(duration_ms=request.duration_ms or 1000)
        return summarize(self._record(sample, context), request.timestamp)

    def _start(self, request: Any, context: Any) -> Any:
        with self._turn, _refusing(context):
            if self._continuous:
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "It records continuously already.")
            self._continuous = Continuous(options_for(*_levels(request.opts)))
        return messages.Empty()

    def _stop(self, request: Any, context: Any) -> Any:
        with self._turn:
            continuous, self._continuous = self._running(context), None
            continuous.close()
        return messages.Empty()

    def _snapshot(self, request: Any, context: Any) -> Any:
        with self._turn:
            earlier, latest = self._running(context).snapshot()
        reply = messages.ProfileResponse(xspace=latest, empty_trace=not latest)
        if earlier and len(earlier) + len(latest) < rpc.MAX_REPLY_BYTES - 100:
            reply.tool_data.add(name=rpc.EARLIER, data=earlier)
        return reply

    def _running(self, context: Any) -> Continuous:
        return self._continuous or context.abort(
            grpc.StatusCode.NOT_FOUND, "It does not record continuously."
        )

    def _record(self, request: Any, context: Any) -> bytes:
        if self._continuous:
            way_out = "Take a snapshot, or end that with `oarlock profile stop`."
            context.abort(grpc.StatusCode.INTERNAL, f"It records continuously. {way_out}")
        ended, options = threading.Event(), request.opts
        context.add_callback(ended.set)
        self._captures[ended] = request.session_id
        try:
            with _refusing(context):
                duration_s = rpc.duration_of(request)
                delay_s = options.start_timestamp_ns / 1e9 - time.time()
                ended.wait(min(max(delay_s, 0), _MAX_DELAY_S))
                recording = Recording(*_levels(options))
                ended.wait(duration_s)
                return recording.stop()
        finally:
            del self._captures[ended]


def _levels(options: Any) -> tuple[bool, int]:
    # A CPU's operations are host events, which are recorded from level 2.
    return options.python_tracer_level > 0, min(max(options.host_tracer_level, 2), 3)


@contextlib.contextmanager
def _refusing(context: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except (BusyError, OSError) as error:
        context.abort(grpc.StatusCode.INTERNAL, str(error))
