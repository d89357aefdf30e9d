"""Argument checks whose messages name the mistake and the way out."""

import difflib
import numbers
import re
from collections.abc import Collection, Mapping


def check_integer(what: str, value: object, minimum: int, maximum: int = 2**31 - 1) -> int:
    """`value` as an int, if it is an integer within these bounds. An error calls it `what`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, got {value!r}.")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{what} must be between {minimum} and {maximum:,}, got {value}.")
    return int(value)


def check_choice(what: str, value: object, choices: Collection[object]) -> None:
    """Refuse a value that is not one of `choices`. An error calls it `what`."""
    if value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def suggest(name: object, known: Collection[str]) -> str:
    """A sentence that offers the nearest known name, or else lists the first few."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    shown = ", ".join(repr(candidate[:60]) for candidate in list(known)[:20]) or "none"
    return f"Known names: {shown}{', ...' if len(known) > 20 else '.'}"


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def check_divides(what: str, size: int, parts: int, way_out: str = "") -> None:
    """Refuse a size that `parts` devices cannot share evenly, and offer the nearest that can."""
    if size % parts:
        nearest = [n * parts for n in (size // parts, size // parts + 1) if n]
        raise ValueError(
            f"{what} of {size} does not divide between {parts} devices. "
            f"Use {' or '.join(map(str, nearest))}{way_out}."
        )


def difference(
    old: Mapping[str, object], new: Mapping[str, object], prefix: str = ""
) -> str | None:
    """The first setting that has changed, as "name = old, not new"."""
    for name in {**old, **new}:
        before = old.get(name)
        after = new.get(name)
        if before == after:
            continue
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            return difference(before, after, f"{prefix}{name}.")
        return f"{prefix}{name} = {before!r}, not {after!r}"
    return None


def describe_error(error: Exception) -> str:
    """An error's message for a user, without Python's "[Errno 2]"."""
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
    """Refuse what cannot be used as an Optax optimizer."""
    if not all(hasattr(optimizer, name) for name in ("init", "update")):
        raise TypeError(f"optimizer needs Optax's init and update, got {optimizer!r}.")


def check_format_version(path: object, version: object, known: int) -> None:
    """Refuse a stored file whose version is not from 1 up to the newest that is `known`."""
    if type(version) is not int or not 1 <= version <= known:
        raise ValueError(
            f"{path} has format version {version!r}, and this Oarlock reads up to {known}. "
            "Upgrade Oarlock."
        )
