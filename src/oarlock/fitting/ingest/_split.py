"""Which rows are held out for validation.

Each row gets a fold: `TRAINED`, `HELD`, or the number of the one member of an ensemble that holds
it out. So the ensemble learns from every row, and each member is judged on rows that it never saw.
"""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oarlock.columns.arrow import fingerprints
from oarlock.data._cells import Cells
from oarlock.data._times import SECONDS_PER_DAY, is_named_as_time
from oarlock.fitting.ingest._uses import holds_times

Split: TypeAlias = Literal["latest", "groups", "random"]
Folds: TypeAlias = NDArray[np.int8]

TRAINED, HELD = -1, -2
_GOLDEN = (5**0.5 - 1) / 2
#: The latest rows are no use for validation if they are a smaller or a larger share than these,
#: though a thousand rows are always enough.
_FEWEST_HELD, _MOST_HELD, _PLENTY_HELD = 0.02, 0.67, 1000
#: So large a share is held out if that makes it whole days.
_MOST_IN_DAYS = 0.35
_MOST_STRAYS = 0.1
_PERIODS = 8
_SIDES: Any = "left", "right"


def at_random(classes: Iterable[NDArray[Any]], fraction: float, members: int, seed: int) -> Folds:
    """Every class gives its share, and if it has two rows or more, at least one to each side."""
    start, folds = np.random.default_rng([seed, 2]).random(), []
    seen: dict[int, int] = {}
    for chunk in classes:
        turns = np.empty(len(chunk), np.int64)
        for number in np.unique(chunk).tolist():
            own, before = chunk == number, seen.get(number, 0)
            seen[number] = before + int(own.sum())
            turns[own] = np.arange(before, seen[number])
        # Steps of the golden ratio spread evenly over any stretch of rows, and have no period.
        spread = np.select([turns == 0, turns == 1], [1, 0], (start + turns * _GOLDEN) % 1)
        folds.append(_folds(spread, fraction, members))
    return np.concatenate(folds)


def by_groups(column: Iterable[Cells], fraction: float, members: int, seed: int) -> Folds:
    """Rows without a group are trained on."""
    multiplier = np.random.default_rng([seed, 2]).integers(2**64, dtype=np.uint64) | np.uint64(1)
    folds = []
    for cells in column:
        spread = fingerprints(cells.array.fill_null("")) * multiplier / 2.0**64
        folds.append(_folds(np.where(cells.is_present, spread, 1), fraction, members)[cells.codes])
    return np.concatenate(folds)


def independently(rows: int, fraction: float, members: int, seed: int) -> Folds:
    """For copies of rows. An even spread would give each side just what the other has."""
    spread = np.random.default_rng([seed, 2]).random(rows, np.float32)
    spread[:2] = [1, 0][:rows]
    return _folds(spread, fraction, members)


class Timeline:
    """The times of a column, from a sample of it. Rows of one time always stay together."""

    def __init__(self, name: str, sample: Cells) -> None:
        self.name = name
        is_all_instants = not sample.count(np.isnan(sample.seconds) & sample.is_present)
        self._has_instants = _has_dates(sample) or (is_all_instants and holds_times(name, sample))
        values = sample.seconds if self._has_instants else sample.numbers
        is_word = np.isnan(values) & sample.is_present
        if sample.count(is_word) > _MOST_STRAYS * len(sample):
            raise ValueError(
                f"Rows cannot be ordered by {name!r}: {sample.first(is_word)[1][:40]!r} is no "
                "number, and no date such as 2024-05-31. Correct it, or say --split groups."
            )
        times = self.of(sample)
        self._known = np.sort(times[~np.isnan(times)])

    def of(self, cells: Cells) -> NDArray[np.float64]:
        """Each row's time, or NaN."""
        return (cells.seconds if self._has_instants else cells.numbers)[cells.codes]

    @property
    def can_be_cut(self) -> bool:
        """It cannot if nearly all rows have one time."""
        return bool(len(self._cuts(self._known)[0]))

    def cut(self, fraction: float) -> float:
        """The first time to hold out. It is a midnight if it can be, as use starts with a day."""
        times, shares = self._cuts(self._days * SECONDS_PER_DAY if self._has_instants else [])
        is_near = shares <= max(_MOST_IN_DAYS, fraction * 1.35)
        times, shares = (
            (times[is_near], shares[is_near]) if is_near.any() else self._cuts(self._known)
        )
        return float(times[np.abs(shares - fraction).argmin()])

    def cut_as_in_version_2(self, fraction: float) -> float:
        """A run of that format must resume with the rows that it held out."""
        distinct, before = np.unique(self._known, return_index=True)
        return float(distinct[1:][np.abs(1 - before[1:] / len(self._known) - fraction).argmin()])

    def is_within_a_day(self, cut: float) -> bool:
        return self._has_instants and cut % SECONDS_PER_DAY != 0

    def folds(self, column: Iterable[Cells], cut: float) -> Folds:
        """Rows without a time are trained on."""
        held = [np.where(self.of(cells) >= cut, HELD, TRAINED).astype(np.int8) for cells in column]
        return np.concatenate(held)

    def recency(self, cells: Cells, cut: float) -> NDArray[np.float64]:
        """Weights with a mean of 1 before the cut. The newest row counts twice the oldest."""
        earlier, times = self._known[self._known < cut], self.of(cells)
        ranks = sum(np.searchsorted(earlier, times, side) for side in _SIDES) / (2 * len(earlier))
        return (1 + np.where(np.isnan(times), 0.5, ranks)) / 1.5

    def periods(self, cells: Cells) -> NDArray[np.intp]:
        """A number below `_PERIODS` for each row, shared by rows of one day or stretch of time."""
        times = self.of(cells)
        if self._has_instants and len(np.unique(self._days)) >= _PERIODS:
            starts = np.unique(self._days) * SECONDS_PER_DAY
        else:
            starts = np.unique(np.quantile(self._known, np.arange(_PERIODS) / _PERIODS))
        return np.searchsorted(starts, times, "right") % _PERIODS

    @property
    def _days(self) -> NDArray[np.float64]:
        return self._known // SECONDS_PER_DAY

    def _cuts(self, rising: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """The times that leave enough rows on both sides, and the share from each of them on."""
        distinct, before = np.unique(rising, return_index=True)
        later = len(rising) - before
        is_fit = later >= min(_FEWEST_HELD * len(rising), _PLENTY_HELD)
        is_fit &= later <= _MOST_HELD * len(rising)
        return distinct[is_fit], later[is_fit] / len(rising)


def split_for(name: str, sample: Cells) -> Split:
    """Integers may be days as well as users, so for those the name decides."""
    numbers = sample.numbers[~np.isnan(sample.numbers)]
    is_named = len(numbers) and is_named_as_time(name)
    return "latest" if _has_dates(sample) or (numbers % 1).any() or is_named else "groups"


def as_in_version_1(labels: NDArray[np.bool_], fraction: float, seed: int) -> Folds:
    """A run of that format must resume with the rows that it held out."""
    rng, folds = np.random.default_rng(seed), np.full(len(labels), TRAINED, np.int8)
    for members in (np.flatnonzero(labels), np.flatnonzero(~labels)):
        count = max(0, min(max(1, round(fraction * len(members))), len(members) - 1))
        folds[rng.choice(members, count, replace=False)] = HELD
    return folds


def _has_dates(sample: Cells) -> bool:
    is_date = ~np.isnan(sample.seconds) & np.isnan(sample.numbers)
    return sample.count(is_date) > sample.count(sample.is_present) / 2


def _folds(spread: NDArray[Any], fraction: float, members: int) -> Folds:
    """From numbers between 0 and 1. A 1 is always trained on."""
    folds = spread // fraction
    is_held = (folds < members) & (spread < 1)
    return np.where(is_held, folds if members > 1 else HELD, TRAINED).astype(np.int8)
