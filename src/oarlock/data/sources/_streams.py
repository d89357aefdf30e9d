"""Opens a file as a stream of bytes or of UTF-8 text, whatever it is compressed with."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import cast

import pyarrow as pa

#: What the decompressors raise for a damaged or cut-off file.
DAMAGE_ERRORS = EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile
NOT_UTF_8 = (
    "it is not UTF-8 text. Save it as CSV in UTF-8, or convert it, as with "
    "`iconv -f windows-1252 -t utf-8`"
)

_SPREADSHEET = "it is a spreadsheet. Save the sheet as CSV in UTF-8"
#: Excel's files and OpenDocument's are zip archives with one of these members.
_SPREADSHEET_MEMBERS = {"[Content_Types].xml", "mimetype"}
_OLD_EXCEL_MAGIC = b"\xd0\xcf\x11\xe0"


def _open_zstd(file: io.BufferedReader) -> io.BufferedIOBase:
    return io.BufferedReader(pa.CompressedInputStream(file, "zstd"))


def _open_zip(file: io.BufferedReader) -> io.BufferedIOBase:
    archive = zipfile.ZipFile(file)
    if _SPREADSHEET_MEMBERS & set(archive.namelist()):
        raise ValueError(_SPREADSHEET)
    # macOS adds a hidden file for each real one.
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not PurePosixPath(member.filename).name.startswith(".")
    ]
    if len(members) != 1:
        raise ValueError(f"the archive has {len(members)} files. Unpack it, and name those to read")
    try:
        return cast(io.BufferedIOBase, archive.open(members[0]))
    except RuntimeError:
        raise ValueError("the archive is encrypted or packed in a rare way. Unpack it") from None


#: By a file's first bytes, since pipes and TensorFlow's files have no ending that tells.
_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], io.BufferedIOBase]] = {
    b"\x1f\x8b\x08": lambda file: gzip.GzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"PK\x03\x04": _open_zip,
}


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """Yields the decompressed contents. Their checksum is verified when the end is read.

    Raises:
        ValueError: If the file holds no single table. The message is a clause.
    """
    with path.open("rb") as file:
        start = file.peek()[:8]
        if start.startswith(_OLD_EXCEL_MAGIC):
            raise ValueError(_SPREADSHEET)
        magic = next(filter(start.startswith, _DECOMPRESSORS), None)
        with file if magic is None else _DECOMPRESSORS[magic](file) as stream:
            yield stream


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[io.BufferedIOBase]:
    """Yields the contents in UTF-8, without a byte-order mark. They are not yet validated."""
    with open_bytes(path) as stream:
        encoding = json.detect_encoding(cast(io.BufferedReader, stream).peek(4)[:4])
        if encoding == "utf-8":
            yield stream
        else:
            recoded = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
            with io.BufferedReader(recoded) as text:
                yield text


def describe_damage(error: Exception) -> str:
    """Returns a clause for one of `DAMAGE_ERRORS`."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"it is damaged or cut off ({str(error).rstrip('.')})"
