"""The two ways to see a column as ids: by its values, and by the size of its numbers."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

#: Every view's first row stands for whatever training did not show it.
UNKNOWN = 0
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$"
_BUCKETS = 16


@dataclass(frozen=True)
class Category:
    """One row for each value that occurred twice or more. None is the missing value."""

    column: str
    values: list[str | None]
    kind: Literal["category"] = "category"

    @staticmethod
    def fit(column: str, text: pa.ChunkedArray) -> "Category":
        # Values seen once share the unknown row, which is how that row learns about new ones.
        counts = pc.value_counts(text)
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        return Category(column, repeated.sort().to_pylist())

    @property
    def rows(self) -> int:
        return 1 + len(self.values)

    @property
    def size(self) -> str:
        return f"{len(self.values):,} values"

    def encode(self, text: pa.ChunkedArray) -> NDArray[np.int32]:
        positions = pc.index_in(text, pa.array(self.values, text.type))
        return pc.add(positions, 1).fill_null(UNKNOWN).to_numpy().astype(np.int32)

    def encode_list(self, text: Sequence[str | None]) -> Any:
        return [self._ids.get(value, UNKNOWN) for value in text]

    def grown(self, text: pa.ChunkedArray) -> "Category":
        """With rows for new values after the old ones."""
        new = [value for value in Category.fit(self.column, text).values if value not in self._ids]
        return Category(self.column, self.values + new)

    @functools.cached_property
    def _ids(self) -> dict[str | None, int]:
        return {value: row for row, value in enumerate(self.values, 1)}


@dataclass(frozen=True)
class Number:
    """One row for each quantile bucket; a number on a boundary goes up."""

    column: str
    boundaries: list[float]
    #: Whether training had missing values, which then have the last row.
    has_missing: bool
    kind: Literal["number"] = "number"

    @staticmethod
    def fit(column: str, text: pa.ChunkedArray) -> "Number":
        numbers = parse_numbers(text)
        present = np.sort(numbers[~np.isnan(numbers)])
        if not len(present):
            raise ValueError(f"Column {column!r} is set to be a number, but it holds none.")
        quantiles = present[np.arange(_BUCKETS + 1) * (len(present) - 1) // _BUCKETS]
        # A value that fills a whole bucket, as 0 often does, is cut off from the next one too.
        heavy = quantiles[1:][quantiles[1:] == quantiles[:-1]]
        above = np.searchsorted(present, heavy, side="right")
        boundaries = np.union1d(quantiles[:-1], present[above[above < len(present)]])
        boundaries = boundaries[boundaries > present[0]]
        return Number(column, boundaries.tolist(), len(present) < len(numbers))

    @property
    def rows(self) -> int:
        return 2 + len(self.boundaries) + self.has_missing

    @property
    def size(self) -> str:
        return f"{len(self.boundaries) + 1} buckets"

    def encode(self, text: pa.ChunkedArray) -> NDArray[np.int32]:
        return self._buckets(parse_numbers(text))

    def encode_list(self, text: Sequence[str | None]) -> Any:
        is_number = re.compile(_NUMBER, re.ASCII).fullmatch
        return self._buckets(np.array([float(x) if x and is_number(x) else np.nan for x in text]))

    def grown(self, text: pa.ChunkedArray) -> "Number":
        """The boundaries stay, since each bucket's vector has learned its range."""
        has_missing = self.has_missing or bool(np.isnan(parse_numbers(text)).any())
        return dataclasses.replace(self, has_missing=has_missing)

    def _buckets(self, numbers: NDArray[np.float64]) -> NDArray[np.int32]:
        buckets = 1 + np.searchsorted(self.boundaries, numbers, side="right")
        missing = self.rows - 1 if self.has_missing else UNKNOWN
        return np.where(np.isfinite(numbers), buckets, missing).astype(np.int32)


def parse_numbers(text: Any) -> NDArray[np.float64]:
    """NaN where a value is missing or is no finite number."""
    numeric = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None)
    numbers = pc.cast(numeric, pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def matching(text: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return text.filter(pc.match_substring_regex(text, pattern))


def non_numbers(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """The values that are present but are no numbers."""
    return text.filter(np.isnan(parse_numbers(text))).drop_null()
