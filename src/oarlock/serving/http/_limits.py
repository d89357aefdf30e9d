"""The server's limits, and the errors by which it refuses a request."""

from dataclasses import dataclass

#: The limit on the values of one column, counting each repeat of a value that all rows share.
MAX_VALUES = 2**22
#: The limit on the names in a request, of which most may be columns that the model ignores.
MAX_NAMES = 10_000
MAX_QUEUED_REQUESTS = 2048
#: The limit on the bodies that are held at once, as a multiple of the largest one allowed.
MAX_HELD_BODIES = 8
MAX_HEADER_BYTES = 2**16
MAX_CONNECTIONS = 10_000
#: The limit on the requests that a client sends ahead on one connection.
MAX_PIPELINED = 256
#: Longer than the 60 s of common load balancers, which should be the ones to close a connection.
IDLE_TIMEOUT_S = 75


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits that a user can set.

    Attributes:
        max_body_bytes: The size of a request's body, both before and after it is decompressed.
        max_rows: The rows of a request.
        max_queued_rows: Requests are refused while this many rows wait for the model.
        read_timeout_s: The time in which a request must arrive, from its first byte to its last.
    """

    max_body_bytes: int
    max_rows: int
    max_queued_rows: int
    read_timeout_s: float

    def check_rows(self, rows: int) -> None:
        if rows > self.max_rows:
            raise Refusal(
                413,
                f"The request has {rows:,} rows, over the limit of {self.max_rows:,}. Split it, or "
                "raise --max-rows.",
            )

    def check_body(self, size: int) -> None:
        if size > self.max_body_bytes:
            raise Refusal(
                413,
                f"The body is over the limit of {self.max_body_bytes:,} bytes. Split the request, "
                "or raise --max-body-bytes.",
            )


class Refusal(Exception):
    """Ends a request with an HTTP status and a message for the client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_values(column: str, count: int) -> None:
    if count > MAX_VALUES:
        raise Refusal(
            413, f"{column!r} comes to over {MAX_VALUES:,} values in all rows. Split the request."
        )


def overloaded() -> Refusal:
    return Refusal(503, "The server has more requests than it can serve. Try again shortly.")
