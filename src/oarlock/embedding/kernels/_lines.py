"""Reads and writes rows, of a plain array or of one that is packed into a TPU's 128 lanes.

The TPU compiler stores an array transposed unless its rows fill whole lanes. To gather rows of
over 56 values from it, it then copies all of it at every step.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from oarlock._base.tpu import LANES, WIDEST_UNCOPIED
from oarlock.embedding import _layout

_PLATFORMS = ("tpu",)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lines:
    """Stands for a [rows, width] array. Each line has two rows of up to 64 values, or one."""

    lines: Any
    width: int = dataclasses.field(metadata={"static": True})

    @property
    def pitch(self) -> int:
        return _layout.pitch(self.width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> Any:
        return self.lines.dtype

    def __len__(self) -> int:
        return self.lines.shape[0] * (self.lines.shape[1] // self.pitch)


def make(platform: str, shape: tuple[int, ...], new: Callable[[tuple[int, ...]], Any]) -> Any:
    """`new(shape)`, or Lines around a `new` array of another shape where the platform needs it."""
    rows, width = shape[0], shape[-1] if len(shape) > 1 else 0
    if platform not in _PLATFORMS or width <= WIDEST_UNCOPIED or width % LANES == 0:
        return new(shape)
    pitch = _layout.pitch(width)
    return Lines(new((-(-rows // 2), LANES) if pitch < LANES else (rows, pitch)), width)


def map_arrays(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    return jax.tree.map(function, tree, *rest, is_leaf=lambda node: isinstance(node, Lines))


def get(array: Any, rows: Array) -> Array:
    """A row past the end reads as the last."""
    if not isinstance(array, Lines):
        return array.at[rows].get(mode="clip")
    if array.pitch >= LANES:
        return get(array.lines, rows)[:, : array.width]
    left, right = jnp.split(get(array.lines, rows // 2), 2, 1)
    return jnp.where(rows[:, None] % 2 == 0, left, right)[:, : array.width]


def get_run(array: Any, first: Array, count: int) -> Array:
    if isinstance(array, Lines):
        return get(array, first + jnp.arange(count, dtype=jnp.int32))
    return lax.dynamic_slice_in_dim(array, first, count)


def put(array: Any, rows: Array, values: Array) -> Any:
    """`rows` are distinct and rising. Those past the end are dropped."""
    if not isinstance(array, Lines):
        return _scatter(array, rows, values, unique=True)
    values = jnp.pad(values, ((0, 0), (0, array.pitch - array.width)), mode="edge")
    if array.pitch >= LANES:
        return Lines(put(array.lines, rows, values), array.width)
    # A line's other half is its neighbour in `rows`, or else stays. Neighbours write one line.
    halves = jnp.split(get(array.lines, rows // 2), 2, 1)
    for half, shift in enumerate((1, -1)):
        is_neighbours = jnp.roll(rows, shift) == rows - shift
        other = jnp.where(is_neighbours[:, None], jnp.roll(values, shift, 0), halves[half])
        halves[half] = jnp.where(rows[:, None] % 2 == half, values, other)
    return Lines(_scatter(array.lines, rows // 2, jnp.hstack(halves), unique=False), array.width)


def put_run(array: Any, first: Array, values: Array) -> Any:
    return put_parts(array, first, len(values), lambda turn, stride: values[turn::stride])


def put_parts(array: Any, first: Array, count: int, part: Callable[[int, int], Array]) -> Any:
    """Writes `count` rows, for which `part(turn, stride)` gives `rows[turn::stride]`."""
    if not isinstance(array, Lines):
        return lax.dynamic_update_slice_in_dim(array, part(0, 1), first, 0)
    lines, per_line = array.lines, array.lines.shape[1] // array.pitch
    for turn in range(min(per_line, count)):
        line, place = divmod(jnp.int32(first + turn), per_line)
        lines = lax.dynamic_update_slice(lines, part(turn, per_line), (line, place * array.pitch))
    return Lines(lines, array.width)


def _scatter(array: Array, rows: Array, values: Array, unique: bool) -> Array:
    # Told that 16-bit integer rows are sorted, the TPU compiler runs for minutes.
    is_sorted = array.dtype.itemsize > 2
    return array.at[rows].set(
        values, mode="drop", unique_indices=unique, indices_are_sorted=is_sorted
    )
