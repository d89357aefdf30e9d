"""The server through which others profile this process. It speaks tensorflow.ProfilerService."""

import contextlib
import threading
import time
from collections.abc import Iterator

import grpc
from google.protobuf.message import Message

from oarlock.profiler.capturing import protocol, rpc
from oarlock.profiler.capturing._continuous import ContinuousRecorder
from oarlock.profiler.capturing._monitor import monitor_response
from oarlock.profiler.capturing.protocol import messages
from oarlock.profiler.capturing.recording import BusyError, Recording, profiler_options
from oarlock.profiler.formats.xplane import has_operations

#: A client may name a time for all workers to start at. Its clock may be wrong, so a worker waits
#: at most this long.
_MAX_START_DELAY_S = 10
_DEFAULT_SAMPLE_MS = 1000
#: Room for what a reply holds besides its profiles.
_REPLY_OVERHEAD_BYTES = 100


def start_server(address: str | int) -> rpc.Server:
    """Lets `capture`, `oarlock profile capture`, XProf and TensorBoard profile this process.

    A profile goes back in the reply, so a client cannot make the job write anywhere. There is no
    authentication or encryption, and a profile shows your program and the names of its files.

    Args:
        address: A port on loopback, or HOST:PORT. Port 0 takes a free one.

    Returns:
        The server, which has `address` and `close()` and is a context manager. It serves until it
        is closed, even if you keep no reference to it.

    Raises:
        ValueError: `address` is not an address.
        OSError: The port is taken, or this machine has no such address.

    Example:
        >>> import oarlock as ol
        >>> with ol.profiler.start_server(0) as server:
        ...     print(server.address)
        127.0.0.1:...
    """
    return _ProfilerServer(address)


class _ProfilerServer(rpc.Server):
    """Each handler takes a method's request and the call's context, and returns the reply."""

    def __init__(self, address: str | int) -> None:
        #: For each capture that is under way, the event that ends it and the name of its session.
        self._captures: dict[threading.Event, str] = {}
        self._continuous: ContinuousRecorder | None = None
        self._continuous_lock = threading.Lock()
        handlers = {
            "Profile": self._profile,
            "Terminate": self._terminate,
            "Monitor": self._monitor,
            protocol.START_METHOD: self._start_continuous,
            protocol.STOP_METHOD: self._stop_continuous,
            protocol.SNAPSHOT_METHOD: self._snapshot,
        }
        super().__init__(address, protocol.PROFILER_SERVICE, handlers)

    def close(self) -> None:
        """Stops serving. A capture under way ends now, and its client gets what there is."""
        for ended in list(self._captures):
            ended.set()
        super().close()
        if self._continuous is not None:
            self._continuous.close()

    def _profile(self, request: Message, context: grpc.ServicerContext) -> Message:
        data = self._record(request, context)
        if not has_operations(data):
            return messages.ProfileResponse(empty_trace=True)
        if request.emit_xspace:
            return messages.ProfileResponse(xspace=data)
        return messages.ProfileResponse(tool_data=[{"name": protocol.LATEST_PROFILE, "data": data}])

    def _terminate(self, request: Message, context: grpc.ServicerContext) -> Message:
        for ended, session in list(self._captures.items()):
            if session == request.session_id:
                ended.set()
        return messages.TerminateResponse()

    def _monitor(self, request: Message, context: grpc.ServicerContext) -> Message:
        sample = messages.ProfileRequest(duration_ms=request.duration_ms or _DEFAULT_SAMPLE_MS)
        return monitor_response(self._record(sample, context), with_time=request.timestamp)

    def _start_continuous(self, request: Message, context: grpc.ServicerContext) -> Message:
        with self._continuous_lock, _errors_as_status(context):
            if self._continuous is not None:
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "It records continuously already.")
            options = profiler_options(_traces_python(request), _host_level(request))
            self._continuous = ContinuousRecorder(options)
        return messages.Empty()

    def _stop_continuous(self, request: Message, context: grpc.ServicerContext) -> Message:
        with self._continuous_lock:
            recorder = self._continuous_recorder(context)
            self._continuous = None
            recorder.close()
        return messages.Empty()

    def _snapshot(self, request: Message, context: grpc.ServicerContext) -> Message:
        with self._continuous_lock:
            earlier, latest = self._continuous_recorder(context).snapshot()
        reply = messages.ProfileResponse(xspace=latest, empty_trace=not latest)
        both_fit = len(earlier) + len(latest) < rpc.MAX_REPLY_BYTES - _REPLY_OVERHEAD_BYTES
        if earlier and both_fit:
            reply.tool_data.add(name=protocol.EARLIER_PROFILE, data=earlier)
        return reply

    def _continuous_recorder(self, context: grpc.ServicerContext) -> ContinuousRecorder:
        """The recorder. If there is none, the call is aborted, which raises."""
        if self._continuous is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "It does not record continuously.")
        assert self._continuous is not None
        return self._continuous

    def _record(self, request: Message, context: grpc.ServicerContext) -> bytes:
        """Records for as long as a ProfileRequest asks, unless the capture is ended sooner."""
        if self._continuous is not None:
            way_out = "Take a snapshot, or end that with `oarlock profile stop`."
            context.abort(grpc.StatusCode.INTERNAL, f"It records continuously. {way_out}")
        ended = threading.Event()
        # gRPC calls this if the client goes away.
        context.add_callback(ended.set)
        self._captures[ended] = request.session_id
        try:
            with _errors_as_status(context):
                duration_s = protocol.duration_of(request)
                delay_s = request.opts.start_timestamp_ns / 1e9 - time.time()
                ended.wait(min(max(delay_s, 0), _MAX_START_DELAY_S))
                recording = Recording(_traces_python(request), _host_level(request))
                ended.wait(duration_s)
                return recording.stop()
        finally:
            del self._captures[ended]


def _traces_python(request: Message) -> bool:
    return request.opts.python_tracer_level > 0


def _host_level(request: Message) -> int:
    # A CPU's operations are events of the host, which are recorded from level 2.
    return min(max(request.opts.host_tracer_level, 2), 3)


@contextlib.contextmanager
def _errors_as_status(context: grpc.ServicerContext) -> Iterator[None]:
    """Turns an expected error into the status of the call."""
    try:
        yield
    except ValueError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except (BusyError, OSError) as error:
        context.abort(grpc.StatusCode.INTERNAL, str(error))
