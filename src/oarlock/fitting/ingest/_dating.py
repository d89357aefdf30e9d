"""Finds the column that says when each row happened."""

import numpy as np

from oarlock.data import _times
from oarlock.data._cells import Cells, Chunk
from oarlock.fitting.ingest._uses import holds_times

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
#: Numbers of eight digits or more, such as 14102100 for an hour, are no durations.
_LEAST_CLOCK = 1e7
_LEAST_PRESENT = 0.9


def time_column(sample: Chunk) -> str | None:
    """The likeliest, or None if the rows are not dated. `sample` is in the order of the files."""
    dated = [name for name, cells in sample.items() if _is_dated(name, cells)]

    def likelihood(name: str) -> tuple[bool, bool, float, int]:
        cells, words = sample[name], set(_times.words_of(name))
        # What a row says of other moments is known by then, so those are earlier.
        latest = np.nanmedian(times_of(name, cells)[cells.codes]) // _times.SECONDS_PER_DAY
        return _is_sorted(name, cells), words <= _EVENT_WORDS, latest, len(cells.values)

    return max(dated, key=likelihood, default=None)


def times_of(name: str, cells: Cells) -> np.ndarray:
    """A number to order each value by, or NaN."""
    return cells.seconds if holds_times(name, cells) else cells.numbers


def _is_dated(name: str, cells: Cells) -> bool:
    words = set(_times.words_of(name))
    times = times_of(name, cells)
    if words & _ATTRIBUTE_WORDS or cells.count(~np.isnan(times)) < _LEAST_PRESENT * len(cells):
        return False
    if holds_times(name, cells):
        return True
    if not _times.is_named_as_time(name):
        return False
    if np.nanmin(times) >= _LEAST_CLOCK:
        return True
    return words <= _EVENT_WORDS and bool(words & _COUNTER_WORDS or _is_sorted(name, cells))


def _is_sorted(name: str, cells: Cells) -> bool:
    steps = np.diff(times_of(name, cells)[cells.codes])
    return bool((steps > 0).any() and not (steps < 0).any())
