"""Converts a column of any format to the type that the user of a `Reader` has declared.

A conversion that would change an id or a time is refused, with the row that it fails on.
"""

import typing
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.columns.arrow import decoded, is_list, is_text
from oarlock.data.cells import NUMBER_PATTERN, SEPARATOR, TEXT, ArrowColumn, Integers, contiguous
from oarlock.data.spelling import as_cells, tidy

_ARROW_TYPES = {
    int: pa.int64(),
    float: pa.float32(),
    bool: pa.bool_(),
    str: TEXT,
    bytes: pa.large_binary(),
}
_NUMERIC_TYPES = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
#: What a cell of each type must be, and the way out if it is not.
_REQUIREMENTS = {
    pa.int64(): "an integer of 64 bits. Correct it, or declare the column as another type",
    pa.float32(): "a number that float32 holds. Correct it, or declare the column as int or str",
    pa.bool_(): "true, false, 1 or 0. Correct it, or declare the column as str",
    TEXT: "UTF-8 text. Declare the column as bytes",
}


class CellError(ValueError):
    """The element at `position` cannot be converted."""

    def __init__(self, position: int, cause: str = "") -> None:
        super().__init__(cause)
        self.position = position


def arrow_schema(columns: Mapping[str, object]) -> pa.Schema:
    """Translates declarations such as `{"item": str, "tags": list[int]}`."""
    if not isinstance(columns, Mapping) or not columns or not all(type(n) is str for n in columns):
        raise TypeError(
            f'columns is a dict from names to types, as in {{"item": str}}; got {columns!r:.200}.'
        )
    fields = {}
    for name, declared in columns.items():
        arguments = typing.get_args(declared) if typing.get_origin(declared) is list else ()
        item = arguments[0] if len(arguments) == 1 else declared
        if not isinstance(item, type) or item not in _ARROW_TYPES:
            raise TypeError(
                f"Column {name!r} must be int, float, bool, str or bytes, or a list of one, as in "
                f"list[str]; got {declared!r}."
            )
        fields[name] = pa.large_list(_ARROW_TYPES[item]) if arguments else _ARROW_TYPES[item]
    return pa.schema(fields)


def cast(column: ArrowColumn, dtype: pa.DataType, format_has_lists: bool) -> pa.Array:
    """Converts a column to one of the types that `arrow_schema` gives.

    Args:
        column: As the source stores it.
        dtype: The type to convert to.
        format_has_lists: If it is false, cells are untidy text, and a list has separators between
            its items.

    Raises:
        CellError: For the first row that does not fit.
    """
    array = contiguous(column)
    wants_lists = is_list(dtype)
    if not format_has_lists:
        cells = as_cells(array)
        array = tidy(cells.array).take(cells.codes)
    if wants_lists and not format_has_lists:
        items, lengths = _flatten(pc.split_pattern(array, SEPARATOR), wants_lists)
        items = tidy(items)
    else:
        items, lengths = _flatten(array, wants_lists)
    if not wants_lists and (lengths > 1).any():
        row = int((lengths > 1).argmax())
        raise CellError(row, f"has {lengths[row]} values. Declare the column as a list")

    ends = np.cumsum(lengths)
    item_type = dtype.value_type if wants_lists else dtype
    try:
        values = _convert(items, item_type)
    except CellError as error:
        cause = f"has {items[error.position].as_py()!r:.60}, and not {_REQUIREMENTS[item_type]}"
        raise CellError(int(np.searchsorted(ends, error.position, "right")), cause) from None
    if wants_lists:
        return pa.LargeListArray.from_arrays(np.append(np.int64(0), ends), values)
    return values if lengths.all() else values.take(pa.array(ends - 1, mask=lengths == 0))


def _flatten(array: pa.Array, wants_lists: bool) -> tuple[pa.Array, Integers]:
    """Returns the values of all cells in turn, and how many each cell has."""
    array = _in_plain_layout(array)
    if is_list(array.type):
        lengths = np.asarray(pc.list_value_length(array).fill_null(0))
        return _in_plain_layout(array.flatten()), lengths
    if not wants_lists:
        return array, np.ones(len(array), np.int64)
    is_present = pc.invert(pc.is_null(array, nan_is_null=True))
    return array.filter(is_present), np.asarray(is_present, np.int64)


def _in_plain_layout(array: pa.Array) -> pa.Array:
    """Undoes dictionaries, views and fixed sizes, which many of Arrow's functions do not take."""
    array = decoded(array)
    if pa.types.is_binary_view(array.type) or pa.types.is_fixed_size_binary(array.type):
        return array.cast(pa.large_binary())
    return array


def _convert(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Converts values that are not lists."""
    if pa.types.is_floating(values.type):
        if pa.types.is_float16(values.type):
            values = values.cast(pa.float32())
        # NaN is how pandas stores a missing number.
        values = pc.if_else(pc.is_nan(values), None, values)
    wants_text = dtype in (TEXT, pa.large_binary())
    if wants_text and is_text(values):
        return _cast_exactly(values, dtype)
    if not wants_text and any(is_type(values.type) for is_type in _NUMERIC_TYPES):
        return _convert_numbers(values, dtype)

    # Everything else goes through text, where each distinct value is worked on once.
    cells = as_cells(_cast_exactly(values, TEXT) if is_text(values) else values)
    text = tidy(cells.array)
    try:
        return (text.cast(dtype) if wants_text else _parse(text, dtype)).take(cells.codes)
    except CellError as error:
        raise CellError(int((cells.codes == error.position).argmax())) from None


def _parse(text: pa.Array, dtype: pa.DataType) -> pa.Array:
    for word, digit in ("false", "0"), ("true", "1"):
        text = pc.if_else(pc.equal(text, word), pa.scalar(digit, TEXT), text)
    _require(pc.match_substring_regex(text, NUMBER_PATTERN + "|^[-+]?(?i:inf|infinity)$"))
    if dtype != pa.int64():
        return _convert_numbers(text.cast(pa.float64()), dtype)
    # A float would round a long id, so only forms such as R's 1e+05 go through one.
    is_digits = pc.match_substring_regex(text, r"^[-+]?\d+$")
    from_floats = _convert_numbers(pc.if_else(is_digits, None, text).cast(pa.float64()), dtype)
    from_digits = _cast_exactly(pc.utf8_ltrim(pc.if_else(is_digits, text, None), "+"), dtype)
    return pc.coalesce(from_digits, from_floats)


def _convert_numbers(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    if dtype == pa.int64():
        if pa.types.is_floating(values.type):
            # Past its significant bits, a float may stand for any of several ids.
            significant_bits = 24 if values.type == pa.float32() else 53
            _require(pc.less(pc.abs(values), 2.0**significant_bits))
        return _cast_exactly(values, dtype)
    floats = values.cast(pa.float32(), safe=False)
    if dtype == pa.bool_():
        _require(pc.or_(pc.equal(floats, 0), pc.equal(floats, 1)))
    elif not pa.types.is_float32(values.type):
        _check_rounding(values.cast(pa.float64(), safe=False), floats.cast(pa.float64()))
    return floats.cast(dtype)


def _check_rounding(exact: pa.Array, rounded: pa.Array) -> None:
    """Any number is rounded a little, but none may overflow, and a time must keep its seconds."""
    _require(pc.equal(pc.is_inf(rounded), pc.is_inf(exact)))
    sizes = pc.abs(exact)
    errors = pc.abs(pc.subtract(rounded, exact))
    may_be_time = pc.and_(pc.greater(sizes, 2.0**27), pc.less(sizes, 2.0**63))
    _require(pc.invert(pc.and_(may_be_time, pc.greater_equal(errors, 1.0))))


def _require(is_valid: pa.Array) -> None:
    position = pc.index(is_valid, False).as_py()
    if position >= 0:
        raise CellError(position)


def _cast_exactly(values: pa.Array, dtype: pa.DataType, offset: int = 0) -> pa.Array:
    """Casts without loss. Arrow does not say where it fails, so that is found by bisection."""
    try:
        return values.cast(dtype)
    except pa.ArrowInvalid:
        if len(values) <= 1:
            raise CellError(offset) from None
    half = len(values) // 2
    _cast_exactly(values[:half], dtype, offset)
    return _cast_exactly(values[half:], dtype, offset + half)
