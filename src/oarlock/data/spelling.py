"""Gives each value one canonical text, whatever its type and whichever program saved it.

The id 12 may arrive as an integer, as "12.0" from pandas or as " 12" from a spreadsheet, and must
find the same row of a table each time. Training, `predict` and an export all read their cells
through this module.

Each rule has two forms that must agree: one for an Arrow array, and one for a Python value, since
a single row cannot afford Arrow's cost per call. A property test compares them.
"""

import re
import struct
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.columns.arrow import is_list
from oarlock.data import database
from oarlock.data.cells import (
    INNER_SEPARATOR,
    SEPARATOR,
    TEXT,
    ArrowColumn,
    Cells,
    contiguous,
    text_buffers,
)

PADDING = " \t\u00a0"
_MISSING_WORDS = "", "na", "n/a", "#n/a", "nan", "-nan", "null"
#: The spelling of some words, in whatever letter case they come. None is a missing value.
_SPECIAL_WORDS = {"true": "true", "false": "false", "-0": "0"} | dict.fromkeys(_MISSING_WORDS)
_LONGEST_SPECIAL_WORD = max(map(len, _SPECIAL_WORDS))
#: Each of those words but the empty one has one of these, and numbers and many ids have none.
_SPECIAL_WORD_BYTES = b"nNsSuU-"
_is_simple_word = re.compile(r"[\w:/-]+", re.ASCII).fullmatch
#: One missing value makes pandas write every integer of a column as 12.0.
_WHOLE_FLOAT = re.compile(r"^(-?\d+)\.0+$", re.ASCII)
_FRACTION = re.compile(r"^-?\d+\.\d+(e[-+]?\d\d?)?$", re.ASCII)
#: R writes 100000 as 1e+05, and pandas does the like for float32. No id is spelled with a plus.
_SCIENTIFIC = re.compile(r"^-?\d(\.\d+)?e\+(0\d|1[0-5])$", re.ASCII)
#: A number of fewer characters is already as short as float32 would spell it.
_SHORTEST_WIDENED = 9
#: From here on, the shortest spelling of a float32 may be another whole number than it holds.
_EXACT_FLOAT32 = 2**24
_FLOAT32 = struct.Struct("f")
_TYPES_SPELLED_BY_ARROW = (
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_string_view,
    pa.types.is_null,
    pa.types.is_decimal256,
)
_BINARY_TYPES = (
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_binary_view,
    pa.types.is_fixed_size_binary,
)


def canonical_value(value: object) -> str | None:
    """Returns the text that a ready model knows a value by, or None if the value is missing."""
    # A server reads thousands of values for one request, and most need none of the rules.
    if type(value) is str:
        if _is_simple_word(value):
            return _SPECIAL_WORDS.get(value.lower(), value)
    elif type(value) is int:
        return str(value)
    elif type(value) is float and 1e-4 <= abs(value) < 1e15:
        if value.is_integer():
            return str(int(value))
        is_single = _FLOAT32.unpack(_FLOAT32.pack(value))[0] == value
        return _narrow_value(repr(value)) if is_single else repr(value)
    return _narrow_value(_expand_value(tidy_value(value)))


def are_canonical(words: Sequence[str]) -> bool:
    """Tells at a glance that `canonical_value` changes none of these. False proves nothing."""
    is_simple = _is_simple_word("".join(words)) is not None
    return is_simple and _SPECIAL_WORDS.keys().isdisjoint(" ".join(words).lower().split(" "))


def canonical(text: pa.Array) -> pa.Array:
    """Applies `canonical_value` to each element."""
    return _narrow(_expand(tidy(text)))


def tidy_name(name: str) -> str:
    """Removes the padding of a column's name, and gives its accents one encoding."""
    return unicodedata.normalize("NFC", name.strip())


def folded_name(name: str) -> str:
    """Returns what a column is looked up by, so that its letter case does not matter."""
    return tidy_name(name).casefold()


def tidy_value(value: object) -> str | None:
    """Turns a plain value, or a list of them, into text without what saving may have added."""
    if isinstance(value, list | tuple):
        items = filter(None, map(tidy_value, value))
        value = SEPARATOR.join(item.replace(SEPARATOR, INNER_SEPARATOR) for item in items)
    text = unicodedata.normalize("NFC", str("" if value is None else value).strip(PADDING))
    whole_float = _WHOLE_FLOAT.fullmatch(text)
    if whole_float:
        text = whole_float[1]
    return _SPECIAL_WORDS.get(text.lower(), text)


def tidy(text: pa.Array) -> pa.Array:
    """Applies `tidy_value` to each element."""
    # One look at all the bytes spares most columns most passes.
    data = text_buffers(text).data
    is_ascii = data.isascii()
    if not is_ascii or b" " in data or b"\t" in data:
        text = pc.utf8_trim(text, PADDING)
    if b"." in data and b".0" in data:
        text = pc.replace_substring_regex(text, _WHOLE_FLOAT.pattern, r"\1")

    # Python is slow, so it gets only the special words and the text that is not ASCII.
    lengths = pc.binary_length(text)
    if is_ascii and pc.min(lengths).as_py() and not any(x in data for x in _SPECIAL_WORD_BYTES):
        return text
    is_short = pc.less_equal(lengths, _LONGEST_SPECIAL_WORD).fill_null(False)
    is_special = pc.is_in(pc.ascii_lower(text.filter(is_short)), pa.array(_SPECIAL_WORDS, TEXT))
    needs_python = pc.replace_with_mask(is_short, is_short, is_special)
    if not is_ascii:
        needs_python = pc.or_(needs_python, pc.invert(pc.string_is_ascii(text))).fill_null(False)
    tidied = pa.array(map(tidy_value, text.filter(needs_python).to_pylist()), TEXT)
    return pc.replace_with_mask(text, needs_python, tidied) if len(tidied) else text


def _narrow_value(text: str | None) -> str | None:
    """Spells a widened float32 as the float32 itself: 0.10000000149011612 becomes 0.1.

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


def _narrow(text: pa.Array) -> pa.Array:
    """Applies `_narrow_value` to each element."""
    if b"." not in text_buffers(text).data:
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
    extreme = pa.array(map(_narrow_value, long.filter(is_extreme).to_pylist()), TEXT)
    narrowed = pc.replace_with_mask(narrowed, is_extreme, extreme)
    return pc.replace_with_mask(text, is_long, narrowed)


def _expand_value(text: str | None) -> str | None:
    """Spells a number such as 1e+05 with all its digits, as an integer column has it."""
    return tidy_value(float(text)) if text and _SCIENTIFIC.fullmatch(text) else text


def _expand(text: pa.Array) -> pa.Array:
    """Applies `_expand_value` to each element."""
    if b"+" not in text_buffers(text).data:
        return text
    is_scientific = pc.match_substring_regex(text, _SCIENTIFIC.pattern).fill_null(False)
    expanded = pa.array(map(_expand_value, text.filter(is_scientific).to_pylist()), TEXT)
    return pc.replace_with_mask(text, is_scientific, expanded)


def is_readable(dtype: pa.DataType) -> bool:
    """Returns whether a column of this type holds plain values or lists of them."""
    return not pa.types.is_nested(dtype.value_type if is_list(dtype) else dtype)


def as_cells(column: ArrowColumn) -> Cells:
    """Turns a column of any readable type into text, which is not yet `canonical`."""
    if pa.types.is_string(column.type) or pa.types.is_integer(column.type):
        return _encode_then_cast(column)
    array = contiguous(column)
    if pa.types.is_dictionary(array.type):
        return as_cells(array.dictionary_decode())
    if is_list(array.type):
        return _join_lists(array)
    if any(is_type(array.type) for is_type in _BINARY_TYPES):
        # Bytes that are not UTF-8, such as a digest's, are spelled with escapes.
        array = _evaluate("coalesce(try(decode(x)), x::VARCHAR)", array.cast(pa.large_binary()))
    elif not any(is_type(array.type) for is_type in _TYPES_SPELLED_BY_ARROW):
        # Stored vocabularies have dates, decimals and floats as DuckDB spells them.
        array = _evaluate("x::VARCHAR", _widen(array))
    return _encode_then_cast(array.cast(TEXT))


def _encode_then_cast(column: ArrowColumn) -> Cells:
    """Casts only the distinct values to `TEXT`."""
    cells = Cells.from_arrow(column)
    return Cells(cells.array.cast(TEXT), cells.codes)


def _join_lists(array: pa.Array) -> Cells:
    """Spells each list as its items with separators between them, less the missing ones."""
    items = as_cells(array.flatten())
    text = pc.replace_substring(tidy(items.array), SEPARATOR, INNER_SEPARATOR).take(items.codes)
    offsets = np.append(np.int64(0), pc.list_value_length(array).fill_null(0)).cumsum()
    present_before = np.append(np.int64(0), pc.is_valid(text)).cumsum()
    lists = pa.LargeListArray.from_arrays(present_before[offsets], text.drop_null())
    return Cells.from_arrow(pc.binary_join(lists, pa.scalar(SEPARATOR, TEXT)))


def _widen(array: pa.Array) -> pa.Array:
    """Casts to a type that spells whole numbers exactly, and has a digit before the point."""
    if pa.types.is_decimal(array.type) and array.type.precision <= array.type.scale < 38:
        return array.cast(pa.decimal128(38, array.type.scale))
    if pa.types.is_float16(array.type):
        return array.cast(pa.float32())
    if pa.types.is_float32(array.type) and (pc.max(pc.abs(array)).as_py() or 0) > _EXACT_FLOAT32:
        return array.cast(pa.float64())
    return array


def _evaluate(expression: str, x: pa.Array) -> pa.ChunkedArray:
    """Has DuckDB evaluate an SQL expression of the column `x`."""
    with database.shared().cursor() as cursor:
        return cursor.from_arrow(pa.table({"x": x})).select(expression).to_arrow_table()[0]
