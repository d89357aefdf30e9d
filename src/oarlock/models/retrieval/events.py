"""Reads a log of who had what, and numbers its users and items."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base import notices
from oarlock._base.bags import Bags, owners
from oarlock._base.types import HostArray
from oarlock.data.cells import TEXT, Cells, Integers, text_buffers
from oarlock.data.in_memory import ColumnLike, canonical_cells
from oarlock.data.notations import STANDARD
from oarlock.data.scanning import read_chunks
from oarlock.data.sources import Data, ReadHints, Source, open_sources
from oarlock.models.schema import TextIndex

#: The number of a value that a vocabulary does not have.
UNKNOWN = -1
_INTEGER = r"^(0|-?[1-9]\d{0,17})$"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The distinct users or items, each numbered by its position.

    Attributes:
        text: Their canonical text.
        is_text: Whether the data has said that they are text, even if they look like numbers.
    """

    text: pa.Array
    is_text: bool = False

    @staticmethod
    def from_arrays(arrays: Mapping[str, HostArray], name: str) -> "Vocabulary":
        """The reverse of `arrays`."""
        offsets, data = arrays[f"{name}/offsets"], arrays[f"{name}/bytes"]
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        text = pa.Array.from_buffers(TEXT, len(offsets) - 1, buffers)
        text.validate(full=True)
        return Vocabulary(text, bool(arrays[f"{name}/is_text"]))

    def arrays(self, name: str) -> dict[str, HostArray]:
        """Returns its contents, for storing."""
        data, offsets = text_buffers(self.text)
        return {
            f"{name}/bytes": np.frombuffer(data, np.uint8),
            f"{name}/offsets": np.asarray(offsets, np.int64),
            f"{name}/is_text": np.array(self.is_text),
        }

    def __len__(self) -> int:
        return len(self.text)

    @functools.cached_property
    def values(self) -> HostArray:
        """The values as users get them: int64 if all are whole numbers, and otherwise strings."""
        cells = Cells(self.text, np.arange(len(self)))
        if self.is_text or not cells.matches(_INTEGER).all():
            return self.text.to_numpy(zero_copy_only=False)
        return self.text.cast(pa.int64()).to_numpy()

    def find(self, cells: Cells) -> NDArray[np.int32]:
        """Returns the number of each row's value, or `UNKNOWN`."""
        if not len(self) or not len(cells):
            return np.full(len(cells), UNKNOWN, np.int32)
        return self._index.find(cells.array)[cells.codes]

    def extended(self, cells: Cells) -> "Vocabulary":
        """Adds the values that are new, in the order in which the rows have them."""
        is_new = (self.find(cells) == UNKNOWN) & cells.filled_rows()
        codes, firsts = np.unique(cells.codes[is_new], return_index=True)
        added = cells.array.take(codes[np.argsort(firsts)]).unique().cast(TEXT)
        return Vocabulary(pa.concat_arrays([self.text, added]), self.is_text)

    @functools.cached_property
    def _index(self) -> TextIndex:
        return TextIndex(self.text)


NO_VALUES = Vocabulary(pa.array([], TEXT))


class Columns(NamedTuple):
    """The names of a log's columns. It has no time if its events have no order."""

    user: str
    item: str
    time: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in self if name is not None]


def read_columns(sources: Sequence[Source], names: Sequence[str]) -> list[Cells]:
    """Reads whole columns, without the rows that lack a value in any of them."""
    return complete_rows(names, read_all_rows(sources, names))


def read_all_rows(sources: Sequence[Source], names: Sequence[str]) -> list[Cells]:
    """Reads whole columns, which every source must have."""
    for source in sources:
        for name in names:
            source.find(name)
    chunks = list(read_chunks(sources, names, {}))
    return [_joined([chunk[name] for chunk in chunks]) for name in names]


def complete_rows(names: Sequence[str], columns: Sequence[Cells]) -> list[Cells]:
    """Leaves out the rows that lack a value in any column, and tells the user how many."""
    is_complete = np.ones(len(columns[0]), bool)
    for name, cells in zip(names, columns, strict=True):
        is_present = cells.filled_rows()
        if not is_present.all():
            notices.inform(f"Skipped {np.count_nonzero(~is_present):,} rows that have no {name!r}.")
        is_complete &= is_present
    if not is_complete.any():
        raise ValueError(f"No row has a value for each of {', '.join(map(repr, names))}.")
    return [cells[is_complete].compacted() for cells in columns]


def read_files(data: Data, names: Sequence[str]) -> list[Cells]:
    """Opens `data` for `read_columns`."""
    with open_sources(data, ReadHints(names)) as sources:
        return read_columns(sources, names)


def as_cells(name: str, values: ColumnLike) -> Cells:
    """Reads a list or an array of raw ids. A single id stands for a list of one."""
    if np.isscalar(values):
        values = [values]
    elif isinstance(values, set | frozenset | range):
        values = list(values)
    return canonical_cells(name, values, STANDARD)


def times_of(name: str, cells: Cells) -> NDArray[np.float64]:
    """Returns a number for each row that rises with its time."""
    times = cells.seconds if np.isnan(cells.numbers).any() else cells.numbers
    if np.isnan(times).any():
        raise ValueError(
            f"The time {name!r} has {cells.example(np.isnan(times))[:40]!r}. Write all times as "
            "numbers, or as in 2024-05-31 or 2024-05-31T18:30:00."
        )
    return times[cells.codes]


def by_user(users: Integers, items: Integers, count: int) -> Bags:
    """Gathers the items of each of `count` users, in the order in which they are given."""
    return Bags(items[np.argsort(users, kind="stable")], np.bincount(users, minlength=count))


def distinct(bags: Bags) -> Bags:
    """Returns each bag's values once, in rising order."""
    width = int(bags.values.max(initial=0)) + 1
    users, items = np.divmod(np.unique(owners(bags.lengths) * width + bags.values), width)
    return Bags(items, np.bincount(users, minlength=len(bags.lengths)))


def _joined(parts: Sequence[Cells]) -> Cells:
    values = Cells.from_arrow(pa.chunked_array([part.array for part in parts], TEXT))
    firsts = np.cumsum([0, *(len(part.values) for part in parts)])
    return values[np.concatenate([x.codes + n for x, n in zip(parts, firsts, strict=False)])]
