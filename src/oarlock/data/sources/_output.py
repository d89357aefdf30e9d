"""Writes results a table at a time, to a file that is replaced only once it is complete."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from oarlock._base import notices
from oarlock._base.files import replacing
from oarlock._base.remote import uploading
from oarlock.columns.arrow import is_text
from oarlock.data.cells import NUMBER_PATTERN, ArrowColumn
from oarlock.data.sources._formats import format_of

WriteTable: TypeAlias = Callable[[pa.Table], None]

_FORMULA = r"^([\t\r\n]|\s*[-=+@])"
#: A spreadsheet may split cells at any of these, whatever the file's own delimiter is.
_NEEDS_QUOTES = '[",;\t\r\n]'


def check_destination(name: str) -> None:
    """Raises a ValueError unless `open_writer` can write a file of this name."""
    if not re.search(r"\.([ct]sv(\.gz)?|parquet|pq)$", name.lower()):
        raise ValueError(f"{name} must end in .csv, .tsv, .csv.gz, .tsv.gz or .parquet.")
    if Path(name).is_dir():
        raise ValueError(f"{name} is a folder. Name a file.")


@contextlib.contextmanager
def open_writer(name: str, schema: pa.Schema) -> Iterator[WriteTable]:
    """Yields a function that appends a table to the file, in the format that `name` tells."""
    with uploading(name) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            if format_of(name) == "parquet":
                with pyarrow.parquet.ParquetWriter(partial, schema) as writer:
                    yield writer.write_table
                return
            compression = "gzip" if name.lower().endswith(".gz") else None
            with pa.output_stream(partial, compression) as stream:
                text = _TextWriter(stream, "\t" if format_of(name) == "tsv" else ",")
                text.write_header(schema.names)
                yield text.write
    text.report_changes()


class _TextWriter:
    """Writes CSV or TSV in which a spreadsheet finds no formula."""

    def __init__(self, stream: pa.NativeFile, delimiter: str) -> None:
        self._stream = stream
        self._delimiter = delimiter
        #: By column, how many values have been changed, and the first of them.
        self._changes: dict[str, tuple[int, str]] = {}

    def write_header(self, names: list[str]) -> None:
        self._write_rows([_escape_formulas(pa.array([name])) for name in names])

    def write(self, table: pa.Table) -> None:
        columns = list(map(_escape_formulas, table.columns))
        for name, before, after in zip(table.column_names, table.columns, columns, strict=True):
            if is_text(before) and len(changed := before.filter(pc.not_equal(before, after))):
                count, example = self._changes.get(name, (0, changed[0].as_py()))
                self._changes[name] = count + len(changed), example
        self._write_rows(columns)

    def report_changes(self) -> None:
        for name, (count, example) in self._changes.items():
            notices.inform(
                f"{name!r}: {count:,} values, such as {example[:40]!r}, got an apostrophe in "
                "front, so that no spreadsheet runs them as formulas. A .parquet file has them "
                "unchanged."
            )

    def _write_rows(self, columns: list[ArrowColumn]) -> None:
        # Arrow puts quotes around all text or around none, and `cut` or `join` would keep them.
        needs_quotes = any(
            pc.any(pc.match_substring_regex(column, _NEEDS_QUOTES)).as_py()
            for column in filter(is_text, columns)
        )
        options = pyarrow.csv.WriteOptions(
            include_header=False,
            delimiter=self._delimiter,
            quoting_style="needed" if needs_quotes else "none",
        )
        pyarrow.csv.write_csv(pa.table(columns, [""] * len(columns)), self._stream, options)


def _escape_formulas(values: ArrowColumn) -> ArrowColumn:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if not is_text(values):
        return values
    escaped = pc.replace_substring_regex(values, _FORMULA, r"'\1")
    return pc.if_else(pc.match_substring_regex(values, NUMBER_PATTERN), values, escaped)
