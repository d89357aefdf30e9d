"""TFRecord files of tf.train.Example."""

import functools
import itertools
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c
import pyarrow as pa
from google.protobuf.message import DecodeError

from oarlock._base.protos import masked, messages
from oarlock.data._cells import SEPARATOR
from oarlock.data.sources._records import Records
from oarlock.data.sources._source import MAX_BYTES, ColumnError

PROTOS = messages(
    {
        "Bytes": "value 1 bytes*",
        "Floats": "value 1 float*",
        "Integers": "value 1 int64*",
        "Feature": "bytes 1 Bytes?, float 2 Floats?, int64 3 Integers?",
        "Entry": "key 1 string, feature 2 Feature",
        "Features": "entries 1 Entry*",
        "Example": "features 1 Features, feature_lists 2 bytes",
    }
)
_HEAD = struct.Struct("<QI")
_TYPES = {"bytes": pa.large_binary(), "float": pa.float32(), "int64": pa.int64()}


def checksum(data: bytes) -> int:
    return masked(google_crc32c.value(data))


class TfRecord(Records):
    def _records(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        offset = 0
        with self._opened() as file:
            for number in itertools.count(1):
                self._place = f"record {number}, byte {offset}"
                if not (head := file.read(_HEAD.size)):
                    return
                if len(head) < _HEAD.size:
                    raise ValueError("the file is cut off")
                length, expected = _HEAD.unpack(head)
                if checksum(head[:8]) != expected:
                    raise ValueError(
                        "its length fails the checksum, so it is damaged or no TFRecord"
                    )
                if length > MAX_BYTES:
                    raise ValueError(f"it has {length:,} bytes, over the limit of {MAX_BYTES:,}")
                data, tail = file.read(length), file.read(4)
                if len(tail) < 4:
                    raise ValueError("the file is cut off")
                if checksum(data) != int.from_bytes(tail, "little"):
                    raise ValueError("its contents fail the checksum")
                offset += _HEAD.size + length + 4
                yield length + 1024, _features(data)

    def _array(self, key: str, values: list[Any]) -> Any:
        lists, kind = self._lists(key, values)
        # A record stores a single text as a list too, and that text may spell a list of its own.
        has_separator = kind == "bytes" and SEPARATOR.encode() in b"".join(itertools.chain(*lists))
        if has_separator and key not in self._list_keys:
            return pa.array([own[0] if own else None for own in lists], _TYPES[kind])
        return pa.array(lists, pa.large_list(_TYPES[kind]))

    @functools.cached_property
    def _list_keys(self) -> set[str]:
        """The features of which some record has several texts."""
        return {
            key
            for _, record in self._records()
            for key, feature in record.items()
            if len(feature.bytes.value) > 1
        }

    def _stored_array(self, key: str, values: list[Any]) -> Any:
        lists, kind = self._lists(key, values)
        return pa.array(lists, pa.large_list(_TYPES[kind]))

    def _lists(self, key: str, values: list[Any]) -> tuple[list[list[Any]], str]:
        kinds = [None if feature is None else feature.WhichOneof("value") for feature in values]
        lists: list[list[Any]] = [
            getattr(v, kind).value[:] if kind else [] for v, kind in zip(values, kinds, strict=True)
        ]
        if len(used := {kind for kind, own in zip(kinds, lists, strict=True) if own and kind}) > 1:
            raise ColumnError(
                f"{self.name}: the feature {key!r} is {' and '.join(sorted(used))} in different "
                "records, and must have one type."
            )
        return lists, used.pop() if used else "int64"

    def _is_gzip(self) -> bool:
        """TensorFlow gives compressed files no suffix of their own."""
        assert self.path is not None
        with self.path.open("rb") as file:
            return file.read(3) == b"\x1f\x8b\x08"


def _features(data: bytes) -> dict[str, Any]:
    try:
        example = PROTOS.Example.FromString(data)
    except DecodeError:
        raise ValueError("it is no tf.train.Example") from None
    if example.feature_lists:
        raise ValueError("it is a SequenceExample. Write its lists as an Example's features")
    return {entry.key: entry.feature for entry in example.features.entries}
