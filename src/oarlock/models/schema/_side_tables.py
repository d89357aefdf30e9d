"""Tables of users, items and the like, which are joined to each row by the id that it has."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from oarlock.data.cells import TEXT, Cells, Chunk, Integers
from oarlock.data.notations import Notation
from oarlock.models.schema._index import TextIndex

#: Stands for the row of a key that a side table does not have.
NO_ROW = -1


@dataclass(frozen=True)
class SideTable:
    """A side file as a model stores it. Its text is in the `UNDECIDED` notation.

    Attributes:
        name: What to call it in messages.
        key: The column that it shares with the rows.
        keys: That column's value in each of its rows. They are distinct.
        columns: Its other columns, under the names that the model knows them by.
    """

    name: str
    key: str
    keys: list[str]
    columns: dict[str, list[str | None]]

    def updated(self, newer: "SideTable") -> "SideTable":
        """Adds the rows of a table that has at least the same columns. They replace older ones."""
        replaced = set(newer.keys)
        kept = [row for row, key in enumerate(self.keys) if key not in replaced]
        columns = {
            name: [values[row] for row in kept] + newer.columns[name]
            for name, values in self.columns.items()
        }
        return SideTable(
            newer.name, self.key, [self.keys[row] for row in kept] + newer.keys, columns
        )


class Join:
    """Looks up a side table's columns, for rows that have been read in some notations."""

    def __init__(self, table: SideTable, notations: Mapping[str, Notation]) -> None:
        def read(name: str, values: list[str | None]) -> pa.Array:
            return notations.get(name, Notation()).read(pa.array(values, TEXT))

        self.table = table
        self._keys = read(table.key, list(table.keys))
        # The last value is for `NO_ROW`.
        self._columns = {name: read(name, [*x, None]) for name, x in table.columns.items()}

    def rows_of(self, keys: Cells) -> Integers:
        """Returns the row of each of `keys.values`, or `NO_ROW`."""
        if isinstance(keys.values, list):
            return np.array([self._rows.get(key, NO_ROW) for key in keys.values], np.intp)
        return np.where(keys.is_present, self._index.find(keys.array), NO_ROW)

    def columns_for(self, chunk: Chunk) -> Chunk:
        """Returns the side table's cells for each row. Those without a match are missing."""
        keys = chunk[self.table.key]
        rows = pa.array(self.rows_of(keys) % (len(self._keys) + 1))
        columns = {name: values.take(rows) for name, values in self._columns.items()}
        if isinstance(keys.values, list):
            return {name: Cells(x.to_pylist(), keys.codes) for name, x in columns.items()}
        # Many keys share a value, which is then worked on only once.
        return {name: Cells.from_arrow(x)[keys.codes] for name, x in columns.items()}

    @functools.cached_property
    def _index(self) -> TextIndex:
        return TextIndex(self._keys)

    @functools.cached_property
    def _rows(self) -> dict[str | None, int]:
        return {key: row for row, key in enumerate(self._keys.to_pylist()) if key is not None}


def joined(chunk: Chunk, joins: list[Join]) -> Chunk:
    """Adds the columns of the side tables whose keys the rows have."""
    for join in joins:
        if join.table.key in chunk:
            chunk = {**chunk, **join.columns_for(chunk)}
    return chunk
