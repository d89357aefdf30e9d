"""Reads a profile in any format that is known, and explains why a file cannot be read."""

import dataclasses
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable
from typing import TypeAlias, cast

from google.protobuf.message import DecodeError

from oarlock.profiler import sessions
from oarlock.profiler.formats import _chrome, xplane
from oarlock.profiler.formats.trace import Trace

#: It takes a file's contents and the name of its host.
_Parser: TypeAlias = Callable[[bytearray, str], Trace]

#: Each format's parser, by the bytes that its files begin with.
_PARSERS: dict[re.Pattern[bytes], _Parser] = {
    # The tag and the length of a plane, and then the tag of the plane's id or name.
    re.compile(rb"\n[\x80-\xff]*[\x00-\x7f][\x08\x12]"): xplane.parse,
    # A JSON object or list, perhaps after a byte order mark.
    re.compile(rb"(\xef\xbb\xbf)?\s*[{[]"): _chrome.parse,
}
_GZIP_MAGIC = b"\x1f\x8b"
#: This is protobuf's limit for a message.
MAX_FILE_BYTES = 2**31 - 1
_HEAD_BYTES = 2**10
_CHUNK_BYTES = 2**18

#: What decoding raises for broken bytes.
_DAMAGED = DecodeError, EOFError, gzip.BadGzipFile, zlib.error, json.JSONDecodeError
#: What a parser raises for a document that decodes, but is not shaped like a trace.
_INVALID = AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError


class _RefusedError(Exception):
    """The file is not parsed at all. The message continues a sentence that begins with its path."""


def load(path: str) -> Trace:
    """Reads an .xplane.pb file or a Chrome trace, gzipped or not.

    Raises:
        ValueError: The file is empty, damaged, too large or of another kind.
        OSError: It cannot be opened.
    """
    try:
        parse, data = _read(path)
        return dataclasses.replace(parse(data, sessions.host_of(path)), file=path)
    except _RefusedError as error:
        raise ValueError(f"{path} {error}") from None
    except _DAMAGED as error:
        place = ""
        if isinstance(error, json.JSONDecodeError):
            place = f" at line {error.lineno}, column {error.colno}"
        raise ValueError(
            f"{path} is cut short or damaged{place}. Copy or capture it again."
        ) from None
    except _INVALID as error:
        raise ValueError(f"{path} is not a valid trace: {error}.") from None


def _read(path: str) -> tuple[_Parser, bytearray]:
    """The parser for a file's format, and the file's uncompressed contents."""
    with sessions.open_file(path) as raw, io.BufferedReader(cast(io.RawIOBase, raw)) as buffered:
        # The file may be a pipe, which cannot seek back after a read.
        is_gzipped = buffered.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
        file = gzip.GzipFile(fileobj=buffered) if is_gzipped else buffered
        data = bytearray(file.read(_HEAD_BYTES))
        parse = _parser_for(data)
        while len(data) <= MAX_FILE_BYTES:
            chunk = file.read(_CHUNK_BYTES)
            if not chunk:
                return parse, data
            data += chunk
    raise _RefusedError("holds over 2 GiB, which is the limit. Capture a shorter time.")


def _parser_for(head: bytearray) -> _Parser:
    if not head:
        raise _RefusedError("is empty.")
    for signature, parse in _PARSERS.items():
        if signature.match(head):
            return parse
    raise _RefusedError("is neither an .xplane.pb file nor a Chrome trace.")
