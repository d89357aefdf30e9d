"""Reads rows that are given as Python values or as a data frame.

They get the same canonical text as the rows of a file. A few plain values go through neither Arrow
nor DuckDB, so that predicting a single row is quick.
"""

import collections
import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from oarlock._base.checks import suggest
from oarlock.data.broadcasting import broadcast, is_column, shared_columns
from oarlock.data.cells import TEXT, ArrowColumn, Cells, Chunk
from oarlock.data.notations import STANDARD, Notation, Notations
from oarlock.data.plain_values import plain_cells
from oarlock.data.spelling import as_cells, folded_name, is_readable, tidy_value

#: A table of pandas, Polars or Arrow, a dict of columns or a list of dicts. These have no common
#: type, and are told apart by their attributes.
TableLike: TypeAlias = Any
#: A column of one of those, a NumPy array or a list.
ColumnLike: TypeAlias = Any

_PLAIN_TYPES = str | int | float | np.integer | np.bool_ | None
_CONTAINER_TYPES = list, tuple, set, frozenset, np.ndarray


def as_chunk(
    rows: TableLike,
    columns: Sequence[str],
    list_columns: Sequence[str] = (),
    notations: Notations | None = None,
) -> Chunk:
    """Converts some columns of the rows to canonical text.

    Args:
        rows: One row as a dict, a list of such rows, a dict of columns, or a table. A dict in
            which every value is a list holds columns. In any other, a single value counts for
            every row. A column that is given as `Cells` must be canonical already.
        columns: The columns to read. Their letter case does not matter.
        list_columns: The columns in which a single row may have a list of items.
        notations: Those of the columns that do not have the standard one.

    Raises:
        TypeError: If the rows or their cells are of another kind.
        ValueError: If a column is absent, or if the columns differ in length.
    """
    selected = _select_columns(rows, columns)
    has_single_value = isinstance(rows, Mapping) and not all(map(is_column, rows.values()))
    shared = shared_columns(selected, list_columns) if has_single_value else set()
    chunk = {}
    for column, values in selected.items():
        notation = (notations or {}).get(column, STANDARD)
        chunk[column] = canonical_cells(column, [values] if column in shared else values, notation)
    return broadcast(chunk, {*shared, *list_columns} if isinstance(rows, Mapping) else ())


def is_stream(table: object) -> bool:
    """Returns whether rows come only through Arrow's C stream. A data frame has them at hand."""
    is_frame = isinstance(table, pa.Table | pa.RecordBatch) or any(
        base.__module__.partition(".")[0] in ("pandas", "polars") for base in type(table).__mro__
    )
    return hasattr(type(table), "__arrow_c_stream__") and not is_frame


def is_list_of_rows(table: object) -> bool:
    return isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table)


def has_columns(table: object) -> bool:
    """Returns whether `table[key]` gives a column for each of `column_keys(table)`."""
    return isinstance(table, Mapping) or hasattr(table, "columns")


def column_keys(table: TableLike) -> list[Hashable]:
    """Returns the names of the columns of an Arrow table, a data frame or a dict."""
    if hasattr(table, "column_names"):
        return list(table.column_names)
    return list(table.columns if hasattr(table, "columns") else table)


def as_array(column: str, values: ColumnLike) -> ArrowColumn:
    """Converts a column to Arrow, with the type that Arrow gives it."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        # Arrow refuses numbers with a word among them, and integers of over 64 bits.
        if all(isinstance(value, _PLAIN_TYPES) for value in values):
            return pa.array(map(tidy_value, values), pa.string())
        raise TypeError(f"Column {column!r} mixes kinds of values: {error}.") from None


def as_lossless_array(column: str, values: ColumnLike) -> ArrowColumn:
    """Converts a column to Arrow, as text if it holds lists or objects of several types.

    Arrow gives a column one type, so it would turn a time beside a date into a date.
    """
    if isinstance(values, np.ndarray) and values.ndim == 2:
        values = values.tolist()
    has_objects = getattr(values, "dtype", None) == np.dtype(object)
    if not isinstance(values, list | tuple) and not has_objects:
        return as_array(column, values)
    types = set(map(type, values)) - {type(None)}
    if len(types) == 1 and not issubclass(types.pop(), _CONTAINER_TYPES):
        return as_array(column, values)
    return pa.array(_spell_objects(column, list(values)), TEXT)


def _select_columns(rows: TableLike, columns: Sequence[str]) -> dict[str, ColumnLike]:
    if is_list_of_rows(rows):
        names = dict.fromkeys(itertools.chain.from_iterable(rows) if rows else columns)
        keys = match_names(columns, names)
        return {column: [row.get(key) for row in rows] for column, key in keys.items()}
    if not has_columns(rows):
        raise TypeError(
            f"rows must be a dict, a list of dicts or a table, got {type(rows).__name__}."
        )
    keys = match_names(columns, column_keys(rows))
    return {column: rows[key] for column, key in keys.items()}


def match_names(columns: Sequence[str], keys: Collection[Hashable]) -> dict[str, Hashable]:
    """Finds each column among `keys`, in any letter case."""
    keys_by_folded_name = collections.defaultdict(list)
    for key in keys:
        keys_by_folded_name[folded_name(str(key))].append(key)
    matched = {}
    for column in columns:
        spellings = keys_by_folded_name[column.casefold()]
        if len(spellings) > 1:
            raise ValueError(f"The rows have the column {column!r} twice: {spellings}. Keep one.")
        if not spellings:
            raise ValueError(
                f"The rows have no column {column!r}. {suggest(column, list(map(str, keys)))} "
                "Give None for a missing value."
            )
        matched[column] = spellings[0]
    return matched


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, _PLAIN_TYPES) for item in items)


def canonical_cells(column: str, values: ColumnLike, notation: Notation) -> Cells:
    """Converts one column to canonical text."""
    if isinstance(values, Cells):
        return values
    if isinstance(values, list | tuple):
        if notation == STANDARD and (cells := plain_cells(values)) is not None:
            return cells
        if all(map(_is_plain, values)):
            return Cells.from_list(list(map(notation.read_value, values)))
    cells = _checked_cells(column, as_lossless_array(column, values))
    return Cells(notation.read(cells.array), cells.codes)


def _checked_cells(column: str, array: ArrowColumn) -> Cells:
    if not is_readable(array.type):
        raise TypeError(f"Column {column!r} holds {array.type}, and a cell is a value or a list.")
    return as_cells(array)


def _spell_objects(column: str, values: Sequence[Any]) -> list[str | None]:
    """Returns the text of each object. Those of one type are converted together."""
    positions_by_type = collections.defaultdict(list)
    for position, value in enumerate(values):
        positions_by_type[type(value)].append(position)
    text: list[str | None] = [None] * len(values)
    for value_type, positions in positions_by_type.items():
        alike = [values[position] for position in positions]
        spelled: Iterable[str | None]
        if issubclass(value_type, str):
            spelled = alike
        elif issubclass(value_type, _PLAIN_TYPES):
            spelled = map(tidy_value, alike)
        elif issubclass(value_type, _CONTAINER_TYPES):
            spelled = _spell_lists(column, alike)
        else:
            spelled = _checked_cells(column, as_array(column, alike)).by_row().to_pylist()
        for position, value in zip(positions, spelled, strict=True):
            text[position] = value
    return text


def _spell_lists(column: str, lists: Sequence[Collection[object]]) -> list[str | None]:
    items = list(itertools.chain.from_iterable(lists))
    if any(isinstance(item, _CONTAINER_TYPES) for item in items):
        raise TypeError(f"Column {column!r} holds lists of lists, and a cell is a value or a list.")
    spelled = iter(_spell_objects(column, items))
    return [tidy_value(list(itertools.islice(spelled, len(cell)))) for cell in lists]
