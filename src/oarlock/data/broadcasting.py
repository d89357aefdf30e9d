"""Lets a single value stand for every row in a dict of columns, as one user does for many items."""

from collections.abc import Collection, Mapping, Sized
from typing import TypeGuard

import numpy as np
import pyarrow as pa

from oarlock.data.cells import SEPARATOR, Cells, Chunk


def is_column(value: object) -> TypeGuard[Collection[object]]:
    """Returns whether this is a list or an array, and not a single value."""
    is_array = isinstance(value, list | tuple | Cells) or hasattr(value, "__array__")
    return is_array and getattr(value, "ndim", 1) > 0


def shared_columns(columns: Mapping[str, object], list_columns: Collection[str]) -> set[str]:
    """Finds the columns that are given as one cell, in a dict that has a single value.

    Those are the single values, and the flat lists in `list_columns`, such as a user's history.
    A flat list that has text such as "a|b" is a cell for each row.

    Raises:
        ValueError: If a flat list could be either.
    """
    shared = set()
    flat = {}
    lengths = set()
    for name, value in columns.items():
        if not is_column(value):
            shared.add(name)
        elif name in list_columns and _is_flat(value):
            flat[name] = value
        else:
            lengths.add(len(value))
    for name, items in flat.items():
        if lengths and any(isinstance(item, str) and SEPARATOR in item for item in items):
            continue
        if len(items) not in lengths:
            shared.add(name)
        elif len(items) > 1:
            raise ValueError(
                f"Column {name!r} has as many items as there are rows, so they may be one list or "
                "an item for each row. Write [[a, b]] for one list, or [[a], [b]] for one each."
            )
    return shared


def count_broadcast_rows(columns: Mapping[str, Sized], may_repeat: Collection[str]) -> int:
    """Returns the columns' common length. Those in `may_repeat` can have one row instead.

    Raises:
        ValueError: If there is none.
    """
    lengths = {
        name: len(values)
        for name, values in columns.items()
        if len(values) != 1 or name not in may_repeat
    }
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns differ in length: {lengths}.")
    return next(iter(lengths.values()), 1)


def broadcast(chunk: Chunk, may_repeat: Collection[str]) -> Chunk:
    """Repeats the one row of the columns in `may_repeat`. Its value is still encoded only once."""
    rows = count_broadcast_rows(chunk, may_repeat)
    return {
        name: cells if len(cells) == rows else cells[np.zeros(rows, np.intp)]
        for name, cells in chunk.items()
    }


def _is_flat(values: Collection[object]) -> bool:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return not pa.types.is_nested(values.type)
    return not any(map(is_column, values))
