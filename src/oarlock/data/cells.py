"""A column as dictionary-encoded text, which is the form in which a ready model reads all data.

Parsing, hashing and looking up are done once for each distinct value, and then spread to the rows.
"""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.data import times

TEXT = pa.large_string()
#: Separates the items of a cell that holds a list.
SEPARATOR = "|"
#: Stands for the separator within an item. Unicode keeps this code point out of all text.
INNER_SEPARATOR = "\uffff"
NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$"
_is_number = re.compile(NUMBER_PATTERN, re.ASCII).fullmatch
_has_only_digits = re.compile(r"[-.0-9]*").fullmatch

ArrowColumn: TypeAlias = pa.Array | pa.ChunkedArray
Mask: TypeAlias = NDArray[np.bool_]
Integers: TypeAlias = NDArray[np.integer]
Floats: TypeAlias = NDArray[np.floating]
TimePart: TypeAlias = Literal["day", "weekday", "hour"]


@dataclass(frozen=True, eq=False)
class Cells:
    """Some rows of one column. Row i holds `values[codes[i]]`.

    The properties that return arrays have one entry for each of `values`, and not for each row.
    Index them with `codes` to get the rows.

    Attributes:
        values: The text of each value, or None for a missing one. Values may repeat. They are an
            Arrow array, or a list where there are too few to be worth Arrow's cost per call.
        codes: For each row, its position in `values`.
    """

    values: pa.Array | Sequence[str | None]
    codes: Integers

    @staticmethod
    def from_arrow(column: ArrowColumn) -> "Cells":
        """Dictionary-encodes a column."""
        # The pieces of a chunked column come to share one dictionary, so only codes are copied.
        encoded = contiguous(pc.dictionary_encode(column, null_encoding="encode"))
        return Cells(encoded.dictionary, encoded.indices.to_numpy())

    @staticmethod
    def from_list(values: Sequence[str | None]) -> "Cells":
        """Makes one row for each value, without looking for repeats."""
        return Cells(values, np.arange(len(values)))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Mask | Integers) -> "Cells":
        return Cells(self.values, self.codes[rows])

    def compacted(self) -> "Cells":
        """Keeps only the values that some row has, in the order of their first rows."""
        used = pa.array(self.codes).dictionary_encode()
        return Cells(self.array.take(used.dictionary), used.indices.to_numpy())

    @functools.cached_property
    def array(self) -> pa.Array:
        """The values as an Arrow array."""
        return self.values if isinstance(self.values, pa.Array) else pa.array(self.values, TEXT)

    def to_list(self) -> Sequence[str | None]:
        """Returns the values as Python strings."""
        return self.values.to_pylist() if isinstance(self.values, pa.Array) else self.values

    def by_row(self) -> pa.Array:
        """Returns the text of each row."""
        return self.array.take(self.codes)

    @functools.cached_property
    def counts(self) -> NDArray[np.int64]:
        """How many rows have each value."""
        return np.bincount(self.codes, minlength=len(self.values))

    @functools.cached_property
    def is_present(self) -> Mask:
        """Whether each value is anything but the missing one."""
        return pc.is_valid(self.array).to_numpy(zero_copy_only=False)

    @functools.cached_property
    def numbers(self) -> NDArray[np.float64]:
        """Each value as a number, or NaN if it is missing or is not a finite number."""
        if isinstance(self.values, pa.Array):
            is_number = pc.match_substring_regex(self.values, NUMBER_PATTERN)
            numeric_text = pc.if_else(is_number, self.values, None)
            numbers = pc.cast(numeric_text, pa.float64()).to_numpy(zero_copy_only=False)
        else:
            numbers = _parse_numbers(self.values)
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
        """Each value as seconds since 1970, or NaN if it is neither an ISO nor a numeric time."""
        seconds = times.from_numbers(self.numbers)
        is_word = np.isnan(self.numbers)
        if is_word.any() and isinstance(self.values, pa.Array):
            is_word = self.matches(times.STARTS_WITH_DATE)
        if is_word.any():
            words = itertools.compress(self.to_list(), is_word)
            seconds[is_word] = np.fromiter(map(times.from_iso, words), np.float64)
        return seconds

    def matches(self, pattern: str) -> Mask:
        """Returns whether a regular expression is found in each value."""
        is_found = pc.match_substring_regex(self.array, pattern).fill_null(False)
        return is_found.to_numpy(zero_copy_only=False)

    def filled_rows(self) -> Mask:
        """Returns whether each row has a value."""
        return self.is_present[self.codes]

    def count(self, is_chosen: Mask) -> int:
        """Returns how many rows have one of the chosen values."""
        return int(self.counts[is_chosen].sum())

    def example(self, is_chosen: Mask) -> str:
        """Returns the value of the first row that has one of the chosen values."""
        row = int(is_chosen[self.codes].argmax())
        return self.array[self.codes[row]].as_py()

    def time_part(self, part: TimePart) -> "Cells":
        """Returns the day since 1970, the weekday from Monday or the hour of each time, in UTC."""
        hours = self.seconds // 3600
        days = hours // 24
        # The first day of 1970 was a Thursday.
        numbers = {"day": days, "weekday": (days + 3) % 7, "hour": hours % 24}[part]
        distinct, codes = np.unique(numbers, return_inverse=True)
        text = [None if math.isnan(number) else str(int(number)) for number in distinct.tolist()]
        return Cells(text, codes[self.codes])

    @functools.cached_property
    def items(self) -> "ListItems":
        """The values split at the separator, without blank items."""
        lists = pc.split_pattern(self.array, SEPARATOR)
        items = pc.utf8_trim_whitespace(lists.flatten())
        is_kept = pc.not_equal(items, "")
        list_of_item = pc.list_parent_indices(lists).filter(is_kept).to_numpy()
        lengths = np.bincount(list_of_item, minlength=len(self.values))
        return ListItems(Cells.from_arrow(items.filter(is_kept)), lengths)


class ListItems(NamedTuple):
    """The values of some `Cells`, read as lists."""

    #: A row for each item: those of the first value, then those of the second, and so on.
    items: Cells
    #: How many items each value has.
    lengths: NDArray[np.int64]


#: Some rows of a table, by column name.
Chunk: TypeAlias = Mapping[str, Cells]


def _parse_numbers(values: Sequence[str | None]) -> NDArray[np.float64]:
    # Of text with only these characters, `float` accepts just what the pattern does.
    present = list(filter(None, values))
    if len(present) == len(values) and _has_only_digits("".join(present)):
        with contextlib.suppress(ValueError):
            return np.fromiter(map(float, present), np.float64, len(values))
    return np.array([float(x) if x and _is_number(x) else np.nan for x in values])


def count_rows(chunk: Chunk) -> int:
    return len(next(iter(chunk.values())))


def select_rows(chunk: Chunk, rows: Mask | Integers) -> Chunk:
    count = np.count_nonzero(rows) if rows.dtype == bool else len(rows)
    # Most rows have most of the values, and then it does not pay to look for the others.
    if not chunk or count >= count_rows(chunk) / 2:
        return {name: cells[rows] for name, cells in chunk.items()}
    positions = np.flatnonzero(rows) if rows.dtype == bool else rows
    return {name: cells[positions].compacted() for name, cells in chunk.items()}


def evenly_spaced(rows: int, max_rows: int) -> NDArray[np.intp]:
    """Returns the positions of at most `max_rows` rows, from all over."""
    return np.arange(0, rows, max(1, math.ceil(rows / max_rows)))


def describe_share(count: int, total: int, example: str) -> str:
    """Returns the subject of a sentence about some of a column's values."""
    return f"{count:,} of {total:,} values, such as {example[:40]!r},"


def contiguous(column: ArrowColumn) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


class TextBuffers(NamedTuple):
    """The memory of a `TEXT` array."""

    #: The UTF-8 bytes of all values, one after the other.
    data: bytes
    #: Where each value starts, and then where the last one ends.
    offsets: NDArray[np.int64]


def text_buffers(text: pa.Array) -> TextBuffers:
    _, offset_buffer, data = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(text) + 1, 8 * text.offset)
    return TextBuffers(data[offsets[0] : offsets[-1]].to_pybytes(), offsets - offsets[0])
