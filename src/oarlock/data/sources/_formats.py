"""The registry of file formats."""

import re
from typing import NamedTuple

from oarlock.data.sources._delimited import CsvSource, TsvSource
from oarlock.data.sources._json_lines import JsonLinesSource
from oarlock.data.sources._parquet import ParquetSource
from oarlock.data.sources._source import FileSource
from oarlock.data.sources._tfrecord import TfRecordSource


class Format(NamedTuple):
    #: A regular expression that is found in the lower-case names of such files.
    name_pattern: str
    source: type[FileSource]


#: The keys are what `Reader` takes as its `format`.
FORMATS = {
    "csv": Format(r"\.csv(\.gz)?$", CsvSource),
    "tsv": Format(r"\.tsv(\.gz)?$", TsvSource),
    "parquet": Format(r"\.(parquet|pq)$", ParquetSource),
    "json": Format(r"\.(jsonl|ndjson|json)(\.gz)?$", JsonLinesSource),
    "tfrecord": Format(r"\.tfrecords?(\.gz)?(-\d+-of-\d+)?(\.gz)?$", TfRecordSource),
}
#: For a file whose name does not tell. Its reader also detects tabs and other delimiters.
DEFAULT_FORMAT = "csv"


def format_of(file_name: str) -> str | None:
    """Returns the key in `FORMATS` that a file's name points to, if there is one."""
    for key, file_format in FORMATS.items():
        if re.search(file_format.name_pattern, file_name.lower()):
            return key
    return None
