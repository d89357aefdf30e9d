"""Rows given as Python values, spelled as a file's would be without the cost of a query."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from oarlock._base.checks import suggest
from oarlock.data._cells import TEXT, Cells, Chunk
from oarlock.data._spelling import (
    as_cells,
    canonical,
    canonical_value,
    is_readable,
    tidy_name,
    tidy_value,
)

_PLAIN = str | int | float | np.integer | np.bool_ | None
_CONTAINERS = list, tuple, set, frozenset, np.ndarray


def as_chunk(rows: Any, columns: Sequence[str], lists: Sequence[str] = ()) -> Chunk:
    """The named columns of a row, a list of rows, a dict of columns, or a table.

    A dict in which every value is a list holds columns, whatever the model. One that has a single
    value is a row, and may have a list of items in those columns that `lists` names.
    """
    if isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        names: Any = dict.fromkeys([name for row in rows for name in row] if rows else columns)
        given = {c: [row.get(name) for row in rows] for c, name in _found(columns, names).items()}
    elif isinstance(rows, Mapping) or hasattr(rows, "columns"):
        names = getattr(rows, "column_names", getattr(rows, "columns", rows))
        given = {column: rows[name] for column, name in _found(columns, names).items()}
        has_single_value = isinstance(rows, Mapping) and not all(map(_is_column, rows.values()))
        if has_single_value and all(_is_cell(v, c in lists) for c, v in given.items()):
            given = {column: [value] for column, value in given.items()}
    else:
        raise TypeError(
            f"rows must be a dict, a list of dicts or a table, got {type(rows).__name__}."
        )
    text = {}
    for column, values in given.items():
        if not _is_column(values):
            raise ValueError(
                f"Column {column!r} is a single value, and others are lists. Give one value for "
                "each row, or a list of dicts."
            )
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


def as_array(column: str, values: Any) -> Any:
    """Arrow's form of a column of pandas, Polars, NumPy or Python."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        # Such as numbers with a word among them, or integers of over 64 bits.
        if all(isinstance(value, _PLAIN) for value in values):
            return pa.array(map(tidy_value, values), pa.string())
        raise TypeError(f"Column {column!r} mixes kinds of values: {error}.") from None


def readable_array(column: str, values: Any) -> Any:
    """As `as_array`, but Python's objects become text if Arrow would change or refuse some.

    Arrow gives a column one type, so it would turn a time beside a date into a date.
    """
    if isinstance(values, np.ndarray) and values.ndim == 2:
        values = values.tolist()
    if not isinstance(values, list | tuple) and getattr(values, "dtype", None) != np.dtype(object):
        return as_array(column, values)
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 and not issubclass(kinds.pop(), _CONTAINERS):
        return as_array(column, values)
    return pa.array(_spelled(column, list(values)), TEXT)


def _spelled(column: str, values: list[Any]) -> list[str | None]:
    """The text of each of Python's objects. Those of one type are spelled together."""
    places = collections.defaultdict(list)
    for place, value in enumerate(values):
        places[type(value)].append(place)
    text: list[str | None] = [None] * len(values)
    for kind, own in places.items():
        alike = [values[place] for place in own]
        if issubclass(kind, _PLAIN):
            spelled = list(map(tidy_value, alike))
        elif issubclass(kind, _CONTAINERS):
            spelled = _spelled_lists(column, alike)
        else:
            spelled = _text_of(column, as_array(column, alike)).by_row().to_pylist()
        for place, value in zip(own, spelled, strict=True):
            text[place] = value
    return text


def _spelled_lists(column: str, lists: list[Any]) -> list[str | None]:
    items = [item for own in lists for item in own]
    if any(isinstance(item, _CONTAINERS) for item in items):
        raise TypeError(f"Column {column!r} holds lists of lists, and a cell is a value or a list.")
    spelled = iter(_spelled(column, items))
    return [tidy_value(list(itertools.islice(spelled, len(own)))) for own in lists]


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, _PLAIN) for item in items)


def _text_of(column: str, array: Any) -> Cells:
    if not is_readable(array.type):
        raise TypeError(f"Column {column!r} holds {array.type}, and a cell is a value or a list.")
    return as_cells(array)


def _cells(column: str, values: Any) -> Cells:
    if isinstance(values, list | tuple) and all(map(_is_plain, values)):
        return Cells.listed(list(map(canonical_value, values)))
    cells = _text_of(column, readable_array(column, values))
    return Cells(canonical(cells.values), cells.codes)
