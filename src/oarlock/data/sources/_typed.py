"""Tables whose columns have types: Parquet files, and tables in memory."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from oarlock.data._spelling import is_readable
from oarlock.data._values import as_array, readable_array
from oarlock.data.sources._source import Source


class Parquet(Source):
    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name, path)
        with self._opened() as file:
            self._schema = file.schema_arrow
        self._name_columns([re.sub(r"^__index_level_\d+__$", "", n) for n in self._schema.names])

    def _read(self, positions: list[int], size: int) -> Iterator[tuple[int, Sequence[Any]]]:
        fields = [self._schema[position] for position in positions]
        for field in fields:
            if not is_readable(field.type):
                raise self._refuse_nested(field.name, field.type)
        with self._opened() as file:
            for batch in file.iter_batches(size, columns=[field.name for field in fields]):
                batch.validate(full=True)
                yield len(batch), [batch[field.name] for field in fields]

    def holds_text(self, name: str) -> bool:
        return _is_text(self._schema[self._position(name)].type)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        options = {"page_checksum_verification": True, "pre_buffer": False, "buffer_size": 2**20}
        try:
            with pyarrow.parquet.ParquetFile(self.path, **options) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"Cannot read {self.name}: {cause}") from None


class Frame(Source):
    """An Arrow, pandas or Polars table, a dict of columns, or a list of rows."""

    def __init__(self, name: str, table: Any) -> None:
        super().__init__(name, None)
        if isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
            names = dict.fromkeys(name for row in table for name in row)
            table = {name: [row.get(name) for row in table] for name in names}
        if not isinstance(table, Mapping) and not hasattr(table, "columns"):
            raise TypeError(f"Expected a table or a file's name, got {type(table).__name__}.")
        self._table = table
        self._keys = list(getattr(table, "column_names", getattr(table, "columns", table)))
        self._name_columns(list(map(str, self._keys)))
        if len(lengths := {len(table[key]) for key in self._keys}) > 1:
            raise ValueError(f"The columns of {name} differ in length: {sorted(lengths)}.")

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.columns).encode())
        for key in self._keys:
            for value in self._table[key]:
                digest.update(repr(value).encode())
        return digest.hexdigest()

    def holds_text(self, name: str) -> bool:
        key = self._keys[self._position(name)]
        return _is_text(as_array(key, self._table[key]).type)

    def _read(self, positions: list[int], size: int) -> Iterator[tuple[int, Sequence[Any]]]:
        return self._converted(readable_array, positions, size)

    def _read_stored(self, positions: list[int], size: int) -> Iterator[tuple[int, Sequence[Any]]]:
        return self._converted(as_array, positions, size)

    def _converted(
        self, convert: Callable[[str, Any], Any], positions: list[int], size: int
    ) -> Iterator[tuple[int, Sequence[Any]]]:
        keys = [self._keys[position] for position in positions]
        arrays = [convert(key, self._table[key]) for key in keys]
        for key, array in zip(keys, arrays, strict=True):
            if not is_readable(array.type):
                raise self._refuse_nested(key, array.type)
        for start in range(0, len(arrays[0]), size):
            parts = [array[start : start + size] for array in arrays]
            yield len(parts[0]), parts


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())
