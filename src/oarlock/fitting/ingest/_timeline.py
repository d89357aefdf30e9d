"""Orders rows by a column of times, to hold out the latest ones."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock._base.options import option
from oarlock.data.cells import Cells, Floats
from oarlock.data.times import SECONDS_PER_DAY, is_named_as_time
from oarlock.fitting.config import Split
from oarlock.fitting.ingest._column_uses import holds_times
from oarlock.fitting.ingest.splits import TRAIN_ONLY, VALIDATE_ONLY, Folds

#: The latest rows are no use for validation if they are a smaller or a larger share than these.
_MIN_HELD_SHARE = 0.02
_MAX_HELD_SHARE = 0.67
#: This many rows are enough, however small a share they are.
_ENOUGH_HELD_ROWS = 1000
#: To hold out whole days, the share may grow to this, or by this much of itself.
_WHOLE_DAYS_ALLOWANCE = 0.35
#: At most this share of a column's values may be neither numbers nor times.
_MAX_STRAY_SHARE = 0.1
_NUM_PERIODS = 8


class _Cuts(NamedTuple):
    times: Floats
    #: The share of the rows from each time on.
    later_shares: Floats


class Timeline:
    """The times in a column, as a sample shows them. Rows of one time always stay together.

    A time is in seconds if the column has instants, and otherwise is the column's own number.

    Attributes:
        column: The column's name.
        sample_times: The sample's times in rising order, without the missing ones.

    Raises:
        ValueError: If the column cannot be ordered.
    """

    def __init__(self, column: str, sample: Cells) -> None:
        self.column = column
        is_all_instants = not sample.count(np.isnan(sample.seconds) & sample.is_present)
        self._has_instants = _has_dates(sample) or (is_all_instants and holds_times(column, sample))
        values = sample.seconds if self._has_instants else sample.numbers
        is_stray = np.isnan(values) & sample.is_present
        if sample.count(is_stray) > _MAX_STRAY_SHARE * len(sample):
            raise ValueError(
                f"Rows cannot be ordered by {column!r}: {sample.example(is_stray)[:40]!r} is no "
                "number, and no date such as 2024-05-31. Correct it, or say "
                f"{option('split', 'groups')}."
            )
        times = self._times(sample)
        self.sample_times = np.sort(times[~np.isnan(times)])

    @property
    def can_be_cut(self) -> bool:
        """It cannot if nearly all rows have one time."""
        return len(_usable_cuts(self.sample_times).times) > 0

    def cut(self, fraction: float) -> float:
        """Returns the first time to hold out, for about this share of the rows.

        It is a midnight if it can be, since a model is put to use at the start of a day.
        """
        cuts = _usable_cuts(self.sample_times)
        if self._has_instants:
            midnights = _usable_cuts(self._days * SECONDS_PER_DAY)
            max_share = max(_WHOLE_DAYS_ALLOWANCE, fraction * (1 + _WHOLE_DAYS_ALLOWANCE))
            is_near = midnights.later_shares <= max_share
            if is_near.any():
                cuts = _Cuts(midnights.times[is_near], midnights.later_shares[is_near])
        return float(cuts.times[np.abs(cuts.later_shares - fraction).argmin()])

    def is_within_a_day(self, cut: float) -> bool:
        return self._has_instants and cut % SECONDS_PER_DAY != 0

    def folds(self, column: Iterable[Cells], cut: float) -> Folds:
        """Holds out the rows from `cut` on. Rows without a time are trained on."""
        is_later = np.concatenate([self._times(cells) >= cut for cells in column])
        return np.where(is_later, np.int8(VALIDATE_ONLY), np.int8(TRAIN_ONLY))

    def recency_weights(self, cells: Cells, cut: float) -> NDArray[np.float64]:
        """Returns weights with a mean of 1 before the cut, where the newest is twice the oldest."""
        earlier = self.sample_times[self.sample_times < cut]
        times = self._times(cells)
        twice_ranks = earlier.searchsorted(times, "left") + earlier.searchsorted(times, "right")
        quantiles = np.where(np.isnan(times), 0.5, twice_ranks / (2 * len(earlier)))
        return (1 + quantiles) / 1.5

    def periods(self, cells: Cells) -> NDArray[np.intp]:
        """Returns a small number for each row, which rows of one day or stretch of time share."""
        days = np.unique(self._days)
        if self._has_instants and len(days) >= _NUM_PERIODS:
            starts = days * SECONDS_PER_DAY
        else:
            quantiles = np.arange(_NUM_PERIODS) / _NUM_PERIODS
            starts = np.unique(np.quantile(self.sample_times, quantiles))
        return np.searchsorted(starts, self._times(cells), "right") % _NUM_PERIODS

    def _times(self, cells: Cells) -> NDArray[np.float64]:
        """Returns each row's time, or NaN."""
        return (cells.seconds if self._has_instants else cells.numbers)[cells.codes]

    @property
    def _days(self) -> NDArray[np.float64]:
        return self.sample_times // SECONDS_PER_DAY


def split_for(column: str, sample: Cells) -> Split:
    """Guesses whether the column that the user splits by has times or groups.

    Integers may be days as well as users, so for those the name decides.
    """
    numbers = sample.numbers[~np.isnan(sample.numbers)]
    has_fractions = (numbers % 1).any()
    counts_time = len(numbers) > 0 and is_named_as_time(column)
    return "latest" if _has_dates(sample) or has_fractions or counts_time else "groups"


def _usable_cuts(rising_times: Floats) -> _Cuts:
    """Returns the times that leave enough rows on both sides."""
    total = len(rising_times)
    distinct, earlier_rows = np.unique(rising_times, return_index=True)
    later_rows = total - earlier_rows
    is_usable = later_rows >= min(_MIN_HELD_SHARE * total, _ENOUGH_HELD_ROWS)
    is_usable &= later_rows <= _MAX_HELD_SHARE * total
    return _Cuts(distinct[is_usable], later_rows[is_usable] / total)


def _has_dates(sample: Cells) -> bool:
    """Returns whether most values are dates or times in words, such as 2024-05-31."""
    is_date = ~np.isnan(sample.seconds) & np.isnan(sample.numbers)
    return sample.count(is_date) > sample.count(sample.is_present) / 2
