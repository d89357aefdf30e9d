"""Relates the shards of a device array to named arrays that do not depend on any sharding."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

#: Some positions along each axis.
Index: TypeAlias = tuple[range, ...]


class Named(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def whole(self) -> Index:
        return tuple(map(range, self.shape))


class Region(NamedTuple):
    """A shard holds `array[where]` at `local`."""

    array: Named
    where: Index
    local: tuple[slice, ...] = ()
    #: Whether another shard holds the same, though the sharding does not say so.
    is_copy: bool = False
    #: If given, `local` is of the shard cut into rows of this length.
    pitch: int | None = None

    def view(self, shard: NDArray[Any]) -> NDArray[Any]:
        local: Any = (*self.local, ...)
        rows = shard if self.pitch is None else shard.reshape(-1, self.pitch, copy=False)
        return rows[local].view(self.array.dtype)


def _put(values: NDArray[Any], device: Any) -> jax.Array:
    return jax.device_put(values, device)


@dataclass(frozen=True)
class Sharded:
    """A device array, without its values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: jax.sharding.Sharding
    #: Of the shard that has these slices of the array.
    regions: Callable[[tuple[slice, ...]], list[Region]]
    #: What a shard holds outside its regions.
    padding: float = 0
    put: Callable[[NDArray[Any], Any], jax.Array] = _put

    @staticmethod
    def plain(name: str, array: Any, sharding: jax.sharding.Sharding) -> "Sharded":
        """An array that is stored as it is."""
        named = Named(name, tuple(array.shape), np.dtype(array.dtype))

        def regions(slices: tuple[slice, ...]) -> list[Region]:
            return [Region(named, tuple(r[s] for r, s in zip(named.whole, slices, strict=True)))]

        return Sharded(named.shape, named.dtype, sharding, regions)


def overlap(a: Index, b: Index) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Where the positions that both have are in `a`, and in `b`. None if there are none."""
    in_a: list[slice] = []
    in_b: list[slice] = []
    for x, y in zip(a, b, strict=True):
        step, stop = math.lcm(x.step, y.step), min(x.stop, y.stop)
        candidates = x[max(0, -((x.start - y.start) // x.step)) :][: step // x.step]
        if (first := next((position for position in candidates if position in y), None)) is None:
            return None
        for own, slices in ((x, in_a), (y, in_b)):
            slices.append(
                slice(own.index(first), -((own.start - stop) // own.step), step // own.step)
            )
    return tuple(in_a), tuple(in_b)
