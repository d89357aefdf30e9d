"""The shuffle store for Arrow rows, whose text and lists vary in size. `Reader` uses it."""

import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock._base.arithmetic import ceil_div
from oarlock.columns.arrow import is_list, is_text
from oarlock.data import shuffling
from oarlock.data.cells import Integers
from oarlock.data.scratch import Extent, ScratchFile

#: Shuffling gives each partition a piece of every stretch of the data. For large data, partitions
#: grow so that those pieces stay this large, and reading them stays quick.
_PIECE_BYTES = 2**18


class ArrowStore(shuffling.ShuffleStore[pa.RecordBatch]):
    """Holds each of `batches` as one partition, in a file that is closed with the store."""

    def __init__(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch] = ()) -> None:
        super().__init__(ScratchFile())
        weakref.finalize(self, self._file.close)
        self._schema = schema
        self._total_bytes = 0
        for partition, batch in enumerate(filter(len, batches)):
            self._add_partitions(1)
            self._append({partition: batch})
            self._total_bytes += sum(map(_size_in_bytes, batch.columns))

    def repartitioned(self, seed: int) -> "ArrowStore":
        """Copies the rows to random partitions, which do not depend on how the files were cut."""
        partition_bytes = max(
            shuffling.PARTITION_BYTES, math.isqrt(self._total_bytes * _PIECE_BYTES)
        )
        result = ArrowStore(self._schema)
        result._add_partitions(max(1, ceil_div(self._total_bytes, partition_bytes)))
        rng = shuffling.partitioning_rng(seed)
        for rows in self._stretches(partition_bytes):
            result._distribute(rows, np.arange(len(rows)), rng.random(len(rows)))
        return result

    def take(self, rows: pa.RecordBatch, positions: Integers) -> pa.RecordBatch:
        return rows.take(positions)

    def concatenate(self, parts: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        return pa.concat_batches(parts)

    def _serialize(self, rows: pa.RecordBatch) -> pa.Buffer:
        return rows.serialize()

    def _read_pieces(self, pieces: Sequence[Extent]) -> pa.RecordBatch:
        buffers = (pa.py_buffer(self._file.read(piece)) for piece in pieces)
        return pa.concat_batches([pa.ipc.read_record_batch(x, self._schema) for x in buffers])

    def _stretches(self, size: int) -> Iterator[pa.RecordBatch]:
        """Yields all rows in order, about `size` bytes at a time."""
        pieces = [Extent(*numbers) for numbers in self._pieces]
        for _, neighbours in itertools.groupby(pieces, lambda piece: piece.start // size):
            yield self._read_pieces(list(neighbours))


def _size_in_bytes(array: pa.Array) -> int:
    """Estimates a size. Unlike Arrow's figure, its sum does not depend on where arrays are cut."""
    size = 8 * len(array)
    if is_list(array.type):
        size += _size_in_bytes(array.flatten())
    elif is_text(array):
        size += pc.sum(pc.binary_length(array)).as_py() or 0
    return size
