"""A checkpoint's .index file: a sorted table in LevelDB's format, whose values are protos."""

import io
from collections.abc import Iterator

import google_crc32c

from oarlock._base.protos import masked

_MAGIC, _FOOTER_BYTES = (0xDB4775248B80FB57).to_bytes(8, "little"), 48


def entries(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Keys and values, in the order of the keys."""
    if not data.endswith(_MAGIC):
        raise ValueError("it is cut off, or no checkpoint's index")
    footer = io.BytesIO(data[-_FOOTER_BYTES:])
    # The first block that it names is for filters, and has none.
    varint(footer), varint(footer)
    for _, place in _block(data, footer):
        yield from _block(data, io.BytesIO(place))


def varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("it is damaged")


def _block(data: bytes, place: io.BytesIO) -> Iterator[tuple[bytes, bytes]]:
    start = varint(place)
    end = start + varint(place)
    # A byte for the kind of compression follows the block, and then a checksum of both.
    if masked(google_crc32c.value(data[start : end + 1])) != _integer(data[end + 1 : end + 5]):
        raise ValueError("it fails its checksum")
    if data[end : end + 1] != b"\0":
        raise ValueError("it is compressed, which TensorFlow has not done since 1.1")
    # The block ends with positions for a binary search, and their number.
    size = end - start - 4 * (1 + _integer(data[end - 4 : end]))
    stream, key = io.BytesIO(data[start:end]), b""
    while stream.tell() < size:
        shared, own, value_size = varint(stream), varint(stream), varint(stream)
        key = key[:shared] + stream.read(own)
        yield key, stream.read(value_size)


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little")
