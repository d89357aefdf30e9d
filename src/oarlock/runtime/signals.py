"""Turns SIGTERM and Ctrl-C into a request, which a loop can follow when it is ready to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Give a list that collects the signals that arrive within the block.

    A second Ctrl-C interrupts at once. Off the main thread, where Python allows no handlers, the
    list stays empty.
    """
    received: list[int] = []

    def collect(number: int, _: object) -> None:
        # SIGTERM may well come twice: from a scheduler, and from our supervisor.
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, collect) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def exception_for(number: int) -> BaseException:
    """The exception that ends a program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
