"""Parses delimited text with Arrow, a block of whole rows at a time.

Arrow takes an unclosed quote for a cell that goes on through the following rows, and its errors
name no line. So the text is cut into blocks here, and each block's quotes are checked first.
"""

import enum
import io
import re
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oarlock.data.sources._layout import QUOTED_CELL, SELDOM_QUOTED
from oarlock.data.sources._source import MAX_BYTES, Cursor
from oarlock.data.sources._streams import NOT_UTF_8

_BLOCK_BYTES = 2**24
#: Arrow's threads each take this much of a block, and no row may be longer.
_TASK_BYTES = 2**21
#: Arrow's delimiter is a single byte, so ASCII's unit separator stands in for a longer one.
_STAND_IN = "\x1f"
_TOO_LONG = f"the row is over the limit of {MAX_BYTES:,} bytes"
_BAD_QUOTE = (
    "a quote that opens a cell is not closed at the cell's end. Close it, and write a quote within "
    'a cell as ""'
)


class RowError(ValueError):
    """Some text cannot be parsed. The message is a clause.

    Attributes:
        offset: Where, in bytes from the start of the rows.
        more_lines: How many lines after that.
    """

    def __init__(self, cause: str, offset: int, more_lines: int = 0) -> None:
        super().__init__(cause)
        self.offset = offset
        self.more_lines = more_lines


class Quoting(enum.Enum):
    """The ways to quote a cell. A value is the pattern of what stands between the quotes."""

    #: Quotes never hide a delimiter or a line's end.
    NONE = ""
    DOUBLED = '(?:[^"]|"")*'
    #: As Spark and MySQL write.
    BACKSLASH = r'(?:[^"\\]|""|\\(?s:.))*'


def quotings_of(delimiter: str) -> list[Quoting]:
    """Returns the ways to quote that a file may have, with the likeliest first."""
    return [way for way in Quoting if way is not Quoting.NONE or delimiter in SELDOM_QUOTED]


class Parser:
    """Reads some columns of rows that have `width` cells, as text. An empty cell is null.

    It moves the cursor past the rows that it has read. It calls `quoting_of_file` only for a block
    that two ways to quote could read differently, since finding out may take a pass over the file.
    """

    def __init__(
        self,
        delimiter: str,
        width: int,
        positions: Sequence[int],
        cursor: Cursor,
        quoting_of_file: Callable[[], Quoting],
    ) -> None:
        self._delimiter = delimiter
        self._width = width
        self._names = [str(position) for position in range(width)]
        self._wanted = [self._names[position] for position in positions]
        self._cursor = cursor
        self._quoting_of_file = quoting_of_file

    def tables(self, stream: io.BufferedIOBase, cut: int | None = None) -> Iterator[pa.Table]:
        """Yields the rows of a stream that is at the cursor, or those that end by a cut.

        Raises:
            RowError: For the first row that is malformed.
        """
        cursor = self._cursor
        pending = b""
        is_last = False
        while not is_last and cursor.offset + len(pending) != cut:
            wanted = _BLOCK_BYTES
            if cut is not None:
                wanted = min(wanted, cut - cursor.offset - len(pending))
            read = stream.read(wanted)
            is_last = len(read) < wanted
            data = pending + read
            if is_last and data and not data.endswith(b"\n"):
                data += b"\n"
            # A carriage return at the very end may be the first half of a line's end.
            end = max(data.rfind(b"\n"), data.rfind(b"\r", max(len(data) - MAX_BYTES, 0), -1)) + 1
            quoting = self._quoting_for(data, end)
            size = end if quoting is Quoting.NONE else self._size_of_rows(data[:end], quoting)
            table = self._parse(memoryview(data)[:size], data, quoting) if size else None
            pending = data[size:]
            if len(pending) > MAX_BYTES:
                cause = _TOO_LONG if size == end else f"{_TOO_LONG}, or {_BAD_QUOTE}"
                raise self._error(cause, data[:size])
            if pending and is_last:
                raise self._error(_BAD_QUOTE, data[:size])
            cursor.offset += size
            if table is not None:
                yield table

    def _quoting_for(self, data: bytes, end: int) -> Quoting:
        """Returns a way that reads `data[:end]` as the file's own way does."""
        if b'"' not in data:
            return Quoting.NONE
        likeliest = quotings_of(self._delimiter)[0]
        is_doubtful = b"\\" in data and re.search(rb'\\[\\"]', data)
        if likeliest is Quoting.NONE and not is_doubtful:
            # This finds a quote that may open a cell, unless the cell plainly ends with another.
            mark = re.escape(self._delimiter[0])
            closed = rf'(?:[^"{mark}\r\n]|"")*+"(?:{re.escape(self._delimiter)}|[\r\n])'
            opening = re.compile(rf'"(?<![^ {mark}\r\n]")(?!{closed})'.encode())
            is_doubtful = opening.search(data, 0, end)
        return self._quoting_of_file() if is_doubtful else likeliest

    def _size_of_rows(self, lines: bytes, quoting: Quoting) -> int:
        """Returns how many bytes come before the first row with a quote that is not closed."""
        mark = re.escape(self._delimiter[0])
        cell = rf' *(?:"{quoting.value}" *|[^ "{mark}\r\n][^{mark}\r\n]*)?'
        rows = rf"^(?:{cell}(?:{mark}{cell})*[\r\n])*"
        rest = pc.replace_substring_regex(pa.scalar(lines, pa.large_binary()), rows, "")
        return len(lines) - len(rest.as_buffer())

    def _parse(self, rows: bytes | memoryview, data: bytes, quoting: Quoting) -> pa.Table:
        """Parses `rows`, which are the start of `data`."""
        if not data.isascii():
            try:
                str(rows, "utf-8")
            except UnicodeDecodeError as error:
                raise self._error(NOT_UTF_8, data[: error.start]) from None
        if quoting is Quoting.BACKSLASH or (quoting is Quoting.DOUBLED and b' "' in data):
            rows = self._with_standard_quotes(bytes(rows), quoting)
        delimiter = self._delimiter
        if len(delimiter) > 1:
            rows = bytes(rows).replace(delimiter.encode(), _STAND_IN.encode())
            delimiter = _STAND_IN

        malformed: list[pyarrow.csv.InvalidRow] = []

        def handle(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.strip():
                return "skip"
            malformed.append(row)
            return "error"

        is_quoted = quoting is not Quoting.NONE
        parsing = pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if is_quoted else False,
            newlines_in_values=is_quoted,
            ignore_empty_lines=self._width > 1,
            invalid_row_handler=handle,
        )
        converting = pyarrow.csv.ConvertOptions(
            include_columns=self._wanted,
            column_types=dict.fromkeys(self._wanted, pa.string()),
            strings_can_be_null=True,
            null_values=[""],
            check_utf8=False,
        )
        reading = pyarrow.csv.ReadOptions(
            column_names=self._names, block_size=_TASK_BYTES, use_threads=len(rows) > _TASK_BYTES
        )
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(rows), reading, parsing, converting)
        except pa.ArrowInvalid:
            raise self._explain(bytes(rows), malformed) from None
        if not is_quoted and b'"' in data:
            return pa.table(list(map(_unquote, table.columns)), table.column_names)
        return table

    def _with_standard_quotes(self, rows: bytes, quoting: Quoting) -> bytes:
        """Removes the spaces before quoted cells, and doubles the quotes within them."""

        def rewrite(cell: re.Match[bytes]) -> bytes:
            if quoting is Quoting.DOUBLED:
                return cell[1]
            return re.sub(rb'\\(["\\])', lambda m: b'""' if m[1] == b'"' else m[1], cell[1])

        pattern = rf'(?<![^{re.escape(self._delimiter[0])}\r\n]) *("{quoting.value}+")'
        return re.sub(pattern.encode(), rewrite, rows)

    def _explain(self, rows: bytes, malformed: Sequence[pyarrow.csv.InvalidRow]) -> RowError:
        if not malformed:
            longest = max(rows.splitlines(), key=len)
            return self._error(_TOO_LONG, rows[: rows.index(longest)])

        def start_of(row: pyarrow.csv.InvalidRow) -> int:
            found = re.search(rb"(?<![^\r\n])%b[\r\n]" % re.escape(row.text.encode()), rows)
            return found.start() if found else 0

        row = min(malformed, key=start_of)
        cause = f"a row must have {self._width:,} cells, and this has {row.actual_columns:,}"
        shown = row.text[:80].replace(_STAND_IN, self._delimiter)
        # A short row is often the first half of one that a line break has cut in two.
        stray = repr(self._delimiter) if row.actual_columns > self._width else "a line break"
        advice = f"Correct it, or put quotes around a cell with {stray} in it"
        return self._error(f"{cause}: {shown!r}. {advice}", rows[: start_of(row)])

    def _error(self, cause: str, before: bytes) -> RowError:
        return RowError(cause, self._cursor.offset, count_lines(before))


def count_lines(text: bytes) -> int:
    """Returns how many line ends there are, of any kind."""
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def _unquote(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Removes the quotes that enclose a whole cell."""
    is_quoted = pc.match_substring_regex(cells, QUOTED_CELL)
    if not pc.any(is_quoted).as_py():
        return cells
    inside = pc.utf8_slice_codeunits(pc.ascii_ltrim(cells, " "), 1, -1)
    inside = pc.if_else(pc.equal(inside, ""), None, pc.replace_substring(inside, '""', '"'))
    return pc.if_else(is_quoted, inside, cells)
