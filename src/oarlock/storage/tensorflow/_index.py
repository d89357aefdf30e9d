"""A checkpoint's .index file: a sorted table in LevelDB's format, whose values are protos."""

import io
from collections.abc import Iterator

import google_crc32c

from oarlock._base.protos import masked

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48


def entries(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Keys and values, in the order of the keys."""
    if not data.endswith(_MAGIC):
        raise ValueError("it is cut off, or no checkpoint's index")
    footer = io.BytesIO(data[-_FOOTER_BYTES:])
    # The footer first gives the offset and size of a block for filters, which is empty.
    varint(footer)
    varint(footer)
    # The next block lists the blocks that have the data.
    for _, handle in _block(data, footer):
        yield from _block(data, io.BytesIO(handle))


def varint(stream: io.BytesIO) -> int:
    """Read an integer that has seven bits in each byte, with the high bit set if more follow."""
    value = 0
    for shift in range(0, 63, 7):
        byte = stream.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("it is damaged")


def _block(data: bytes, handle: io.BytesIO) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of the block whose offset and size come next in `handle`."""
    start = varint(handle)
    end = start + varint(handle)
    # A byte for the kind of compression follows the block, and then a checksum of both.
    if masked(google_crc32c.value(data[start : end + 1])) != _integer(data[end + 1 : end + 5]):
        raise ValueError("it fails its checksum")
    if data[end : end + 1] != b"\0":
        raise ValueError("it is compressed, which TensorFlow has not done since 1.1")
    # The block ends with positions for a binary search, and their number.
    size = end - start - 4 * (1 + _integer(data[end - 4 : end]))
    stream = io.BytesIO(data[start:end])
    key = b""
    while stream.tell() < size:
        # A key is stored as the length of the start that it shares with the last, and the rest.
        shared_size, rest_size, value_size = varint(stream), varint(stream), varint(stream)
        key = key[:shared_size] + stream.read(rest_size)
        yield key, stream.read(value_size)


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little")
