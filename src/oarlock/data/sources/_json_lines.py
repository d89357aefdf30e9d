"""Reads files with one JSON object on each line."""

import io
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import BinaryIO, cast

import pyarrow as pa

from oarlock.data.cells import TEXT
from oarlock.data.sources._records import RecordSource
from oarlock.data.sources._source import MAX_BYTES
from oarlock.data.sources._streams import open_text
from oarlock.data.spelling import tidy_value

_ARRAY = (
    "it is a JSON array, and each line must be one JSON object. Convert it, as with `jq -c '.[]'`, "
    "or have pandas write it with lines=True"
)
# Numbers stay as they are written, since they may be ids.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode


class JsonLinesSource(RecordSource[object]):
    """A JSON Lines file, whose values are plain or are lists of plain values."""

    def _records(self) -> Iterator[tuple[int, Mapping[str, object]]]:
        with (
            self._locating_errors(),
            open_text(self.path) as stream,
            # This splits at any kind of line end, and leaves a bad byte for its own line's error.
            io.TextIOWrapper(cast(BinaryIO, stream), "latin-1") as file,
        ):
            lines = iter(lambda: file.readline(MAX_BYTES + 1).encode("latin-1"), b"")
            for number, line in enumerate(lines, 1):
                self._location = f"line {number}"
                if number == 1 and line.lstrip().startswith(b"["):
                    raise ValueError(_ARRAY)
                if len(line) > MAX_BYTES:
                    raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
                text = line.decode("utf-8-sig").strip()
                if text:
                    yield len(line), _parse_object(text)

    def _to_array(self, key: str, values: list[object]) -> pa.Array:
        def as_text(value: object) -> str | None:
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, dict | list) for item in items):
                raise self._nested_error(key, "objects or lists of lists")
            return tidy_value(value)

        try:
            text = [x if x is None or type(x) is str else as_text(x) for x in values]
            return pa.array(text, TEXT)
        except UnicodeEncodeError as error:
            raise ValueError(f"{self.name}: column {key!r} is not valid text: {error}.") from None

    def _to_stored_array(self, key: str, values: list[object]) -> pa.Array:
        if not any(type(value) is list for value in values):
            return self._to_array(key, values)
        lists = [_as_list(value) for value in values]
        items = list(itertools.chain.from_iterable(lists))
        if any(type(item) is list for item in items):
            raise self._nested_error(key, "lists of lists")
        offsets = [0, *itertools.accumulate(map(len, lists))]
        return pa.LargeListArray.from_arrays(offsets, self._to_array(key, items))


def _parse_object(text: str) -> dict[str, object]:
    try:
        record = _decode(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} (character {error.pos + 1})"
        raise ValueError(f"{cause}. Each line must be one JSON object") from None
    if not isinstance(record, dict):
        raise ValueError("each line must be one JSON object")
    return record


def _as_list(value: object) -> list[object]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]
