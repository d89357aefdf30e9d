"""A table's weights for serving: floats, or int8 with a scale for each row."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from oarlock._base.types import HostArray

#: The fields of `Rows` that have something for each row, with their names in a weights file.
ROW_PARTS = {
    "values": "weights",
    "scales": "scales",
    "stamps": "stamps",
    "accumulator": "accumulator",
}
#: A table is gone through in blocks of this many elements, so that no copy is table-sized.
_BLOCK_ELEMENTS = 2**22


class RowArray(Protocol):
    """A NumPy array, or what stands for one in a loaded export."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[np.generic]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, ids: HostArray | slice, /) -> HostArray: ...


class Rows(NamedTuple):
    """A table's weights on the host.

    Attributes:
        values: [rows, dim], as floats or as int8.
        scales: For int8, the factor of each row.
        keys: For a table with keys, the 64 bits of each row's key, in rising order. `values` then
            has one more row, which is the shared one.
        clock: If l2 decay is still pending, the sum of `l2 * learning_rate` over all steps.
        stamps: With `clock`, the value of the clock up to which each row has decayed.
        accumulator: With `clock`, Adagrad's accumulator, on which the rate of the decay depends.
    """

    values: RowArray
    scales: RowArray | None = None
    keys: NDArray[np.uint64] | None = None
    clock: HostArray | None = None
    stamps: RowArray | None = None
    accumulator: RowArray | None = None

    def ids_of(self, keys: NDArray[np.uint64]) -> NDArray[np.intp]:
        """The row of each key, which is the shared one if it has none of its own."""
        assert self.keys is not None
        return positions_in(self.keys, keys)

    def take(self, ids: HostArray) -> NDArray[np.float32]:
        """The rows with these ids, as a new float32 array of shape [*ids.shape, dim]."""
        rows = self.values[ids].astype(np.float32, copy=False)
        if self.scales is not None:
            rows = rows * self.scales[ids][..., None]
        if self.clock is None or self.stamps is None:
            return rows
        accumulator = None if self.accumulator is None else self.accumulator[ids]
        return decayed(rows, self.clock, self.stamps[ids], accumulator)

    def by_row(self) -> dict[str, RowArray]:
        """Those of its arrays that have something for each row, by their field."""
        return {
            field: getattr(self, field) for field in ROW_PARTS if getattr(self, field) is not None
        }

    def in_memory(self) -> "Rows":
        """The same weights, checked and independent of any file."""
        if isinstance(self.values, np.ndarray):
            return self
        copies = {field: np.empty(x.shape, x.dtype) for field, x in self.by_row().items()}
        for rows in self.blocks():
            for field, array in self.by_row().items():
                copies[field][rows] = array[rows]
        return self._replace(**copies)

    def as_int8(self) -> "Rows":
        """The weights rounded to 8 bits, with each row's largest magnitude at 127."""
        if self.scales is not None:
            return self
        values = np.empty(self.values.shape, np.int8)
        scales = np.empty(len(self.values), np.float32)
        for rows in self.blocks():
            block = self.values[rows].astype(np.float32)
            scales[rows] = np.maximum(np.abs(block).max(1) / 127, np.finfo(np.float32).tiny)
            values[rows] = np.rint(block / scales[rows, None])
        return self._replace(values=values, scales=scales)

    def first_id_not_finite(self) -> int | None:
        """The first row that has a NaN or an infinity. In int8 that shows in its scale."""
        numbers = self.values if self.scales is None else self.scales
        for rows in self.blocks():
            is_finite = np.isfinite(numbers[rows])
            if not is_finite.all():
                return int(rows.start + np.argwhere(~is_finite)[0, 0])
        return None

    def blocks(self) -> Iterator[slice]:
        """Ranges of rows that together cover the table."""
        size = max(1, _BLOCK_ELEMENTS // self.values.shape[1])
        return (slice(start, start + size) for start in range(0, len(self.values), size))


def decayed(
    rows: NDArray[np.float32], clock: HostArray, stamps: HostArray, accumulator: HostArray | None
) -> NDArray[np.float32]:
    """Applies the l2 decay that [..., dim] rows have missed.

    Args:
        rows: Their stored weights.
        clock: The sum of `l2 * learning_rate` over all steps, as a high and a low part.
        stamps: [..., 2]: the clock up to which each row has decayed.
        accumulator: Adagrad's, for each row or for each weight, or None for another optimizer.
    """
    elapsed = (clock[0] - stamps[..., :1]) + (clock[1] - stamps[..., 1:])
    if accumulator is not None:
        elapsed = elapsed / np.sqrt(
            accumulator if accumulator.ndim == rows.ndim else accumulator[..., None]
        )
    return rows + rows * np.expm1(-elapsed)


def positions_in(rising: NDArray[np.uint64], wanted: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Where each wanted number is among distinct, rising ones, or their count if it is not."""
    if not len(rising):
        return np.zeros(wanted.shape, np.intp)
    positions = np.searchsorted(rising, wanted)
    return np.where(rising.take(positions, mode="clip") == wanted, positions, len(rising))
