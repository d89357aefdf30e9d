"""Addresses, limits and gRPC plumbing, for both services."""

import concurrent.futures
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import grpc

from oarlock.profiler._wire import messages

PROFILER, ANALYSIS = "tensorflow.ProfilerService", "tensorflow.ProfileAnalysis"
DEFAULT_DURATION_S, MAX_DURATION_S = 2.0, 60
MAX_REQUEST_BYTES, MAX_REPLY_BYTES = 2**16, 2**30
START, STOP, SNAPSHOT = "StartContinuousProfiling", "StopContinuousProfiling", "GetSnapshot"
#: The names in `tool_data` of a profile, and of the one before it in a snapshot.
LATEST, EARLIER = "xplane.pb", "earlier_xplane"
#: The methods whose request and reply are not named after them.
_MESSAGES = {
    START: (messages.ProfileRequest, messages.Empty),
    STOP: (messages.Empty, messages.Empty),
    SNAPSHOT: (messages.Empty, messages.ProfileResponse),
}
_ADDRESS = re.compile(r"(?:([\w.-]+|\[[\da-fA-F:.]+\]):)?(\d{1,5})", re.ASCII)


def split(address: str | int, least_port: int = 1) -> tuple[str, int]:
    """The host, which is loopback if there is only a port, and the port."""
    found = _ADDRESS.fullmatch(str(address))
    if not found or not least_port <= int(found[2]) < 2**16:
        raise ValueError(
            f"An address is HOST:PORT, such as localhost:9012, or a port; got {address!r:.200}."
        )
    return found[1] or "127.0.0.1", int(found[2])


def normalized(address: str | int) -> str:
    return "{}:{}".format(*split(address))


def check_duration(seconds: float) -> float:
    if not 0.001 <= seconds <= MAX_DURATION_S:
        raise ValueError(
            f"A capture lasts from 0.001 to {MAX_DURATION_S} seconds, not {seconds:,g}."
        )
    return seconds


def duration_of(request: Any) -> float:
    """XLA's server goes by the options, and older clients fill in only the request's own field."""
    milliseconds = request.opts.duration_ms or request.duration_ms
    return check_duration(milliseconds / 1000 or DEFAULT_DURATION_S)


def messages_of(method: str) -> tuple[Any, ...]:
    """The classes of its request and its reply."""
    named = (getattr(messages, method + ending) for ending in ("Request", "Response"))
    return _MESSAGES.get(method) or tuple(named)


def call(channel: Any, method: str, request: Any, timeout_s: float) -> Any:
    """The future of a reply from a job's service."""
    reply = messages_of(method)[1].FromString
    stub = channel.unary_unary(f"/{PROFILER}/{method}", type(request).SerializeToString, reply)
    return stub.future(request, timeout=timeout_s)


def connect(address: str) -> Any:
    options = {
        "grpc.max_receive_message_length": MAX_REPLY_BYTES,
        # It talks to this address alone: through no proxy, and with no settings from the DNS.
        "grpc.enable_http_proxy": 0,
        "grpc.service_config_disable_resolution": 1,
        # Otherwise a new channel inherits the wait after an earlier one's failure.
        "grpc.use_local_subchannel_pool": 1,
        # How long a host may stay silent before it counts as unreachable.
        "grpc.min_reconnect_backoff_ms": 5000,
    }
    return grpc.insecure_channel(f"dns:///{address}", list(options.items()))


class Server:
    """Serves until `close`, or to the end of a `with` block.

    Attributes:
        address: HOST:PORT, with the port that was chosen if 0 was asked for.
    """

    def __init__(
        self, address: str | int, service: str, methods: Mapping[str, Callable[[Any, Any], Any]]
    ) -> None:
        host, port = split(address, least_port=0)
        if host in ("unix", "unix-abstract"):
            raise ValueError(f"Cannot listen on {address}: gRPC would take it for a file.")
        handlers = {
            name: grpc.unary_unary_rpc_method_handler(
                method, messages_of(name)[0].FromString, messages_of(name)[1].SerializeToString
            )
            for name, method in methods.items()
        }
        options = {
            "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
            "grpc.max_send_message_length": MAX_REPLY_BYTES,
            # By default a second server on a port would take some of the first one's calls.
            "grpc.so_reuseport": 0,
        }
        self._threads = concurrent.futures.ThreadPoolExecutor(4, "oarlock-profiler")
        self._server = grpc.server(
            self._threads,
            [grpc.method_handlers_generic_handler(service, handlers)],
            options=list(options.items()),
            maximum_concurrent_rpcs=16,
        )
        try:
            self.address = f"{host}:{self._server.add_insecure_port(f'{host}:{port}')}"
        except RuntimeError:
            raise OSError(
                f"Cannot listen on {host}:{port}: the port is taken, or this machine has no such "
                "address."
            ) from None
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=5).wait()
        self._threads.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
