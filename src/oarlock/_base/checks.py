"""Argument checks whose messages name the mistake and the way out."""

import difflib
import numbers
import re
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import Any


def check_integer(what: str, value: object, minimum: int, maximum: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, got {value!r}.")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{what} must be between {minimum} and {maximum:,}, got {value}.")
    return int(value)


def check_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def suggest(name: object, known: Collection[str]) -> str:
    """A sentence that offers the nearest known name, or else lists the first few."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    if nearest := difflib.get_close_matches(str(name).casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    shown = ", ".join(repr(candidate[:60]) for candidate in list(known)[:20]) or "none"
    return f"Known names: {shown}{', ...' if len(known) > 20 else '.'}"


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def tell(text: str) -> None:
    """Passes a note on to a caller in Python: as a warning if it is one, or on standard error."""
    if text.startswith("Warning: "):
        warnings.warn(text.removeprefix("Warning: "), stacklevel=2)
    else:
        print(printable(text), file=sys.stderr)


def check_divides(what: str, size: int, parts: int, way_out: str = "") -> None:
    if size % parts:
        nearest = [n * parts for n in (size // parts, size // parts + 1) if n]
        raise ValueError(
            f"{what} of {size} does not divide between {parts} devices. "
            f"Use {' or '.join(map(str, nearest))}{way_out}."
        )


def difference(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> str | None:
    """The first setting that has changed, as "name = old, not new"."""
    for name in {**old, **new}:
        a, b = old.get(name), new.get(name)
        if a != b:
            if isinstance(a, Mapping) and isinstance(b, Mapping):
                return difference(a, b, f"{prefix}{name}.")
            return f"{prefix}{name} = {a!r}, not {b!r}"
    return None


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def matching(what: str, pattern: str, names: Collection[str]) -> set[str]:
    """The names in which a regular expression is found. There must be some."""
    try:
        found = set(filter(re.compile(pattern).search, names))
    except re.error as error:
        raise ValueError(f"{what} {pattern!r} is no regular expression: {error}.") from None
    if not found:
        raise ValueError(f"No name has the {what} {pattern!r}. {suggest('', names)}")
    return found


def check_optimizer(optimizer: object) -> None:
    if not all(hasattr(optimizer, name) for name in ("init", "update")):
        raise TypeError(f"optimizer needs Optax's init and update, got {optimizer!r}.")


def check_format_version(path: object, version: object, known: int) -> None:
    if type(version) is not int or not 1 <= version <= known:
        raise ValueError(
            f"{path} has format version {version!r}, and this Oarlock reads up to {known}. "
            "Upgrade Oarlock."
        )
