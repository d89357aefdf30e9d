"""CSV and TSV, through DuckDB. Cells are read as text, so that parsing never changes an id."""

import contextlib
import functools
import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.data._cells import Cells, raw
from oarlock.data._spelling import tidy_name
from oarlock.data.database import connect
from oarlock.data.sources._source import MAX_BYTES, Expected, Source

_QUOTED = "comment = '', quote = '\"', escape = '\"'"
# Many programs write tab-separated text without quoting, and a stray quote would then join rows.
_UNQUOTED = "comment = '', quote = '', escape = ''"
_NO_BREAKS = "Tab-separated cells cannot hold tabs or line breaks; save such a table as CSV."
_NO_HEADER = "If it has no header, its columns are called c0, c1 and so on."
_DECIMAL_COMMA, _GROUPED = r"^(-?\d+),(\d+)$", r"^-?[1-9]\d{0,2}\.\d{3}(,\d+)?$"
_TITLE_LINES, _CHUNK_BYTES = 10, 2**26


class _Dialect(NamedTuple):
    delimiter: str
    skip: int
    first_row: Sequence[str | None]

    def has(self, names: Sequence[str]) -> bool:
        cells = {tidy_name(cell or "").casefold() for cell in self.first_row}
        return any(tidy_name(name).casefold() in cells for name in names)


class Delimited(Source):
    has_lists = False

    def __init__(self, name: str, path: Path, expected: Expected, has_tabs: bool) -> None:
        super().__init__(name, path)
        # DuckDB would expand * and [ in a name, and ~ at its start.
        self._pattern, self._has_tabs = glob.escape(str(path.absolute())), has_tabs
        self._has_decimal_commas, self._grouped = False, ""
        with self._connect() as connection:
            self._dialect = self._sniff(connection, None)
            if expected.names and not self._dialect.has(expected.names):
                self.has_header = not all(re.fullmatch(r"[cC]\d+", n) for n in expected.names)
            if self.has_header and expected.names:
                self._pass_title(connection, expected.names)
        self._name_columns(self._dialect.first_row if self.has_header else self._numbered(expected))

    def arrays(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        chunks = self._tidy_chunks(names)
        return ({name: cells.by_row() for name, cells in chunk.items()} for chunk in chunks)

    def blank_rows(self, first: int, arrays: Sequence[Any]) -> NDArray[np.bool_]:
        is_blank = np.all([pc.is_null(array) for array in arrays], 0)
        if len(self.columns) == 1 or not is_blank.any():
            return np.zeros_like(is_blank)
        # The other columns decide, and few files make it necessary to read them.
        return is_blank & self._is_blank[first : first + len(is_blank)]

    @functools.cached_property
    def _is_blank(self) -> NDArray[np.bool_]:
        chunks = self._read(*self._plan(self.columns)[1:])
        return np.concatenate([np.all(list(map(pc.is_null, own)), 0) for _, own in chunks])

    def _sniff(self, connection: Any, skip: int | None) -> _Dialect:
        # Left to itself, DuckDB explains a malformed row by skipping lines or by picking another
        # delimiter. So the sniff overlooks such rows, and the read then refuses them.
        options = f"{_UNQUOTED}, delim = '\t'" if self._has_tabs else _QUOTED
        options += ", header = true, all_varchar = true, ignore_errors = true"
        options += "" if skip is None else f", skip = {skip}"
        query = f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv($path, {options})"
        delimiter, skipped, count = connection.execute(query, {"path": self._pattern}).fetchall()[0]
        self._check_width(count)
        dialect = _Dialect(delimiter, skipped, [None] * count)
        options = "header = false, ignore_errors = true"
        rows = self._select(connection, dialect, range(count), options).limit(1).fetchall()
        if not rows or (skip is None and not any(rows[0])):
            raise ValueError(f"{self.name} is empty, or its first line is no header.")
        return dialect._replace(first_row=[_unquoted(cell, delimiter) for cell in rows[0]])

    def _pass_title(self, connection: Any, names: Sequence[str]) -> None:
        """The header is the first line that has one of the names."""
        found: list[_Dialect] = []
        for skip in range(1, 1 if self._dialect.has(names) else _TITLE_LINES + 1):
            with contextlib.suppress(duckdb.Error, ValueError):
                if (dialect := self._sniff(connection, skip)).has(names):
                    found.append(dialect)
        if found:
            # A blank line before the header finds it too, but would then be read as the header.
            self._dialect = [own for own in found if own.first_row == found[0].first_row][-1]
            self.notes.append(f"{self.name}: the header is on line {self._dialect.skip + 1}.")

    def _numbered(self, expected: Expected) -> list[str]:
        count = len(self._dialect.first_row)
        names = [f"c{i}" for i in range(expected.unnamed or count)]
        if count == len(names) - 1 and expected.label in names:
            names.remove(expected.label)
        if count != len(names):
            raise ValueError(
                f"{self.name} has no header and {count} columns, but the training data had "
                f"{len(names)}. Give the same ones, with or without the label."
            )
        return names

    def _select(self, connection: Any, dialect: _Dialect, positions: Any, options: str) -> Any:
        """Columns go by number, so no name of the user's reaches the query."""
        quoting = _UNQUOTED if dialect.delimiter == "\t" else _QUOTED
        query = (
            f"SELECT {', '.join(f'c{i}' for i in positions)} FROM read_csv($path, {quoting}, "
            f"{options}, auto_detect = false, hive_partitioning = false, delim = $delimiter, "
            f"skip = $skip, columns = $columns, max_line_size = {MAX_BYTES}, "
            f"buffer_size = {4 * MAX_BYTES})"
        )
        columns = {f"c{i}": "VARCHAR" for i in range(len(dialect.first_row))}
        given = {"delimiter": dialect.delimiter, "skip": dialect.skip, "columns": columns}
        return connection.sql(query, params=given | {"path": self._pattern})

    def _read(self, positions: list[int], size: int) -> Iterator[tuple[int, Sequence[Any]]]:
        with self._connect() as connection:
            connection.execute("SET streaming_buffer_size = '32MB'")
            result = self._select(connection, self._dialect, positions, f"header={self.has_header}")
            for table in _joined(result.to_arrow_reader(size), size):
                yield len(table), table.columns

    def _tidy(self, name: str, cells: Cells) -> Cells:
        if self._dialect.delimiter == "\t" and b'"' in raw(cells.array)[0]:
            cells = Cells.listed([_unquoted(cell, "\t") for cell in cells.to_list()])[cells.codes]
        cells = super()._tidy(name, Cells(cells.array, cells.codes))
        return self._with_decimal_points(name, cells) if self._dialect.delimiter == ";" else cells

    def _with_decimal_points(self, name: str, cells: Cells) -> Cells:
        """Programs that write 1,5 separate cells with semicolons."""
        if (is_grouped := cells.matches(_GROUPED)).any():
            self._grouped = self._grouped or f"{cells.first(is_grouped)[1]} in column {name!r}"
        if cells.matches(_DECIMAL_COMMA).any():
            self._has_decimal_commas = True
        if self._has_decimal_commas and self._grouped:
            raise ValueError(
                f"{self.name} has decimal commas, so {self._grouped} is ambiguous. Save its "
                "numbers without thousands separators."
            )
        text = pc.replace_substring_regex(cells.values, _DECIMAL_COMMA, r"\1.\2")
        return super()._tidy(name, Cells(text, cells.codes))

    def _hint(self, name: str) -> str:
        hint = super()._hint(name)
        return hint if hint.startswith("Did") or not self.has_header else f"{hint} {_NO_HEADER}"

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Any]:
        try:
            with connect() as connection:
                yield connection
        # Arrow passes on a stream's error as an OSError.
        except (duckdb.Error, OSError, UnicodeDecodeError) as error:
            cause = diagnosis(error)
            if "Number of Columns" in cause and '"' in cause and self._dialect.delimiter == "\t":
                cause += f" {_NO_BREAKS}"
            raise ValueError(f"Cannot read {self.name}: {cause}") from None


def _joined(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.Table]:
    """DuckDB ends a batch with each block that it parses, in which few values repeat."""
    held: list[pa.RecordBatch] = []
    rows = total = 0
    for batch in batches:
        if held and (rows + len(batch) > size or total > _CHUNK_BYTES):
            yield pa.Table.from_batches(held)
            held, rows, total = [], 0, 0
        held.append(batch)
        rows, total = rows + len(batch), total + batch.get_total_buffer_size()
    if held:
        yield pa.Table.from_batches(held)


def _unquoted(cell: str | None, delimiter: str) -> str | None:
    is_quoted = delimiter == "\t" and cell and re.fullmatch(r'"([^"]|"")*"', cell)
    return cell[1:-1].replace('""', '"') if cell and is_quoted else cell


def diagnosis(error: Exception) -> str:
    """DuckDB's, without its advice on options that our users cannot set."""
    message = re.split(r"\n\s*(?:Possible|The search space|LINE \d)", str(error))[0]
    if "Sniffed: false" in message:
        return "it is empty."
    if isinstance(error, UnicodeDecodeError) or "utf-8" in message or "\\0" in message:
        return "it is not UTF-8 text. Save it as CSV in UTF-8, or as a .parquet file."
    if "sniffing" in message:
        return "it is not UTF-8 CSV with one kind of line ending and balanced quotes."
    lines = [line[:200].rstrip(".") for line in message.split(": ", 1)[-1].splitlines() if line]
    return ". ".join(lines[:4]) + "."
