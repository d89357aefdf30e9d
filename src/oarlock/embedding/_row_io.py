"""Moves rows into and out of one device's array, outside a training step.

Both engines use these to initialise, load and read tables. None needs a table-sized temporary.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

from oarlock._base.arithmetic import ceil_div
from oarlock._base.types import PyTree
from oarlock.embedding import kernels
from oarlock.embedding._initializers import Initializer
from oarlock.embedding.kernels import StackConfig, Storage, row_access
from oarlock.embedding.kernels.row_access import StoredArray

#: How many values are drawn, or moved between the host and a device, at a time.
BLOCK_ELEMENTS = 2**20


def rows_per_block(width: int, blocks: int = 1) -> int:
    """How many rows of this width make up some blocks. It is at least 1."""
    return max(1, blocks * BLOCK_ELEMENTS // width)


def read_in_blocks(read: Callable[[NDArray[np.int32]], PyTree], count: int, dim: int) -> PyTree:
    """Joins `read(positions)` for the positions below `count` into NumPy arrays.

    They go a block at a time, as they may not fit on one device. Blocks are padded with position 0
    to a power of two, so that few shapes are compiled.
    """
    size = min(rows_per_block(dim), 1 << max(count - 1, 1).bit_length())
    result = None
    # Even without positions one block is read, which gives the result its structure and types.
    for start in range(0, max(count, 1), size):
        positions = np.arange(start, min(start + size, count), dtype=np.int32)
        block = read(np.pad(positions, (0, size - len(positions))))
        if result is None:
            result = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), block)
        for whole, values in zip(jax.tree.leaves(result), jax.tree.leaves(block), strict=True):
            whole[start : start + size] = np.asarray(values)[: len(positions)]
    return result


def user_values(
    config: StackConfig, gathered: Storage, clock: Array | None, *, slots: bool
) -> PyTree:
    """Returns gathered rows as `Embedding.slots` or `Embedding.weights` gives them."""
    if slots:
        return gathered.slots
    return kernels.current_weights(config, gathered, clock).astype(config.dtype)


@functools.partial(jax.jit, donate_argnums=0)
def write_rows(array: StoredArray, values: Array, first_row: Array) -> StoredArray:
    """Writes `values` into the rows from `first_row` on. It consumes `array`."""
    return row_access.write_range(array, first_row, _as_stored(values, array))


def draw_rows(
    weights: StoredArray,
    first_row: Array,
    initializer: Initializer,
    seed: Array,
    dtype: DTypeLike,
    table_rows: Array,
    first_id: Array | int = 0,
    id_stride: int = 1,
    first_column: Array | int = 0,
) -> StoredArray:
    """Writes the part `[first_id::id_stride, first_column:]` of a table's initial values.

    If the initializer allows it, they are drawn and written a block at a time.

    Args:
        weights: One device's weights of a stack.
        first_row: The row of `weights` at which the part starts.
        initializer: The table's.
        seed: The table's, from `table_seed`.
        dtype: The table's.
        table_rows: The table's. It is an array, so that many tables share a compiled program.
        first_id: The first id that this device holds.
        id_stride: The distance between the ids that it holds.
        first_column: The first column that it holds. It has as many as `weights` is wide.
    """
    count = (table_rows - 1) // id_stride + 1
    width = weights.shape[1]
    size = ceil_div(initializer.block_rows, id_stride)
    if initializer.is_elementwise:
        size = min(size, rows_per_block(width))

    def draw_block(block: Array | int, weights: StoredArray) -> StoredArray:
        # The last block steps back to fit, and draws some rows a second time.
        block_start = jnp.minimum(block * size, count - size)

        def draw(start: int, step: int) -> Array:
            values = initializer.draw(
                seed,
                first_id=first_id + (block_start + start) * id_stride,
                id_stride=step * id_stride,
                first_column=first_column,
                shape=(len(range(start, size, step)), width),
            )
            return _as_stored(values.astype(dtype), weights)

        return row_access.write_computed_range(weights, first_row + block_start, size, draw)

    if not initializer.is_elementwise:
        return draw_block(0, weights)
    return lax.fori_loop(0, (count - 1) // size + 1, draw_block, weights)


def _as_stored(values: Array, array: StoredArray) -> Array:
    """Gives `values` the stored type of `array` and, under an explicit mesh, its sharding."""
    values = lax.bitcast_convert_type(values, array.dtype)
    sharding = jax.typeof(jax.tree.leaves(array)[0]).sharding
    return jax.reshard(values, sharding) if sharding.mesh.explicit_axes else values
