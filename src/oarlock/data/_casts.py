"""A column of any format as the type that the user has declared."""

import typing
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.columns.arrow import decoded, is_list, is_text
from oarlock.data._cells import NUMBER, SEPARATOR, TEXT
from oarlock.data._spelling import as_cells, tidy

_TYPES = {
    int: pa.int64(),
    float: pa.float32(),
    bool: pa.bool_(),
    str: TEXT,
    bytes: pa.large_binary(),
}
_NUMERIC = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
_ADVICE = {
    pa.int64(): "an integer of 64 bits. Correct it, or declare the column as another type",
    pa.float32(): "a number that float32 holds. Correct it, or declare the column as int or str",
    pa.bool_(): "true, false, 1 or 0. Correct it, or declare the column as str",
    TEXT: "UTF-8 text. Declare the column as bytes",
}


class CellError(ValueError):
    def __init__(self, position: int, cause: str = "") -> None:
        super().__init__(cause)
        self.position = position


def schema_of(columns: Mapping[str, Any]) -> pa.Schema:
    if not isinstance(columns, Mapping) or not columns or not all(type(n) is str for n in columns):
        raise TypeError(
            f'columns is a dict from names to types, as in {{"item": str}}; got {columns!r:.200}.'
        )
    fields = {}
    for name, declared in columns.items():
        inner = typing.get_args(declared) if typing.get_origin(declared) is list else ()
        item = inner[0] if len(inner) == 1 else declared
        if not isinstance(item, type) or item not in _TYPES:
            raise TypeError(
                f"Column {name!r} must be int, float, bool, str or bytes, or a list of one, as in "
                f"list[str]; got {declared!r}."
            )
        fields[name] = pa.large_list(_TYPES[item]) if inner else _TYPES[item]
    return pa.schema(fields)


def cast(array: Any, kind: pa.DataType, has_lists: bool) -> pa.Array:
    """Raises a `CellError` with the first row that does not fit.

    A format without lists of its own writes them as text.
    """
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    is_split = is_list(kind) and not has_lists
    items, lengths = _items(pc.split_pattern(array, SEPARATOR) if is_split else array, kind)
    items = tidy(items) if is_split else items
    ends, item_kind = np.cumsum(lengths), kind.value_type if is_list(kind) else kind
    if not is_list(kind) and (lengths > 1).any():
        row = int((lengths > 1).argmax())
        raise CellError(row, f"has {lengths[row]} values. Declare the column as a list")
    try:
        values = _converted(items, item_kind)
    except CellError as error:
        cause = f"has {items[error.position].as_py()!r:.60}, and not {_ADVICE[item_kind]}"
        raise CellError(int(np.searchsorted(ends, error.position, "right")), cause) from None
    if is_list(kind):
        return pa.LargeListArray.from_arrays(np.append(0, ends), values)
    return values if lengths.all() else values.take(pa.array(ends - 1, mask=lengths == 0))


def _items(array: pa.Array, kind: pa.DataType) -> tuple[pa.Array, np.ndarray]:
    """The values of all cells in turn, and how many each cell has."""
    if is_list((array := _plain(array)).type):
        return _plain(array.flatten()), np.asarray(pc.list_value_length(array).fill_null(0))
    if not is_list(kind):
        return array, np.ones(len(array), np.int64)
    is_present = pc.invert(pc.is_null(array, nan_is_null=True))
    return array.filter(is_present), np.asarray(is_present, np.int64)


def _plain(array: pa.Array) -> pa.Array:
    array = decoded(array)
    if pa.types.is_binary_view(array.type) or pa.types.is_fixed_size_binary(array.type):
        return array.cast(pa.large_binary())
    return array


def _converted(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_floating(values.type):
        values = values.cast(pa.float32()) if pa.types.is_float16(values.type) else values
        # This is how pandas stores a missing number.
        values = pc.if_else(pc.is_nan(values), None, values)
    is_wanted_as_text = kind in (TEXT, pa.large_binary())
    if is_wanted_as_text and is_text(values):
        return _exactly(values, kind)
    if not is_wanted_as_text and any(is_kind(values.type) for is_kind in _NUMERIC):
        return _from_numbers(values, kind)
    # Each distinct value is worked on once.
    cells = as_cells(_exactly(values, TEXT) if is_text(values) else values)
    text = tidy(cells.values)
    try:
        return (text.cast(kind) if is_wanted_as_text else _parsed(text, kind)).take(cells.codes)
    except CellError as error:
        raise CellError(int((cells.codes == error.position).argmax())) from None


def _parsed(text: pa.Array, kind: pa.DataType) -> pa.Array:
    for word, digit in ("false", "0"), ("true", "1"):
        text = pc.if_else(pc.equal(text, word), pa.scalar(digit, TEXT), text)
    _require(pc.match_substring_regex(text, NUMBER + "|^[-+]?(?i:inf|infinity)$"))
    if kind != pa.int64():
        return _from_numbers(text.cast(pa.float64()), kind)
    # Only such as R's 1e+05 go through a float, which would round a long id.
    is_plain = pc.match_substring_regex(text, r"^[-+]?\d+$")
    others = _from_numbers(pc.if_else(is_plain, None, text).cast(pa.float64()), kind)
    return pc.coalesce(_exactly(pc.utf8_ltrim(pc.if_else(is_plain, text, None), "+"), kind), others)


def _from_numbers(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if kind == pa.int64():
        if pa.types.is_floating(values.type):
            # From here on, a float may stand for any of several ids.
            _require(pc.less(pc.abs(values), 2.0 ** (24 if values.type == pa.float32() else 53)))
        return _exactly(values, kind)
    floats = values.cast(pa.float32(), safe=False)
    if kind == pa.bool_():
        _require(pc.or_(pc.equal(floats, 0), pc.equal(floats, 1)))
    elif not pa.types.is_float32(values.type):
        exact, rounded = values.cast(pa.float64(), safe=False), floats.cast(pa.float64())
        _require(pc.equal(pc.is_inf(rounded), pc.is_inf(exact)))
        # Any number is rounded a little, but a time in seconds would lose whole minutes.
        sizes, errors = pc.abs(exact), pc.abs(pc.subtract(rounded, exact))
        may_be_time = pc.and_(pc.greater(sizes, 2.0**27), pc.less(sizes, 2.0**63))
        _require(pc.invert(pc.and_(may_be_time, pc.greater_equal(errors, 1.0))))
    return floats.cast(kind)


def _require(is_fine: pa.Array) -> None:
    if (position := pc.index(is_fine, False).as_py()) >= 0:
        raise CellError(position)


def _exactly(values: pa.Array, kind: pa.DataType, start: int = 0) -> pa.Array:
    try:
        return values.cast(kind)
    except pa.ArrowInvalid:
        if not (half := len(values) // 2):
            raise CellError(start) from None
    # Arrow does not say where it failed, so one of the halves does.
    _exactly(values[:half], kind, start)
    return _exactly(values[half:], kind, start + half)
