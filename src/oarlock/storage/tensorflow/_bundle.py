"""The arrays of a checkpoint, which TensorFlow calls a bundle.

The index has an *entry* for each array, which names a stretch of one data file. A partitioned
variable has an entry for the whole, which lists its slices, and an entry for each slice.
"""

import contextlib
import io
import itertools
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import google_crc32c
import jax.numpy as jnp
import numpy as np
from google.protobuf.message import DecodeError

from oarlock._base import protos, remote
from oarlock._base.checks import check_choice, printable, suggest
from oarlock._base.types import HostArray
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
#: An instance of `_PROTOS.Entry`, a class that is made at run time.
_Entry: TypeAlias = Any
Strategy: TypeAlias = Literal["div", "mod"]

#: By TensorFlow's numbers. The others are opaque or quantized, or floats of under 16 bits.
_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    7: "object",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
}
_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_BLOCK_BYTES = 2**23


def read_tensorflow(
    path: remote.Location, *, partition_strategy: Strategy | Mapping[str, Strategy] | None = None
) -> Mapping[str, HostArray]:
    """The arrays of a TensorFlow checkpoint by name, for `WarmStart` or `Embedding.init`.

    Print the result to see the names and shapes. An array is read, and its checksum checked, each
    time that it is looked up. A partitioned one comes whole, and text as an array of `bytes`.

    Args:
        path: A checkpoint's prefix or any of its files; a folder, for its latest checkpoint; or a
            SavedModel. It may be in s3:// or gs://.
        partition_strategy: How ids were dealt to the parts of a variable that is partitioned by
            rows, which a checkpoint does not record. With "div" each part has consecutive ids, as
            for dense weights, feature columns and TensorFlow 2. With "mod", the default of
            `tf.compat.v1.nn.embedding_lookup`, id `i` is in part `i % parts`. Give one for all
            such variables, or a dict by name. A name there also stands for the names under it,
            such as its slot "items/Adam".

    Raises:
        ValueError: There is no such checkpoint, or it is damaged. Looking up an array that is
            partitioned by rows raises this too, unless it has a strategy.
    """
    strategies = partition_strategy
    if not isinstance(strategies, Mapping):
        strategies = {} if strategies is None else {"": strategies}
    for strategy in strategies.values():
        check_choice("partition_strategy", strategy, ("div", "mod"))
    return _Bundle(prefix_of(path), strategies)


class _NoArrayError(KeyError, ValueError):
    """A KeyError, as a Mapping must raise, whose message is not put in quotes."""

    __str__ = ValueError.__str__


class _Part(NamedTuple):
    """A stored slice of an array."""

    where: tuple[slice, ...]
    entry: _Entry


class _Bundle(Mapping[str, HostArray]):
    def __init__(self, prefix: str, strategies: Mapping[str, Strategy]) -> None:
        self._prefix = prefix
        self._strategies = strategies
        self._entries: dict[str, _Entry] = {}
        #: For a partitioned array, the entries of its slices.
        self._slice_entries: dict[str, list[_Entry]] = {}
        with _reading(prefix + INDEX):
            table = dict(entries(remote.read(prefix + INDEX)))
            self._header = _PROTOS.Header.FromString(table.pop(b"", b""))
            for key, value in table.items():
                self._add_entry(key, _PROTOS.Entry.FromString(value))
        if self._header.is_big_endian or self._header.version.min_consumer > 1:
            raise ValueError(
                f"{prefix} is big-endian or in a newer format. Read it with TensorFlow, and give "
                "WarmStart a dict of its arrays."
            )
        self._names = sorted(name for name in self._entries if name in self)
        for name in strategies.keys() - {""}:
            if not any(_is_under(known, name) for known in self._names):
                raise ValueError(f"{prefix} has no {name!r}. {suggest(name, self._names)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        entry = self._entries.get(str(name).removesuffix(_VALUE_SUFFIX))
        return entry is not None and entry.dtype in _DTYPES

    def __getitem__(self, name: str) -> HostArray:
        name = str(name).removesuffix(_VALUE_SUFFIX)
        if name not in self._entries:
            raise _NoArrayError(f"{self._prefix} has no {name!r}. {suggest(name, self._names)}")
        entry = self._entries[name]
        if entry.dtype not in _DTYPES:
            raise _NoArrayError(
                f"{name!r} has TensorFlow's dtype number {entry.dtype}, which only it can read."
            )
        what = f"{name!r} in {self._prefix}"
        with _reading(what):
            parts = _parts_of(entry, self._slice_entries.get(name, []))
        parts = self._in_id_order(name, parts)
        values = np.empty(_shape(entry), jnp.dtype(_DTYPES[entry.dtype]))
        with _reading(what):
            for part in parts:
                target = values[(*part.where, ...)]  # type: ignore[arg-type]
                # Consecutive rows go straight to their place, so that a large table is held once.
                if target.flags.c_contiguous:
                    self._fill(target, part.entry)
                else:
                    target[...] = self._fill(np.empty(target.shape, target.dtype), part.entry)
        return values

    def __repr__(self) -> str:
        lines = [f"TensorFlow's checkpoint {self._prefix}"]
        for name in self._names:
            entry = self._entries[name]
            dtype = _DTYPES[entry.dtype].replace("object", "bytes")
            parts = f", in {len(entry.slices)} parts" if len(entry.slices) > 1 else ""
            lines.append(f"  {name}: {dtype}{list(_shape(entry))}{parts}")
        return "\n".join(map(printable, lines))

    def _add_entry(self, key: bytes, entry: _Entry) -> None:
        # A slice's key is a zero byte, its array's name, another zero byte, and its position.
        name = key.removeprefix(b"\0").partition(b"\0")[0].decode().removesuffix(_VALUE_SUFFIX)
        if key.startswith(b"\0"):
            self._slice_entries.setdefault(name, []).append(entry)
        elif name != _OBJECT_GRAPH:
            self._entries[name] = entry

    def _in_id_order(self, name: str, parts: list[_Part]) -> list[_Part]:
        """The parts with the rows that their ids have. TensorFlow stores them one after another."""
        first_rows = sorted({part.where[0].start for part in parts if part.where})
        if len(first_rows) <= 1:
            return parts
        named = [key for key in self._strategies if _is_under(name, key)]
        if not named:
            raise ValueError(
                f"{name!r} is partitioned into {len(first_rows)} parts, and a checkpoint does not "
                'say how ids were dealt to them. Give read_tensorflow partition_strategy="mod" '
                "for a table that tf.compat.v1.nn.embedding_lookup read with its default, and "
                'otherwise "div"; or a dict of those by name.'
            )
        if self._strategies[max(named, key=len)] == "div":
            return parts
        rows = range(_shape(self._entries[name])[0])
        dealt = []
        for part in parts:
            ids = slice(first_rows.index(part.where[0].start), None, len(first_rows))
            if len(rows[ids]) != _shape(part.entry)[0]:
                raise ValueError(f'The parts of {name!r} do not have the sizes that "mod" gives.')
            dealt.append(_Part((ids, *part.where[1:]), part.entry))
        return dealt

    def _fill(self, target: HostArray, entry: _Entry) -> HostArray:
        """Read an entry's values into a contiguous array, and check them."""
        is_text = target.dtype.hasobject
        if target.shape != _shape(entry) or not (is_text or target.nbytes == entry.size):
            raise ValueError("its size is not that of its shape")
        flat = target.reshape(-1)
        if is_text:
            flat[:], checksum = _texts(b"".join(self._blocks(entry)), len(flat))
        else:
            checksum = 0
            for start, block in zip(itertools.count(0, _BLOCK_BYTES), self._blocks(entry)):
                flat.view(np.uint8)[start : start + len(block)] = np.frombuffer(block, np.uint8)
                checksum = google_crc32c.extend(checksum, block)
        if protos.masked(checksum) != entry.crc32c:
            raise ValueError("it fails its checksum")
        return target

    def _blocks(self, entry: _Entry) -> Iterator[bytes]:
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


def _is_under(name: str, prefix: str) -> bool:
    prefix = prefix.removesuffix(_VALUE_SUFFIX)
    return prefix in ("", name) or name.startswith(f"{prefix}/")


def _shape(entry: _Entry) -> tuple[int, ...]:
    return tuple(dim.size for dim in entry.shape.dims)


def _parts_of(entry: _Entry, slice_entries: list[_Entry]) -> list[_Part]:
    if not entry.slices:
        return [_Part((), entry)]
    # The slices' keys sort as their extents do, with -1 for the length of a whole axis.
    extents = sorted(
        [(axis.start, axis.length if axis.HasField("length") else -1) for axis in piece.extents]
        for piece in entry.slices
    )
    stored_size = sum(math.prod(_shape(stored)) for stored in slice_entries)
    if len(slice_entries) != len(extents) or stored_size != math.prod(_shape(entry)):
        raise ValueError("some of its parts were not saved")
    parts = []
    for extent, stored in zip(extents, slice_entries, strict=True):
        index = tuple(slice(start, None if size < 0 else start + size) for start, size in extent)
        parts.append(_Part(index, stored))
    return parts


def _texts(data: bytes, count: int) -> tuple[list[bytes], int]:
    """The strings of a text array, and its checksum.

    The data has their lengths as varints, a checksum of those, and then the strings. The array's
    checksum takes each length as four bytes.
    """
    stream = io.BytesIO(data)
    lengths = [varint(stream) for _ in range(count)]
    checksum = google_crc32c.value(struct.pack(f"<{count}I", *lengths) + data[stream.tell() :])
    stream.read(4)
    return [stream.read(length) for length in lengths], checksum


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (DecodeError, ValueError, struct.error) as error:
        raise ValueError(
            f"Cannot read {what}: {error}. Copy the checkpoint again, or take an earlier one."
        ) from None
