"""Writes results a table at a time, to a file that is replaced only once it is complete."""

import contextlib
import csv
import gzip
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from oarlock._base.files import replacing
from oarlock._base.remote import uploading
from oarlock.columns.arrow import is_text
from oarlock.data.cells import NUMBER_PATTERN, ArrowColumn
from oarlock.data.sources._formats import format_of

WriteTable: TypeAlias = Callable[[pa.Table], None]


def check_destination(name: str) -> None:
    """Raises a ValueError unless `open_writer` can write a file of this name."""
    if format_of(name) not in ("csv", "tsv", "parquet"):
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
            else:
                with _open_text(partial, is_gzip=name.lower().endswith(".gz")) as file:
                    yield _start_delimited(file, "\t" if format_of(name) == "tsv" else ",", schema)


def _open_text(path: Path, is_gzip: bool) -> TextIO:
    if is_gzip:
        return gzip.open(path, "wt", encoding="utf-8", newline="")
    return path.open("w", encoding="utf-8", newline="")


def _start_delimited(file: TextIO, delimiter: str, schema: pa.Schema) -> WriteTable:
    # Arrow's writer would put quotes around all text, and not just where they are needed.
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerow(_escape_formulas(pa.array(schema.names)))

    def write(table: pa.Table) -> None:
        writer.writerows(zip(*map(_escape_formulas, table.columns), strict=True))

    return write


def _escape_formulas(values: ArrowColumn) -> list[object]:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if is_text(values):
        escaped = pc.replace_substring_regex(values, r"^([\t\r\n]|\s*[-=+@])", r"'\1")
        values = pc.if_else(pc.match_substring_regex(values, NUMBER_PATTERN), values, escaped)
    return values.to_pylist()
