"""Divides the parsing of a job's files between its processes, and gives every row to all.

The files are cut into *pieces*, each of which is a part of a large file or some small files. They
do not depend on the number of processes, so neither do the chunks, nor any sum over those.

Each process parses a run of neighbouring pieces, which is its *share*. If that starts within a
file, it has to guess where a row starts. A share counts only if it was read without an error, and
from just where the share before it has ended. Otherwise all processes read it for themselves, so a
wrong guess costs only time, and a bad file gives each of them the error that it gives one.
"""

import collections
import contextlib
import io
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax

from oarlock._base.types import JsonObject
from oarlock.data.notations import Notations
from oarlock.data.packing import pack_cells, unpack_cells
from oarlock.data.scanning import Origin, Scanned, Stretch, join_small, spell_all
from oarlock.data.scratch import Extent, ScratchFile
from oarlock.data.sources import Cursor, Source
from oarlock.runtime.messages import gather
from oarlock.runtime.sharing import gather_large, shares

#: Data has about this many pieces, as long as their size stays within the bounds below. The upper
#: one leaves a piece of text within one of the parser's blocks.
_PIECES = 8
_MIN_PIECE_BYTES = 2**20
_MAX_PIECE_BYTES = 15 * 2**20


class _Part(NamedTuple):
    """A source, or what lies between two of its cuts."""

    source: Source
    start: int
    #: None is the source's end.
    stop: int | None
    #: About how many bytes it has.
    size: int


_Piece: TypeAlias = list[_Part]


def scan_together(
    sources: Sequence[Source], columns: Sequence[str], notations: Notations
) -> Iterator[Scanned]:
    """Yields all rows in order, in every process. All must call this together."""
    pieces = _cut(sources)
    scanner = _Scanner(sources, columns, notations)
    if jax.process_count() == 1:
        yield from scanner.read(pieces)
        return

    by_process = [pieces[share] for share in shares(list(map(_size_of, pieces)))]
    with contextlib.closing(ScratchFile()) as file:
        own_share = by_process[jax.process_index()]
        report, own = _Scanner(sources, columns, notations).try_share(own_share, file)
        reports = gather(report)
        extents = _exchange(own, file)
        for share, report, chunks in zip(by_process, reports, extents, strict=True):
            if report is not None and scanner.is_at_start_of(share, report):
                yield from scanner.take_over(report, map(file.read, chunks))
            else:
                yield from scanner.read(share)


def _cut(sources: Sequence[Source]) -> list[_Piece]:
    total_bytes = sum(source.size for source in sources)
    piece_bytes = min(max(total_bytes // _PIECES + 1, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
    pieces: list[_Piece] = []
    room = -1
    for source in sources:
        cuts = source.cuts(piece_bytes) if source.size > piece_bytes else []
        size = source.size // (len(cuts) + 1)
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
            if size > room:
                pieces.append([])
                room = piece_bytes
            pieces[-1].append(_Part(source, start, stop, size))
            room -= size
    return pieces


def _size_of(piece: _Piece) -> int:
    return sum(part.size for part in piece)


def _exchange(own: list[Extent], file: ScratchFile) -> list[list[Extent]]:
    """Adds the other processes' chunks to the file, and returns where each process's are."""
    rank = jax.process_index()
    extents = [own if process == rank else [] for process in range(jax.process_count())]
    for number in range(max(gather(len(own)))):
        received = gather_large(file.read(own[number]) if number < len(own) else b"")
        for process, data in enumerate(received):
            if process != rank and len(data):
                extents[process].append(file.append(data))
    return extents


class _Scanner:
    """Goes through pieces in order, and keeps track of where it is."""

    def __init__(
        self, sources: Sequence[Source], columns: Sequence[str], notations: Notations
    ) -> None:
        self._sources = sources
        self._columns = columns
        self._notations = notations
        self._cursor = Cursor()
        self._rows_so_far = collections.Counter[Source]()

    def read(self, pieces: Sequence[_Piece]) -> Iterator[Scanned]:
        def stretches() -> Generator[Stretch, None, None]:
            for piece in pieces:
                yield from join_small(self._stretches_of(piece))

        return spell_all(stretches(), self._columns, self._notations)

    def try_share(
        self, share: Sequence[_Piece], file: ScratchFile
    ) -> tuple[JsonObject | None, list[Extent]]:
        """Reads a share into the file. Returns a report, or None if it fails, and its chunks."""
        numbers = {source: number for number, source in enumerate(self._sources)}
        origins = []
        sizes = []
        extents = []
        try:
            if share and (first := share[0][0]).start:
                self._cursor = first.source.cursor_near(first.start)
            start = self._cursor.offset
            for scanned in self.read(share):
                origins.append([(numbers[x.source], x.rows) for x in scanned.origins])
                columns = list(map(pack_cells, scanned.chunk.values()))
                sizes.append(list(map(len, columns)))
                extents.append(file.append(b"".join(columns)))
        except ValueError:
            return None, []
        return {
            "start": start,
            "end": self._cursor.offset,
            "from": origins,
            "sizes": sizes,
        }, extents

    def is_at_start_of(self, share: Sequence[_Piece], report: JsonObject) -> bool:
        """Returns whether another scanner has read the share just as this one would now."""
        return bool(share) and (not share[0][0].start or self._cursor.offset == report["start"])

    def take_over(self, report: JsonObject, chunks: Iterator[bytes]) -> Iterator[Scanned]:
        """Yields the rows of a share that another scanner has read, and moves to its end."""
        for counts, sizes, data in zip(report["from"], report["sizes"], chunks, strict=True):
            origins = [self._advance(self._sources[number], rows) for number, rows in counts]
            columns = map(unpack_cells, map(io.BytesIO(data).read, sizes))
            yield Scanned(dict(zip(self._columns, columns, strict=True)), origins)
        self._cursor = Cursor(report["end"])

    def _stretches_of(self, piece: _Piece) -> Iterator[Stretch]:
        for part in piece:
            if not part.start:
                self._cursor = Cursor()
            for table in part.source.tables_between(self._columns, self._cursor, part.stop):
                yield Stretch(table, [self._advance(part.source, len(table))])

    def _advance(self, source: Source, rows: int) -> Origin:
        origin = Origin(source, self._rows_so_far[source], rows)
        self._rows_so_far[source] += rows
        return origin
