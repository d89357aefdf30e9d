"""Reads a table in memory through the same interface as a file."""

import hashlib
import itertools
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from oarlock.data import in_memory
from oarlock.data.cells import ArrowColumn
from oarlock.data.sources._source import Block, Source


class FrameSource(Source):
    """An Arrow, pandas or Polars table, a dict of columns, or a list of rows."""

    def __init__(self, name: str, table: in_memory.TableLike) -> None:
        super().__init__(name)
        if in_memory.is_list_of_rows(table):
            keys = dict.fromkeys(itertools.chain.from_iterable(table))
            table = {key: [row.get(key) for row in table] for key in keys}
        if not in_memory.has_columns(table):
            raise TypeError(f"Expected a table or a file's name, got {type(table).__name__}.")
        self._table = table
        self._keys = in_memory.column_keys(table)
        self._set_header([str(key) for key in self._keys])
        lengths = {len(table[key]) for key in self._keys}
        if len(lengths) > 1:
            raise ValueError(f"The columns of {name} differ in length: {sorted(lengths)}.")

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.columns).encode())
        for key in self._keys:
            for part in _contents(str(key), self._table[key]):
                digest.update(part)
        return digest.hexdigest()

    def digest_of_version_2(self) -> str:
        digest = hashlib.sha256(repr(self.columns).encode())
        for key in self._keys:
            for value in self._table[key]:
                digest.update(repr(value).encode())
        return digest.hexdigest()

    def _stored_type(self, position: int) -> pa.DataType:
        key = self._keys[position]
        return in_memory.as_array(str(key), self._table[key]).type

    def _read(self, positions: list[int]) -> Iterator[Block]:
        yield self._block(in_memory.as_lossless_array, positions)

    def _read_stored(self, positions: list[int]) -> Iterator[Block]:
        yield self._block(in_memory.as_array, positions)

    def _block(
        self, to_arrow: Callable[[str, in_memory.ColumnLike], ArrowColumn], positions: list[int]
    ) -> Block:
        keys = [self._keys[position] for position in positions]
        arrays = [to_arrow(str(key), self._table[key]) for key in keys]
        return Block(len(arrays[0]), arrays)


def _contents(name: str, values: in_memory.ColumnLike) -> Iterator[bytes]:
    """Yields a column as bytes that depend on its values, and not on how they lie in memory."""
    try:
        array = in_memory.as_lossless_array(name, values)
        spelled = pa.chunked_array(array.cast(pa.large_string())).combine_chunks()
    except (TypeError, pa.ArrowException):
        # Arrow cannot spell lists, nor the objects of a column that may well be ignored.
        yield from (repr(value).encode() for value in values)
        return
    yield pc.binary_length(spelled).fill_null(-1).to_numpy().tobytes()
    whole = pa.LargeListArray.from_arrays(
        [0, len(spelled) - spelled.null_count], spelled.drop_null()
    )
    yield pc.binary_join(whole, pa.scalar("", pa.large_string()))[0].as_buffer()
