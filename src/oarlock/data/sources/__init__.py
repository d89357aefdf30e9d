"""Opens tables in files and in memory, and writes results.

Every table is read through the `Source` interface. To add a file format, write a subclass of
`FileSource` in a module of its own, and list it in `FORMATS`.
"""

from oarlock.data.sources._formats import FORMATS, format_of
from oarlock.data.sources._listing import DataFile
from oarlock.data.sources._opening import (
    Data,
    EmptyFileError,
    expand,
    open_source,
    open_sources,
)
from oarlock.data.sources._output import check_destination, open_writer
from oarlock.data.sources._source import (
    MAX_BYTES,
    ColumnError,
    Cursor,
    FileSource,
    ReadHints,
    Source,
    chunk_rows,
    verbatim_key,
)

__all__ = [
    "FORMATS",
    "MAX_BYTES",
    "ColumnError",
    "Cursor",
    "Data",
    "DataFile",
    "EmptyFileError",
    "FileSource",
    "ReadHints",
    "Source",
    "check_destination",
    "chunk_rows",
    "expand",
    "format_of",
    "open_source",
    "open_sources",
    "open_writer",
    "verbatim_key",
]
