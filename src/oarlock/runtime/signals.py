"""Turns SIGTERM and Ctrl-C into a request, which a loop can follow when it is ready to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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

    with handling_stop_signals(collect):
        yield received


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Within the block, have `handler` take the `STOP_SIGNALS`, if this is the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in STOP_SIGNALS if is_main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def exception_for(number: int) -> BaseException:
    """The exception that ends a program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
