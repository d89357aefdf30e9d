"""Finds the column that says when each row happened, from the columns' names and values."""

from typing import NamedTuple

import numpy as np

from oarlock.data import times
from oarlock.data.cells import Cells, Chunk, Floats
from oarlock.fitting.ingest._column_uses import holds_times

#: A name with one of these tells of a person or a thing, and not of the row's own moment.
_ATTRIBUTE_WORDS = set(
    """account birth birthdate birthday born built customer dob due expiration expire expires
    expiry first founded hire hired item join joined last launch member previous product publish
    published register registered registration release released signup since user""".split()  # noqa: SIM905
)
#: A name of nothing but these is surely the row's moment.
_EVENT_WORDS = set(
    """at click created date datetime day ds dt epoch event hour id impression index log number
    order request time timestamp ts unix unixtime utc week when""".split()  # noqa: SIM905
)
#: Under these names, small numbers count time too. A mere day or hour may start again from 0.
_COUNTER_WORDS = {"timestamp", "ts", "date", "dt", "ds", "epoch", "datetime"}
#: Numbers of eight digits or more, such as 14102100 for an hour, are not durations.
_MIN_CLOCK_READING = 1e7
#: At least this share of the rows must have a time.
_MIN_DATED_SHARE = 0.9


class _Plausibility(NamedTuple):
    """Signs that a column is the rows' own time, with the strongest first."""

    is_sorted: bool
    is_named_as_event: bool
    #: What a row says of other moments is known by its own, so those are earlier.
    median_day: float
    distinct_values: int


def find_time_column(sample: Chunk) -> str | None:
    """Returns the likeliest column, or None if the rows are not dated.

    The sample must be in the order of the files.
    """

    def plausibility(name: str) -> _Plausibility:
        cells = sample[name]
        median = float(np.nanmedian(_order_keys(name, cells)[cells.codes]))
        return _Plausibility(
            is_sorted=_is_sorted(name, cells),
            is_named_as_event=set(times.words_of(name)) <= _EVENT_WORDS,
            median_day=median // times.SECONDS_PER_DAY,
            distinct_values=len(cells.values),
        )

    candidates = [name for name, cells in sample.items() if _may_date_rows(name, cells)]
    return max(candidates, key=plausibility, default=None)


def _may_date_rows(name: str, cells: Cells) -> bool:
    words = set(times.words_of(name))
    # Under any other name only dates in words count, and they are quicker to rule out than numbers.
    if not times.is_named_as_time(name) and not cells.matches(times.STARTS_WITH_DATE).any():
        return False
    keys = _order_keys(name, cells)
    if words & _ATTRIBUTE_WORDS or cells.count(~np.isnan(keys)) < _MIN_DATED_SHARE * len(cells):
        return False
    if holds_times(name, cells):
        return True
    if not times.is_named_as_time(name):
        return False
    if np.nanmin(keys) >= _MIN_CLOCK_READING:
        return True
    return words <= _EVENT_WORDS and (bool(words & _COUNTER_WORDS) or _is_sorted(name, cells))


def _order_keys(name: str, cells: Cells) -> Floats:
    """Returns a number to order each value by, or NaN."""
    return cells.seconds if holds_times(name, cells) else cells.numbers


def _is_sorted(name: str, cells: Cells) -> bool:
    steps = np.diff(_order_keys(name, cells)[cells.codes])
    return bool((steps > 0).any() and not (steps < 0).any())
