"""The weights of rows, and logs whose equal rows have been summed into one with a count.

A weight usually says how much a row matters, in any unit. A count says more: that the row happened
so many times, and is that much evidence. Such a log is spelled out again, so that everything from
the split to the number of steps treats it as it would the full log.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Chunk, rows_in
from oarlock.data._spool import Spool

#: A summed log grows to about this many rows, or to twice its own if that is more.
_MOST_COPIES = 500_000
_CHUNKS_EXAMINED = 16
#: In a full log, eight pairs of equal rows all differ in their labels once in 256 times or less.
_FEWEST_PAIRS, _MOST_REPEATED = 8, 0.02


@dataclass(frozen=True)
class Weights:
    """Reads each row's weight.

    Attributes:
        column: None if all rows weigh the same.
        unit: The weight that is read as 1.
        per_copy: If rows have been repeated, the count that each copy stands for at most.
    """

    column: str | None
    unit: float = 1.0
    per_copy: float | None = None

    @property
    def columns(self) -> list[str]:
        return [self.column] if self.column else []

    def of(self, chunk: Chunk) -> NDArray[np.float64]:
        return self._given(chunk) / self.copies(chunk) / self.unit

    def copies(self, chunk: Chunk) -> NDArray[np.int64]:
        if self.per_copy is None:
            return np.ones(rows_in(chunk), np.int64)
        return np.ceil(np.round(self._given(chunk) / self.per_copy, 6)).astype(np.int64).clip(1)

    def with_mean_of_one(self, spool: Spool) -> "Weights":
        """Scaled for these rows, so that the user's unit does not change the penalty."""
        if not self.column:
            return self
        total = sum(self.of(chunk).sum() for _, chunk in spool.chunks(self.columns))
        # Rounding hides the order of the sum, which depends on how the rows lie in files.
        return dataclasses.replace(self, unit=float(f"{self.unit * total / spool.rows:.6g}"))

    def _given(self, chunk: Chunk) -> NDArray[np.float64]:
        if not self.column:
            return np.ones(rows_in(chunk))
        return chunk[self.column].numbers[chunk[self.column].codes]


def is_summed(spool: Spool, label: str, columns: Sequence[str]) -> bool:
    """Whether rows that are alike in `columns` come once for each label, as after a GROUP BY.

    In a full log, such rows have the same label at least as often as any two rows do.
    """
    pairs = repeated = by_chance = 0.0
    for _, chunk in itertools.islice(spool.chunks([label, *columns]), _CHUNKS_EXAMINED):
        alike = _groups([chunk[name].codes for name in columns], rows_in(chunk))
        labels = chunk[label].codes[np.bincount(alike)[alike] > 1]
        own = _pairs(alike)
        pairs += own
        repeated += _pairs(_groups([alike, chunk[label].codes], len(alike), keeps_unique=True))
        by_chance += own * np.square(np.bincount(labels) / max(len(labels), 1)).sum()
    has_enough = by_chance >= _FEWEST_PAIRS / 2 or pairs >= max(2, spool.rows / 3)
    return bool(has_enough and repeated <= _MOST_REPEATED * by_chance and by_chance >= 1)


def as_counts(spool: Spool, column: str) -> Weights:
    """The weights of a summed log once it is `repeated`."""
    given = Weights(column)
    total, least, divisor, are_whole = 0.0, np.inf, 0, True
    for _, chunk in spool.chunks([column]):
        counts = given.of(chunk)
        total, least = total + counts.sum(), min(least, counts.min())
        are_whole = are_whole and bool((counts % 1 == 0).all() and counts.max() < 2**53)
        if are_whole:
            divisor = np.gcd.reduce(np.append(counts.astype(np.int64), divisor))
    # Counts that have been rescaled still tell what a single row weighs.
    one_row = float(divisor if are_whole else least)
    rows_per_copy = np.ceil(total / one_row / max(_MOST_COPIES, spool.rows))
    return Weights(column, per_copy=float(one_row * rows_per_copy))


def repeated(spool: Spool, weights: Weights) -> Iterator[Chunk]:
    for _, chunk in spool.chunks(spool.columns):
        rows = np.repeat(np.arange(rows_in(chunk)), weights.copies(chunk))
        yield {name: cells[rows] for name, cells in chunk.items()}


def _groups(columns: Sequence[NDArray[Any]], rows: int, keeps_unique: bool = False) -> Any:
    """A number for each row, the same for rows that are alike.

    A column that sets every row apart, such as a row number, is passed over unless it is kept.
    """
    groups = np.zeros(rows, np.int64)
    for codes in columns:
        if keeps_unique or np.bincount(codes).max() > 1:
            groups = np.unique(groups * (int(codes.max()) + 1) + codes, return_inverse=True)[1]
    return groups


def _pairs(groups: NDArray[Any]) -> float:
    sizes = np.bincount(groups)
    return float(sizes @ (sizes - 1) / 2)
