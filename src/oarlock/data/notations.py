"""Reads values as people type them, such as $1,076 or 31/05/2024, into their canonical text.

What such a value means depends on its column: 01/02/2024 is in February only if the column also has
a 31/05/2024. So a notation is chosen once from the training rows, and is stored with the model. It
never changes a plain number or an ISO time, which means the same in every column.
"""

import ast
import datetime
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from oarlock.data.cells import NUMBER_PATTERN, TEXT
from oarlock.data.spelling import PADDING, canonical, canonical_value, tidy_value

#: R's missing value, and also the code of Namibia and of North America.
NA = "NA"
#: The missing value of MySQL, PostgreSQL and Hive.
SQL_NULL = r"\N"

Form: TypeAlias = Literal[
    "decimal point", "decimal comma", "day first", "month first", "clock", "brackets"
]

_is_plain_number = re.compile(NUMBER_PATTERN, re.ASCII).fullmatch
_UNIT = r"[$€£¥₹₩₽₺₪%]|(?:US|R|[AC])\$|USD|EUR|GBP|CHF|JPY"
_AMOUNT = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+\u2212])?\s?(?:(?P<before>{_UNIT})\s?)?(?P<inner_sign>[-\u2212])?"
    rf"(?P<digits>\d(?:[\d.,'\u2019\s]{{0,40}}\d)?)(?:\s?(?P<after>{_UNIT}))?(?(open)\))"
)
#: By decimal mark, the pattern of the digits. Groups of two are India's.
_DIGITS = {
    mark: re.compile(
        rf"(\d+|[1-9]\d{{0,2}}(?:[{other}'\u2019\s]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}})"
        rf"(?:[{mark}](\d+))?"
    )
    for mark, other in (".,", ",.")
}
_CLOCK = r"(\d{1,2}):(\d\d)(?::(\d\d)(?:\.\d+)?)?(?:\s?([AaPp])\.?[Mm]\.?)?"
_CLOCK_ALONE = re.compile(_CLOCK)
_DATE = re.compile(
    r"(?:[A-Za-z]{3,9},\s)?(\d{1,4}|[A-Za-z]{3,9})([-./\s])\s?(\d{1,2}|[A-Za-z]{3,9})"
    rf"(?:\2|,?\s)\s?(\d{{1,4}})(?:(?:,?\s|T){_CLOCK})?"
)
_MONTHS = (
    "january february march april may june july august september october november december".split()  # noqa: SIM905
)
#: As in POSIX, a year of two digits from this one on is in the 1900s.
_FIRST_SHORT_YEAR = 69
_ITEM = r"""'(?:[^'\\\n]|\\['"\\nrt])*+'|"(?:[^"\\\n]|\\['"\\nrt]|\\u\w{4})*+"|[^\s,'"\[\]]++"""
_BRACKETS = re.compile(rf"\[\s*+(?:(?:{_ITEM})[\s,]*+)*+\]")


@dataclass(frozen=True)
class Notation:
    """How one column writes its values, beyond what all columns share.

    Attributes:
        form: How it writes numbers, times or lists, or None if it has plain values.
        has_na_value: Whether `NA` is a value, and not the missing one.
        has_sql_null: Whether `SQL_NULL` is the missing value.
    """

    form: Form | None = None
    has_na_value: bool = False
    has_sql_null: bool = False

    def read_value(self, value: object) -> str | None:
        """Returns the canonical text of a value as it was written."""
        if self.has_na_value and isinstance(value, str) and value.strip(PADDING) == NA:
            return NA
        text = canonical_value(value)
        if text is None or (self.has_sql_null and text == SQL_NULL):
            return None
        if self.form is None or _is_plain_number(text):
            return text
        rewritten = rewrite(text, self.form)
        return text if rewritten is None else canonical_value(rewritten)

    def read(self, written: pa.Array) -> pa.Array:
        """Applies `read_value` to each element."""
        text = canonical(written)
        if self.has_na_value and text.null_count > written.null_count:
            is_lost = pc.and_(text.is_null(), written.is_valid())
            lost = pa.array(map(self.read_value, written.filter(is_lost).to_pylist()), TEXT)
            text = pc.replace_with_mask(text, is_lost, lost)
        if self.has_sql_null:
            text = pc.if_else(pc.equal(text, SQL_NULL), None, text)
        if self.form is None:
            return text
        is_word = pc.invert(pc.match_substring_regex(text, NUMBER_PATTERN)).fill_null(False)
        rewritten = pa.array(map(self.read_value, text.filter(is_word).to_pylist()), TEXT)
        return pc.replace_with_mask(text, is_word, rewritten)


#: By column. A column that is left out has the `STANDARD` one.
Notations: TypeAlias = Mapping[str, Notation]

STANDARD = Notation()
#: Loses nothing that another notation needs, so a column can be read before its own is known.
UNDECIDED = Notation(has_na_value=True)


def rewrite(text: str, form: Form) -> str | None:
    """Returns a plain spelling of the text, or None if the text does not have this form."""
    return _REWRITERS[form](text)


def unit_of(text: str) -> str | None:
    """Returns the currency or the percent sign of an amount, if it has one."""
    match = _AMOUNT.fullmatch(text)
    return match and (match["before"] or match["after"])


def _number(text: str, decimal_mark: str) -> str | None:
    amount = _AMOUNT.fullmatch(text)
    digits = amount and _DIGITS[decimal_mark].fullmatch(amount["digits"])
    if not amount or not digits:
        return None
    number = Decimal(re.sub(r"\D", "", digits[1]) + "." + (digits[2] or "0"))
    if unit_of(text) == "%":
        number /= 100
    # Accountants put a negative amount in brackets.
    is_negative = amount["open"] or amount["inner_sign"] or amount["sign"] not in (None, "+")
    return format((-number if is_negative else number).normalize(), "f")


def _date(text: str, is_day_first: bool) -> str | None:
    match = _DATE.fullmatch(text)
    if not match:
        return None
    first, separator, second, third = match.groups()[:4]
    if len(first) == 4 and first.isdigit():
        year, month, day = first, second, third
    elif second.isalpha() or (first.isdigit() and (is_day_first or separator == ".")):
        day, month, year = first, second, third
    else:
        month, day, year = first, second, third
    # With a point or a hyphen, 10.11.12 is as likely a version or a code.
    may_be_short = separator == "/" or month.isalpha() or match[5]
    if len(year) != 4 and not (len(year) == 2 and may_be_short):
        return None
    try:
        century = 0 if len(year) == 4 else 1900 if int(year) >= _FIRST_SHORT_YEAR else 2000
        date = datetime.date(century + int(year), _month_number(month), int(day))
        return f"{date} {_time_of_day(*match.groups()[4:])}" if match[5] else str(date)
    except ValueError:
        return None


def _month_number(month: str) -> int:
    if month.isdigit():
        return int(month)
    return 1 + [name.startswith(month.lower()) for name in _MONTHS].index(True)


def _time_of_day(hour: str, minute: str, second: str | None, half: str | None) -> datetime.time:
    hours = int(hour) if half is None else int(hour) % 12 + 12 * (half in "Pp")
    return datetime.time(hours, int(minute), int(second or 0))


def _minutes_since_midnight(text: str) -> str | None:
    match = _CLOCK_ALONE.fullmatch(text)
    if not match:
        return None
    try:
        time = _time_of_day(*match.groups())
    except ValueError:
        return None
    return f"{60 * time.hour + time.minute + time.second / 60:.6g}"


def _list(text: str) -> str | None:
    """Reads a list as Python, NumPy or JSON writes it."""
    if not _BRACKETS.fullmatch(text):
        return None
    try:
        items = [
            ast.literal_eval(item) if item[0] in "'\"" else item
            for item in re.findall(_ITEM, text)
            if item != "None"
        ]
        # JSON spells a rare character as two halves, which this joins.
        return (tidy_value(items) or "").encode("utf-16", "surrogatepass").decode("utf-16")
    except (SyntaxError, ValueError):
        return None


_REWRITERS: dict[Form, Callable[[str], str | None]] = {
    "decimal point": lambda text: _number(text, "."),
    "decimal comma": lambda text: _number(text, ","),
    "day first": lambda text: _date(text, is_day_first=True),
    "month first": lambda text: _date(text, is_day_first=False),
    "clock": _minutes_since_midnight,
    "brackets": _list,
}
