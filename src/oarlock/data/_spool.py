"""Rows kept on disk by column, so that their files are parsed once however often they are read."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.data._cells import Cells, Chunk, in_parallel, rows_in
from oarlock.data._shelf import Shelf

_SAMPLE_ROWS, _SAMPLE_CELLS = 400_000, 2**23


class Spool:
    def __init__(self, chunks: Iterable[Chunk], shelf: Shelf) -> None:
        self._shelf, self.rows = shelf, 0
        #: Each chunk's rows, and where its columns are.
        self._chunks: list[tuple[slice, dict[str, tuple[int, int]]]] = []
        for chunk in chunks:
            packed = dict(zip(chunk, map(_packed, chunk.values()), strict=True))
            places = {name: (shelf.put(data), len(data)) for name, data in packed.items()}
            self._chunks.append((slice(self.rows, self.rows + rows_in(chunk)), places))
            self.rows += rows_in(chunk)

    @property
    def columns(self) -> list[str]:
        return list(self._chunks[0][1])

    def column(self, name: str) -> Iterator[tuple[slice, Cells]]:
        return ((rows, self._cells(places[name])) for rows, places in self._chunks)

    def cells(self, name: str) -> Iterator[Cells]:
        return (cells for _, cells in self.column(name))

    def chunks(self, names: Sequence[str]) -> Iterator[tuple[slice, Chunk]]:
        for rows, places in self._chunks:
            yield rows, {name: self._cells(places[name]) for name in names}

    def draw(self, seed: int, columns: int | None = None) -> NDArray[np.int64]:
        """Rising numbers of as many rows as are quick to work on in memory at this width."""
        size = min(self.rows, _SAMPLE_ROWS, _SAMPLE_CELLS // (columns or len(self.columns)))
        return np.sort(np.random.default_rng([seed, 1]).choice(self.rows, size, replace=False))

    def sample(self, names: Sequence[str], chosen: NDArray[np.int64]) -> Chunk:
        def of(name: str) -> Cells:
            parts = []
            for rows, cells in self.column(name):
                own = chosen[slice(*np.searchsorted(chosen, [rows.start, rows.stop]))]
                parts.append(cells[own - rows.start].by_row())
            return Cells.of(pa.chunked_array(parts))

        return dict(zip(names, in_parallel(of, names), strict=True))

    def _cells(self, place: tuple[int, int]) -> Cells:
        batch = pa.ipc.open_stream(self._shelf.get(*place)).read_next_batch()
        return Cells(batch["values"].flatten(), batch["codes"].flatten().to_numpy())


def _packed(cells: Cells) -> pa.Buffer:
    codes = pa.array(cells.codes.astype(np.min_scalar_type(len(cells.values))))
    parts = {"values": cells.array, "codes": codes}
    batch = pa.record_batch({k: pa.ListArray.from_arrays([0, len(x)], x) for k, x in parts.items()})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue()
