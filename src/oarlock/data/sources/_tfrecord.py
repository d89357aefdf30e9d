"""Reads TFRecord files of tf.train.Example, without TensorFlow."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import pyarrow as pa
from google.protobuf.message import DecodeError

from oarlock._base.protos import messages
from oarlock.data.cells import SEPARATOR
from oarlock.data.sources._records import RecordSource
from oarlock.data.sources._source import MAX_BYTES, ColumnError
from oarlock.data.sources._streams import open_bytes
from oarlock.data.tfrecord import FRAME_BYTES, read_record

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
#: A `PROTOS.Feature`. Its class is made at run time.
_Feature: TypeAlias = Any

#: About how much memory a parsed record takes besides its data.
_PARSED_OVERHEAD_BYTES = 1024
_ARROW_TYPES = {"bytes": pa.large_binary(), "float": pa.float32(), "int64": pa.int64()}


class TfRecordSource(RecordSource[_Feature]):
    """A TFRecord file, plain or compressed with gzip."""

    def _records(self) -> Iterator[tuple[int, Mapping[str, _Feature]]]:
        offset = 0
        with self._locating_errors(), open_bytes(self.path) as file:
            for number in itertools.count(1):
                self._location = f"record {number}, byte {offset}"
                data = read_record(file, MAX_BYTES)
                if data is None:
                    return
                offset += len(data) + FRAME_BYTES
                yield len(data) + _PARSED_OVERHEAD_BYTES, _parse_example(data)

    def _to_array(self, key: str, values: list[_Feature | None]) -> pa.Array:
        lists, kind = self._to_lists(key, values)
        # A record stores a single text as a list too, and that text may itself spell a list.
        has_separator = kind == "bytes" and SEPARATOR.encode() in b"".join(itertools.chain(*lists))
        if has_separator and key not in self._keys_with_several_texts:
            return pa.array([items[0] if items else None for items in lists], _ARROW_TYPES[kind])
        return pa.array(lists, pa.large_list(_ARROW_TYPES[kind]))

    def _to_stored_array(self, key: str, values: list[_Feature | None]) -> pa.Array:
        lists, kind = self._to_lists(key, values)
        return pa.array(lists, pa.large_list(_ARROW_TYPES[kind]))

    def _to_lists(self, key: str, features: list[_Feature | None]) -> tuple[list[list[Any]], str]:
        """Returns the items of each feature, and the key of `_ARROW_TYPES` that they all have."""
        lists = []
        kinds = set()
        for feature in features:
            kind = None if feature is None else feature.WhichOneof("value")
            items = getattr(feature, kind).value[:] if kind else []
            lists.append(items)
            if kind and items:
                kinds.add(kind)
        if len(kinds) > 1:
            raise ColumnError(
                f"{self.name}: the feature {key!r} is {' and '.join(sorted(kinds))} in different "
                "records, and must have one type."
            )
        return lists, kinds.pop() if kinds else "int64"

    @functools.cached_property
    def _keys_with_several_texts(self) -> set[str]:
        keys: set[str] = set()
        for _, record in self._records():
            keys.update(key for key, feature in record.items() if len(feature.bytes.value) > 1)
        return keys


def _parse_example(data: bytes) -> dict[str, _Feature]:
    try:
        example = PROTOS.Example.FromString(data)
    except DecodeError:
        raise ValueError("it is no tf.train.Example") from None
    if example.feature_lists:
        raise ValueError("it is a SequenceExample. Write its lists as an Example's features")
    return {entry.key: entry.feature for entry in example.features.entries}
