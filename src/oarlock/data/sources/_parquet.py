"""Reads Parquet files."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from oarlock.data.sources._source import Block, Cursor, FileSource, ReadHints, chunk_rows

#: What pandas calls the index of a data frame when it has no name.
_PANDAS_INDEX = re.compile(r"^__index_level_\d+__$")


class ParquetSource(FileSource):
    """A Parquet file. Its pages are checked against their checksums, if it has any."""

    def __init__(self, name: str, path: Path, hints: ReadHints) -> None:
        super().__init__(name, path, hints)
        with self._open() as file:
            self._schema = file.schema_arrow
            self._row_groups = file.num_row_groups
        self._set_header([_PANDAS_INDEX.sub("", column) for column in self._schema.names])

    def cuts(self, part_bytes: int) -> list[int]:
        groups_per_part = max(1, self._row_groups * part_bytes // self.size)
        return list(range(groups_per_part, self._row_groups, groups_per_part))

    def _stored_type(self, position: int) -> pa.DataType:
        return self._schema[position].type

    def _read(self, positions: list[int]) -> Iterator[Block]:
        return self._read_between(positions, Cursor(), None)

    def _read_between(
        self, positions: list[int], cursor: Cursor, cut: int | None
    ) -> Iterator[Block]:
        groups = range(cursor.offset, cut or self._row_groups)
        cursor.offset = groups.stop
        names = [self._schema[position].name for position in positions]
        with self._open() as file:
            for batch in file.iter_batches(chunk_rows(len(names)), groups, names):
                batch.validate(full=True)
                yield Block(len(batch), [batch[name] for name in names])

    @contextlib.contextmanager
    def _open(self) -> Iterator[pyarrow.parquet.ParquetFile]:
        """Opens the file, and names it in any error that the block raises while reading."""
        try:
            with pyarrow.parquet.ParquetFile(
                self.path,
                page_checksum_verification=True,
                pre_buffer=False,
                buffer_size=2**20,
                # In nanoseconds, Spark's times would wrap around outside the years 1678 to 2262.
                coerce_int96_timestamp_unit="us",
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"Cannot read {self.name}: {cause}") from None
