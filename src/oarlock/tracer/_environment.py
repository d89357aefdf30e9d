"""Parses OARLOCK_TRACE, the environment variable that makes a trainer trace its steps.

Its value is a switch such as "1", or a list of words, as in "norm every=100 include=params". A word
is a mode or NAME=VALUE, and may be quoted as in a shell.
"""

import os
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock._base.checks import check_choice, check_integer
from oarlock.tracer._options import MODES, PATTERNS, Options

VARIABLE = "OARLOCK_TRACE"

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


class Settings(NamedTuple):
    """What the variable asks for."""

    options: Options
    #: One step in this many is traced.
    every: int
    #: A folder, "-" for standard error, or "" for the trainer's folder if there is one.
    out: str


def from_environment() -> Settings | None:
    """Returns the settings in OARLOCK_TRACE, or None if it is not set or is switched off.

    Raises:
        ValueError: If the variable cannot be read, or has a value that is not allowed.
    """
    text = os.environ.get(VARIABLE, "").strip()
    if text.lower() in ("", *_OFF):
        return None
    try:
        words = [] if text.lower() in _ON else _split_words(text)
        given: dict[str, Any] = dict(map(_parse_word, words))
        every = check_integer("every", given.pop("every", 1), 1)
        out = given.pop("out", "")
        # The trainer diagnoses a bad step itself.
        return Settings(Options(**given, blame=False), every, out)
    except (TypeError, ValueError) as error:
        raise ValueError(f"In {VARIABLE}: {error}") from None


def _split_words(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    # A backslash or a # belongs to the regular expression that it is in.
    lexer.escape = ""
    lexer.commenters = ""
    return list(lexer)


def _parse_word(word: str) -> tuple[str, object]:
    """Returns the name and the value of the setting that a word gives."""
    if word in MODES:
        return "mode", word
    name, _, text = word.partition("=")
    if name not in _PARSERS:
        raise ValueError(
            f"{word!r} is neither a mode ({', '.join(MODES)}) nor NAME=VALUE with one of the "
            f"names {', '.join(_PARSERS)}."
        )
    try:
        return name, _PARSERS[name](text)
    except ValueError as error:
        raise ValueError(f"cannot read {word!r}: {error}") from None


def _parse_switch(text: str) -> bool:
    """Reads a yes or a no. A name without a value is a yes."""
    check_choice("the value", text.lower(), (*_ON, *_OFF, ""))
    return text.lower() not in _OFF


_PARSERS: dict[str, Callable[[str], object]] = {
    "mode": str,
    "statistics": lambda text: text.split(","),
    "threshold": float,
    "per_shard": _parse_switch,
    "level": int,
    **dict.fromkeys(PATTERNS, str),
    "op_range": lambda text: tuple(map(int, text.split(":"))),
    "every": int,
    "out": str,
}
