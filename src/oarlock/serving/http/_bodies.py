"""Reads the bodies of requests, within limits on each one and on all of them together."""

import zlib
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias

from oarlock._base.types import JsonObject
from oarlock.serving.http._limits import MAX_HELD_BODIES, Limits, Refusal, overloaded

#: ASGI's function for the next part of a request.
Receive: TypeAlias = Callable[[], Awaitable[JsonObject]]
#: By name in lower case.
Headers: TypeAlias = Mapping[bytes, bytes]

#: A body up to this size is never refused for lack of room, so stalled uploads cannot block it.
_SMALL_BYTES = 2**16
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
#: What proxies record for a client that has left before its answer.
_CLIENT_LEFT = 499


class Bodies:
    """Keeps count of the memory that bodies take, from `read` until `release`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._free_bytes = MAX_HELD_BODIES * limits.max_body_bytes
        self._held_bytes: dict[Receive, int] = {}

    async def read(self, receive: Receive, headers: Headers) -> bytes:
        """Returns the decompressed body. Call `release` afterwards, even if this fails."""
        self._limits.check_body(int(headers.get(b"content-length", 0)))
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding != b"identity" and encoding not in _WINDOW_BITS:
            raise Refusal(415, "The Content-Encoding must be gzip or deflate, if there is one.")
        received = bytearray()
        has_more = True
        while has_more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise Refusal(_CLIENT_LEFT, "The connection was closed.")
            received += message["body"]
            has_more = message["more_body"]
            self._hold(receive, len(received))
        if encoding == b"identity":
            return bytes(received)
        try:
            inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
            body = inflater.decompress(received, self._limits.max_body_bytes + 1)
        except zlib.error:
            raise Refusal(400, "The body is not compressed as its Content-Encoding says.") from None
        self._hold(receive, len(body))
        return body

    def release(self, receive: Receive) -> None:
        self._free_bytes += self._held_bytes.pop(receive, 0)

    def _hold(self, receive: Receive, size: int) -> None:
        self._limits.check_body(size)
        if size > _SMALL_BYTES:
            self.release(receive)
            if size > self._free_bytes:
                raise overloaded()
            self._free_bytes -= size
            self._held_bytes[receive] = size
