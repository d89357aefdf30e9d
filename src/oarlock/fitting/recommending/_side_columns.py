"""Turns the columns of joined files into a bag of ids for each user and each item."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock._base.bags import Bags
from oarlock.data.cells import SEPARATOR, TEXT, Cells, Integers
from oarlock.data.times import words_of
from oarlock.models.retrieval.events import NO_VALUES, UNKNOWN, Vocabulary, by_user
from oarlock.models.schema import SideTable

#: A column of numbers that has more values than this is cut into so many ranges.
_RANGES = 16
#: A value that fewer keys have says nothing beyond their ids.
_MIN_COUNT = 2


@dataclasses.dataclass(frozen=True)
class SideColumns:
    """A side table, and what a model has made of it.

    Attributes:
        table: Its rows.
        edges: By column of numbers, where its ranges meet.
        values: What each row of the model's table stands for, as "COLUMN=VALUE".
    """

    table: SideTable
    edges: dict[str, list[float]]
    values: list[str]

    @staticmethod
    def fit(table: SideTable, earlier: "SideColumns | None") -> "SideColumns":
        """Finds the values to learn. Those of an earlier model keep their rows and their ranges."""
        edges = _edges(table) if earlier is None else earlier.edges
        _, values = _cells(table, edges)
        known = NO_VALUES if earlier is None else earlier._vocabulary()
        common = values[(values.counts >= _MIN_COUNT)[values.codes]]
        fitted = SideColumns(table, edges, known.extended(common).text.to_pylist())
        if not fitted.values:
            raise ValueError(
                f"No two rows of {table.name} share a value, so it has nothing to learn from. "
                "Leave it out."
            )
        return fitted

    @property
    def keys(self) -> Cells:
        return Cells(pa.array(self.table.keys, TEXT), np.arange(len(self.table.keys)))

    def bags(self, keys: Vocabulary) -> Bags:
        """Returns the ids of the values of each user or item. One without a row has none."""
        rows, values = _cells(self.table, self.edges)
        owners, ids = keys.find(self.keys)[rows], self._vocabulary().find(values)
        is_known = (owners != UNKNOWN) & (ids != UNKNOWN)
        return by_user(owners[is_known], ids[is_known], len(keys))

    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(pa.array(self.values, TEXT))


def _column(values: Sequence[str | None]) -> Cells:
    return Cells.from_arrow(pa.array(values, TEXT))


def _edges(table: SideTable) -> dict[str, list[float]]:
    edges = {}
    for name, values in table.columns.items():
        cells = _column(values)
        is_number = ~np.isnan(cells.numbers)
        is_id = "id" in words_of(name)
        if not is_id and is_number.sum() > _RANGES and (is_number == cells.is_present).all():
            quantiles = np.nanquantile(cells.numbers[cells.codes], np.arange(1, _RANGES) / _RANGES)
            edges[name] = np.unique(quantiles).tolist()
    return edges


def _cells(table: SideTable, edges: dict[str, list[float]]) -> tuple[Integers, Cells]:
    """Returns every value of every cell as "COLUMN=VALUE", and the row of each."""
    rows, named = [], []
    for name, values in table.columns.items():
        cells = _column(values)
        text = cells.array
        if name in edges:
            ranges = np.searchsorted(edges[name], cells.numbers)
            text = pa.array(ranges, mask=np.isnan(cells.numbers)).cast(TEXT)
        lists = pc.split_pattern(text.take(cells.codes), SEPARATOR)
        rows.append(pc.list_parent_indices(lists).to_numpy())
        named.append(pc.utf8_replace_slice(lists.flatten(), 0, 0, f"{name}="))
    return np.concatenate(rows), Cells.from_arrow(pa.chunked_array(named, TEXT))
