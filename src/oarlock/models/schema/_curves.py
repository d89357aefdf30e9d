"""Ways to see a column as a position from 0 to `PIECES`, on a curve that the model learns."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import starts_of
from oarlock.data._cells import Cells, Chunk
from oarlock.data._spelling import canonical

PIECES = 32


@dataclass(frozen=True)
class Curve:
    """The rank of a number among quantiles, which no outlier or unit can upset. NaN is missing."""

    column: str
    knots: list[float]
    #: The cell is a number, a time, or a list of numbers of which this is the position.
    part: Literal["time"] | int | None = None
    default: float | None = None
    kind: Literal["curve"] = "curve"

    @staticmethod
    def fit(
        sample: Chunk,
        column: str,
        part: Any = None,
        default: float | None = None,
        weights: NDArray[Any] | None = None,
    ) -> "Curve":
        """Each piece gets an equal share of the rows' `weights`."""
        numbers = Curve(column, [], part, default).numbers(sample)[sample[column].codes]
        order = np.argsort(numbers)[: (~np.isnan(numbers)).sum()]
        present = numbers[order]
        if not len(present):
            what = "time" if part == "time" else "number"
            raise ValueError(f"Column {column!r} is set to be a {what}, but it holds none.")
        own = np.ones(len(present)) if weights is None else weights[order]
        before = own.cumsum() - own
        shares = np.arange(PIECES + 1) * before[-1] / PIECES
        quantiles = present[np.searchsorted(before, shares, "right") - 1]
        # A value that fills a whole piece, as 0 often does, is set apart from its neighbours too.
        heavy = quantiles[1:][quantiles[1:] == quantiles[:-1]]
        around = np.r_[
            np.searchsorted(present, heavy) - 1, np.searchsorted(present, heavy, "right")
        ]
        knots = np.union1d(quantiles, present[around.clip(0, len(present) - 1)])
        return Curve(column, knots.tolist(), part, default)

    @property
    def size(self) -> str:
        return "" if self.part is not None else f"{self.knots[0]:g} to {self.knots[-1]:g}"

    def numbers(self, chunk: Chunk) -> NDArray[np.float64]:
        """For each of the cells' values."""
        cells = chunk[self.column]
        if not isinstance(self.part, int):
            return cells.seconds if self.part else cells.quantities
        items, lengths = cells.items
        items = Cells(canonical(items.array), items.codes)
        numbers, has = np.full(len(lengths), np.nan), lengths > self.part
        numbers[has] = items.quantities[items.codes[starts_of(lengths)[has] + self.part]]
        return numbers if self.default is None else np.nan_to_num(numbers, nan=self.default)

    def encode(self, chunk: Chunk, ids: Any) -> NDArray[Any]:
        numbers = self.numbers(chunk)
        ranks = np.where(np.isnan(numbers), np.nan, np.interp(numbers, *self._points))
        return ranks[chunk[self.column].codes]

    @functools.cached_property
    def _points(self) -> tuple[Any, Any]:
        return np.array(self.knots), np.linspace(0, PIECES, len(self.knots))


@dataclass(frozen=True)
class Popularity:
    """How often a view's id occurred. That says something of an id too rare to learn much about."""

    view: int
    #: For each of the view's rows.
    levels: list[int]
    kind: Literal["popularity"] = "popularity"

    @staticmethod
    def fit(view: int, counts: NDArray[Any]) -> "Popularity":
        levels = np.rint(PIECES * np.log(counts) / np.log(counts.max())).astype(int)
        return Popularity(view, [0, *levels.tolist()])

    def encode(self, chunk: Chunk, ids: Any) -> NDArray[Any]:
        return self._levels.take(ids[self.view], mode="clip")

    def moved(self, sources: NDArray[Any]) -> "Popularity":
        """For the view's rows in a new order, which `sources` has, with -1 for a new row."""
        places = np.where(sources < 0, len(self.levels), sources)
        return Popularity(self.view, self._levels.take(places, mode="clip").tolist())

    @functools.cached_property
    def _levels(self) -> NDArray[Any]:
        """Rows that a later run has added count as the rarest known ones."""
        return np.array([*self.levels, min(self.levels[1:], default=0)], np.int8)
