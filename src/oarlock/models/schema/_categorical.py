"""Categorical features that are inferred from the data: a vocabulary, or else hash buckets."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pydantic
from numpy.typing import NDArray

from oarlock._base.bags import Bags, owners
from oarlock.columns.arrow import fingerprints
from oarlock.data.cells import TEXT, Cells, Chunk, Floats, Integers, Mask, TimePart
from oarlock.data.lists import as_set, items_of, newest, unescaped
from oarlock.data.spelling import canonical_value
from oarlock.models.schema._index import TextIndex
from oarlock.models.schema._padding import FeatureIds, pad

#: The id of every value that has no row of its own, because it is new or was rare in training.
UNKNOWN_ID = 0
#: Matches the numbers whose text changes on the way through a float, such as 007 and 1.50.
_CHANGED_BY_FLOAT = r"^(\+|-?0\d|-?\d{16})|\d[eE]|\.\d*0$"


class ValueCounts(NamedTuple):
    """Some values, which may repeat, and how often each occurs."""

    values: pa.Array
    counts: Floats | Integers


@dataclass(frozen=True)
class CategoricalFeature:
    """Gives the id i to `values[i - 1]`, and `UNKNOWN_ID` to any other value.

    Attributes:
        column: The column that it reads.
        values: The vocabulary, in which None is the missing value.
        part: If the column holds times, the part of them that is the value.
        max_items: If it is above 0, cells are lists, and each of this many items gets an id.
        buckets: If it is above 0, there is no vocabulary, and values are hashed to this many ids.
        of_sets: Whether a value is a whole list, in which the order of the items means nothing.
        as_written: Whether lists are read as format version 2 did: their items are not respelled
            or sorted, and a long list keeps its first items.
        aliases: Maps other spellings of values to those in `values`.
        serials: The number that crosses know each value by, once a retrain has changed the ids.
            While it is empty, that number is the id.
    """

    column: str
    values: list[str | None]
    part: TimePart | None = None
    max_items: Annotated[int, pydantic.Field(alias="slots")] = 0
    buckets: int = 0
    of_sets: bool = False
    as_written: bool = False
    aliases: dict[str, str] = field(default_factory=dict)
    serials: list[int] = field(default_factory=list)
    kind: Literal["category"] = "category"

    @property
    def columns(self) -> list[str]:
        return [self.column]

    @property
    def num_ids(self) -> int:
        return 1 + len(self.values) + self.buckets

    @property
    def summary(self) -> str:
        """A phrase for the user, such as "31 days"."""
        if self.buckets:
            return f"too many values, so hashed into {self.buckets:,} rows"
        noun = "item" if self.max_items else "value"
        return f"{len(self.values):,} {self.part or noun}s"

    def encode(self, chunk: Chunk) -> FeatureIds:
        cells = chunk[self.column]
        if not self.max_items:
            keys = self.keys(cells)
            return FeatureIds(self.ids_of(keys).take(keys.codes))
        items, lengths = items_of(cells, self.as_written)
        bags = Bags(self.ids_of(items)[items.codes], lengths)
        if not self.as_written:
            bags = newest(bags, self.max_items)
            # Sorting makes the vectors of a set add up to the same bits, in whatever order it came.
            bags = Bags(bags.values[np.lexsort((bags.values, owners(bags.lengths)))], bags.lengths)
        ids, weights = pad(bags, self.max_items)
        assert weights is not None
        return FeatureIds(ids[cells.codes], weights[cells.codes])

    def keys(self, cells: Cells) -> Cells:
        """Returns what a single-valued feature looks up for its column's cells."""
        if self.part:
            return cells.time_part(self.part)
        if self.of_sets:
            return as_set(cells)
        return unescaped(cells) if self.as_written else cells

    def ids_of(self, keys: Cells) -> NDArray[np.int32]:
        """Returns the id of each of `keys.values`."""
        if self.buckets:
            return (1 + fingerprints(keys.array.fill_null("")) % self.buckets).astype(np.int32)
        if isinstance(keys.values, list) or not self.values:
            ids = map(self._ids.get, keys.to_list(), itertools.repeat(UNKNOWN_ID))
            return np.fromiter(ids, np.int32, len(keys.values))
        return self._id_by_index_position.take(self._index.find(keys.array) + 1)

    def count_values(self, cells: Cells, row_counts: Floats | None = None) -> ValueCounts:
        """Returns the feature's values in these cells, with the sum of their rows' counts.

        Without `row_counts`, each row counts once.
        """
        if not self.max_items:
            keys = self.keys(cells)
            return ValueCounts(keys.array, np.bincount(keys.codes, row_counts, len(keys.values)))
        items, lengths = items_of(cells, self.as_written)
        list_counts = np.bincount(cells.codes, row_counts, len(cells.values))
        item_counts = np.bincount(items.codes, np.repeat(list_counts, lengths), len(items.values))
        return ValueCounts(items.array, item_counts)

    def stable_ids(self, ids: Integers) -> Integers:
        """Returns the numbers that crosses know these ids' values by."""
        return self._serial_by_id[ids] if self.serials else ids

    def were_read_as_numbers(self, cells: Cells, is_new: Mask) -> Mask:
        """Returns which new values are what a known id becomes as a number, as 00051 does 51."""
        is_changed = is_new & ~np.isnan(cells.numbers)
        if not is_changed.any() or not self._values_as_numbers:
            return np.zeros_like(is_new)
        text = cells.array.filter(is_changed).to_pylist()
        is_changed[is_changed] = [value in self._values_as_numbers for value in text]
        return is_changed

    @functools.cached_property
    def _all_aliases(self) -> dict[str, str]:
        """The stored aliases, and for a boolean column its other spelling."""
        # A boolean column has three values at most, so the first four tell whether this is one.
        known = {value for value in self.values[:4] if value is not None}
        if known and known <= {"true", "false"}:
            return self.aliases | {"1" if word == "true" else "0": word for word in known}
        if known and known <= {"0", "1"}:
            return self.aliases | {"true" if digit == "1" else "false": digit for digit in known}
        return self.aliases

    @functools.cached_property
    def _ids(self) -> dict[str | None, int]:
        ids = {value: number for number, value in enumerate(self.values, 1)}
        return ids | {alias: ids[value] for alias, value in self._all_aliases.items()}

    @functools.cached_property
    def _index(self) -> TextIndex:
        return TextIndex(pa.array([*self.values, *self._all_aliases], TEXT))

    @functools.cached_property
    def _id_by_index_position(self) -> NDArray[np.int32]:
        """The id for what the index does not find, and then for each of its entries."""
        alias_ids = np.array([self._ids[alias] for alias in self._all_aliases], np.int32)
        return np.append(np.arange(1 + len(self.values), dtype=np.int32), alias_ids)

    @functools.cached_property
    def _serial_by_id(self) -> NDArray[np.int64]:
        return np.array([UNKNOWN_ID, *self.serials], np.int64)

    @functools.cached_property
    def _values_as_numbers(self) -> set[str | None]:
        """What the values that a float would change are changed to."""
        known = Cells.from_arrow(pa.array(self.values, TEXT))
        is_fragile = known.matches(_CHANGED_BY_FLOAT) & ~np.isnan(known.numbers)
        return set(map(canonical_value, known.numbers[is_fragile].tolist()))
