"""Addresses, channels and a server, with the limits that both of the profiler's services keep."""

import concurrent.futures
import re
from collections.abc import Callable, Mapping
from typing import Self, TypeAlias

import grpc
from google.protobuf.message import Message

from oarlock.profiler.capturing.protocol import PROFILER_SERVICE, signature_of

#: What a server does for one method. It takes the request and returns the reply.
Handler: TypeAlias = Callable[[Message, grpc.ServicerContext], Message]

MAX_REQUEST_BYTES = 2**16
MAX_REPLY_BYTES = 2**30
_SERVER_THREADS = 4
_MAX_CONCURRENT_CALLS = 16
#: How long a server that is closing waits for the calls that are under way.
_CLOSING_GRACE_S = 5
#: A port, perhaps after a host's name, an IPv4 address or an IPv6 address in brackets.
_ADDRESS = re.compile(r"(?:(?P<host>[\w.-]+|\[[\da-fA-F:.]+\]):)?(?P<port>\d{1,5})", re.ASCII)


def parse_address(address: str | int, *, to_listen: bool = False) -> tuple[str, int]:
    """Splits HOST:PORT. A port alone is on loopback.

    Args:
        address: The text or the number that a user gave.
        to_listen: Whether a server will listen there. Only then may the port be 0, for any.

    Raises:
        ValueError: It is not an address.

    Example:
        >>> from oarlock.profiler.capturing.rpc import parse_address
        >>> parse_address("localhost:9012"), parse_address(9012)
        (('localhost', 9012), ('127.0.0.1', 9012))
    """
    match = _ADDRESS.fullmatch(str(address))
    least_port = 0 if to_listen else 1
    if match is None or not least_port <= int(match["port"]) < 2**16:
        raise ValueError(
            f"An address is HOST:PORT, such as localhost:9012, or a port; got {address!r:.200}."
        )
    return match["host"] or "127.0.0.1", int(match["port"])


def normalize_address(address: str | int) -> str:
    """The address of a server to call, written as HOST:PORT."""
    host, port = parse_address(address)
    return f"{host}:{port}"


def connect(address: str) -> grpc.Channel:
    """A channel that talks to this address alone. Nothing is sent before its first call."""
    options = {
        "grpc.max_receive_message_length": MAX_REPLY_BYTES,
        # It uses no proxy, and takes no settings from the DNS.
        "grpc.enable_http_proxy": 0,
        "grpc.service_config_disable_resolution": 1,
        # Otherwise a new channel inherits the wait that follows an earlier channel's failure.
        "grpc.use_local_subchannel_pool": 1,
        # This is how long a host may stay silent before it counts as unreachable.
        "grpc.min_reconnect_backoff_ms": 5000,
    }
    return grpc.insecure_channel(f"dns:///{address}", list(options.items()))


def start_call(
    channel: grpc.Channel, method: str, request: Message, timeout_s: float
) -> grpc.Future:
    """Calls a method of a job's profile server, and returns without waiting for the reply."""
    signature = signature_of(method)
    stub = channel.unary_unary(
        f"/{PROFILER_SERVICE}/{method}",
        signature.request.SerializeToString,
        signature.response.FromString,
    )
    return stub.future(request, timeout=timeout_s)


class Server:
    """A gRPC server, which serves from its creation until `close` or the end of a `with` block.

    Args:
        address: A port on loopback, or HOST:PORT. Port 0 takes a free one.
        service: The name of the service.
        handlers: What to do for each of its methods, by name.

    Attributes:
        address: HOST:PORT, with the port that it really has.

    Raises:
        ValueError: `address` is not an address.
        OSError: It cannot listen there.
    """

    def __init__(self, address: str | int, service: str, handlers: Mapping[str, Handler]) -> None:
        host, port = parse_address(address, to_listen=True)
        if host in ("unix", "unix-abstract"):
            raise ValueError(f"Cannot listen on {address}: gRPC would take it for a file.")
        methods = {}
        for method, handler in handlers.items():
            signature = signature_of(method)
            methods[method] = grpc.unary_unary_rpc_method_handler(
                handler, signature.request.FromString, signature.response.SerializeToString
            )
        options = {
            "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
            "grpc.max_send_message_length": MAX_REPLY_BYTES,
            # By default a second server on a port would take some of the first one's calls.
            "grpc.so_reuseport": 0,
        }
        self._threads = concurrent.futures.ThreadPoolExecutor(_SERVER_THREADS, "oarlock-profiler")
        self._server = grpc.server(
            self._threads,
            [grpc.method_handlers_generic_handler(service, methods)],
            options=list(options.items()),
            maximum_concurrent_rpcs=_MAX_CONCURRENT_CALLS,
        )
        try:
            bound_port = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise OSError(
                f"Cannot listen on {host}:{port}: the port is taken, or this machine has no such "
                "address."
            ) from None
        self.address = f"{host}:{bound_port}"
        self._server.start()

    def close(self) -> None:
        """Stops serving, and frees the port."""
        self._server.stop(grace=_CLOSING_GRACE_S).wait()
        self._threads.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
