"""A checkpoint's arrays, each from its own stretch of a data file, or from several."""

import contextlib
import io
import itertools
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c
import jax.numpy as jnp
import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from oarlock._base import protos, remote
from oarlock._base.checks import printable, suggest
from oarlock.storage.tensorflow._index import entries, varint
from oarlock.storage.tensorflow._prefix import INDEX, prefix_of

_PROTOS = protos.messages(
    {
        "Header": "shards 1 int32, is_big_endian 2 bool, version 3 Version",
        "Version": "min_consumer 2 int32",
        "Entry": """dtype 1 int32, shape 2 Shape, shard 3 int32, offset 4 int64, size 5 int64,
            crc32c 6 fixed32, slices 7 Slice*""",
        "Shape": "dims 2 Dim*",
        "Dim": "size 1 int64",
        "Slice": "extents 1 Extent*",
        "Extent": "start 1 int64, length 2 int64?",
    }
)
#: By TensorFlow's numbers. The others are opaque or quantized, or floats of under 16 bits.
_DTYPES = {
    number: jnp.dtype(name) if name != "bytes" else np.dtype(object)
    for number, name in enumerate(
        """- float32 float64 int32 uint8 int16 int8 bytes complex64 int64 bool - - - bfloat16 - -
        uint16 complex128 float16 - - uint32 uint64""".split()  # noqa: SIM905
    )
    if name != "-"
}
_VALUE, _GRAPH = "/.ATTRIBUTES/VARIABLE_VALUE", "_CHECKPOINTABLE_OBJECT_GRAPH"
_BLOCK_BYTES = 2**23


def read_tensorflow(path: remote.Location) -> Mapping[str, NDArray[Any]]:
    """The arrays of a TensorFlow checkpoint by name, for `WarmStart` or `Embedding.init`.

    Print the result to see the names and shapes. An array is read, and its checksum checked, each
    time that it is looked up. A partitioned one comes whole, and text as an array of `bytes`.

    Args:
        path: A checkpoint's prefix or any of its files; a folder, for its latest checkpoint; or a
            SavedModel. It may be in s3:// or gs://.
    """
    return _Bundle(prefix_of(path))


class _NoArrayError(KeyError, ValueError):
    __str__ = ValueError.__str__


class _Bundle(Mapping[str, NDArray[Any]]):
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        #: Each array's entry; and those of its parts, if it is stored in parts.
        self._entries: dict[str, Any] = {}
        self._parts: dict[str, list[Any]] = {}
        with _reading(prefix + INDEX):
            table = dict(entries(remote.read(prefix + INDEX)))
            self._header = _PROTOS.Header.FromString(table.pop(b"", b""))
            for key, value in table.items():
                entry = _PROTOS.Entry.FromString(value)
                # A part's key is a zero, its array's name, two marks, and its place.
                name = key.removeprefix(b"\0").partition(b"\0")[0].decode().removesuffix(_VALUE)
                if key.startswith(b"\0"):
                    self._parts.setdefault(name, []).append(entry)
                elif name != _GRAPH:
                    self._entries[name] = entry
        if self._header.is_big_endian or self._header.version.min_consumer > 1:
            raise ValueError(
                f"{prefix} is big-endian or in a newer format. Read it with TensorFlow, and give "
                "WarmStart a dict of its arrays."
            )
        self._names = sorted(name for name, e in self._entries.items() if e.dtype in _DTYPES)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        entry = self._entries.get(str(name).removesuffix(_VALUE))
        return entry is not None and entry.dtype in _DTYPES

    def __getitem__(self, name: str) -> NDArray[Any]:
        own = str(name).removesuffix(_VALUE)
        if own not in self._entries:
            raise _NoArrayError(f"{self._prefix} has no {own!r}. {suggest(own, self._names)}")
        if (entry := self._entries[own]).dtype not in _DTYPES:
            raise _NoArrayError(
                f"{own!r} has TensorFlow's dtype number {entry.dtype}, which only it can read."
            )
        with _reading(f"{own!r} in {self._prefix}"):
            parts = self._placed(entry, self._parts.get(own, []))
            values = np.empty(_shape(entry), _DTYPES[entry.dtype])
            for place, part in parts:
                # Whole rows go straight to their place, so a large table is held once.
                if (target := values[(*place, ...)]).flags.c_contiguous:
                    self._fill(target, part)
                else:
                    target[...] = self._fill(np.empty(target.shape, target.dtype), part)
        return values

    def __repr__(self) -> str:
        lines = [f"TensorFlow's checkpoint {self._prefix}"]
        for name in self._names:
            dtype = _DTYPES[(entry := self._entries[name]).dtype]
            lines.append(f"  {name}: {'bytes' if dtype.hasobject else dtype}{list(_shape(entry))}")
        return "\n".join(map(printable, lines))

    def _placed(self, entry: Any, parts: list[Any]) -> list[tuple[Any, Any]]:
        if not entry.slices:
            return [((), entry)]
        # The parts' keys sort as their places do, with -1 for the length of a whole axis.
        places = sorted(
            [(e.start, e.length if e.HasField("length") else -1) for e in own.extents]
            for own in entry.slices
        )
        sizes = [math.prod(_shape(part)) for part in parts]
        if len(parts) != len(places) or sum(sizes) != math.prod(_shape(entry)):
            raise ValueError("some of its parts were not saved")
        return [
            (tuple(slice(start, None if size < 0 else start + size) for start, size in place), part)
            for place, part in zip(places, parts, strict=True)
        ]

    def _fill(self, target: NDArray[Any], entry: Any) -> NDArray[Any]:
        is_text, flat = target.dtype.hasobject, target.reshape(-1)
        if target.shape != _shape(entry) or not (is_text or target.nbytes == entry.size):
            raise ValueError("its size is not that of its shape")
        if is_text:
            flat[:], crc = _texts(b"".join(self._blocks(entry)), len(flat))
        else:
            crc = 0
            for start, block in zip(itertools.count(0, _BLOCK_BYTES), self._blocks(entry)):
                flat.view(np.uint8)[start : start + len(block)] = np.frombuffer(block, np.uint8)
                crc = google_crc32c.extend(crc, block)
        if protos.masked(crc) != entry.crc32c:
            raise ValueError("it fails its checksum")
        return target

    def _blocks(self, entry: Any) -> Iterator[bytes]:
        file = f"{self._prefix}.data-{entry.shard:05d}-of-{self._header.shards:05d}"
        end = entry.offset + entry.size
        for start in range(entry.offset, end, _BLOCK_BYTES):
            size = min(_BLOCK_BYTES, end - start)
            try:
                block = remote.read_part(file, start, size)
            except FileNotFoundError:
                raise ValueError(f"{file} is missing") from None
            if len(block) < size:
                raise ValueError(f"{file} is cut off")
            yield block


def _shape(entry: Any) -> tuple[int, ...]:
    return tuple(dim.size for dim in entry.shape.dims)


def _texts(data: bytes, count: int) -> tuple[list[bytes], int]:
    """Their lengths come first, and then a checksum of those. The CRC takes each as 4 bytes."""
    stream = io.BytesIO(data)
    lengths = [varint(stream) for _ in range(count)]
    crc = google_crc32c.value(struct.pack(f"<{count}I", *lengths) + data[stream.tell() :])
    stream.read(4)
    return list(map(stream.read, lengths)), crc


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (DecodeError, ValueError, struct.error) as error:
        raise ValueError(
            f"Cannot read {what}: {error}. Copy the checkpoint again, or take an earlier one."
        ) from None
