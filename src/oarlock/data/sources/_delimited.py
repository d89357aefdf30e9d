"""Reads CSV and TSV. Cells are read as text, so that parsing never changes an id."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock._base.arithmetic import ceil_div
from oarlock.data.cells import ArrowColumn, Mask
from oarlock.data.sources import _decimal_marks
from oarlock.data.sources._layout import DELIMITERS, LINES_EXAMINED, find_layout
from oarlock.data.sources._parsing import Parser, Quoting, RowError, count_lines, quotings_of
from oarlock.data.sources._source import MAX_BYTES, Block, Cursor, FileSource, ReadHints
from oarlock.data.sources._streams import DAMAGE_ERRORS, NOT_UTF_8, describe_damage, open_text
from oarlock.data.spelling import folded_name

_NO_HEADER = "If it has no header, its columns are called c0, c1 and so on."
#: The start of a file is read in pieces of this size, until it has enough lines.
_HEAD_BYTES = 2**15
#: The start of a row is looked for among so many lines before a cut, within so many bytes of it.
_LINES_TRIED = 30
_TRIAL_BYTES = 2**16
#: A carriage return at the very end may be the first half of a line's end.
_LINE_END = re.compile(rb"\r?\n|\r(?!\Z)")


class CsvSource(FileSource):
    """A text file whose delimiter is detected. It may have a title, and may lack a header."""

    has_lists = False
    _delimiters: Sequence[str] = DELIMITERS

    def __init__(self, name: str, path: Path, hints: ReadHints) -> None:
        super().__init__(name, path, hints)
        #: How many bytes come before the rows.
        self._start = 0
        is_numbered = bool(hints.names) and all(re.fullmatch(r"[cC]\d+", n) for n in hints.names)
        with self._open() as stream:
            # Text that is decompressed or recoded can be read only from its start.
            self._can_seek = isinstance(getattr(stream, "raw", None), io.FileIO)
            lines = _first_lines(stream)
            text = [_decode(line, number) for number, line in enumerate(lines)]
            layout = find_layout(text, self._delimiters, hints.names, not is_numbered)
        wanted = set(map(folded_name, hints.names))
        if self._delimiters != DELIMITERS and not layout.has_any(wanted):
            # A spreadsheet keeps a file's name when it saves it with another delimiter.
            other = find_layout(text, DELIMITERS, hints.names, not is_numbered)
            layout = other if other.has_any(wanted) else layout
        self._delimiter = layout.delimiter
        self._width = len(layout.first_row)
        self._check_width(self._width)
        self.has_header = not is_numbered or layout.has_any(wanted)
        if self.has_header and not any(map(str.strip, layout.first_row)):
            raise ValueError(f"{name} is empty, or its first line is no header.")
        self._start = sum(
            map(len, lines[: layout.lines.stop if self.has_header else layout.lines.start])
        )
        self._set_header(layout.first_row if self.has_header else self._number_columns(hints))
        if any(map(str.strip, text[: layout.lines.start])):
            self.remarks.append(f"{name}: the header is on line {layout.lines.start + 1}.")

    def cuts(self, part_bytes: int) -> list[int]:
        size = self.size - self._start
        parts = ceil_div(size, part_bytes) if self._can_seek else 1
        return [size * number // parts for number in range(1, parts)]

    def cursor_near(self, cut: int) -> Cursor:
        # A line may start within a quoted cell, but what follows then seldom passes for rows.
        with self._open() as stream:
            first = max(cut - _TRIAL_BYTES, 0)
            stream.seek(self._start + first)
            starts = [first + end.end() for end in _LINE_END.finditer(stream.read(cut - first))]
            for start in starts[::-1][:_LINES_TRIED]:
                trial = Cursor(start)
                stream.seek(self._start + start)
                with contextlib.suppress(RowError):
                    list(self._parser([0], trial).tables(stream, cut + _TRIAL_BYTES))
                    if trial.offset > cut + _TRIAL_BYTES // 2:
                        return Cursor(start)
        return Cursor(max(starts, default=cut))

    def blank_rows(self, first_row: int, table: pa.Table) -> Mask | None:
        columns = [table[name] for name in table.column_names if self._is_stored(name)]
        if self._width == 1 or not all(column.null_count for column in columns):
            return None
        if columns and not _are_all_null(columns).any():
            return None
        # The other columns decide, and few files make it necessary to read them.
        return self._is_row_blank[first_row : first_row + len(table)]

    @functools.cached_property
    def _is_row_blank(self) -> Mask:
        blocks = self._read(sorted(self._positions.values()))
        return np.concatenate([_are_all_null(block.arrays) for block in blocks])

    def _number_columns(self, hints: ReadHints) -> list[str]:
        """Names the columns of a file without a header, as those of the training files were."""
        names = [f"c{i}" for i in range(hints.headerless_columns or self._width)]
        without_labels = [name for name in names if name not in hints.labels]
        if self._width == len(without_labels):
            names = without_labels
        if self._width != len(names):
            raise ValueError(
                f"{self.name} has no header and {self._width} columns, but the training data had "
                f"{len(names)}. Give the same ones, with or without the label."
            )
        return names

    def _read(self, positions: list[int]) -> Iterator[Block]:
        return self._read_between(positions, Cursor(), None)

    def _read_between(
        self, positions: list[int], cursor: Cursor, cut: int | None
    ) -> Iterator[Block]:
        with self._open() as stream:
            skip = stream.seek if self._can_seek else stream.read
            skip(self._start + cursor.offset)
            for table in self._parser(positions or [0], cursor).tables(stream, cut):
                yield Block(len(table), table.columns[: len(positions)])

    def _parser(self, positions: list[int], cursor: Cursor, way: Quoting | None = None) -> Parser:
        return Parser(self._delimiter, self._width, positions, cursor, lambda: way or self._quoting)

    @functools.cached_property
    def _quoting(self) -> Quoting:
        """The likeliest way to quote that reads all rows, or else the one that gets furthest."""
        bad_lines = {}
        for way in quotings_of(self._delimiter):
            with open_text(self.path) as stream:
                stream.read(self._start)
                try:
                    for _ in self._parser([0], Cursor(), way).tables(stream):
                        pass
                    return way
                except RowError as error:
                    bad_lines[way] = self._line_of(error)
        return max(bad_lines, key=bad_lines.__getitem__)

    def _interpret(self, name: str, column: ArrowColumn) -> ArrowColumn:
        if self._delimiter != ";":
            return column
        try:
            return _decimal_marks.with_decimal_points(self.find(name), column, lambda: self._marks)
        except _decimal_marks.AmbiguousNumberError as error:
            raise ValueError(f"Cannot read {self.name}: {error}.") from None

    @functools.cached_property
    def _marks(self) -> dict[str, set[str]]:
        names = list(filter(self._is_stored, self.columns))
        blocks = self._read(list(map(self._position, names)))
        return _decimal_marks.find_marks(dict(zip(names, b.arrays, strict=True)) for b in blocks)

    def _suggest(self, name: str) -> str:
        advice = super()._suggest(name)
        has_near_name = advice.startswith("Did you mean")
        return advice if has_near_name or not self.has_header else f"{advice} {_NO_HEADER}"

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.BufferedIOBase]:
        """Opens the text, and names the file and the line in the errors of the block."""
        try:
            with open_text(self.path) as stream:
                try:
                    yield stream
                except RowError:
                    # Damage to a compressed file shows as a bad row before its checksum is due.
                    while stream.read(MAX_BYTES):
                        pass
                    raise
        except RowError as error:
            line = self._line_of(error)
            raise ValueError(f"Cannot read {self.name} at line {line}: {error}.") from None
        except UnicodeError:
            raise ValueError(f"Cannot read {self.name}: {NOT_UTF_8}.") from None
        except ValueError as error:
            raise ValueError(f"Cannot read {self.name}: {error}.") from None
        except DAMAGE_ERRORS as error:
            raise ValueError(f"Cannot read {self.name}: {describe_damage(error)}.") from None

    def _line_of(self, error: RowError) -> int:
        """Reads the file again, which spares every sound file the counting of its lines."""
        offset = self._start + error.offset
        lines = error.more_lines + 1
        last_byte = b""
        with open_text(self.path) as stream:
            for start in range(0, offset, MAX_BYTES):
                text = stream.read(min(MAX_BYTES, offset - start))
                lines += count_lines(last_byte + text) - count_lines(last_byte)
                last_byte = text[-1:]
        return lines


class TsvSource(CsvSource):
    """A text file that has tabs between its cells, unless its header shows otherwise."""

    _delimiters = ("\t",)


def _first_lines(stream: io.BufferedIOBase) -> list[bytes]:
    head = b""
    while piece := stream.read(max(_HEAD_BYTES, len(head))):
        head += piece
        # The last line may go on in the next piece.
        lines = head.splitlines(keepends=True)[:-1]
        if len(lines) >= LINES_EXAMINED or (len(head) > MAX_BYTES and lines):
            return lines[:LINES_EXAMINED]
        if len(head) > MAX_BYTES:
            raise RowError(f"it is over the limit of {MAX_BYTES:,} bytes", 0)
    return head.splitlines(keepends=True)[:LINES_EXAMINED]


def _decode(line: bytes, number: int) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        raise RowError(NOT_UTF_8, 0, number) from None


def _are_all_null(arrays: Sequence[ArrowColumn]) -> Mask:
    return np.logical_and.reduce([pc.is_null(array) for array in arrays], axis=0)
