"""Parses dates and times into seconds since 1970, and recognises the names of time columns."""

import math
import re
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

SECONDS_PER_DAY = 86_400

STARTS_WITH_DATE = r"^\d{4}[-/]\d\d[-/]\d\d"
_starts_with_date = re.compile(STARTS_WITH_DATE).match
#: Unix times are recognised from 1973 to 2100. That range is less than a thousandfold, so the size
#: of a number tells its unit.
_FIRST_SECOND = 1e8
_LAST_SECOND = 4.1e9
_TICKS_PER_SECOND = 1, 1e3, 1e6, 1e9
_TIME_WORDS = {"timestamp", "datetime", "unixtime", "time", "date", "epoch", "ts", "dt", "ds", "at"}
_TIME_WORDS |= {"when", "hour", "day", "week", "month", "year"}


def from_iso(text: str | None) -> float:
    """Parses an ISO date or time, which is in UTC unless it has a zone. Anything else is NaN."""
    if text is None or not _starts_with_date(text):
        return math.nan
    try:
        time = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        return math.nan
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def from_numbers(numbers: NDArray[np.floating]) -> NDArray[np.float64]:
    """Reads Unix times from seconds to nanoseconds, and dates such as 20240531. Others are NaN."""
    seconds = np.full(len(numbers), np.nan)
    for ticks in _TICKS_PER_SECOND:
        is_in_unit = (numbers >= _FIRST_SECOND * ticks) & (numbers <= _LAST_SECOND * ticks)
        seconds[is_in_unit] = numbers[is_in_unit] / ticks
    for position in np.flatnonzero((numbers >= 1900_00_00) & (numbers < 2101_00_00)):
        digits = f"{numbers[position]:.0f}"
        seconds[position] = from_iso(f"{digits[:4]}-{digits[4:6]}-{digits[6:]}")
    return seconds


def are_dates_with_hours(numbers: NDArray[np.floating]) -> bool:
    """Returns whether all look like 2024053123, which as a Unix time would be a moment in 2034."""
    hours = numbers % 100
    dates = numbers // 100
    return bool((dates < 1e8).all() and (hours < 24).all() and (from_numbers(dates) > 0).all())


def words_of(name: str) -> list[str]:
    """Splits a name such as event_time or eventTime into words in lower case."""
    return re.findall(r"[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())


def is_named_as_time(name: str) -> bool:
    words = words_of(name)
    return any(word in _TIME_WORDS or word.endswith(("time", "timestamp")) for word in words)
