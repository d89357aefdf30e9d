"""Spells Python values as `DataFile` would read them, for rows that are too few to ask DuckDB."""

import datetime
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from oarlock._checks import suggest

MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
PADDING = " \t\u00a0"
#: One missing value makes pandas write every integer of a column as 12.0.
WHOLE = r"^(-?\d+)\.0+$"
_WHOLE = re.compile(WHOLE, re.ASCII)


def as_text(rows: Any, columns: Sequence[str]) -> dict[str, list[str | None]]:
    """The named columns of a row, a list of rows, a dict of columns, or a table."""
    if isinstance(rows, Mapping):
        given = dict(rows)
        if not any(map(_is_column, given.values())):
            given = {name: [value] for name, value in given.items()}
    elif hasattr(rows, "__arrow_c_stream__"):
        table = pa.table(rows)
        given = dict(zip(table.column_names, table.columns, strict=True))
    elif isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        names = dict.fromkeys([name for row in rows for name in row] if rows else columns)
        given = {name: [row.get(name) for row in rows] for name in names}
    else:
        raise TypeError(
            f"rows must be a dict, a list of dicts or a table, got {type(rows).__name__}."
        )
    by_folded = {tidy_name(str(name)).casefold(): values for name, values in given.items()}
    if len(by_folded) < len(given):
        raise ValueError("The rows spell one column's name in two ways. Keep one.")
    text = {}
    for column in columns:
        if not _is_column(values := by_folded.get(column.casefold())):
            if column.casefold() in by_folded:
                raise ValueError(f"Column {column!r} is a single value, and others are lists.")
            raise ValueError(
                f"The rows have no column {column!r}. {suggest(column, list(map(str, given)))} "
                "Give None for a missing value."
            )
        text[column] = [_spelled(column, value) for value in _items(values)]
    if len({len(values) for values in text.values()}) > 1:
        raise ValueError(f"The columns differ in length: { {k: len(v) for k, v in text.items()} }.")
    return text


def tidy_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _is_column(value: object) -> bool:
    is_list = isinstance(value, list | tuple) or hasattr(value, "__array__")
    return is_list and getattr(value, "ndim", 1) > 0


def _items(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return values
    values = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
    # As a Python float, a float32 would gain digits.
    is_narrow = pa.types.is_float32(values.type)
    return values.to_numpy(zero_copy_only=False) if is_narrow else values.to_pylist()


def _spelled(column: str, value: object) -> str | None:
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value.strip(PADDING))
    elif isinstance(value, float | np.floating):
        # NumPy's own repr turns to exponents sooner for a float32.
        text = repr(float(str(value)))
    elif isinstance(value, int | np.integer | np.bool_ | datetime.date | datetime.time):
        text = (
            _moment(value) if isinstance(value, datetime.datetime | datetime.time) else str(value)
        )
    elif isinstance(value, Decimal):
        text = f"{value:f}"
    elif value is None or type(value).__name__ == "NAType":
        return None
    else:
        raise TypeError(
            f"Column {column!r} holds {type(value).__name__}, not one text, number or date."
        )
    if (lower := text.lower()) in MISSING:
        return None
    if lower in ("true", "false"):
        return lower
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _moment(value: datetime.datetime | datetime.time) -> str:
    if value != value:  # pandas' NaT
        return ""
    zone = ""
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value, zone = value.astimezone(datetime.UTC).replace(tzinfo=None), "+00"
    return re.sub(r"(\.\d*?)0+$", r"\1", str(value)) + zone
