"""Reads the weight of each row from a column."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oarlock.data.cells import Chunk, count_rows
from oarlock.data.column_store import ColumnStore


def round_sum(value: float) -> float:
    """Rounds to six significant digits.

    The last bits of a sum depend on how its rows lie in files, and a stored model must not.
    """
    return float(f"{value:.6g}")


@dataclass(frozen=True)
class RowWeights:
    """Says how a column's numbers become the weights of rows.

    Attributes:
        column: The column, or None if all rows weigh the same.
        unit: The number that is read as a weight of 1.
        count_per_copy: Set if the numbers are counts and the rows have been repeated to match. It
            is the largest count that one copy stands for. The copies share their row's weight.
    """

    column: str | None
    unit: float = 1.0
    count_per_copy: float | None = None

    @property
    def columns(self) -> list[str]:
        return [self.column] if self.column else []

    def read(self, chunk: Chunk) -> NDArray[np.float64]:
        """Returns the weight of each row."""
        if not self.column:
            return np.ones(count_rows(chunk))
        return self._numbers(chunk) / self.copies(chunk) / self.unit

    def copies(self, chunk: Chunk) -> NDArray[np.int64]:
        """Returns how many times each row is repeated."""
        if self.count_per_copy is None:
            return np.ones(count_rows(chunk), np.int64)
        copies = np.ceil(np.round(self._numbers(chunk) / self.count_per_copy, 6))
        return copies.astype(np.int64).clip(1)

    def with_mean_of_one(self, store: ColumnStore) -> "RowWeights":
        """Rescales to a mean of 1 over these rows, so that the user's unit changes no penalty."""
        if not self.column:
            return self
        total = sum(self.read(chunk).sum() for _, chunk in store.chunks(self.columns))
        return dataclasses.replace(self, unit=round_sum(self.unit * total / store.rows))

    def _numbers(self, chunk: Chunk) -> NDArray[np.float64]:
        assert self.column
        cells = chunk[self.column]
        return cells.numbers[cells.codes]
