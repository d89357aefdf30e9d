"""Parses delimited text with Arrow, a block of whole rows at a time.

Arrow takes an unclosed quote for a cell that goes on through the following rows, and its errors
name no line. So the text is cut into blocks here, and each block's quotes are checked first.
"""

import enum
import io
import re
from collections.abc import Iterator, Sequence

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


class _Quoting(enum.Enum):
    """The ways to quote a cell. A value is the pattern of what stands between the quotes."""

    NONE = ""
    DOUBLED = '(?:[^"]|"")*'
    #: As Spark and MySQL write.
    BACKSLASH = r'(?:[^"\\]|\\(?s:.))*'


def quotings_of(delimiter: str) -> list[str]:
    """Returns the names of the ways to quote that a file may have, with the likeliest first."""
    return [way.name for way in _Quoting if way is not _Quoting.NONE or delimiter in SELDOM_QUOTED]


class Parser:
    """Reads some columns of rows that have `width` cells, as text. An empty cell is null.

    It moves the cursor past the rows that it has read.
    """

    def __init__(
        self, delimiter: str, width: int, positions: Sequence[int], cursor: Cursor
    ) -> None:
        self._delimiter = delimiter
        self._width = width
        self._names = [str(position) for position in range(width)]
        self._wanted = [self._names[position] for position in positions]
        self._cursor = cursor
        cursor.quotings = cursor.quotings or quotings_of(delimiter)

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
            if data:
                table, size = self._parse_start(data, is_last)
                pending = data[size:]
                cursor.offset += size
                if table is not None:
                    yield table

    def _parse_start(self, data: bytes, is_last: bool) -> tuple[pa.Table | None, int]:
        """Parses the whole rows at the start of `data`, and returns how many bytes they had."""
        errors = []
        names = self._cursor.quotings
        for quoting in [_Quoting[name] for name in names] if b'"' in data else [_Quoting.NONE]:
            try:
                size = self._size_of_whole_rows(data, quoting, is_last)
                table = self._parse(memoryview(data)[:size], data, quoting) if size else None
            except RowError as error:
                errors.append(error)
                continue
            if errors:
                names.sort(key=lambda name: name != quoting.name)
            return table, size
        # The way that got furthest is the likeliest to be the file's.
        raise max(errors, key=lambda error: error.more_lines)

    def _size_of_whole_rows(self, data: bytes, quoting: _Quoting, is_last: bool) -> int:
        # A carriage return at the very end may be the first half of a line's end.
        size = max(data.rfind(b"\n"), data.rfind(b"\r", max(len(data) - MAX_BYTES, 0), -1)) + 1
        has_open_quote = False
        if quoting is not _Quoting.NONE:
            mark = re.escape(self._delimiter[0])
            cell = rf' *(?:"{quoting.value}" *|[^ "{mark}\r\n][^{mark}\r\n]*)?'
            rows = rf"^(?:{cell}(?:{mark}{cell})*[\r\n])*"
            rest = pc.replace_substring_regex(pa.scalar(data[:size], pa.large_binary()), rows, "")
            has_open_quote = len(rest.as_buffer()) > 0
            size -= len(rest.as_buffer())
        if len(data) - size > (0 if is_last else MAX_BYTES):
            cause = _TOO_LONG
            if has_open_quote:
                cause = _BAD_QUOTE if len(data) - size <= MAX_BYTES else f"{cause}, or {_BAD_QUOTE}"
            raise self._error(cause, data[:size])
        return size

    def _parse(self, rows: bytes | memoryview, data: bytes, quoting: _Quoting) -> pa.Table:
        """Parses `rows`, which are the start of `data`."""
        if not data.isascii():
            try:
                str(rows, "utf-8")
            except UnicodeDecodeError as error:
                raise self._error(NOT_UTF_8, data[: error.start]) from None
        if quoting is _Quoting.BACKSLASH or (quoting is _Quoting.DOUBLED and b' "' in data):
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

        is_quoted = quoting is not _Quoting.NONE
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(rows)),
                pyarrow.csv.ReadOptions(
                    column_names=self._names,
                    block_size=_TASK_BYTES,
                    use_threads=len(rows) > _TASK_BYTES,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char='"' if is_quoted else False,
                    newlines_in_values=is_quoted,
                    ignore_empty_lines=self._width > 1,
                    invalid_row_handler=handle,
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=self._wanted,
                    column_types=dict.fromkeys(self._wanted, pa.string()),
                    strings_can_be_null=True,
                    null_values=[""],
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            raise self._explain(bytes(rows), malformed) from None
        if not is_quoted and b'"' in data:
            return pa.table(list(map(_unquote, table.columns)), table.column_names)
        return table

    def _with_standard_quotes(self, rows: bytes, quoting: _Quoting) -> bytes:
        """Removes the spaces before quoted cells, and doubles the quotes within them."""

        def rewrite(cell: re.Match[bytes]) -> bytes:
            if quoting is _Quoting.DOUBLED:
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
        advice = "Correct it"
        if row.actual_columns > self._width:
            advice += f", or put quotes around a cell with {self._delimiter!r} in it"
        return self._error(f"{cause}: {shown!r}. {advice}", rows[: start_of(row)])

    def _error(self, cause: str, before: bytes) -> RowError:
        return RowError(cause, self._cursor.offset, count_lines(before))


def count_lines(text: bytes) -> int:
    """Returns how many line ends there are, of any kind."""
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def _unquote(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Removes the quotes that enclose a whole cell."""
    if not pc.any(pc.starts_with(cells, '"')).as_py():
        return cells
    inside = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(cells, QUOTED_CELL), inside, cells)
