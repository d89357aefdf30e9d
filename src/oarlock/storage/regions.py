"""Relates the shards of a device array to the named arrays that a checkpoint stores.

A stored array, such as one table's weights, does not depend on any sharding. A device array may
stack several tables and deal their rows out to devices. A `Region` says which part of a stored
array lies where in one shard, which is all that saving and restoring need to know.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from oarlock._base.types import HostArray

#: A strided part of an array: the positions that it has along each axis.
Index: TypeAlias = tuple[range, ...]
Slices: TypeAlias = tuple[slice, ...]


class Named(NamedTuple):
    """A stored array, without its values."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @property
    def whole(self) -> Index:
        """The index of all of its elements."""
        return tuple(map(range, self.shape))


class Region(NamedTuple):
    """Says that a shard holds `array[where]` at `shard[local]`."""

    array: Named
    where: Index
    local: tuple[slice | int, ...] = ()
    #: Whether another shard holds the same values, though the sharding does not say so.
    is_copy: bool = False
    #: If given, `local` refers to the shard cut into rows of this length.
    pitch: int | None = None

    def view(self, shard: HostArray) -> HostArray:
        """The region's elements in `shard`, without a copy and in the stored array's dtype."""
        rows = shard if self.pitch is None else shard.reshape(-1, self.pitch, copy=False)
        # The ellipsis keeps the result an array, and so a view, even where it has no axes.
        return rows[(*self.local, ...)].view(self.array.dtype)


def _device_put(values: HostArray, device: jax.Device) -> jax.Array:
    return jax.device_put(values, device)


@dataclass(frozen=True)
class Sharded:
    """A device array, without its values."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    sharding: jax.sharding.Sharding
    #: Gives the regions of the shard that has these slices of the device array.
    regions: Callable[[Slices], list[Region]]
    #: What a shard holds outside its regions.
    padding: float = 0
    #: Moves a shard's values to its device.
    put: Callable[[HostArray, jax.Device], jax.Array] = _device_put

    @staticmethod
    def plain(name: str, array: jax.Array, sharding: jax.sharding.Sharding) -> "Sharded":
        """Describe a device array that is stored as it is, under `name`."""
        named = Named(name, tuple(array.shape), np.dtype(array.dtype))

        def regions(slices: Slices) -> list[Region]:
            where = tuple(axis[part] for axis, part in zip(named.whole, slices, strict=True))
            return [Region(named, where)]

        return Sharded(named.shape, named.dtype, sharding, regions)


def overlap(a: Index, b: Index) -> tuple[Slices, Slices] | None:
    """Where the elements that both parts have lie in `a`, and in `b`. None if there are none."""
    in_a = []
    in_b = []
    for axis_a, axis_b in zip(a, b, strict=True):
        shared = _intersection(axis_a, axis_b)
        if not shared:
            return None
        in_a.append(_slice_within(axis_a, shared))
        in_b.append(_slice_within(axis_b, shared))
    return tuple(in_a), tuple(in_b)


def _intersection(a: range, b: range) -> range:
    step = math.lcm(a.step, b.step)
    # If any position is shared, one is within a common step of where both ranges have begun.
    skipped = max(0, math.ceil((b.start - a.start) / a.step))
    for position in a[skipped : skipped + step // a.step]:
        if position in b:
            return range(position, min(a.stop, b.stop), step)
    return range(0)


def _slice_within(whole: range, part: range) -> slice:
    return slice(whole.index(part[0]), whole.index(part[-1]) + 1, part.step // whole.step)
