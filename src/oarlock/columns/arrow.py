"""Helpers for Arrow arrays: flattening a table's column, converting its values, and hashing them.

The feature columns are built on these, and other packages use the type tests and `fingerprints`.
A function that takes a `key` uses it to name the column in its errors.
"""

from typing import TypeAlias

import farmhash
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock._base.checks import suggest

#: Whatever `pa.table` takes: an Arrow, pandas or Polars table, or a dict of columns.
TableLike: TypeAlias = object


def check_key(key: object) -> None:
    """Raises a TypeError unless `key` could name a column."""
    if not isinstance(key, str):
        raise TypeError(f"A column's key must be the name of a column, got {key!r}.")


def is_list(kind: pa.DataType) -> bool:
    """Returns whether a type is any of Arrow's lists."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(values: pa.Array) -> bool:
    """Returns whether an array holds strings or bytes."""
    return values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def decoded(values: pa.Array) -> pa.Array:
    """Undoes dictionary encoding and string views, which many of Arrow's functions refuse."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    return values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values


def flatten_column(table: TableLike, key: str) -> tuple[pa.Array, NDArray[np.int64]]:
    """Returns all values of a column in one array, and how many of them each row has.

    A null cell has no values. A null inside a list is kept, so that the list stays aligned with a
    list of weights.

    Raises:
        ValueError: If the table has no such column.
    """
    arrow_table = table if isinstance(table, pa.Table | pa.RecordBatch) else pa.table(table)
    names = arrow_table.column_names
    if key not in names:
        raise ValueError(f"The table has no column {key!r}. {suggest(key, names)}")
    column = arrow_table[key]
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if is_list(column.type):
        lengths = pc.list_value_length(column).fill_null(0)
        values = decoded(column.flatten())
    else:
        lengths = pc.is_valid(column)
        values = decoded(column).drop_null()
    return values, lengths.to_numpy(zero_copy_only=False).astype(np.int64)


def flatten_without_nulls(table: TableLike, key: str) -> tuple[pa.Array, NDArray[np.int64]]:
    """Like `flatten_column`, but also drops the nulls inside lists."""
    values, lengths = flatten_column(table, key)
    if not values.null_count:
        return values, lengths
    is_valid = pc.is_valid(values).to_numpy(zero_copy_only=False)
    valid_before = np.cumsum(np.append(np.int64(0), is_valid))
    offsets = np.append(np.int64(0), np.cumsum(lengths))
    return values.drop_null(), np.diff(valid_before[offsets])


def as_integers(key: str, values: pa.Array) -> pa.Array:
    """Returns the values as integers. Whole floats count, as pandas uses them for gaps.

    Raises:
        ValueError: If a float is not whole or too large to be exact, or the values are no numbers.
    """
    if pa.types.is_integer(values.type):
        return values
    if not len(values):
        return pa.array([], pa.int64())
    if not pa.types.is_floating(values.type):
        raise ValueError(f"Column {key!r} holds {values.type}, which cannot be used as ids here.")
    numbers = values.to_numpy(zero_copy_only=False)
    is_exact = (numbers == np.round(numbers)) & (np.spacing(np.abs(numbers)) <= 1)
    if not is_exact.all():
        raise ValueError(
            f"Column {key!r} has {numbers[~is_exact][0]}, which is no exact integer. Store ids as "
            "integers or text, or use Bucketized."
        )
    return pa.array(numbers.astype(np.int64))


def as_bytes(key: str, values: pa.Array) -> pa.Array:
    """Returns text as its bytes, and an integer as the bytes of its decimal digits."""
    text = values if is_text(values) else as_integers(key, values).cast(pa.large_string())
    return text.cast(pa.large_binary())


def as_floats(key: str, values: pa.Array) -> NDArray[np.float32]:
    """Returns integers or floats as float32, with NaN for a null."""
    kind = values.type
    if len(values) and not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        raise ValueError(f"Column {key!r} holds {kind}, and numbers are needed.")
    return values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)


def fingerprints(text: pa.Array) -> NDArray[np.uint64]:
    """Returns FarmHash's Fingerprint64 of each string. The array must have no nulls."""
    # The hash is called from Python, so each distinct value is hashed only once.
    encoded = text.dictionary_encode()
    distinct = np.fromiter(map(farmhash.fingerprint64, encoded.dictionary.to_pylist()), np.uint64)
    return distinct[encoded.indices.to_numpy()]
