"""Files in which each record names its own columns, and JSON Lines among them."""

import abc
import contextlib
import gzip
import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from oarlock.data._cells import TEXT
from oarlock.data._spelling import tidy_value
from oarlock.data.sources._source import MAX_BYTES, Source

#: Python's objects take far more room than Arrow's arrays.
_CHUNK_BYTES = 2**23


class Records(Source):
    is_sparse = True

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name, path)
        # Any record may bring a new column.
        names: dict[str, Any] = {}
        for _, record in self._records():
            names.update(dict.fromkeys(record))
            self._check_width(len(names))
        self._keys = list(names)
        self._name_columns(self._keys)

    @abc.abstractmethod
    def _records(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """Each with its size in bytes."""

    @abc.abstractmethod
    def _array(self, key: str, values: list[Any]) -> Any:
        """Of what the records have under `key`, which is None where they have nothing."""

    @abc.abstractmethod
    def _stored_array(self, key: str, values: list[Any]) -> Any:
        """The same, with lists as lists and bytes as bytes."""

    def _read(self, positions: list[int], size: int) -> Iterator[tuple[int, Sequence[Any]]]:
        return self._gathered(self._array, positions, size)

    def _read_stored(self, positions: list[int], size: int) -> Iterator[tuple[int, Sequence[Any]]]:
        return self._gathered(self._stored_array, positions, size)

    def _gathered(
        self, array: Callable[[str, list[Any]], Any], positions: list[int], size: int
    ) -> Iterator[tuple[int, Sequence[Any]]]:
        keys, records = [self._keys[position] for position in positions], self._records()
        while True:
            held, held_bytes = [], 0
            for record_bytes, record in records:
                held.append(record)
                held_bytes += record_bytes
                if len(held) == size or held_bytes > _CHUNK_BYTES:
                    break
            if not held:
                return
            yield len(held), [array(key, [row.get(key) for row in held]) for key in keys]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        """Errors get `_place` as their position."""
        assert self.path is not None
        self._place = "its start"
        opener: Any = gzip.open if self._is_gzip() else open
        try:
            with opener(self.path, "rb") as file:
                yield file
        except (ValueError, EOFError, RecursionError, gzip.BadGzipFile, zlib.error) as error:
            cause = str(error).rstrip(".")
            raise ValueError(f"Cannot read {self.name} at {self._place}: {cause}.") from None

    def _is_gzip(self) -> bool:
        return self.name.lower().endswith(".gz")


class JsonLines(Records):
    def _records(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        # Numbers stay as they are written, since they may be ids.
        decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
        with self._opened() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_BYTES + 1), b""), 1):
                self._place = f"line {number}"
                if len(line) > MAX_BYTES:
                    raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
                if text := line.decode("utf-8-sig").strip():
                    try:
                        record = decode(text)
                    except json.JSONDecodeError as error:
                        cause = f"{error.msg} (character {error.pos + 1})"
                        raise ValueError(f"{cause}. Each line must be one JSON object") from None
                    if not isinstance(record, dict):
                        raise ValueError("each line must be one JSON object")
                    yield len(line), record

    def _array(self, key: str, values: list[Any]) -> Any:
        def text(value: Any) -> str | None:
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, dict | list) for item in items):
                raise self._refuse_nested(key, "objects or lists of lists")
            return tidy_value(value)

        try:
            return pa.array([v if v is None or type(v) is str else text(v) for v in values], TEXT)
        except UnicodeEncodeError as error:
            raise ValueError(f"{self.name}: column {key!r} is not valid text: {error}.") from None

    def _stored_array(self, key: str, values: list[Any]) -> Any:
        if not any(type(value) is list for value in values):
            return self._array(key, values)
        lists = [own if type(own) is list else [own] * (own is not None) for own in values]
        if any(type(item) is list for own in lists for item in own):
            raise self._refuse_nested(key, "lists of lists")
        items = self._array(key, [item for own in lists for item in own])
        return pa.LargeListArray.from_arrays([0, *itertools.accumulate(map(len, lists))], items)
