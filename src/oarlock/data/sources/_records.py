"""What the formats share in which each record names its own columns: JSON Lines and TFRecord."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Generic, TypeVar

import pyarrow as pa

from oarlock.data.sources._source import Block, FileSource, ReadHints, chunk_rows
from oarlock.data.sources._streams import DAMAGE_ERRORS, NOT_UTF_8, describe_damage

#: Blocks are kept small, since Python's objects take far more room than Arrow's arrays.
_BLOCK_BYTES = 2**23

#: What a record holds under one key.
Value = TypeVar("Value")


class RecordSource(FileSource, Generic[Value]):
    """A file of records, which a subclass decodes one at a time."""

    is_sparse = True

    def __init__(self, name: str, path: Path, hints: ReadHints) -> None:
        super().__init__(name, path, hints)
        # Any record may bring a new column, so the whole file is read for the header.
        keys: dict[str, None] = {}
        for _, record in self._records():
            keys.update(dict.fromkeys(record))
            self._check_width(len(keys))
        self._keys = list(keys)
        self._set_header(self._keys)

    @abc.abstractmethod
    def _records(self) -> Iterator[tuple[int, Mapping[str, Value]]]:
        """Yields the size in bytes and the contents of each record."""

    @abc.abstractmethod
    def _to_array(self, key: str, values: list[Value | None]) -> pa.Array:
        """Converts what some records hold under `key`, for reading as text."""

    @abc.abstractmethod
    def _to_stored_array(self, key: str, values: list[Value | None]) -> pa.Array:
        """Does the same, but keeps lists as lists and bytes as bytes."""

    def _read(self, positions: list[int]) -> Iterator[Block]:
        return self._blocks(self._to_array, positions)

    def _read_stored(self, positions: list[int]) -> Iterator[Block]:
        return self._blocks(self._to_stored_array, positions)

    def _blocks(
        self,
        to_array: Callable[[str, list[Value | None]], pa.Array],
        positions: list[int],
    ) -> Iterator[Block]:
        keys = [self._keys[position] for position in positions]
        for records in self._record_groups(chunk_rows(len(keys))):
            arrays = [to_array(key, [record.get(key) for record in records]) for key in keys]
            yield Block(len(records), arrays)

    def _record_groups(self, max_rows: int) -> Iterator[list[Mapping[str, Value]]]:
        group = []
        group_bytes = 0
        for size, record in self._records():
            group.append(record)
            group_bytes += size
            if len(group) == max_rows or group_bytes > _BLOCK_BYTES:
                yield group
                group = []
                group_bytes = 0
        if group:
            yield group

    @contextlib.contextmanager
    def _locating_errors(self) -> Iterator[None]:
        """The block keeps `_location` up to date, and its errors then name it."""
        self._location = "its start"
        try:
            yield
        except UnicodeError:
            cause = NOT_UTF_8
        except (ValueError, RecursionError) as error:
            cause = str(error).rstrip(".")
        except DAMAGE_ERRORS as error:
            cause = describe_damage(error)
        else:
            return
        raise ValueError(f"Cannot read {self.name} at {self._location}: {cause}.")
