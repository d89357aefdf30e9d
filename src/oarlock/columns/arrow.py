"""Reads a table's column as flat values and a length for each row."""

from typing import Any, TypeAlias

import farmhash
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock._base.checks import suggest

#: Whatever `pa.table` takes: an Arrow, pandas or Polars table, or a dict of columns.
TableLike: TypeAlias = object


def check_key(key: object) -> None:
    if not isinstance(key, str):
        raise TypeError(f"A column's key must be the name of a column, got {key!r}.")


def flat(table: Any, key: str) -> tuple[pa.Array, NDArray[np.int64]]:
    """A null in a list is still among the values."""
    table = table if isinstance(table, pa.Table | pa.RecordBatch) else pa.table(table)
    if key not in table.column_names:
        raise ValueError(f"The table has no column {key!r}. {suggest(key, table.column_names)}")
    values = table[key]
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if is_list(values.type):
        lengths, values = pc.list_value_length(values).fill_null(0), values.flatten()
    else:
        lengths = pc.is_valid(values)
    lengths = lengths.to_numpy(zero_copy_only=False).astype(np.int64)
    values = decoded(values)
    return (values if is_list(table[key].type) else values.drop_null()), lengths


def decoded(values: pa.Array) -> pa.Array:
    """Without the encodings that many of Arrow's functions refuse."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    return values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values


def present(table: Any, key: str) -> tuple[pa.Array, NDArray[np.int64]]:
    values, lengths = flat(table, key)
    if values.null_count:
        seen = np.cumsum(np.append(0, pc.is_valid(values).to_numpy(zero_copy_only=False)))
        values, lengths = values.drop_null(), np.diff(seen[np.append(0, np.cumsum(lengths))])
    return values, lengths


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def integers(key: str, values: pa.Array) -> pa.Array:
    """Whole floats count, since that is how pandas stores integers with gaps."""
    if pa.types.is_integer(values.type):
        return values
    if not len(values):
        return pa.array([], pa.int64())
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        is_exact = (numbers == np.round(numbers)) & (np.spacing(np.abs(numbers)) <= 1)
        if is_exact.all():
            return pa.array(numbers.astype(np.int64))
        raise ValueError(
            f"Column {key!r} has {numbers[~is_exact][0]}, which is no exact integer. Store ids as "
            "integers or text, or use Bucketized."
        )
    raise ValueError(f"Column {key!r} holds {values.type}, which cannot be used as ids here.")


def as_bytes(key: str, values: pa.Array) -> pa.Array:
    """An integer is its decimal text."""
    text = values if is_text(values) else integers(key, values).cast(pa.large_string())
    return text.cast(pa.large_binary())


def floats(key: str, values: pa.Array) -> NDArray[np.float32]:
    kind = values.type
    if len(values) and not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        raise ValueError(f"Column {key!r} holds {kind}, and numbers are needed.")
    return values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)


def fingerprints(text: pa.Array) -> NDArray[np.uint64]:
    """FarmHash's Fingerprint64, computed once for each distinct value."""
    encoded = text.dictionary_encode()
    distinct = np.fromiter(map(farmhash.fingerprint64, encoded.dictionary.to_pylist()), np.uint64)
    return distinct[encoded.indices.to_numpy()]
