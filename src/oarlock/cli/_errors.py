"""Tells a user's mistake, which gets one line, from a bug, which gets a traceback."""

import contextlib
from collections.abc import Iterator

from oarlock._base.checks import describe_error, printable


class UserError(Exception):
    """A mistake in the command or its input. Its text is ready for the terminal."""


@contextlib.contextmanager
def as_user_error() -> Iterator[None]:
    """Turns an OSError or a ValueError, which the library raises for bad input, into one."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(printable(f"Error: {describe_error(error)}")) from None
