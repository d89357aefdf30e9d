"""Runs the server: its event loop on the main thread, and the loading of versions beside it."""

import functools
import gc
import ipaddress
import signal
import socket
import sys
import threading
import urllib.parse

import pyarrow as pa
import uvicorn

from oarlock._base import notices, remote
from oarlock._base.cache import keep_programs
from oarlock._base.checks import describe_error
from oarlock.serving.http._app import App
from oarlock.serving.http._connection import Connection, make_room_for_connections
from oarlock.serving.http._limits import IDLE_TIMEOUT_S, Limits
from oarlock.serving.http._versions import Versions

_POLL_S = 0.5
_POLL_STORE_S = 10
#: For so long after SIGTERM, each answer closes its connection. A connection that was closed while
#: idle could cut off a request that is on its way.
_CLOSING_S = 1
#: The requests in flight then have this long, which ends within Kubernetes' default of 30 s.
_FINISHING_S = 20
#: A thread that loads a version would otherwise keep the others waiting for 5 ms at each turn.
_SWITCH_INTERVAL_S = 0.0002
#: With Python's default, the requests of a single batch would set off several collections.
_OBJECTS_PER_COLLECTION = 20_000


def serve(
    location: remote.Location, name: str, host: str, port: int, limits: Limits, token: str | None
) -> None:
    """Serves until SIGTERM or SIGINT. It takes over the process, from its main thread.

    Args:
        location: An export, or a folder of them named by numbers.
        name: The model's name in the routes.
        host: The address to listen on.
        port: The port, or 0 for a free one.
        limits: Past these, requests are refused.
        token: What requests must have as a bearer token, if anything.

    Raises:
        ValueError: If there is no sound version to start with.
        OSError: If it cannot listen there.
    """
    versions = Versions(location)
    versions.check_exists()
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        _announce(address, port, name, has_token=token is not None)
        _run(listener, versions, name, limits, token)
    if versions.current is None:
        raise ValueError(f"{location} has no version that can be served.")


def _run(
    listener: socket.socket, versions: Versions, name: str, limits: Limits, token: str | None
) -> None:
    config = uvicorn.Config(
        App(name, versions, limits, token, is_stopping=lambda: server.should_exit),
        http=functools.partial(Connection, limits, make_room_for_connections()),  # type: ignore[arg-type]
        loop="uvloop",
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_TIMEOUT_S,
        timeout_lame_duck=_CLOSING_S,
        timeout_graceful_shutdown=_FINISHING_S,
    )
    server: uvicorn.Server = uvicorn.Server(config)
    # Uvicorn raises its signal again at the end, and a stop that was asked for is no failure.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, server.handle_exit)
    _tune_process()

    has_stopped = threading.Event()
    loader = threading.Thread(target=_follow, args=(versions, server, has_stopped))
    loader.start()
    try:
        server.run([listener])
    finally:
        has_stopped.set()
        loader.join()


def _tune_process() -> None:
    keep_programs()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # A collection stops all threads, and need not go through the libraries' objects.
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(
            f"Cannot listen: {error.strerror}. Choose another --port or --host."
        ) from None


def _announce(address: str, port: int, name: str, has_token: bool) -> None:
    if not has_token and not ipaddress.ip_address(address).is_loopback:
        notices.warn(
            "The server has no authentication, so whoever reaches it can use the model. Set "
            "OARLOCK_TOKEN to require a bearer token."
        )
    shown = f"[{address}]" if ":" in address else address
    notices.inform(f"Listening on http://{shown}:{port}/v1/models/{urllib.parse.quote(name)}")


def _follow(versions: Versions, server: uvicorn.Server, has_stopped: threading.Event) -> None:
    """Loads each new version. Without a first one, it stops the server."""
    poll_s = _POLL_STORE_S if remote.is_remote(versions.location) else _POLL_S
    last_problem = None
    while True:
        stamp = versions.current and versions.current.stamp
        try:
            versions.refresh()
            last_problem = None
        except Exception as error:
            if describe_error(error) != last_problem:
                last_problem = describe_error(error)
                notices.warn(f"Cannot look for new versions: {last_problem}")
        if versions.current is None:
            server.should_exit = True
            return
        if has_stopped.wait(poll_s):
            return
        # By now the old version has answered its last request, but its parts refer to each other.
        if versions.current.stamp is not stamp:
            gc.collect()
            # This has the C library give its free memory back to the system.
            pa.system_memory_pool().release_unused()
