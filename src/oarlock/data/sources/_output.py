"""Writes results a table at a time, to a file that is replaced only once it is whole."""

import contextlib
import csv
import gzip
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from oarlock._base.files import replacing
from oarlock._base.remote import uploading
from oarlock.columns.arrow import is_text
from oarlock.data._cells import NUMBER
from oarlock.data.sources._open import format_of


@contextlib.contextmanager
def writing(name: str, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    with uploading(name) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            if format_of(name) == "parquet":
                with pyarrow.parquet.ParquetWriter(partial, schema) as writer:
                    yield writer.write_table
                return
            opener: Any = gzip.open if name.lower().endswith(".gz") else open
            with opener(partial, "wt", encoding="utf-8", newline="") as file:
                delimiter = "\t" if format_of(name) == "tsv" else ","
                lines = csv.writer(file, delimiter=delimiter, lineterminator="\n")
                lines.writerow(_inert(pa.array(schema.names)))
                yield lambda table: lines.writerows(zip(*map(_inert, table.columns), strict=True))


def _inert(values: Any) -> list[Any]:
    """A spreadsheet takes text that starts with an apostrophe for text, never for a formula."""
    if is_text(values):
        marked = pc.replace_substring_regex(values, r"^([\t\r\n]|\s*[-=+@])", r"'\1")
        values = pc.if_else(pc.match_substring_regex(values, NUMBER), values, marked)
    return values.to_pylist()
