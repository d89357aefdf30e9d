"""Reads and writes the rows of a stored array, whether it is plain or packed for a TPU.

The TPU compiler stores an array transposed unless its rows fill whole tiles of 128 lanes. To gather
rows of over 56 values from such an array, it copies all of it at every step. On a TPU those rows
are therefore padded, and if they have at most 64 values, two of them share 128 lanes.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock._base.arithmetic import ceil_div
from oarlock._base.tpu import LANES, WIDEST_UNCOPIED
from oarlock._base.types import PyTree
from oarlock.embedding._layout import packed_pitch

#: The platforms on which rows are packed.
PACKING_PLATFORMS: tuple[str, ...] = ("tpu",)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Stands for a [rows, width] array whose rows are padded to `pitch` values each."""

    #: [rows / 2, 128] if the pitch is 64, and otherwise [rows, pitch].
    data: Array
    width: int = dataclasses.field(metadata={"static": True})

    @property
    def pitch(self) -> int:
        return packed_pitch(self.width)

    @property
    def packing(self) -> int:
        """How many rows share one row of `data`: 1 or 2."""
        return self.data.shape[1] // self.pitch

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.data.dtype

    def __len__(self) -> int:
        return self.data.shape[0] * self.packing


#: The weights or a slot of a stack.
StoredArray: TypeAlias = Array | PackedRows


def is_packed(platform: str, shape: tuple[int, ...]) -> bool:
    """Whether a platform stores an array of this shape as `PackedRows`."""
    if platform not in PACKING_PLATFORMS or len(shape) == 1:
        return False
    return shape[1] > WIDEST_UNCOPIED and shape[1] % LANES != 0


def packed_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The shape of `PackedRows.data` for a [rows, width] array."""
    rows, width = shape
    pitch = packed_pitch(width)
    return (ceil_div(rows, 2), LANES) if pitch < LANES else (rows, pitch)


def allocate(
    platform: str, shape: tuple[int, ...], new: Callable[[tuple[int, ...]], Array]
) -> StoredArray:
    """Makes an array of `shape` in the platform's layout. `new` makes a plain one of any shape."""
    if is_packed(platform, shape):
        return PackedRows(new(packed_shape(shape)), shape[1])
    return new(shape)


def map_arrays(function: Callable[..., StoredArray], tree: PyTree, *rest: PyTree) -> PyTree:
    """Like `jax.tree.map`, but passes each `PackedRows` whole."""
    return jax.tree.map(function, tree, *rest, is_leaf=lambda node: isinstance(node, PackedRows))


def gather(array: StoredArray, rows: Array) -> Array:
    """Returns `array[rows]`. A row past the end reads as one of the last."""
    if not isinstance(array, PackedRows):
        return array.at[rows].get(mode="clip")
    if array.packing == 1:
        return gather(array.data, rows)[:, : array.width]
    left, right = jnp.split(gather(array.data, rows // 2), 2, 1)
    return jnp.where(rows[:, None] % 2 == 0, left, right)[:, : array.width]


def read_range(array: StoredArray, first: Array, count: int) -> Array:
    """Returns `array[first:first + count]`."""
    if isinstance(array, PackedRows):
        return gather(array, first + jnp.arange(count, dtype=jnp.int32))
    return lax.dynamic_slice_in_dim(array, first, count)


def scatter(array: StoredArray, rows: Array, values: Array) -> StoredArray:
    """Sets `array[rows] = values`. The rows must be distinct and rising.

    Rows past the end are dropped.
    """
    if not isinstance(array, PackedRows):
        return _scatter_sorted(array, rows, values, unique=True)
    values = jnp.pad(values, ((0, 0), (0, array.pitch - array.width)), mode="edge")
    if array.packing == 1:
        return PackedRows(_scatter_sorted(array.data, rows, values, unique=True), array.width)
    # Each row rewrites the whole pair that it is in. The other half keeps its old values, unless it
    # is among `rows` too. It is then the neighbour in that list, and both write the same pair.
    halves = jnp.split(gather(array.data, rows // 2), 2, 1)
    for half, shift in enumerate((1, -1)):
        has_neighbour = jnp.roll(rows, shift) == rows - shift
        other = jnp.where(has_neighbour[:, None], jnp.roll(values, shift, 0), halves[half])
        halves[half] = jnp.where(rows[:, None] % 2 == half, values, other)
    data = _scatter_sorted(array.data, rows // 2, jnp.hstack(halves), unique=False)
    return PackedRows(data, array.width)


def write_range(array: StoredArray, first: Array, values: Array) -> StoredArray:
    """Sets `array[first:first + len(values)] = values`."""
    return write_computed_range(array, first, len(values), lambda start, step: values[start::step])


def write_computed_range(
    array: StoredArray, first: Array, count: int, compute: Callable[[int, int], Array]
) -> StoredArray:
    """Like `write_range`, for `count` rows of which `compute(start, step)` gives `[start::step]`.

    Rows that are packed in pairs are written as the even and then the odd ones. Computing each set
    directly spares the temporary from which it would be sliced.
    """
    if not isinstance(array, PackedRows):
        return lax.dynamic_update_slice_in_dim(array, compute(0, 1), first, 0)
    data = array.data
    for start in range(min(array.packing, count)):
        data_row, half = divmod(jnp.int32(first + start), array.packing)
        values = compute(start, array.packing)
        data = lax.dynamic_update_slice(data, values, (data_row, half * array.pitch))
    return PackedRows(data, array.width)


def _scatter_sorted(array: Array, rows: Array, values: Array, unique: bool) -> Array:
    # If it is told that the rows of a 16-bit array are sorted, the TPU compiler runs for minutes.
    is_sorted = array.dtype.itemsize > 2
    return array.at[rows].set(
        values, mode="drop", unique_indices=unique, indices_are_sorted=is_sorted
    )
