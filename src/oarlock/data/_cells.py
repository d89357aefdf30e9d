"""A column as text. Its distinct values are kept apart, so that each is worked on once."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.data import _times

TEXT = pa.large_string()
#: Between the items of a cell that has several.
SEPARATOR = "|"
#: Stands for that character within an item. Unicode keeps this code point out of all text.
INNER_SEPARATOR = "\uffff"
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$"
_IS_NUMBER = re.compile(NUMBER, re.ASCII).fullmatch

Part: TypeAlias = Literal["day", "weekday", "hour"]
_A = TypeVar("_A")
_B = TypeVar("_B")


@dataclass(frozen=True, eq=False)
class Cells:
    """Row i holds `values[codes[i]]`, which is None if it is missing. Values may repeat."""

    #: An Arrow array; or a list, which spares a few rows Arrow's cost for each call.
    values: Any
    codes: NDArray[Any]

    @staticmethod
    def of(array: Any) -> "Cells":
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        encoded = pc.dictionary_encode(array, null_encoding="encode")
        return Cells(encoded.dictionary, encoded.indices.to_numpy())

    @staticmethod
    def listed(values: Sequence[str | None]) -> "Cells":
        return Cells(values, np.arange(len(values)))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Cells":
        return Cells(self.values, self.codes[rows])

    @functools.cached_property
    def array(self) -> pa.Array:
        return self.values if isinstance(self.values, pa.Array) else pa.array(self.values, TEXT)

    def to_list(self) -> list[str | None]:
        return self.values.to_pylist() if isinstance(self.values, pa.Array) else self.values

    def by_row(self) -> pa.Array:
        return self.array.take(self.codes)

    @functools.cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.codes, minlength=len(self.values))

    @functools.cached_property
    def is_present(self) -> NDArray[np.bool_]:
        """Like the properties below, one for each of `values`."""
        return pc.is_valid(self.array).to_numpy(zero_copy_only=False)

    @functools.cached_property
    def numbers(self) -> NDArray[np.float64]:
        """NaN where a value is missing or is no finite number."""
        if isinstance(self.values, pa.Array):
            numeric = pc.if_else(pc.match_substring_regex(self.values, NUMBER), self.values, None)
            numbers = pc.cast(numeric, pa.float64()).to_numpy(zero_copy_only=False)
        else:
            numbers = np.array([float(x) if x and _IS_NUMBER(x) else np.nan for x in self.values])
        return np.where(np.isfinite(numbers), numbers, np.nan)

    @functools.cached_property
    def quantities(self) -> NDArray[np.float64]:
        """The `numbers`, with 1 for true and 0 for false."""
        numbers = self.numbers
        if np.isnan(numbers).any():
            numbers = np.select([self.matches("^true$"), self.matches("^false$")], [1, 0], numbers)
        return numbers

    @functools.cached_property
    def seconds(self) -> NDArray[np.float64]:
        """Since 1970, of an ISO date or time or of a number that is one; otherwise NaN."""
        seconds, is_word = _times.from_numbers(self.numbers), np.isnan(self.numbers)
        if is_word.any():
            words = itertools.compress(self.to_list(), is_word)
            seconds[is_word] = np.fromiter(map(_times.from_iso, words), np.float64)
        return seconds

    def matches(self, pattern: str) -> NDArray[np.bool_]:
        found = pc.match_substring_regex(self.array, pattern).fill_null(False)
        return found.to_numpy(zero_copy_only=False)

    def count(self, is_chosen: NDArray[np.bool_]) -> int:
        """How many rows have one of the chosen values."""
        return int(self.counts[is_chosen].sum())

    def first(self, is_chosen: NDArray[np.bool_]) -> tuple[int, str]:
        """The first row that has one, and its value."""
        row = int(is_chosen[self.codes].argmax())
        return row, self.array[self.codes[row]].as_py()

    def part(self, part: Part | None) -> "Cells":
        """That part of each time."""
        if part is None:
            return self
        hours = self.seconds // 3600
        days = hours // 24
        whole = {"day": days, "weekday": (days + 3) % 7, "hour": hours % 24}[part]
        distinct, codes = np.unique(whole, return_inverse=True)
        text = [None if math.isnan(x) else str(int(x)) for x in distinct.tolist()]
        return Cells(text, codes[self.codes])

    @functools.cached_property
    def items(self) -> tuple["Cells", NDArray[np.int64]]:
        """The items of each of `values` in turn, and how many each has."""
        lists = pc.split_pattern(self.array, SEPARATOR)
        items = pc.utf8_trim_whitespace(lists.flatten())
        is_kept = pc.not_equal(items, "")
        owners = pc.list_parent_indices(lists).filter(is_kept).to_numpy()
        return Cells.of(items.filter(is_kept)), np.bincount(owners, minlength=len(self.values))


#: Some rows of a table, by column.
Chunk: TypeAlias = Mapping[str, Cells]


def rows_in(chunk: Chunk) -> int:
    return len(next(iter(chunk.values())))


def raw(text: pa.Array) -> tuple[bytes, NDArray[np.int64]]:
    """The bytes of all values of a `TEXT` array, and where each starts and the last ends."""
    _, offsets, data = text.buffers()
    own = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    return data[own[0] : own[-1]].to_pybytes(), own - own[0]


def in_parallel(function: Callable[[_A], _B], columns: Iterable[_A]) -> list[_B]:
    """Arrow and NumPy let go of the interpreter, so columns can be worked on side by side."""
    with ThreadPoolExecutor(min(pa.cpu_count(), 8)) as pool:
        return list(pool.map(function, columns))
