"""A table's weights for serving: floats, or int8 with a scale for each row."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock._base.types import HostArray
from oarlock.storage.exports._mapping import MappedFile

#: A table is gone through in blocks of this many elements, so that no copy is table-sized.
_BLOCK_ELEMENTS = 2**22


class Rows(NamedTuple):
    """A table's weights on the host.

    Attributes:
        values: [rows, dim], as floats or as int8.
        scales: For int8, the factor of each row.
        file: The export's file that both are views of, if they have been loaded from one.
        keys: For a table with keys, the bits of each row's, in rising order. The shared row then
            comes after those.
    """

    values: HostArray
    scales: NDArray[np.float32] | None = None
    file: MappedFile | None = None
    keys: NDArray[np.uint64] | None = None

    def ids_of(self, keys: NDArray[np.uint64]) -> NDArray[np.intp]:
        """The row of each key, which is the shared one if it has none of its own."""
        assert self.keys is not None
        if not len(self.keys):
            return np.zeros(keys.shape, np.intp)
        rows = np.searchsorted(self.keys, keys)
        return np.where(self.keys.take(rows, mode="clip") == keys, rows, len(self.keys))

    def take(self, ids: HostArray) -> NDArray[np.float32]:
        """The rows with these ids, as a new float32 array of shape [*ids.shape, dim]."""
        rows = self._read(self.values, ids).astype(np.float32, copy=False)
        if self.scales is None:
            return rows
        return rows * self._read(self.scales, ids)[..., None]

    def in_memory(self) -> "Rows":
        """The same weights, checked and independent of any file."""
        if self.file is None:
            return self
        scales = None if self.scales is None else self.file.copy(self.scales)
        return Rows(self.file.copy(self.values), scales, keys=self.keys)

    def as_int8(self) -> "Rows":
        """The weights rounded to 8 bits, with each row's largest magnitude at 127."""
        if self.scales is not None:
            return self
        values = np.empty(self.values.shape, np.int8)
        scales = np.empty(len(self.values), np.float32)
        for rows in self._blocks():
            block = self.values[rows].astype(np.float32)
            scales[rows] = np.maximum(np.abs(block).max(1) / 127, np.finfo(np.float32).tiny)
            values[rows] = np.rint(block / scales[rows, None])
        return Rows(values, scales, keys=self.keys)

    def first_id_not_finite(self) -> int | None:
        """The first row that has a NaN or an infinity. In int8 that shows in its scale."""
        numbers = self.values if self.scales is None else self.scales
        for rows in self._blocks():
            is_finite = np.isfinite(numbers[rows])
            if not is_finite.all():
                return int(rows.start + np.argwhere(~is_finite)[0, 0])
        return None

    def _read(self, array: HostArray, ids: HostArray) -> HostArray:
        return array[ids] if self.file is None else self.file.rows(array, ids)

    def _blocks(self) -> Iterator[slice]:
        size = max(1, _BLOCK_ELEMENTS // self.values.shape[1])
        return (slice(start, start + size) for start in range(0, len(self.values), size))
