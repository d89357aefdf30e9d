"""Brings a schema of format version 1 or 2 up to date, so that its model predicts as it did.

Version 3 changed what some cells mean: the order of a list's items, which end of a long list is
kept, and the spelling of bytes and of float32 values. An older model keeps its own reading of
lists, and learns the new spellings of the values that it knows.
"""

import re
from typing import Any

import numpy as np

from oarlock.data._spelling import canonical_value

_ESCAPED_BYTE = re.compile(rb"\\x([0-9A-Fa-f]{2})")
_LARGE_WHOLE = re.compile(r"-?\d{8,16}", re.ASCII)
_NOT_ESCAPED = set(range(32, 127)) - set(b"\\'\"")


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """`stored` is a schema as JSON has it, and so is the result."""
    curves = [
        curve | {"knots": _lowered(curve["knots"])} if curve["kind"] == "curve" else curve
        for curve in stored.get("curves", [])
    ]
    return stored | {"views": list(map(_upgraded_view, stored["views"])), "curves": curves}


def _upgraded_view(view: dict[str, Any]) -> dict[str, Any]:
    if view["kind"] == "number":
        return view | {"boundaries": _lowered(view["boundaries"])}
    if view["kind"] == "declared":
        return view | {"as_written": True}
    values = [value for value in view["values"] if value is not None]
    aliases = {_respelled(value): value for value in values if _may_be_respelled(value)}
    aliases |= _exact_whole_numbers(values)
    for known in [None, *values] if aliases else ():
        aliases.pop(known, None)
    return view | {"as_written": True, "aliases": aliases}


def _may_be_respelled(value: str) -> bool:
    return any(mark in value for mark in (".", "e+", "\\x")) or value == "-0"


def _respelled(value: str) -> str | None:
    data = _ESCAPED_BYTE.sub(lambda match: bytes.fromhex(match[1].decode()), value.encode())
    try:
        return canonical_value(data.decode())
    except UnicodeDecodeError:
        return "".join(chr(byte) if byte in _NOT_ESCAPED else f"\\x{byte:02X}" for byte in data)


def _exact_whole_numbers(values: list[str]) -> dict[str | None, str]:
    """Large float32 values were stored by their shortest spelling, and now arrive exact."""
    exact: dict[str | None, str] = {}
    for value in filter(_LARGE_WHOLE.fullmatch, values):
        single = np.float32(value)
        if float(str(single)) != int(value):
            return {}
        exact[str(int(single))] = value
    return exact


def _lowered(bounds: list[float]) -> list[float]:
    """A number on a bound belongs above it, and must still do so in its new spelling."""

    def lowest(bound: float) -> float:
        spellings = [bound, float(canonical_value(bound) or bound)]
        spellings += [float(own or bound) for own in _exact_whole_numbers([f"{bound:.0f}"])]
        return min(spellings)

    return list(map(lowest, bounds))
