"""What a column holds, judged by a sample of its rows."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oarlock.data import _times
from oarlock.data._cells import Cells

Use: TypeAlias = Literal["category", "number", "both", "time", "list", "ignore"]

#: A column is numeric, or of times, if no more than this share of its values are stray words.
_STRAY_SHARE = 0.1
#: It is of lists if this share of its cells has several items.
_LIST_SHARE = 0.01
#: Fewer rows than this may well be distinct integers by chance.
_ROW_ID_ROWS = 100
#: Such as 1,076 or 2,5 or $12 or 40% or 3 kg.
_FORMATTED_NUMBER = r"^-?\p{Sc}? ?\d+([,\pZ]\d{3})*([.,]\d+)?(\pZ?[%\p{Sc}]|\pZ\pL{1,3})?$"
#: Such as 31/05/2024, 31-May-24 or May 31, 2024.
_LOCAL_DATE = r"^(\d{1,2}[./ -](\d{1,2}|\pL{3,9})[./ -]|\pL{3,9}\.? \d{1,2}, )\d{2,4}\b"


def choose(name: str, cells: Cells, rows: int) -> tuple[Use, str]:
    """With a remark. The sample `cells` is drawn from `rows` rows."""
    present, is_word = cells.count(cells.is_present), np.isnan(cells.numbers) & cells.is_present
    strays, allowed = cells.count(is_word), max(_STRAY_SHARE * present, present > 2)
    if len(cells.values) == 1 or not present:
        return "category", ""
    if cells.count(cells.matches(r"\|")) > _LIST_SHARE * present:
        return "list", ""
    if holds_times(name, cells):
        return "time", ""
    # Past 15 digits an integer has no exact float, and is surely an id.
    if strays > allowed or cells.matches(r"^-?\d{16,}$").any():
        for pattern, cause in (
            (_FORMATTED_NUMBER, "are text because of separators or units"),
            (_LOCAL_DATE, "are text, since only dates such as 2024-05-31 are read as times"),
        ):
            if cells.count(is_word & cells.matches(pattern)) > strays / 2:
                return "category", f"{some(cells, is_word)} {cause}"
        is_mostly_numeric = 0 < strays < present / 2
        return "category", f"{some(cells, is_word)} are not numbers" * is_mostly_numeric
    if cells.count(cells.matches(r"^[-+]?\d+$")) < present - strays:
        return "number", ""
    numbers = cells.numbers[~np.isnan(cells.numbers)]
    if _ROW_ID_ROWS <= len(numbers) == len(cells) and np.ptp(numbers) < 4 * rows:
        return "ignore", "a row number"
    # An integer may be an id or a quantity. With both views, training decides.
    return "both", ""


def holds_times(name: str, cells: Cells) -> bool:
    """Whether its cells are instants. Numbers could be ids, so for those the name decides."""
    present, is_number = cells.count(cells.is_present), ~np.isnan(cells.numbers)
    allowed = max(_STRAY_SHARE * present, present > 2)
    if not present or cells.count(np.isnan(cells.seconds) & cells.is_present) > allowed:
        return False
    if cells.count(cells.is_present & ~is_number) > allowed:
        return True
    numbers = cells.numbers[is_number]
    return _times.is_named_as_time(name) and not _times.are_dates_with_hours(numbers)


def in_words(use: str) -> str:
    return {"both": "category + number", "ignore": "ignored"}.get(use, use)


def some(cells: Cells, is_chosen: NDArray[np.bool_]) -> str:
    return describe_some(cells.count(is_chosen), len(cells), cells.first(is_chosen)[1])


def describe_some(count: int, total: int, example: str) -> str:
    return f"{count:,} of {total:,} values, such as {example[:40]!r},"
