"""Arrow tables on disk, in piles that each fit in memory."""

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock._base.bags import starts_of
from oarlock.columns.arrow import is_list, is_text
from oarlock.data import _piles
from oarlock.data._shelf import Shelf

#: Each pile has a piece from each part of the data. Piles grow so that pieces stay this large.
_PIECE_BYTES = 2**18


class TablePiles:
    """A pile for each of the given tables, until `dealt`. Its file goes when it does."""

    def __init__(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch] = ()) -> None:
        self._schema, self._shelf, self._bytes = schema, Shelf(), 0
        weakref.finalize(self, self._shelf.close)
        #: For each pile, the start, the size and the rows of each of its pieces.
        self._pieces: Any = []
        for batch in filter(len, batches):
            self._pieces.append([self._put(batch)])
            self._bytes += sum(map(_size, batch.columns))
        self._count()

    def dealt(self, seed: int) -> "TablePiles":
        """The same rows in random piles, which do not depend on how the files were cut."""
        pile_bytes = max(_piles.PILE_BYTES, math.isqrt(self._bytes * _PIECE_BYTES))
        count, rng = max(1, -(-self._bytes // pile_bytes)), np.random.default_rng([seed, 3])
        dealt, parts = TablePiles(self._schema), []
        for part in self._parts(pile_bytes):
            piles = (rng.random(len(part)) * count).astype(np.min_scalar_type(count))
            by_pile = part.take(np.argsort(piles, kind="stable"))
            sizes = np.bincount(piles, minlength=count)
            pieces = map(by_pile.slice, starts_of(sizes).tolist(), sizes.tolist())
            parts.append(np.array(list(map(dealt._put, pieces))))
        dealt._pieces = np.stack(parts, 1) if parts else []
        dealt._count()
        return dealt

    def read(self, pile: int) -> pa.RecordBatch:
        return self._joined(self._pieces[pile])

    def take(self, records: pa.RecordBatch, rows: NDArray[Any]) -> pa.RecordBatch:
        return records.take(rows)

    def join(self, parts: Sequence[pa.RecordBatch]) -> pa.Table:
        """A copy, so that a batch that is kept does not keep its pile."""
        return pa.Table.from_batches([pa.concat_batches(parts)])

    def _count(self) -> None:
        self.sizes = np.array([np.asarray(own)[:, 2].sum() for own in self._pieces], np.int64)
        self.rows = int(self.sizes.sum())

    def _put(self, batch: pa.RecordBatch) -> tuple[int, int, int]:
        data = batch.serialize()
        return self._shelf.put(data), len(data), len(batch)

    def _parts(self, least_bytes: int) -> Iterator[pa.RecordBatch]:
        held, size = [], 0
        for (piece,) in self._pieces:
            held.append(piece)
            if (size := size + piece[1]) >= least_bytes:
                yield self._joined(held)
                held, size = [], 0
        if held:
            yield self._joined(held)

    def _joined(self, pieces: Iterable[Sequence[int]]) -> pa.RecordBatch:
        data = (pa.py_buffer(self._shelf.get(start, size)) for start, size, _ in pieces)
        return pa.concat_batches([pa.ipc.read_record_batch(own, self._schema) for own in data])


def _size(array: pa.Array) -> int:
    """Unlike Arrow's own figure, its sum does not depend on where an array is cut."""
    if is_list(array.type):
        return 8 * len(array) + _size(array.flatten())
    return 8 * len(array) + (is_text(array) and (pc.sum(pc.binary_length(array)).as_py() or 0))
