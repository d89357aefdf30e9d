"""Reads anything that offers Arrow's C stream, such as a DuckDB relation or a query's result."""

import hashlib
from collections.abc import Iterator

import pyarrow as pa

from oarlock.data.packing import pack, unpack
from oarlock.data.scratch import ScratchFile
from oarlock.data.sources._source import Block, Source


class StreamSource(Source):
    """A stream can be read only once, so its batches are kept in `file`, and never in memory."""

    def __init__(self, name: str, stream: object, file: ScratchFile) -> None:
        super().__init__(name)
        self._file = file
        self._extents = []
        with pa.RecordBatchReader.from_stream(stream) as batches:
            self._schema = batches.schema
            self._set_header(self._schema.names)
            for batch in filter(len, batches):
                self._extents.append(file.append(pack(batch.columns)))

    def digest(self) -> str:
        digest = hashlib.sha256()
        for extent in self._extents:
            digest.update(self._file.read(extent))
        return digest.hexdigest()

    def _stored_type(self, position: int) -> pa.DataType:
        return self._schema[position].type

    def _read(self, positions: list[int]) -> Iterator[Block]:
        for extent in self._extents:
            columns = unpack(self._file.read(extent))
            yield Block(len(columns[0]), [columns[position] for position in positions])
