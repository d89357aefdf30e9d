"""The registry of file formats."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from oarlock.data.sources._delimited import CsvSource, TsvSource
from oarlock.data.sources._json_lines import JsonLinesSource
from oarlock.data.sources._parquet import ParquetSource
from oarlock.data.sources._source import FileSource
from oarlock.data.sources._streams import DAMAGE_ERRORS, open_bytes
from oarlock.data.sources._tfrecord import TfRecordSource
from oarlock.data.tfrecord import starts_with_record


class Format(NamedTuple):
    #: A regular expression that is found in the lower-case names of such files.
    name_pattern: str
    source: type[FileSource]


_COMPRESSED = r"(\.(gz|bz2|xz|zst|zip))?"
#: The keys are what `Reader` takes as its `format`.
FORMATS = {
    "csv": Format(rf"\.csv{_COMPRESSED}$", CsvSource),
    "tsv": Format(rf"\.tsv{_COMPRESSED}$", TsvSource),
    "parquet": Format(r"\.(parquet|pq)$", ParquetSource),
    "json": Format(rf"\.(jsonl|ndjson|json){_COMPRESSED}$", JsonLinesSource),
    "tfrecord": Format(r"[._]tfrecords?(\.gz)?(-\d+-of-\d+)?(\.gz)?$", TfRecordSource),
}


def format_of(file_name: str) -> str | None:
    """Returns the key in `FORMATS` that a file's name points to, if there is one."""
    for key, file_format in FORMATS.items():
        if re.search(file_format.name_pattern, file_name.lower()):
            return key
    return None


def format_of_contents(path: Path) -> str:
    """Returns the key in `FORMATS` for a file whose name does not tell, such as a pipe."""
    start = b""
    # The format's own reader explains what is wrong with the file.
    with contextlib.suppress(ValueError, *DAMAGE_ERRORS), open_bytes(path) as stream:
        start = stream.read(64)
    if re.match(rb"PAR1[^ -~]", start):
        return "parquet"
    if starts_with_record(start):
        return "tfrecord"
    return "json" if re.match(rb'[\s\[]*\{\s*"', start) else "csv"
