"""Reads text as an instant, in seconds since 1970, and tells the names of columns of times."""

import math
import re
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

SECONDS_PER_DAY = 86_400

_IS_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d").match
#: From 1973 to 2100. The range is under a thousandfold, so a number's size tells its unit.
_FIRST_EPOCH, _LAST_EPOCH = 1e8, 4.1e9
_EPOCH_UNITS = 1, 1e3, 1e6, 1e9
_TIME_WORDS = {"timestamp", "datetime", "unixtime", "time", "date", "epoch", "ts", "dt", "ds", "at"}
_TIME_WORDS |= {"when", "hour", "day", "week", "month", "year"}


def from_iso(text: str | None) -> float:
    """Of an ISO date or time, and otherwise NaN. One without a zone is in UTC."""
    if text is None or not _IS_DATE(text):
        return math.nan
    try:
        time = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        return math.nan
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def from_numbers(numbers: NDArray[Any]) -> NDArray[np.float64]:
    """Of Unix times in any unit from seconds to nanoseconds, and of dates such as 20240531."""
    seconds = np.full(len(numbers), np.nan)
    for unit in _EPOCH_UNITS:
        is_in_unit = (numbers >= _FIRST_EPOCH * unit) & (numbers <= _LAST_EPOCH * unit)
        seconds[is_in_unit] = numbers[is_in_unit] / unit
    for place in np.flatnonzero((numbers >= 1900_00_00) & (numbers < 2101_00_00)):
        digits = f"{numbers[place]:.0f}"
        seconds[place] = from_iso(f"{digits[:4]}-{digits[4:6]}-{digits[6:]}")
    return seconds


def are_dates_with_hours(numbers: NDArray[Any]) -> bool:
    """Whether all look like 2024053123, which as a Unix time would be a moment in 2034."""
    hours, dates = numbers % 100, numbers // 100
    return bool((dates < 1e8).all() and (hours < 24).all() and (from_numbers(dates) > 0).all())


def words_of(name: str) -> list[str]:
    """The words of a name such as event_time or eventTime, in lower case."""
    return re.findall(r"[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())


def is_named_as_time(name: str) -> bool:
    words = words_of(name)
    return any(word in _TIME_WORDS or word.endswith(("time", "timestamp")) for word in words)
