"""Spells Python values as `DataFile` would read them, without the cost of a query for each row."""

import collections
import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from oarlock._checks import suggest

MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
PADDING = " \t\u00a0"
#: One missing value makes pandas write every integer of a column as 12.0.
WHOLE = r"^(-?\d+)\.0+$"
_WHOLE = re.compile(WHOLE, re.ASCII)
_PLAIN = str | int | float | np.integer | np.bool_ | None
_PLAIN_IN_ARROW = [
    getattr(pa.types, f"is_{kind}")
    for kind in ("string", "large_string", "string_view", "integer", "float64", "boolean", "null")
]


def as_text(rows: Any, columns: Sequence[str]) -> dict[str, list[str | None]]:
    """The named columns of a row, a list of rows, a dict of columns, or a table."""
    if isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        names: Any = dict.fromkeys([name for row in rows for name in row] if rows else columns)
        given = {c: [row.get(name) for row in rows] for c, name in _found(columns, names).items()}
    elif isinstance(rows, Mapping) or hasattr(rows, "columns"):
        names = getattr(rows, "column_names", getattr(rows, "columns", rows))
        given = {column: rows[name] for column, name in _found(columns, names).items()}
        if not any(map(_is_column, given.values())):
            given = {column: [value] for column, value in given.items()}
    else:
        raise TypeError(
            f"rows must be a dict, a list of dicts or a table, got {type(rows).__name__}."
        )
    text = {}
    for column, values in given.items():
        if not _is_column(values):
            raise ValueError(f"Column {column!r} is a single value, and others are lists.")
        text[column] = list(map(_spelled, _items(column, values)))
    if len({len(values) for values in text.values()}) > 1:
        raise ValueError(f"The columns differ in length: { {k: len(v) for k, v in text.items()} }.")
    return text


def tidy_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _found(columns: Sequence[str], names: Any) -> dict[str, Any]:
    """Each column's name among `names`, in any letter case."""
    by_folded = collections.defaultdict(list)
    for name in names:
        by_folded[tidy_name(str(name)).casefold()].append(name)
    for column in columns:
        if len(spellings := by_folded[column.casefold()]) > 1:
            raise ValueError(f"The rows have the column {column!r} twice: {spellings}. Keep one.")
        if not spellings:
            raise ValueError(
                f"The rows have no column {column!r}. {suggest(column, list(map(str, names)))} "
                "Give None for a missing value."
            )
    return {column: by_folded[column.casefold()][0] for column in columns}


def _is_column(value: object) -> bool:
    is_list = isinstance(value, list | tuple) or hasattr(value, "__array__")
    return is_list and getattr(value, "ndim", 1) > 0


def _items(column: str, values: Any) -> Sequence[Any]:
    """Plain values. Dates, decimals and float32 come as DuckDB's text, which is all its own."""
    if isinstance(values, list | tuple) and all(isinstance(value, _PLAIN) for value in values):
        return values
    try:
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = (
                values.to_arrow()
                if hasattr(values, "to_arrow")
                else pa.array(values, from_pandas=True)
            )
    except pa.ArrowException as error:
        raise TypeError(f"Column {column!r} mixes kinds of values: {error}.") from None
    kind = values.type
    if pa.types.is_nested(kind):
        raise TypeError(f"Column {column!r} holds {kind}, and a cell must be a single value.")
    if not any(is_plain(kind) for is_plain in _PLAIN_IN_ARROW):
        with _database().cursor() as cursor:
            text = cursor.from_arrow(pa.table({"x": values})).select("x::VARCHAR")
            values = text.to_arrow_table()[0]
    return values.to_pylist()


def _spelled(value: object) -> str | None:
    text = unicodedata.normalize("NFC", str("" if value is None else value).strip(PADDING))
    if (lower := text.lower()) in MISSING:
        return None
    if lower in ("true", "false"):
        return lower
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def connect() -> Any:
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET enable_progress_bar = false; SET GLOBAL TimeZone = 'UTC'")
    return connection


_database = functools.cache(connect)
