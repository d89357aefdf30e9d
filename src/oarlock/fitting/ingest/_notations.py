"""Chooses each column's notation from the training rows, where the column as a whole shows it."""

import itertools
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.data.cells import Cells, Mask
from oarlock.data.column_store import ColumnStore
from oarlock.data.notations import NA, SQL_NULL, STANDARD, Form, Notation, rewrite, unit_of
from oarlock.data.threads import in_parallel

_SAMPLE_ROWS = 20_000
#: A form must read this share of a column's values.
_MIN_READ_SHARE = 0.9
#: Matches what may be an amount, a date, a time or a list, and spares other text a closer look.
_MAY_HAVE_FORM = r"^\[.*\]$|^\[.*\n|\d[^\pL\d_|]|[^\pL\d_|]\d"
#: Matches the code of a country or a region, such as DE or APAC.
_CODE = r"^[A-Z]{2,5}$"
_DOUBTFUL_POINT = r"^-?[1-9]\d{0,2}\.\d{3}$"
#: A label with no more values than this has classes, whose names must stay as they are.
_MAX_CLASSES = 20

_DESCRIPTIONS: dict[Form, str] = {
    "decimal point": "read as in 1,234.5",
    "decimal comma": "read as in 1.234,5",
    "day first": "read with the day first",
    "month first": "read with the month first",
    "clock": "in minutes since midnight",
    "brackets": "read from brackets",
}


def settle_notations(
    store: ColumnStore,
    columns: Sequence[str],
    categories: Collection[str],
    labels: Collection[str],
    seed: int,
) -> dict[str, Notation]:
    """Chooses notations, respells the store by them, and returns those that are not standard.

    Args:
        store: Has the columns in the `UNDECIDED` notation.
        columns: The columns to decide on. The choice for one does not depend on the others.
        categories: The columns that the user wants as categories, even if they look like amounts.
        labels: The labels' names.
        seed: Seeds the sample.

    Raises:
        ValueError: If the points in a column may as well separate thousands.
    """
    rows = store.draw_rows(seed, max_rows=_SAMPLE_ROWS)

    def choose(name: str) -> tuple[Notation, bool]:
        words = {
            word
            for cells in store.column(name)
            for word in (NA, SQL_NULL)
            if pc.index(cells.array, word).as_py() >= 0
        }
        sample = store.take_column(name, rows)
        sample = sample[(sample.is_present & ~_is_among(sample, [NA, SQL_NULL]))[sample.codes]]
        form = choose_form(sample)
        if name in categories and form != "brackets":
            form = None
        if name in labels:
            is_quantity = len(sample.values) > _MAX_CLASSES
            is_number = form in ("decimal point", "decimal comma")
            return Notation(form if is_quantity and is_number else None), False
        has_na_value = NA in words and _has_codes(sample)
        notation = Notation(form, has_na_value, has_sql_null=SQL_NULL in words)
        return notation, NA in words

    notations = {}
    for name, (notation, has_na) in zip(columns, in_parallel(choose, columns), strict=True):
        if notation != STANDARD:
            notations[name] = notation
        if notation != STANDARD or has_na:
            store.respell(name, notation.read)
    if any(notation.form == "decimal comma" for notation in notations.values()):
        for name in columns:
            if name not in notations and name not in categories:
                _refuse_doubtful_points(name, store.take_column(name, rows))
    return notations


def _refuse_doubtful_points(name: str, sample: Cells) -> None:
    is_doubtful = sample.matches(_DOUBTFUL_POINT)
    if is_doubtful.any() and not (sample.matches(r"^-?\d+\.\d+$") & ~is_doubtful).any():
        raise ValueError(
            f"{sample.example(is_doubtful)} in column {name!r} is ambiguous: other columns have "
            "decimal commas, so its point may separate thousands. Save the numbers without "
            "thousands separators, and with the same decimal mark in all columns."
        )


def describe_notation(notation: Notation) -> str:
    """Returns a phrase for the user, which is empty if there is nothing that could surprise."""
    if notation.form is not None:
        return _DESCRIPTIONS[notation.form]
    return f"{NA} is a value" if notation.has_na_value else ""


def choose_form(sample: Cells) -> Form | None:
    """Returns the form of a column without missing values, or None if it has none or several."""
    is_used = sample.counts > 0
    is_word = is_used & np.isnan(sample.numbers)
    allowed_strays = (1 - _MIN_READ_SHARE) * len(sample)
    may_have_form = is_word & sample.matches(_MAY_HAVE_FORM)
    if not may_have_form.any() or sample.count(is_word & ~may_have_form) > allowed_strays:
        return None
    words = sample.array.filter(is_word).to_pylist()
    counts = sample.counts[is_word]
    num_numbers = len(sample) - counts.sum()

    def read_as(*forms: Form, takes_numbers: bool = False) -> dict[Form, list[str | None]]:
        """Returns the readings that fit, less one that reads fewer values than another."""
        readings = {}
        strays = {}
        for form in forms:
            strays[form] = 0 if takes_numbers else num_numbers
            reading = []
            for word, count in zip(words, counts.tolist(), strict=True):
                reading.append(rewrite(word, form))
                strays[form] += count * (reading[-1] is None)
                if strays[form] > allowed_strays:
                    break
            else:
                if any(text is not None for text in reading):
                    readings[form] = reading
        return {form: x for form, x in readings.items() if strays[form] == min(strays.values())}

    if amounts := read_as("decimal point", "decimal comma", takes_numbers=True):
        return _choose_decimal_mark(sample, words, amounts)
    # ISO times need no notation, and some have more digits than a form would keep.
    if sample.count(is_word & ~np.isnan(sample.seconds)) == counts.sum():
        return None
    if dates := read_as("day first", "month first"):
        return next(iter(dates)) if _all_equal(dates.values()) else None
    return next(iter(read_as("clock") or read_as("brackets")), None)


def _choose_decimal_mark(
    sample: Cells, words: Sequence[str], readings: dict[Form, list[str | None]]
) -> Form | None:
    if len(set(map(unit_of, words)) - {None}) > 1:
        return None
    if list(readings) == ["decimal comma"]:
        # A bare 1.076 is never changed, and here it may well be over a thousand.
        return None if sample.count(sample.matches(_DOUBTFUL_POINT)) else "decimal comma"
    if _all_equal(readings.values()):
        return "decimal point"
    # Every mark has three digits after it. It separates thousands if the small numbers lack it.
    has_point = sample.count(sample.matches(r"\."))
    has_small = sample.count(sample.matches(r"^[^\d.,]*\d{1,3}[^\d.,]*$"))
    has_large = sample.count(sample.matches(r"\d{4}"))
    if sample.count(sample.matches(",")):
        return "decimal point" if has_point or (has_small and not has_large) else None
    return None if has_small else "decimal point"


def _has_codes(sample: Cells) -> bool:
    """Returns whether NA would be one more of the column's values."""
    is_code = sample.matches(_CODE)
    has_two_letters = sample.count(is_code & sample.matches("^..$")) > 0
    return has_two_letters and sample.count(is_code) >= _MIN_READ_SHARE * len(sample)


def _is_among(cells: Cells, words: Sequence[str]) -> Mask:
    return np.asarray(pc.is_in(cells.array, pa.array(words, cells.array.type)))


def _all_equal(readings: Iterable[list[str | None]]) -> bool:
    return all(first == second for first, second in itertools.pairwise(readings))
