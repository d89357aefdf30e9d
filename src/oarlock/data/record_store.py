"""The shuffle store for rows of a fixed size, such as those that a ready model has encoded."""

import array
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from oarlock._base.arithmetic import ceil_div
from oarlock._base.types import HostArray, JsonObject
from oarlock.data import shuffling
from oarlock.data.cells import Floats, Integers, Mask
from oarlock.data.scratch import Extent, ScratchFile

#: A NumPy structured array, which has one record for each row.
Records: TypeAlias = NDArray[np.void]


class RecordStore(shuffling.ShuffleStore[Records]):
    """Holds rows as NumPy records.

    Args:
        file: Where to write them.
        max_rows: A bound on the number of rows to come, which sets the number of partitions.
        seed: Seeds the assignment to partitions. With None, the rows keep their order.
    """

    def __init__(self, file: ScratchFile, max_rows: int, seed: int | None) -> None:
        super().__init__(file)
        self._max_rows = max_rows
        self._rng = None if seed is None else shuffling.partitioning_rng(seed)

    def to_json(self) -> JsonObject:
        """Says where the rows are in the file, and what fields they have."""
        return {
            "fields": self._dtype.descr if self.partition_sizes else [],
            "pieces": [pieces.tolist() for pieces in self._pieces],
            "partition_sizes": self.partition_sizes,
        }

    def restore(self, stored: JsonObject) -> None:
        """Takes on the rows that `to_json` has described. The file must be a copy of that one."""
        self._dtype = np.dtype([tuple(field) for field in stored["fields"]])
        self._pieces = [array.array("q", pieces) for pieces in stored["pieces"]]
        self.partition_sizes = stored["partition_sizes"]
        self.rows = sum(self.partition_sizes)

    def add(self, fields: Mapping[str, HostArray], is_chosen: Mask) -> None:
        """Adds the chosen rows of some arrays, which have the same names and types every time."""
        if not self.partition_sizes:
            self._dtype = np.dtype([(name, x.dtype, x.shape[1:]) for name, x in fields.items()])
            total_bytes = self._max_rows * self._dtype.itemsize
            self._add_partitions(ceil_div(total_bytes, shuffling.PARTITION_BYTES))
        chosen = np.flatnonzero(is_chosen)
        num_records = len(is_chosen)
        if len(chosen) < num_records / 4:
            # Picking rows field by field is slow, so it pays only if they are few.
            fields = {name: values[chosen] for name, values in fields.items()}
            num_records = len(chosen)
            chosen = np.arange(num_records)
        records = np.empty(num_records, self._dtype)
        for name, values in fields.items():
            records[name] = values
        self._distribute(records, chosen, self._fractions(len(chosen)))

    def take(self, rows: Records, positions: Integers) -> Records:
        return _as_opaque(rows).take(positions).view(self._dtype)

    def concatenate(self, parts: Sequence[Records]) -> Records:
        return np.concatenate([_as_opaque(part) for part in parts]).view(self._dtype)

    def _fractions(self, count: int) -> Floats:
        """Returns how far through the partitions each of the next rows goes, from 0 to 1."""
        if self._rng is None:
            return (self.rows + np.arange(count)) / self._max_rows
        return self._rng.random(count)

    def _serialize(self, rows: Records) -> memoryview:
        return rows.view(np.uint8).data

    def _read_pieces(self, pieces: Sequence[Extent]) -> Records:
        data = np.empty(sum(piece.size for piece in pieces), np.uint8)
        filled = 0
        for piece in pieces:
            self._file.read_into(piece.start, data[filled : filled + piece.size])
            filled += piece.size
        return data.view(self._dtype)


def _as_opaque(records: Records) -> Records:
    """Hides the fields, since NumPy copies plain bytes far faster."""
    return records.view(f"V{records.itemsize}")
