"""What a device does with its own share of a batch, inside `shard_map`.

It keeps a small table with one row for each distinct id of the share.
"""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock.embedding import kernels
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Context, Entries, Segment, StackConfig, Storage
from oarlock.optim import SGD

_Packed = TypeVar("_Packed")


class DeviceShare:
    """Pools bags from the small table, and sums their gradients into one.

    Its methods take the segments of the whole batch, and entries whose rows are of the small table.
    """

    def __init__(self, stack: Stack, mesh: TableMesh) -> None:
        self._dim = stack.dim
        self._devices = mesh.num_devices
        # One step of this optimizer on a table of zeros leaves minus the sum of each row's
        # gradients, so the update kernel can add them up.
        self._config = StackConfig(np.dtype(np.float32), SGD(1.0), None, stack.config.backends)

    def segments(self, segments: Sequence[Segment], size: int) -> tuple[Segment, ...]:
        """Returns one device's share of the segments, which read its small table of `size` rows."""
        devices = self._devices
        return tuple(
            Segment(segment.first_bag // devices, segment.bags // devices, first_row=0, rows=size)
            for segment in segments
        )

    def pool(
        self,
        segments: Sequence[Segment],
        shapes: Sequence[tuple[int, ...]],
        fetched: Array,
        context: Context,
        entries: Entries,
    ) -> list[Array]:
        """Returns this device's share of each segment's vectors."""
        pooled, _ = kernels.lookup(
            self._config,
            self.segments(segments, len(fetched)),
            Storage(fetched, {}, None),
            context._replace(clock=None),
            entries,
        )
        return [
            array.reshape(shape[0] // self._devices, *shape[1:], self._dim)
            for array, shape in zip(pooled, shapes, strict=True)
        ]

    def sum_gradients(
        self,
        segments: Sequence[Segment],
        size: int,
        context: Context,
        entries: Entries,
        grads: Sequence[Array],
    ) -> Array:
        """Returns the [size, dim] sum of the gradients of each row of the small table."""
        negated = kernels.update(
            self._config,
            self.segments(segments, size),
            Storage(jnp.zeros((size, self._dim), jnp.float32), {}, None),
            context._replace(clock=None),
            entries,
            [grad.reshape(-1, self._dim) for grad in grads],
        ).weights
        assert isinstance(negated, Array)
        return -negated


def without_device_axis(packed: _Packed) -> _Packed:
    """Drops the first axis, which inside `shard_map` has just this device's share."""
    return jax.tree.map(lambda array: array[0], packed)
