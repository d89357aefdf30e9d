"""Upgrades a schema of format version 2, so that its model predicts as it always has.

Version 3 changed what some cells mean: the order of a list's items, which end of a long list is
kept, and the spelling of bytes and of float32 values. An older model keeps its own reading of
lists, and learns the new spellings of the values that it knows.

Everything here works on a schema's JSON, under its stored keys.
"""

import re

import numpy as np

from oarlock._base.types import JsonObject
from oarlock.data.spelling import canonical_value

#: Version 2 did not store these. They must never change.
_MODEL_CONSTANTS = {
    "pieces": 32,
    "penalty": 100,
    "min_vector_scale": 0.5,
    "max_vector_scale": 3.0,
    "numeric_vector_scale": 1.5,
    "slope_scale": 2,
    "cross_layers": 2,
    "cross_rank": 32,
}
_ESCAPED_BYTE = re.compile(rb"\\x([0-9A-Fa-f]{2})")
_LARGE_INTEGER = re.compile(r"-?\d{8,16}", re.ASCII)
_UNESCAPED_BYTES = set(range(32, 127)) - set(b"\\'\"")


def upgrade(schema: JsonObject) -> JsonObject:
    """Returns the schema as version 3 would store it."""
    return schema | {
        "views": [_upgrade_categorical(feature) for feature in schema["views"]],
        "curves": [_upgrade_numeric(feature) for feature in schema["curves"]],
        "model_constants": _MODEL_CONSTANTS,
    }


def _upgrade_categorical(feature: JsonObject) -> JsonObject:
    if feature["kind"] == "declared":
        return feature | {"as_written": True}
    values = [value for value in feature["values"] if value is not None]
    aliases = {_respell(value): value for value in values if _may_be_respelled(value)}
    aliases |= _exact_integers(values)
    if aliases:
        # A spelling that has a row of its own keeps that row.
        for known in None, *values:
            aliases.pop(known, None)
    return feature | {"as_written": True, "aliases": aliases}


def _upgrade_numeric(feature: JsonObject) -> JsonObject:
    if feature["kind"] != "curve":
        return feature
    return feature | {"knots": [_lowest_spelling(knot) for knot in feature["knots"]]}


def _may_be_respelled(value: str) -> bool:
    return any(mark in value for mark in (".", "e+", "\\x")) or value == "-0"


def _respell(value: str) -> str | None:
    """Returns the text that version 3 gives to the cell that version 2 read as `value`."""
    data = _ESCAPED_BYTE.sub(lambda match: bytes.fromhex(match[1].decode()), value.encode())
    try:
        return canonical_value(data.decode())
    except UnicodeDecodeError:
        return "".join(chr(byte) if byte in _UNESCAPED_BYTES else f"\\x{byte:02X}" for byte in data)


def _exact_integers(values: list[str]) -> dict[str | None, str]:
    """Maps the exact spelling of large float32 values to the shortest one, which was stored.

    The result is empty if any large integer shows that the column was not float32.
    """
    aliases: dict[str | None, str] = {}
    for value in filter(_LARGE_INTEGER.fullmatch, values):
        single = np.float32(value)
        if float(str(single)) != int(value):
            return {}
        aliases[str(int(single))] = value
    return aliases


def _lowest_spelling(knot: float) -> float:
    """Lowers a knot, so that a number that was on it is not below it in its new spelling."""
    spellings = [canonical_value(knot), *_exact_integers([f"{knot:.0f}"])]
    return min([knot, *(float(text) for text in spellings if text)])
