"""Names a setting in a message as the user has to write it: as a flag, or as a Python keyword."""

import contextlib
from collections.abc import Iterator

#: The keywords whose flags have another name.
_FLAGS = {"validation": "eval"}

# This is no context variable, as the threads that read the data word their errors too.
_is_command = False


@contextlib.contextmanager
def named_as_flags() -> Iterator[None]:
    """Makes `option` give the command's flags during the block."""
    global _is_command
    before, _is_command = _is_command, True
    try:
        yield
    finally:
        _is_command = before


def option(keyword: str, value: object = None) -> str:
    """Returns a setting's name, with a value if one is given.

    That is "--split-by day" in the command and "split_by='day'" in Python, or without the value
    "--split-by" and "split_by=".
    """
    if not _is_command:
        return f"{keyword}={'' if value is None else repr(value)}"
    flag = "--" + _FLAGS.get(keyword, keyword).replace("_", "-")
    return flag if value in (None, True) else f"{flag} {value}"
