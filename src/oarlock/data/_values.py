"""Rows given as Python values, spelled as a file's would be without the cost of a query."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from oarlock._checks import suggest
from oarlock.data._cells import Cells, Chunk
from oarlock.data._spelling import as_cells, is_readable, tidy, tidy_name, tidy_value

_PLAIN = str | int | float | np.integer | np.bool_ | None


def as_chunk(rows: Any, columns: Sequence[str], lists: Sequence[str] = ()) -> Chunk:
    """The named columns of a row, a list of rows, a dict of columns, or a table.

    A dict is one row if it has single values in all columns but those of `lists`.
    """
    if isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        names: Any = dict.fromkeys([name for row in rows for name in row] if rows else columns)
        given = {c: [row.get(name) for row in rows] for c, name in _found(columns, names).items()}
    elif isinstance(rows, Mapping) or hasattr(rows, "columns"):
        names = getattr(rows, "column_names", getattr(rows, "columns", rows))
        given = {column: rows[name] for column, name in _found(columns, names).items()}
        if isinstance(rows, Mapping) and all(_is_cell(v, c in lists) for c, v in given.items()):
            given = {column: [value] for column, value in given.items()}
    else:
        raise TypeError(
            f"rows must be a dict, a list of dicts or a table, got {type(rows).__name__}."
        )
    text = {}
    for column, values in given.items():
        if not _is_column(values):
            raise ValueError(f"Column {column!r} is a single value, and others are lists.")
        text[column] = _cells(column, values)
    if len({len(values) for values in text.values()}) > 1:
        raise ValueError(f"The columns differ in length: { {k: len(v) for k, v in text.items()} }.")
    return text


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


def _is_cell(value: Any, may_be_list: bool) -> bool:
    return not _is_column(value) or (may_be_list and not any(map(_is_column, value)))


def as_array(column: str, values: Any, joins_lists: bool = True) -> Any:
    """Arrow's form of a column of pandas, Polars, NumPy or Python."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        # Such as numbers with a word among them, or integers of over 64 bits.
        if all(_is_plain(v) if joins_lists else isinstance(v, _PLAIN) for v in values):
            return pa.array(map(tidy_value, values), pa.string())
        raise TypeError(f"Column {column!r} mixes kinds of values: {error}.") from None


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, _PLAIN) for item in items)


def _cells(column: str, values: Any) -> Cells:
    if isinstance(values, list | tuple) and all(map(_is_plain, values)):
        return Cells.listed(list(map(tidy_value, values)))
    array = as_array(column, values)
    if not is_readable(array.type):
        raise TypeError(f"Column {column!r} holds {array.type}, and a cell is a value or a list.")
    cells = as_cells(array)
    return Cells(tidy(cells.values), cells.codes)
