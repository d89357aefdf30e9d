"""The framing of TFRecord files, which both training data and TensorBoard's event files have.

A record is its length in 8 bytes, a checksum of the length, the data, and a checksum of the data.
"""

import io
import struct

import google_crc32c

from oarlock._base.protos import masked

_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
#: How many bytes a record has besides its data.
FRAME_BYTES = _HEADER.size + _FOOTER_BYTES


def checksum(data: bytes) -> int:
    return masked(google_crc32c.value(data))


def starts_with_record(data: bytes) -> bool:
    """Returns whether the first bytes are a length with its checksum."""
    return len(data) >= _HEADER.size and _HEADER.unpack_from(data)[1] == checksum(data[:8])


def read_record(file: io.BufferedIOBase, max_bytes: int) -> bytes | None:
    """Returns the data of the next record, or None at the end of the file.

    Raises:
        ValueError: If the record is cut off, damaged or too long. The message is a clause.
    """
    header = file.read(_HEADER.size)
    if not header:
        return None
    if len(header) < _HEADER.size:
        raise ValueError("the file is cut off")
    length, length_checksum = _HEADER.unpack(header)
    if checksum(header[:8]) != length_checksum:
        raise ValueError("its length fails the checksum, so it is damaged or no TFRecord")
    if length > max_bytes:
        raise ValueError(f"it has {length:,} bytes, over the limit of {max_bytes:,}")
    data = file.read(length)
    footer = file.read(_FOOTER_BYTES)
    if len(footer) < _FOOTER_BYTES:
        raise ValueError("the file is cut off")
    if checksum(data) != int.from_bytes(footer, "little"):
        raise ValueError("its contents fail the checksum")
    return data
