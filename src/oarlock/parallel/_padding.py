"""Evens out the shapes of replicas' inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Padded(NamedTuple):
    """An array with zeros at the end of its axes, and its true `sizes`, one for each axis."""

    values: Any
    sizes: Any

    @property
    def mask(self) -> Array:
        """True for the real elements. Pass it as `where=` to reduce anything made from `values`."""
        shape = jnp.shape(self.values)
        mask = jnp.ones(shape, bool)
        for axis in range(len(shape)):
            mask &= lax.broadcasted_iota(jnp.int32, shape, axis) < self.sizes[axis]
        return mask

    def sum(self, axis: Any = None) -> Array:
        return jnp.sum(self.values, axis, where=self.mask)

    def mean(self, axis: Any = None) -> Array:
        """Over the real elements, and 0 where there are none."""
        return self.sum(axis) / jnp.maximum(self.mask.sum(axis), 1)


def pad(
    arrays: Sequence[Any],
    maximum_shape: Sequence[int | None] | None = None,
    *,
    power_of_two: bool = False,
) -> list[Padded]:
    """Bring arrays of one rank to one shape.

    An axis without a maximum takes its largest size. With `power_of_two`, one whose sizes differ
    is rounded up, so that few shapes are compiled.
    """
    arrays = [np.asarray(array) for array in arrays]
    shapes = [array.shape for array in arrays]
    ranks = {len(shape) for shape in (*shapes, *([] if maximum_shape is None else [maximum_shape]))}
    if not arrays or len(ranks) > 1:
        raise ValueError(f"pad needs arrays of one rank, got {shapes} and maximum {maximum_shape}.")
    target = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        size, limit = max(sizes), None if maximum_shape is None else maximum_shape[axis]
        if limit is not None and size > limit:
            raise ValueError(f"Axis {axis} has size {size}, over its maximum of {limit}.")
        if power_of_two and min(sizes) < size:
            size = 1 << (size - 1).bit_length()
        target.append(size if limit is None else limit)
    padded = [Padded(np.zeros(target, x.dtype), np.array(x.shape, np.int32)) for x in arrays]
    for array, (values, _) in zip(arrays, padded, strict=True):
        values[tuple(map(slice, array.shape))] = array
    return padded
