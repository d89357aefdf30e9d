"""Pads arrays to one shape, since all replicas run one program and so need equal shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike, NDArray

from oarlock._base.types import HostArray


class Padded(NamedTuple):
    """An array with zeros added at the end of its axes, and its true shape. `pad` makes these.

    It is a pytree, so it can be passed to a compiled function.

    Attributes:
        values: The padded array.
        sizes: The true size of each axis, as int32 of shape [values.ndim].
    """

    values: HostArray | Array
    sizes: NDArray[np.int32] | Array

    @property
    def mask(self) -> Array:
        """True for the real elements. Pass it as `where=` to reduce anything made from `values`."""
        shape = jnp.shape(self.values)
        mask = jnp.ones(shape, bool)
        for axis in range(len(shape)):
            mask &= lax.broadcasted_iota(jnp.int32, shape, axis) < self.sizes[axis]
        return mask

    def sum(self, axis: int | Sequence[int] | None = None) -> Array:
        """Returns the sum of the real elements.

        Args:
            axis: The axis or axes to reduce, or None for all.
        """
        return jnp.sum(self.values, axis, where=self.mask)

    def mean(self, axis: int | Sequence[int] | None = None) -> Array:
        """Returns the mean of the real elements, and 0 where there are none.

        Args:
            axis: The axis or axes to reduce, or None for all.
        """
        return self.sum(axis) / jnp.maximum(self.mask.sum(axis), 1)


def pad(
    arrays: Sequence[ArrayLike],
    maximum_shape: Sequence[int | None] | None = None,
    *,
    power_of_two: bool = False,
) -> list[Padded]:
    """Brings arrays to one shape on the host, by adding zeros at the end of their axes.

    Args:
        arrays: One or more arrays of the same rank.
        maximum_shape: The size to pad each axis to. An axis that has None here, or every axis if
            this is None, is padded to its largest size among the arrays.
        power_of_two: Whether to round that largest size up to a power of two, along the axes in
            which the arrays differ. Few shapes are then compiled.

    Returns:
        A `Padded` for each array.

    Raises:
        ValueError: If there are no arrays, their ranks differ, or one is over `maximum_shape`.

    Example:
        >>> import oarlock as ol
        >>> short, long = ol.parallel.pad([[6.0], [1.0, 2.0, 3.0]], power_of_two=True)
        >>> short.values.tolist(), long.values.tolist()
        ([6.0, 0.0, 0.0, 0.0], [1.0, 2.0, 3.0, 0.0])
        >>> float(long.mean())
        2.0
    """
    host_arrays = [np.asarray(array) for array in arrays]
    shape = _common_shape([array.shape for array in host_arrays], maximum_shape, power_of_two)
    padded = []
    for array in host_arrays:
        values = np.zeros(shape, array.dtype)
        values[tuple(slice(size) for size in array.shape)] = array
        padded.append(Padded(values, np.array(array.shape, np.int32)))
    return padded


def _common_shape(
    shapes: list[tuple[int, ...]], maximum_shape: Sequence[int | None] | None, power_of_two: bool
) -> list[int]:
    ranks = {len(shape) for shape in shapes}
    if maximum_shape is not None:
        ranks.add(len(maximum_shape))
    if not shapes or len(ranks) > 1:
        raise ValueError(f"pad needs arrays of one rank, got {shapes} and maximum {maximum_shape}.")

    common = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        largest = max(sizes)
        limit = None if maximum_shape is None else maximum_shape[axis]
        if limit is not None:
            if largest > limit:
                raise ValueError(f"Axis {axis} has size {largest}, over its maximum of {limit}.")
            common.append(limit)
        elif power_of_two and min(sizes) < largest:
            common.append(1 << (largest - 1).bit_length())
        else:
            common.append(largest)
    return common
