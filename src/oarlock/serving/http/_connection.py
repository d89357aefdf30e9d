"""Uvicorn's connections, with limits that keep slow or careless clients from holding on.

Uvicorn itself waits for ever for a request to arrive and for an answer to be read, and takes
headers of any size.
"""

import asyncio
import resource
import time
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from oarlock.serving.http._limits import (
    IDLE_TIMEOUT_S,
    MAX_CONNECTIONS,
    MAX_HEADER_BYTES,
    MAX_PIPELINED,
    Limits,
)


def make_room_for_connections() -> int:
    """Raises the limit on open files if it is low, and returns how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < 2 * MAX_CONNECTIONS:
        soft = (
            2 * MAX_CONNECTIONS
            if hard == resource.RLIM_INFINITY
            else min(hard, 2 * MAX_CONNECTIONS)
        )
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        return soft // 2
    return MAX_CONNECTIONS


class _Parser(httptools.HttpRequestParser):
    """Reads a request that offers another protocol, as Java's client does, as a plain one.

    The library skips the body of such a request, so its head is parsed again without the offer.
    """

    def __init__(self, connection: "Connection") -> None:
        super().__init__(connection)
        self.set_dangerous_leniencies(lenient_data_after_close=True)
        self._connection = connection

    def feed_data(self, data: bytes | bytearray | memoryview) -> None:  # type: ignore[override]
        connection = self._connection
        while True:
            try:
                return httptools.HttpRequestParser.feed_data(connection.parser, data)
            except httptools.HttpParserUpgrade as offer:
                method = connection.parser.get_method()
                if method == b"CONNECT":
                    raise httptools.HttpParserError from None
                start = b"%s %s HTTP/1.1" % (method, connection.url)
                lines = [b"%s: %s" % x for x in connection.headers if x[0] != b"upgrade"]
                data = b"\r\n".join([start, *lines, b"", data[offer.args[0] :]])
                connection.parser = _Parser(connection)


class _BufferedTransport:
    """Sends the writes of one turn of the event loop together.

    An answer's head and its body would otherwise cost a system call and a packet each.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self.is_closing = transport.is_closing
        self.abort = transport.abort
        self._transport = transport
        self._loop = loop
        self._unsent: list[bytes] = []

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if not self.is_closing():
            self._transport.write(b"".join(self._unsent))
        self._unsent.clear()


class Connection(HttpToolsProtocol):
    """Is dropped if its client takes too long, or has waited longest when there are too many."""

    def __init__(self, limits: Limits, max_connections: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.parser = _Parser(self)
        self._limits = limits
        self._max_connections = max_connections
        self._is_receiving = False
        #: When the request that is arriving began, or else when the client's turn did.
        self._since = time.monotonic()
        #: What has come since the last piece of a body, which is headers or trailers.
        self._header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = _BufferedTransport(transport, self.loop)  # type: ignore[assignment]
        self._check_time()
        if len(self.connections) > self._max_connections:
            waiting = [x for x in self.connections if isinstance(x, Connection) and x._waits()]
            waiting.sort(key=lambda connection: connection._since)
            # Dropping a tenth at once spares the next connections this search.
            for connection in waiting[: 1 + self._max_connections // 10]:
                connection._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_receiving:
            self._is_receiving, self._since = True, time.monotonic()
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are over {MAX_HEADER_BYTES:,} bytes.")
        elif len(self.pipeline) > MAX_PIPELINED:
            self._drop()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._is_receiving, self._since, self._header_bytes = False, time.monotonic(), 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self._is_receiving:
            self._since = time.monotonic()
        super().on_response_complete()

    def _waits(self) -> bool:
        """Returns whether it is the client's turn, and not the server's."""
        is_answered = self.cycle is None or self.cycle.response_complete
        return self._is_receiving or is_answered or self.flow.write_paused

    def _check_time(self) -> None:
        timeout_s = self._limits.read_timeout_s
        self._timer = self.loop.call_later(timeout_s / 4, self._check_time)
        is_under_way = self._is_receiving or self.flow.write_paused
        # An idle connection is Uvicorn's to close first, which it does in good order.
        allowed_s = timeout_s if is_under_way else IDLE_TIMEOUT_S + 1
        if self._waits() and time.monotonic() - self._since > allowed_s:
            self._drop()

    def _drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()
