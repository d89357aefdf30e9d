"""Reads CSV and TSV through DuckDB. Cells are read as text, so that parsing never changes an id."""

import contextlib
import functools
import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection, DuckDBPyRelation

from oarlock.data.cells import ArrowColumn, Cells, Mask, text_buffers
from oarlock.data.database import connect
from oarlock.data.sources._source import MAX_BYTES, Block, FileSource, ReadHints, chunk_rows
from oarlock.data.spelling import tidy_name

_QUOTED = "comment = '', quote = '\"', escape = '\"'"
# Many programs write tab-separated text without quoting, and a stray quote would then join rows.
_UNQUOTED = "comment = '', quote = '', escape = ''"
_NO_BREAKS = "Tab-separated cells cannot hold tabs or line breaks; save such a table as CSV."
_NO_HEADER = "If it has no header, its columns are called c0, c1 and so on."
#: Matches 1,5 and the like.
_DECIMAL_COMMA = r"^(-?\d+),(\d+)$"
#: Matches 1.234 and 1.234,5, in which the point may separate thousands.
_GROUPED_THOUSANDS = r"^-?[1-9]\d{0,2}\.\d{3}(,\d+)?$"
_MAX_TITLE_LINES = 10
_BLOCK_BYTES = 2**26


class _Dialect(NamedTuple):
    """How a file is laid out."""

    delimiter: str
    skipped_lines: int
    #: The first row after the skipped lines, which is the header if there is one.
    first_row: Sequence[str | None]

    def has_any(self, names: Sequence[str]) -> bool:
        cells = {tidy_name(cell or "").casefold() for cell in self.first_row}
        return any(tidy_name(name).casefold() in cells for name in names)


class CsvSource(FileSource):
    """A text file whose delimiter is detected. It may have a title, and may lack a header."""

    has_lists = False
    #: What DuckDB is told of the file before it detects the rest.
    _sniffing_options = _QUOTED

    def __init__(self, name: str, path: Path, hints: ReadHints) -> None:
        super().__init__(name, path, hints)
        # DuckDB would expand * and [ in a name, and ~ at its start.
        self._escaped_path = glob.escape(str(path.absolute()))
        self._has_decimal_commas = False
        #: Describes the first number that was seen to look as if it had a thousands separator.
        self._grouped_number = ""
        with self._connect() as connection:
            self._dialect = self._sniff(connection, None)
            if hints.names and not self._dialect.has_any(hints.names):
                self.has_header = not all(re.fullmatch(r"[cC]\d+", n) for n in hints.names)
                if self.has_header:
                    self._skip_title(connection, hints.names)
        self._set_header(
            self._dialect.first_row if self.has_header else self._number_columns(hints)
        )

    def arrays(self, names: Sequence[str]) -> Iterator[dict[str, ArrowColumn]]:
        for chunk in self._tidy_chunks(names):
            yield {name: cells.by_row() for name, cells in chunk.items()}

    def blank_rows(self, first_row: int, arrays: Sequence[ArrowColumn]) -> Mask:
        may_be_blank = _are_all_null(arrays)
        if len(self.columns) == 1 or not may_be_blank.any():
            return np.zeros_like(may_be_blank)
        # The other columns decide, and few files make it necessary to read them.
        return may_be_blank & self._is_row_blank[first_row : first_row + len(may_be_blank)]

    @functools.cached_property
    def _is_row_blank(self) -> Mask:
        positions = sorted(self._locate(self.columns).values())
        blocks = self._read(positions, chunk_rows(len(positions)))
        return np.concatenate([_are_all_null(block.arrays) for block in blocks])

    def _sniff(self, connection: DuckDBPyConnection, skip: int | None) -> _Dialect:
        """Detects the dialect, after `skip` lines or after as many as DuckDB sees fit."""
        # Left to itself, DuckDB explains a malformed row by skipping lines or by picking another
        # delimiter. So the detection overlooks such rows, and the read then refuses them.
        options = f"{self._sniffing_options}, header = true, all_varchar = true"
        options += ", ignore_errors = true"
        if skip is not None:
            options += f", skip = {skip}"
        query = f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv($path, {options})"
        result = connection.execute(query, {"path": self._escaped_path})
        delimiter, skipped_lines, width = result.fetchall()[0]
        self._check_width(width)

        dialect = _Dialect(delimiter, skipped_lines, [None] * width)
        options = "header = false, ignore_errors = true"
        rows = self._select(connection, dialect, range(width), options).limit(1).fetchall()
        if not rows or (skip is None and not any(rows[0])):
            raise ValueError(f"{self.name} is empty, or its first line is no header.")
        first_row = list(map(_unquote, rows[0]) if delimiter == "\t" else rows[0])
        return dialect._replace(first_row=first_row)

    def _skip_title(self, connection: DuckDBPyConnection, names: Sequence[str]) -> None:
        """Takes the first line that has one of the names for the header."""
        candidates: list[_Dialect] = []
        for skip in range(1, _MAX_TITLE_LINES + 1):
            with contextlib.suppress(duckdb.Error, ValueError):
                dialect = self._sniff(connection, skip)
                if dialect.has_any(names):
                    candidates.append(dialect)
        if candidates:
            # A blank line before the header finds it too, but would then be read as the header.
            header = candidates[0].first_row
            self._dialect = [dialect for dialect in candidates if dialect.first_row == header][-1]
            line = self._dialect.skipped_lines + 1
            self.remarks.append(f"{self.name}: the header is on line {line}.")

    def _number_columns(self, hints: ReadHints) -> list[str]:
        """Names the columns of a file without a header, as those of the training files were."""
        width = len(self._dialect.first_row)
        names = [f"c{i}" for i in range(hints.headerless_columns or width)]
        if width == len(names) - 1 and hints.label in names:
            names.remove(hints.label)
        if width != len(names):
            raise ValueError(
                f"{self.name} has no header and {width} columns, but the training data had "
                f"{len(names)}. Give the same ones, with or without the label."
            )
        return names

    def _select(
        self,
        connection: DuckDBPyConnection,
        dialect: _Dialect,
        positions: Iterable[int],
        options: str,
    ) -> DuckDBPyRelation:
        """Builds the query for some columns. They go by number, so no user's text reaches it."""
        quoting = _UNQUOTED if dialect.delimiter == "\t" else _QUOTED
        query = (
            f"SELECT {', '.join(f'c{i}' for i in positions)} FROM read_csv($path, {quoting}, "
            f"{options}, auto_detect = false, hive_partitioning = false, delim = $delimiter, "
            f"skip = $skip, columns = $columns, max_line_size = {MAX_BYTES}, "
            f"buffer_size = {4 * MAX_BYTES})"
        )
        parameters = {
            "path": self._escaped_path,
            "delimiter": dialect.delimiter,
            "skip": dialect.skipped_lines,
            "columns": {f"c{i}": "VARCHAR" for i in range(len(dialect.first_row))},
        }
        return connection.sql(query, params=parameters)

    def _read(self, positions: list[int], max_rows: int) -> Iterator[Block]:
        with self._connect() as connection:
            connection.execute("SET streaming_buffer_size = '32MB'")
            result = self._select(connection, self._dialect, positions, f"header={self.has_header}")
            for table in _coalesce(result.to_arrow_reader(max_rows), max_rows):
                yield Block(len(table), table.columns)

    def _tidy(self, name: str, cells: Cells) -> Cells:
        if self._dialect.delimiter == "\t" and b'"' in text_buffers(cells.array).data:
            cells = Cells([_unquote(value) for value in cells.to_list()], cells.codes)
        cells = super()._tidy(name, cells)
        # Programs that write 1,5 for one and a half separate their cells with semicolons.
        return self._with_decimal_points(name, cells) if self._dialect.delimiter == ";" else cells

    def _with_decimal_points(self, name: str, cells: Cells) -> Cells:
        is_grouped = cells.matches(_GROUPED_THOUSANDS)
        if is_grouped.any() and not self._grouped_number:
            self._grouped_number = f"{cells.example(is_grouped)} in column {name!r}"
        if cells.matches(_DECIMAL_COMMA).any():
            self._has_decimal_commas = True
        if self._has_decimal_commas and self._grouped_number:
            raise ValueError(
                f"{self.name} has decimal commas, so {self._grouped_number} is ambiguous. Save its "
                "numbers without thousands separators."
            )
        text = pc.replace_substring_regex(cells.array, _DECIMAL_COMMA, r"\1.\2")
        return super()._tidy(name, Cells(text, cells.codes))

    def _suggest(self, name: str) -> str:
        advice = super()._suggest(name)
        has_near_name = advice.startswith("Did you mean")
        return advice if has_near_name or not self.has_header else f"{advice} {_NO_HEADER}"

    @contextlib.contextmanager
    def _connect(self) -> Iterator[DuckDBPyConnection]:
        """Opens a connection, and explains any error that the block raises while reading."""
        try:
            with connect() as connection:
                yield connection
        # Arrow passes on a stream's error as an OSError.
        except (duckdb.Error, OSError, UnicodeDecodeError) as error:
            cause = _explain(error)
            if "Number of Columns" in cause and '"' in cause and self._dialect.delimiter == "\t":
                cause += f" {_NO_BREAKS}"
            raise ValueError(f"Cannot read {self.name}: {cause}") from None


class TsvSource(CsvSource):
    """A text file that is known to have tabs between its cells."""

    _sniffing_options = f"{_UNQUOTED}, delim = '\t'"


def _are_all_null(arrays: Sequence[ArrowColumn]) -> Mask:
    return np.logical_and.reduce([pc.is_null(array) for array in arrays], axis=0)


def _coalesce(batches: Iterable[pa.RecordBatch], max_rows: int) -> Iterator[pa.Table]:
    """Joins DuckDB's small batches, in which too few values repeat for a dictionary to pay."""
    pending: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        if pending and (rows + len(batch) > max_rows or size > _BLOCK_BYTES):
            yield pa.Table.from_batches(pending)
            pending = []
            rows = size = 0
        pending.append(batch)
        rows += len(batch)
        size += batch.get_total_buffer_size()
    if pending:
        yield pa.Table.from_batches(pending)


def _unquote(cell: str | None) -> str | None:
    """Removes the quotes around a whole cell of a tab-separated file, which DuckDB has left."""
    if cell is not None and re.fullmatch(r'"([^"]|"")*"', cell):
        return cell[1:-1].replace('""', '"')
    return cell


def _explain(error: Exception) -> str:
    """Rewords DuckDB's error, without its advice on options that our users cannot set."""
    message = re.split(r"\n\s*(?:Possible|The search space|LINE \d)", str(error))[0]
    if "Sniffed: false" in message:
        return "it is empty."
    if isinstance(error, UnicodeDecodeError) or "utf-8" in message or "\\0" in message:
        return "it is not UTF-8 text. Save it as CSV in UTF-8, or as a .parquet file."
    if "sniffing" in message:
        return "it is not UTF-8 CSV with one kind of line ending and balanced quotes."
    lines = [line[:200].rstrip(".") for line in message.split(": ", 1)[-1].splitlines() if line]
    return ". ".join(lines[:4]) + "."
