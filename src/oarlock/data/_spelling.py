"""Decides what a value means: each is spelled one way, whatever its type and however it was saved.

Training, `predict` and an export all see their cells through this module. A rule has two forms
that must agree, one for a Python value and one for an Arrow array, since a single row cannot
afford Arrow's cost for each call. The tests compare them by property.
"""

import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.columns.arrow import is_list
from oarlock.data import database
from oarlock.data._cells import INNER_SEPARATOR, SEPARATOR, TEXT, Cells, raw

_PADDING = " \t\u00a0"
#: In any letter case. None is a missing value.
_WORDS = {"true": "true", "false": "false", "-0": "0"} | dict.fromkeys(
    ["", "na", "n/a", "#n/a", "nan", "-nan", "null"]
)
#: One missing value makes pandas write every integer of a column as 12.0.
_WHOLE = re.compile(r"^(-?\d+)\.0+$", re.ASCII)
_FRACTION = re.compile(r"^-?\d+\.\d+(e[-+]?\d\d?)?$", re.ASCII)
#: R writes 100000 as 1e+05, and pandas does the like for float32. No id is spelled with a plus.
_SCIENTIFIC = re.compile(r"^-?\d(\.\d+)?e\+(0\d|1[0-5])$", re.ASCII)
#: A number of fewer characters is already as short as float32 would spell it.
_SHORTEST_WIDENED = 9
#: From here on, the shortest spelling of a float32 may be another whole number than it holds.
_EXACT_FLOAT32 = 2**24
_SPELLED_BY_ARROW = [
    getattr(pa.types, f"is_{kind}")
    for kind in ("string", "large_string", "string_view", "integer", "null", "decimal256")
]
_BYTES = [
    getattr(pa.types, f"is_{kind}")
    for kind in ("binary", "large_binary", "binary_view", "fixed_size_binary")
]


def tidy_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def tidy_value(value: object) -> str | None:
    """A plain value or a list of them as text, without what saving it may have added."""
    if isinstance(value, list | tuple):
        items = filter(None, map(tidy_value, value))
        value = SEPARATOR.join(item.replace(SEPARATOR, INNER_SEPARATOR) for item in items)
    text = unicodedata.normalize("NFC", str("" if value is None else value).strip(_PADDING))
    whole = _WHOLE.fullmatch(text)
    text = whole[1] if whole else text
    return _WORDS.get(text.lower(), text)


def tidy(text: pa.Array) -> pa.Array:
    """`tidy_value` of each. That is slow, so it is left to the few that need it."""
    # One look at all the bytes spares most columns most passes.
    is_ascii = (data := raw(text)[0]).isascii()
    if not is_ascii or b" " in data or b"\t" in data:
        text = pc.utf8_trim(text, _PADDING)
    if b"." in data and b".0" in data:
        text = pc.replace_substring_regex(text, _WHOLE.pattern, r"\1")
    is_odd = pc.less_equal(pc.binary_length(text), max(map(len, _WORDS))).fill_null(False)
    is_word = pc.is_in(pc.ascii_lower(text.filter(is_odd)), pa.array(_WORDS, TEXT))
    is_odd = pc.replace_with_mask(is_odd, is_odd, is_word)
    if not is_ascii:
        is_odd = pc.or_(is_odd, pc.invert(pc.string_is_ascii(text))).fill_null(False)
    odd = pa.array(map(tidy_value, text.filter(is_odd).to_pylist()), TEXT)
    return pc.replace_with_mask(text, is_odd, odd) if len(odd) else text


def narrow_value(text: str | None) -> str | None:
    """Spells a float32 that was widened as the float32 is: 0.10000000149011612 becomes 0.1.

    Python and JSON have no float32, so the same price arrives in both forms.
    """
    if text is None or len(text) < _SHORTEST_WIDENED or not _FRACTION.fullmatch(text):
        return text
    number = float(text)
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if float(single) != number:
        return text
    shortest = float(str(single))
    return text if shortest == number else tidy_value(shortest)


def narrow(text: pa.Array) -> pa.Array:
    """`narrow_value` of each."""
    if b"." not in raw(text)[0]:
        return text
    is_long = pc.greater_equal(pc.binary_length(text), _SHORTEST_WIDENED).fill_null(False)
    long = text.filter(is_long)
    fractions = pc.if_else(pc.match_substring_regex(long, _FRACTION.pattern), long, None)
    numbers = fractions.cast(pa.float64())
    singles = numbers.cast(pa.float32(), safe=False)
    is_single = pc.equal(singles.cast(pa.float64()), numbers).fill_null(False)
    if not is_single.true_count:
        return text
    shortest = pc.if_else(is_single, singles, None).cast(TEXT)
    is_widened = pc.not_equal(shortest.cast(pa.float64()), numbers).fill_null(False)
    narrowed = pc.if_else(is_widened, shortest, long)
    # Arrow and Python write exponents differently, and start to use them at other sizes.
    sizes = pc.abs(numbers)
    is_extreme = pc.or_(pc.less(sizes, 1e-3), pc.greater(sizes, 1e6)).fill_null(False)
    is_extreme = pc.and_(is_extreme, is_widened)
    extreme = pa.array(map(narrow_value, long.filter(is_extreme).to_pylist()), TEXT)
    narrowed = pc.replace_with_mask(narrowed, is_extreme, extreme)
    return pc.replace_with_mask(text, is_long, narrowed)


def written_out_value(text: str | None) -> str | None:
    """Spells a number such as 1e+05 with all its digits, as an integer column has it."""
    return tidy_value(float(text)) if text and _SCIENTIFIC.fullmatch(text) else text


def written_out(text: pa.Array) -> pa.Array:
    """`written_out_value` of each."""
    if b"e+" not in raw(text)[0]:
        return text
    is_scientific = pc.match_substring_regex(text, _SCIENTIFIC.pattern).fill_null(False)
    plain = pa.array(map(written_out_value, text.filter(is_scientific).to_pylist()), TEXT)
    return pc.replace_with_mask(text, is_scientific, plain)


def canonical_value(value: object) -> str | None:
    """The text that a ready model knows a value by."""
    return narrow_value(written_out_value(tidy_value(value)))


def canonical(text: pa.Array) -> pa.Array:
    """`canonical_value` of each."""
    return canonical_numbers(tidy(text))


def canonical_numbers(text: pa.Array) -> pa.Array:
    """What `canonical` does to text that is `tidy` already."""
    return narrow(written_out(text))


def is_readable(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind.value_type if is_list(kind) else kind)


def as_cells(array: Any) -> Cells:
    """The text of a column of any readable type, before it is made `canonical`."""
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if pa.types.is_dictionary(array.type):
        return as_cells(array.dictionary_decode())
    if is_list(array.type):
        return _joined_lists(array)
    if pa.types.is_integer(array.type):
        cells = Cells.of(array)
        return Cells(cells.values.cast(TEXT), cells.codes)
    if any(is_kind(array.type) for is_kind in _BYTES):
        # Bytes that are no UTF-8, such as a digest's, are spelled with escapes.
        array = _selected("coalesce(try(decode(x)), x::VARCHAR)", array.cast(pa.large_binary()))
    elif not any(is_kind(array.type) for is_kind in _SPELLED_BY_ARROW):
        # Stored vocabularies have dates, decimals and floats as DuckDB spells them.
        array = _selected("x::VARCHAR", _wide_enough(array))
    cells = Cells.of(array if pa.types.is_string(array.type) else array.cast(TEXT))
    return Cells(cells.values.cast(TEXT), cells.codes)


def _joined_lists(array: pa.Array) -> Cells:
    items = as_cells(array.flatten())
    text = pc.replace_substring(tidy(items.values), SEPARATOR, INNER_SEPARATOR).take(items.codes)
    ends = np.append(0, pc.list_value_length(array).fill_null(0)).cumsum()
    kept = np.append(0, pc.is_valid(text)).cumsum()
    lists = pa.LargeListArray.from_arrays(kept[ends], text.drop_null())
    return Cells.of(pc.binary_join(lists, pa.scalar(SEPARATOR, TEXT)))


def _wide_enough(array: pa.Array) -> pa.Array:
    """In a type whose spelling of a whole number is exact, and has a digit before the point."""
    if pa.types.is_decimal(array.type) and array.type.precision <= array.type.scale < 38:
        return array.cast(pa.decimal128(38, array.type.scale))
    if pa.types.is_float16(array.type):
        return array.cast(pa.float32())
    if pa.types.is_float32(array.type) and (pc.max(pc.abs(array)).as_py() or 0) > _EXACT_FLOAT32:
        return array.cast(pa.float64())
    return array


def _selected(expression: str, array: pa.Array) -> Any:
    with database.shared().cursor() as cursor:
        return cursor.from_arrow(pa.table({"x": array})).select(expression).to_arrow_table()[0]
