"""Ways to see a column as rows of a table.

A view gives one id for each row. One with `slots` gives a bag instead: that many ids with a weight
each, which is 0 for padding.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.bags import Bags, owners, places, positions, starts_of
from oarlock.columns.arrow import fingerprints
from oarlock.data._cells import TEXT, Cells, Chunk, Part
from oarlock.data._lists import as_set, as_text, items_of, newest
from oarlock.data._spelling import canonical_value
from oarlock.models.schema._index import Index

#: The first row of an inferred view stands for whatever training did not show it.
UNKNOWN = 0
MAX_SLOTS = 256


@dataclass(frozen=True)
class Category:
    """A row for each of `values`, where None is the missing one; or else hashed `buckets`."""

    column: str
    values: list[str | None]
    #: Of a time.
    part: Part | None = None
    #: Above 0, the values are the items of lists.
    slots: int = 0
    buckets: int = 0
    #: Whether the values are whole lists, in which the order of the items means nothing.
    of_sets: bool = False
    #: A model from before format version 3 takes lists as written, and keeps their first items.
    as_written: bool = False
    #: From other spellings of values to the ones in `values`.
    aliases: dict[str, str] = field(default_factory=dict)
    #: What crosses know each value by, once rows have moved. Until then that is its row.
    serials: list[int] = field(default_factory=list)
    kind: Literal["category"] = "category"

    @property
    def columns(self) -> list[str]:
        return [self.column]

    @property
    def rows(self) -> int:
        return 1 + len(self.values) + self.buckets

    @property
    def size(self) -> str:
        if self.buckets:
            return f"too many values, so hashed into {self.buckets:,} rows"
        return f"{len(self.values):,} {self.part or ('item' if self.slots else 'value')}s"

    def encode(self, chunk: Chunk) -> Any:
        cells = chunk[self.column]
        if not self.slots:
            own = self.looked_up(cells)
            return self.rows_of(own)[own.codes]
        items, lengths = items_of(cells, self.as_written)
        bags = Bags(self.rows_of(items)[items.codes], lengths)
        if not self.as_written:
            bags = newest(bags, self.slots)
            # In one order, a set's vectors add up to the same bits.
            bags = Bags(bags.values[np.lexsort((bags.values, owners(bags.lengths)))], bags.lengths)
        ids, weights = padded(bags, self.slots)
        return ids[cells.codes], weights[cells.codes]

    def looked_up(self, cells: Cells) -> Cells:
        """What a view without slots makes of its column's cells, before it finds their rows."""
        if self.part:
            return cells.part(self.part)
        if self.of_sets:
            return as_set(cells)
        return as_text(cells) if self.as_written else cells

    def counted(self, cells: Cells, row_counts: NDArray[Any]) -> tuple[pa.Array, NDArray[Any]]:
        """The view's values in these cells, and the sum of `row_counts` over the rows of each."""
        if not self.slots:
            own = self.looked_up(cells)
            return own.array, np.bincount(own.codes, row_counts, len(own.values))
        items, lengths = items_of(cells, self.as_written)
        of_lists = np.bincount(cells.codes, row_counts, len(cells.values))
        return items.array, np.bincount(
            items.codes, np.repeat(of_lists, lengths), len(items.values)
        )

    def rows_of(self, cells: Cells) -> NDArray[Any]:
        """The row for each of the cells' values."""
        if self.buckets:
            return (1 + fingerprints(cells.array.fill_null("")) % self.buckets).astype(np.int32)
        if isinstance(cells.values, list) or not self.values:
            return np.array([self._rows.get(v, UNKNOWN) for v in cells.to_list()], np.int32)
        return self._rows_by_place[self._index.find(cells.values) + 1]

    def in_crosses(self, rows: NDArray[Any]) -> NDArray[Any]:
        return self._serials[rows] if self.serials else rows

    def were_read_as_numbers(self, cells: Cells, is_new: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which of the new values are what a known id becomes as a number, as 00051 does 51."""
        is_changed = is_new & ~np.isnan(cells.numbers)
        if is_changed.any() and self._as_numbers:
            text = cells.array.filter(is_changed).to_pylist()
            is_changed[is_changed] = [value in self._as_numbers for value in text]
            return is_changed
        return np.zeros_like(is_new)

    @functools.cached_property
    def _other_spellings(self) -> dict[str, str]:
        known = {value for value in self.values[:4] if value is not None}
        if known and known <= {"true", "false"}:
            return self.aliases | {"1" if word == "true" else "0": word for word in known}
        if known and known <= {"0", "1"}:
            return self.aliases | {"true" if digit == "1" else "false": digit for digit in known}
        return self.aliases

    @functools.cached_property
    def _rows(self) -> dict[str | None, int]:
        rows = {value: row for row, value in enumerate(self.values, 1)}
        return rows | {alias: rows[value] for alias, value in self._other_spellings.items()}

    @functools.cached_property
    def _index(self) -> Index:
        return Index(pa.array([*self.values, *self._other_spellings], TEXT))

    @functools.cached_property
    def _rows_by_place(self) -> NDArray[np.int32]:
        """For what the index does not find, and then for each of its values."""
        aliased = np.array([self._rows[alias] for alias in self._other_spellings], np.int32)
        return np.append(np.arange(1 + len(self.values), dtype=np.int32), aliased)

    @functools.cached_property
    def _serials(self) -> NDArray[np.int64]:
        return np.array([UNKNOWN, *self.serials], np.int64)

    @functools.cached_property
    def _as_numbers(self) -> set[str | None]:
        known = Cells.of(pa.array(self.values, TEXT))
        # Other numbers come through a float unchanged.
        fragile = known.matches(r"^(\+|-?0\d|-?\d{16})|\d[eE]|\.\d*0$") & ~np.isnan(known.numbers)
        return set(map(canonical_value, known.numbers[fragile].tolist()))


@dataclass(frozen=True)
class Number:
    """In format version 1, a row for each quantile bucket. A number on a boundary goes up."""

    column: str
    boundaries: list[float]
    #: Whether training had missing values, which then have the last row.
    has_missing: bool
    kind: Literal["number"] = "number"
    slots = 0

    @property
    def columns(self) -> list[str]:
        return [self.column]

    @property
    def rows(self) -> int:
        return 2 + len(self.boundaries) + self.has_missing

    @property
    def size(self) -> str:
        return f"{len(self.boundaries) + 1} buckets"

    def encode(self, chunk: Chunk) -> Any:
        cells = chunk[self.column]
        buckets = 1 + np.searchsorted(self.boundaries, cells.numbers, side="right")
        missing = self.rows - 1 if self.has_missing else UNKNOWN
        return np.where(np.isnan(cells.numbers), missing, buckets)[cells.codes]


def padded(bags: Bags, slots: int, are_pooled: bool = True) -> tuple[Any, Any]:
    """The first `slots` ids of each bag, and weights that keep long bags from outweighing short."""
    lengths = np.minimum(bags.lengths, slots)
    kept, where = positions(starts_of(bags.lengths), lengths), (owners(lengths), places(lengths))
    ids = np.zeros((len(lengths), slots), np.int32)
    weights = np.zeros(ids.shape, np.float32)
    ids[where] = bags.values[kept]
    weights[where] = 1 if bags.weights is None else bags.weights[kept]
    if are_pooled:
        weights /= np.sqrt(np.maximum(lengths, 1, dtype=np.float32))[:, None]
    return ids, weights
