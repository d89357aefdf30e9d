"""Guesses from a sample whether a column holds categories, numbers, times or lists."""

from typing import NamedTuple

import numpy as np

from oarlock.data import times
from oarlock.data.cells import Cells, describe_share, evenly_spaced
from oarlock.fitting.config import Use

#: A column has numbers, or times, if no more than this share of its values are stray words.
_MAX_STRAY_SHARE = 0.1
#: It has lists if more than this share of its cells have several items.
_MIN_LIST_SHARE = 0.01
#: Fewer rows than this may well be distinct integers by chance.
_MIN_ROWS_FOR_ROW_NUMBER = 100
#: A remark on a column of text is based on this many rows at most.
_ROWS_FOR_REMARK = 20_000
_INTEGER = r"^[-+]?\d+$"
#: Past 15 digits an integer has no exact float, and is surely an id.
_LONG_INTEGER = r"^-?\d{16,}$"
#: Matches 1,076 or 2,5 or $12 or 40% or 3 kg.
_FORMATTED_NUMBER = r"^-?\p{Sc}? ?\d+([,\pZ]\d{3})*([.,]\d+)?(\pZ?[%\p{Sc}]|\pZ\pL{1,3})?$"
#: Matches 31/05/2024, 31-May-24 or May 31, 2024.
_LOCAL_DATE = r"^(\d{1,2}[./ -](\d{1,2}|\pL{3,9})[./ -]|\pL{3,9}\.? \d{1,2}, )\d{2,4}\b"


class Guess(NamedTuple):
    use: Use
    #: Tells the user why, if they may have expected another use.
    remark: str = ""


def guess_use(name: str, sample: Cells, total_rows: int) -> Guess:
    """Guesses the use of a column from a sample of its `total_rows` rows."""
    present = sample.count(sample.is_present)
    if len(sample.values) == 1 or not present:
        return Guess("category")
    if sample.count(sample.matches(r"\|")) > _MIN_LIST_SHARE * present:
        return Guess("list")
    if holds_times(name, sample):
        return Guess("time")

    is_word = np.isnan(sample.numbers) & sample.is_present
    words = sample.count(is_word)
    if words > _allowed_strays(present) or sample.matches(_LONG_INTEGER).any():
        return Guess("category", _why_not_numbers(sample))
    if sample.count(sample.matches(_INTEGER)) < present - words:
        return Guess("number")
    integers = sample.numbers[~np.isnan(sample.numbers)]
    are_all_distinct = len(integers) == len(sample) >= _MIN_ROWS_FOR_ROW_NUMBER
    if are_all_distinct and np.ptp(integers) < 4 * total_rows:
        return Guess("ignore", "a row number")
    # An integer may be an id or a quantity. Given both features, training decides.
    return Guess("both")


def holds_times(name: str, sample: Cells) -> bool:
    """Returns whether the cells are instants. Numbers could be ids, so there the name decides."""
    present = sample.count(sample.is_present)
    allowed = _allowed_strays(present)
    if not present or sample.count(np.isnan(sample.seconds) & sample.is_present) > allowed:
        return False
    is_number = ~np.isnan(sample.numbers)
    if sample.count(sample.is_present & ~is_number) > allowed:
        return True
    numbers = sample.numbers[is_number]
    return times.is_named_as_time(name) and not times.are_dates_with_hours(numbers)


def _allowed_strays(present: int) -> float:
    """One stray value is always allowed, unless it would be half of all."""
    return max(_MAX_STRAY_SHARE * present, 1 if present > 2 else 0)


def _why_not_numbers(sample: Cells) -> str:
    """Explains why a column is text, if it looks as if it were meant to be numbers or times."""
    sample = sample[evenly_spaced(len(sample), _ROWS_FOR_REMARK)].compacted()
    is_word = np.isnan(sample.numbers) & sample.is_present
    words = sample.count(is_word)

    def are_most_like(pattern: str) -> bool:
        return sample.count(is_word & sample.matches(pattern)) > words / 2

    # The two patterns are slow to compile, and no id of letters and digits can match them.
    has_marks = are_most_like(r"\W")
    if has_marks and are_most_like(_FORMATTED_NUMBER):
        cause = "are text, since their separators or units are mixed or ambiguous"
    elif has_marks and are_most_like(_LOCAL_DATE):
        cause = "are text, since the column does not tell day from month. Write them as 2024-05-31"
    elif 0 < words < sample.count(sample.is_present) / 2:
        cause = "are not numbers"
    else:
        return ""
    return f"{describe_share(words, len(sample), sample.example(is_word))} {cause}"
