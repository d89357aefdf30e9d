"""Numeric features. Each gives a position from 0 to `pieces` on a piecewise-linear function.

The model learns the function, and `ModelConstants.pieces` is the number of its pieces.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pydantic
from numpy.typing import NDArray

from oarlock._base.bags import starts_of
from oarlock.data.cells import Chunk, Floats, Integers
from oarlock.data.lists import canonical_items


@dataclass(frozen=True)
class NumericFeature:
    """Places a number by its rank among quantiles, which no outlier or unit can upset.

    Attributes:
        column: The column that it reads.
        knots: Rising numbers that get evenly spaced positions. Those between are interpolated.
        part: None if a cell is a number, "time" if it is a time, or the position of the number in
            a cell that is a list.
        default: For a list, the number that stands for a missing one.
    """

    column: str
    knots: list[float]
    part: Literal["time"] | int | None = None
    default: float | None = None
    kind: Literal["curve"] = "curve"

    @staticmethod
    def fit(
        sample: Chunk,
        column: str,
        pieces: int,
        *,
        part: Literal["time"] | int | None = None,
        default: float | None = None,
        weights: Floats | None = None,
    ) -> "NumericFeature":
        """Chooses knots that give each piece an equal share of the rows' weights."""
        numbers = NumericFeature(column, [], part, default).numbers(sample)[sample[column].codes]
        present = np.flatnonzero(~np.isnan(numbers))
        order = present[np.argsort(numbers[present])]
        rising = numbers[order]
        if not len(rising):
            what = "time" if part == "time" else "number"
            raise ValueError(f"Column {column!r} is set to be a {what}, but it holds none.")
        weights = np.ones(len(rising)) if weights is None else weights[order]
        weight_before = weights.cumsum() - weights
        targets = np.arange(pieces + 1) * weight_before[-1] / pieces
        quantiles = rising[np.searchsorted(weight_before, targets, "right") - 1]

        # A value that fills a whole piece, as 0 often does, is set apart from its neighbours too.
        heavy = quantiles[1:][quantiles[1:] == quantiles[:-1]]
        below = np.searchsorted(rising, heavy) - 1
        above = np.searchsorted(rising, heavy, "right")
        neighbours = rising[np.append(below, above).clip(0, len(rising) - 1)]
        return NumericFeature(column, np.union1d(quantiles, neighbours).tolist(), part, default)

    @property
    def summary(self) -> str:
        """The range of a plain number, for the user."""
        return f"{self.knots[0]:g} to {self.knots[-1]:g}" if self.part is None else ""

    def numbers(self, chunk: Chunk) -> NDArray[np.float64]:
        """Returns the number in each distinct value of the column, or NaN."""
        cells = chunk[self.column]
        if self.part is None:
            return cells.quantities
        if self.part == "time":
            return cells.seconds
        items, lengths = canonical_items(cells)
        is_long_enough = lengths > self.part
        chosen_items = starts_of(lengths)[is_long_enough] + self.part
        numbers = np.full(len(lengths), np.nan)
        numbers[is_long_enough] = items.quantities[items.codes[chosen_items]]
        return numbers if self.default is None else np.nan_to_num(numbers, nan=self.default)

    def encode(self, chunk: Chunk, ids: Sequence[Integers], pieces: int) -> Floats:
        """Returns each row's position, or NaN if its value is missing. `ids` is not used."""
        numbers = self.numbers(chunk)
        positions = np.interp(numbers, self._knots, _knot_positions(len(self.knots), pieces))
        # With a single knot, `interp` would give NaN that knot's position.
        return np.where(np.isnan(numbers), np.nan, positions).take(chunk[self.column].codes)

    @functools.cached_property
    def _knots(self) -> NDArray[np.float64]:
        return np.array(self.knots)


@dataclass(frozen=True)
class FrequencyFeature:
    """Places an id by how often it occurred, which tells of ids too rare to learn much about.

    Attributes:
        source: The number of the categorical feature whose ids it reads.
        levels: The position of each of those ids, which is proportional to the log of its count.
    """

    source: Annotated[int, pydantic.Field(alias="view")]
    levels: list[int]
    kind: Literal["popularity"] = "popularity"

    @staticmethod
    def fit(source: int, counts: Integers, pieces: int) -> "FrequencyFeature":
        """Takes the count of each value in the source's vocabulary. The unknown id is at 0."""
        levels = np.rint(pieces * np.log(counts) / np.log(counts.max())).astype(int)
        return FrequencyFeature(source, [0, *levels.tolist()])

    def encode(self, chunk: Chunk, ids: Sequence[Integers], pieces: int) -> Integers:
        """Returns each row's position, given the `ids` of all categorical features."""
        return self._levels.take(ids[self.source], mode="clip")

    def reindexed(self, old_ids: Integers) -> "FrequencyFeature":
        """Follows a change of the source's ids. `old_ids` has -1 for each value that is new."""
        positions = np.where(old_ids < 0, len(self.levels), old_ids)
        return FrequencyFeature(self.source, self._levels.take(positions, mode="clip").tolist())

    @functools.cached_property
    def _levels(self) -> NDArray[np.int16]:
        """Has one more level, for ids that a retrain has added. They count as the rarest."""
        return np.array([*self.levels, min(self.levels[1:], default=0)], np.int16)


@functools.cache
def _knot_positions(num_knots: int, pieces: int) -> Floats:
    return np.linspace(0, pieces, num_knots)
