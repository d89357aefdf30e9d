"""Tells the user what was noticed about their data or their model.

In Python, a warning arrives through `warnings` and other remarks go to standard error. The command
shows both as lines of its output, through a handler of the logger "oarlock.notices".
"""

import contextlib
import contextvars
import logging
import sys
import warnings
from collections.abc import Callable, Iterator

from oarlock._base.checks import printable


class _LineHandler(logging.Handler):
    """Passes each record to a function as one line, with a prefix if it is a warning."""

    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        self._show(prefix + record.getMessage())


def _print_to_stderr(line: str) -> None:
    print(printable(line), file=sys.stderr)


_DEFAULT_HANDLER = _LineHandler(_print_to_stderr)
_logger = logging.getLogger("oarlock.notices")
_logger.setLevel(logging.INFO)
_logger.addHandler(_DEFAULT_HANDLER)
# An application's root handler would show each line a second time.
_logger.propagate = False

# Each thread has its own value, so a model that serves in one adds nothing to a fit in another.
_collected = contextvars.ContextVar[list[str] | None]("collected_warnings", default=None)


def inform(message: str) -> None:
    """Reports something that the user may want to know, but need not act on."""
    _logger.info(message)


def warn(message: str, *, collect: bool = True) -> None:
    """Reports something that may make a result wrong.

    Args:
        message: One or more whole sentences.
        collect: Whether an enclosing `collecting_warnings` block records the message.
    """
    collected = _collected.get()
    if collect and collected is not None:
        if message in collected:
            return
        collected.append(message)
    if _DEFAULT_HANDLER in _logger.handlers:
        warnings.warn(message, stacklevel=2)
    else:
        _logger.warning(message)


@contextlib.contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yields a list that grows with the block's warnings. Each is reported only once."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


@contextlib.contextmanager
def shown_by(show: Callable[[str], None]) -> Iterator[None]:
    """Within the block, passes every remark and warning to `show` as a line of text."""
    outer_handlers = _logger.handlers
    _logger.handlers = [_LineHandler(show)]
    try:
        yield
    finally:
        _logger.handlers = outer_handlers
