"""Reads CSV, TSV and Parquet files as columns of tidy text, and writes results."""

import contextlib
import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from oarlock._checks import suggest
from oarlock._files import replacing
from oarlock.data._values import MISSING, PADDING, WHOLE, connect, tidy_name
from oarlock.data._views import matching

MAX_COLUMNS = 1000
MAX_LINE_BYTES = 2_000_000
_QUOTED = "comment = '', quote = '\"', escape = '\"'"
# Many programs write tab-separated text without quoting, and a stray quote would then join rows.
_UNQUOTED = "comment = '', quote = '', escape = ''"
_NO_BREAKS = "Tab-separated cells cannot hold tabs or line breaks; save such a table as CSV."
_DECIMAL_COMMA = r"^(-?\d+),(\d+)$"
_NO_TITLE = "The first line must be the header, with no title above it."
_PARQUET = "read_parquet($path, hive_partitioning = false)"
_CSV = (
    "read_csv($path, {options}, auto_detect = false, hive_partitioning = false, "
    f"delim = $delimiter, skip = $skip, columns = $columns, max_line_size = {MAX_LINE_BYTES})"
)


class DataFile:
    """A file whose header has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Name the files in it, as in {path}/*.csv.")
        if not path.is_file():
            raise ValueError(f"There is no file {path}.")
        if path.stat().st_size == 0:
            raise ValueError(f"{path} is empty.")
        # DuckDB would expand * and [ in a name, and ~ at its start.
        self._parameters: dict[str, Any] = {"path": glob.escape(str(path.absolute()))}
        self._source = _PARQUET
        with self._connect() as connection:
            header = None if _format(path) == "parquet" else self._sniff(connection)
            relation = connection.sql(f"FROM {self._source} LIMIT 0", params=self._parameters)
            self._types = dict(zip(relation.columns, relation.types, strict=True))
        self._check_width(len(self._types))
        #: By DuckDB's name, why a column cannot be read.
        self._refused = {
            stored: f"holds {kind}, and a cell must be a single value. Leave it out with --ignore"
            for stored, kind in self._types.items()
            if kind.id in ("list", "array", "struct", "map", "union")
        }
        header = header or self._parquet_header()
        self.columns: list[str] = []
        # From the user's name to DuckDB's. A column without a name, such as the row numbers that
        # pandas writes, is left out.
        self._stored: dict[str, str] = {}
        for name, stored in zip(header, self._types, strict=True):
            if (name := tidy_name(name or "")).casefold() in self._stored:
                raise ValueError(f"{path} has the column {name!r} twice. Rename or remove one.")
            if name:
                self._stored[name.casefold()] = stored
                self.columns.append(name)

    def _sniff(self, connection: duckdb.DuckDBPyConnection) -> list[str | None]:
        """Set the dialect, and return the header as it is written."""
        # Left to itself, DuckDB explains a malformed row by skipping lines or by picking another
        # delimiter. So the sniff overlooks such rows, and the read then refuses them.
        known = f"{_UNQUOTED}, delim = '\t'" if _format(self.path) == "tsv" else _QUOTED
        options = f"{known}, header = true, all_varchar = true, ignore_errors = true"
        query = f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv($path, {options})"
        delimiter, skip, count = connection.execute(query, self._parameters).fetchall()[0]
        self._check_width(count)
        columns = {f"c{i}": "VARCHAR" for i in range(count)}
        self._parameters |= {"delimiter": delimiter, "skip": skip, "columns": columns}
        quoting = _UNQUOTED if self._has_tabs else _QUOTED
        self._source = _CSV.format(options=f"{quoting}, header = true")
        source = _CSV.format(options=f"{quoting}, header = false, ignore_errors = true")
        query = f"SELECT {', '.join(map(self._text, columns))} FROM {source} LIMIT 1"
        header = connection.execute(query, self._parameters).fetchone()
        if header is None or not any(header):
            raise ValueError(f"{self.path} is empty, or its first line is no header.")
        return list(header)

    def _parquet_header(self) -> list[str | None]:
        """The names as they are written. DuckDB makes up others for blank and repeated ones."""
        import pyarrow.parquet

        with self.path.open("rb") as file:
            schema = pyarrow.parquet.read_schema(file)
        for stored, field in zip(self._types, schema, strict=True):
            if pa.types.is_decimal(field.type) and field.type.precision > 38:
                self._refused[stored] = "has over 38 digits, and would be rounded. Save it as text"
        return [re.sub(r"^__index_level_\d+__$", "", name) for name in schema.names]

    @property
    def _has_tabs(self) -> bool:
        return self._parameters.get("delimiter") == "\t"

    def _check_width(self, count: int) -> None:
        if count > MAX_COLUMNS:
            raise ValueError(
                f"{self.path} has {count:,} columns, over the limit of {MAX_COLUMNS:,}."
            )

    def __contains__(self, name: str) -> bool:
        return tidy_name(name).casefold() in self._stored

    def find(self, name: str) -> str:
        """The column called `name`, in any letter case."""
        if name in self:
            return self.columns[list(self._stored).index(tidy_name(name).casefold())]
        hint = suggest(name, self.columns)
        if not hint.startswith("Did you mean") and "delimiter" in self._parameters:
            hint += f" {_NO_TITLE}"
        raise ValueError(f"{self.path} has no column {name!r}. {hint}")

    def read(self, names: Sequence[str]) -> pa.Table:
        """The named columns, in file order, with null for a missing value."""
        cells = [self._tidy(self._stored[self.find(name).casefold()]) for name in names]
        with self._connect() as connection:
            query = f"SELECT {', '.join(cells)} FROM {self._source}"
            table = connection.sql(query, params=self._parameters).to_arrow_table()
        columns = dict(zip(names, table.columns, strict=True))
        if self._parameters.get("delimiter") == ";":
            columns = self._with_decimal_points(columns)
        return pa.table(
            {k: pc.replace_substring_regex(v, WHOLE, r"\1") for k, v in columns.items()}
        )

    def _tidy(self, column: str) -> str:
        """SQL that spells a value one way, however it was saved. `_values` has a twin."""
        if column in self._refused:
            raise ValueError(f"{self.path}: column {column!r} {self._refused[column]}.")
        text = f"nfc_normalize(trim({self._text(column)}, '{PADDING}'))"
        return (
            f"CASE WHEN lower({text}) IN {MISSING} THEN NULL "
            f"WHEN lower({text}) IN ('true', 'false') THEN lower({text}) ELSE {text} END"
        )

    def _text(self, column: str) -> str:
        quoted = '"' + column.replace('"', '""') + '"'
        if not self._has_tabs:
            return f"CAST({quoted} AS VARCHAR)"
        return (
            f"""CASE WHEN regexp_full_match({quoted}, '"([^"]|"")*"') """
            f"""THEN replace({quoted}[2:-2], '""', '"') ELSE {quoted} END"""
        )

    def _with_decimal_points(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Programs that write 1,5 separate cells with semicolons."""
        if not any(len(matching(text, _DECIMAL_COMMA)) for text in columns.values()):
            return columns
        for name, text in columns.items():
            if len(grouped := matching(text, r"^-?[1-9]\d{0,2}\.\d{3}(,\d+)?$")):
                raise ValueError(
                    f"{self.path} has decimal commas, so {grouped[0]} in column {name!r} is "
                    "ambiguous. Save its numbers without thousands separators."
                )
        return {
            name: pc.replace_substring_regex(text, _DECIMAL_COMMA, r"\1.\2")
            for name, text in columns.items()
        }

    @contextlib.contextmanager
    def _connect(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            with connect() as connection:
                yield connection
        except (duckdb.Error, UnicodeDecodeError) as error:
            cause = _cause(error)
            if self._has_tabs and "Number of Columns" in cause and '"' in cause:
                cause += f" {_NO_BREAKS}"
            raise ValueError(f"Cannot read {self.path}: {cause}") from None


def open_files(paths: Sequence[Path]) -> list[DataFile]:
    return [DataFile(path) for path in paths]


def check_destination(path: Path) -> None:
    if _format(path) is None:
        raise ValueError(f"{path} must end in .csv, .tsv, .csv.gz, .tsv.gz or .parquet.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file.")


def write_table(table: pa.Table, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(path) as partial, connect() as connection:
            relation = connection.from_arrow(table)
            if _format(path) == "parquet":
                relation.write_parquet(str(partial))
            else:
                relation.write_csv(str(partial), sep="\t" if _format(path) == "tsv" else ",")
    except duckdb.Error as error:
        raise ValueError(f"Cannot write {path}: {_cause(error)}") from None


def _format(path: Path) -> str | None:
    match = re.search(r"\.(?:(csv|tsv)(?:\.gz)?|(parquet))$", path.name.lower())
    return match and (match[1] or match[2])


def _cause(error: Exception) -> str:
    """DuckDB's diagnosis, without its advice on options that our users cannot set."""
    message = re.split(r"\n\s*(?:Possible|The search space|LINE \d)", str(error))[0]
    if "Sniffed: false" in message:
        return "it is empty."
    if isinstance(error, UnicodeDecodeError) or "utf-8" in message or "\\0" in message:
        return "it is not UTF-8 text. Save it as CSV in UTF-8, or as a .parquet file."
    if "sniffing" in message:
        return "it is not UTF-8 CSV with one kind of line ending and balanced quotes."
    if "Expected Number of Columns: 1 " in message:
        message += f"\n{_NO_TITLE}"
    lines = [line[:200].rstrip(".") for line in message.split(": ", 1)[-1].splitlines() if line]
    return ". ".join(lines[:4]) + "."
