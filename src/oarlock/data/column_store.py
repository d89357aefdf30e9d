"""Keeps parsed rows on disk by column, so that files are parsed once however often they are read.

Each column of each chunk has its own range of a scratch file, so it can be read alone.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.data.cells import Cells, Chunk, count_rows
from oarlock.data.packing import pack_cells, unpack_cells
from oarlock.data.scratch import Extent, ScratchFile
from oarlock.data.threads import in_parallel

#: A sample has at most this many rows and cells, so that it is quick to work on in memory.
_MAX_SAMPLE_ROWS = 400_000
_MAX_SAMPLE_CELLS = 2**23


class _StoredChunk(NamedTuple):
    rows: slice
    extents: dict[str, Extent]


class ColumnStore:
    """Writes all `chunks` to `file`, and reads any of their columns back.

    Attributes:
        rows: How many rows there are.
    """

    def __init__(self, chunks: Iterable[Chunk], file: ScratchFile) -> None:
        self._file = file
        self._chunks: list[_StoredChunk] = []
        self._samples: dict[tuple[str, int], Cells] = {}
        self.rows = 0
        for chunk in chunks:
            extents = {name: file.append(pack_cells(cells)) for name, cells in chunk.items()}
            end = self.rows + count_rows(chunk)
            self._chunks.append(_StoredChunk(slice(self.rows, end), extents))
            self.rows = end

    @property
    def columns(self) -> list[str]:
        return list(self._chunks[0].extents)

    def chunks(self, names: Sequence[str]) -> Iterator[tuple[slice, Chunk]]:
        """Yields the named columns a chunk at a time, each with its range of row numbers."""
        for rows, extents in self._chunks:
            yield rows, {name: unpack_cells(self._file.read(extents[name])) for name in names}

    def column(self, name: str) -> Iterator[Cells]:
        """Yields one column a chunk at a time."""
        return (chunk[name] for _, chunk in self.chunks([name]))

    def respell(self, name: str, spell: Callable[[pa.Array], pa.Array]) -> None:
        """Replaces a column's distinct values by `spell` of them."""
        for chunk, cells in zip(self._chunks, self.column(name), strict=True):
            spelled = Cells.from_arrow(spell(cells.array))[cells.codes]
            chunk.extents[name] = self._file.append(pack_cells(spelled))

    def draw_rows(
        self, seed: int, num_columns: int | None = None, max_rows: int | None = None
    ) -> NDArray[np.int64]:
        """Returns sorted random row numbers for a sample.

        It has `max_rows`, or else as many as suit all columns or `num_columns`.
        """
        if max_rows is None:
            max_rows = min(
                _MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // (num_columns or len(self.columns))
            )
        size = min(self.rows, max_rows)
        return np.sort(np.random.default_rng([seed, 1]).choice(self.rows, size, replace=False))

    def sample(self, names: Sequence[str], seed: int) -> Chunk:
        """Returns some columns of the rows that `draw_rows(seed)` gives. Each is gathered once."""
        new_names = [name for name in names if (name, seed) not in self._samples]
        rows = self.draw_rows(seed)
        columns = in_parallel(lambda name: self.take_column(name, rows), new_names)
        for name, cells in zip(new_names, columns, strict=True):
            self._samples[name, seed] = cells
        return {name: self._samples[name, seed] for name in names}

    def take_column(self, name: str, row_numbers: NDArray[np.int64]) -> Cells:
        """Gathers a column's rows that have these sorted numbers."""
        values, codes = [], []
        num_values = 0
        for rows, chunk in self.chunks([name]):
            first, last = np.searchsorted(row_numbers, [rows.start, rows.stop])
            part = chunk[name][row_numbers[first:last] - rows.start].compacted()
            values.append(part.array)
            codes.append(np.add(part.codes, num_values, dtype=np.intp))
            num_values += len(part.values)
        return Cells.from_arrow(pa.chunked_array(values))[np.concatenate(codes)]
