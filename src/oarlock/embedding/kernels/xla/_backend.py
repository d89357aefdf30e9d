"""Presents the XLA kernels as a back end."""

import jax.numpy as jnp
from jax import Array

from oarlock.embedding.kernels.base import Availability, Storage
from oarlock.embedding.kernels.xla import _lookup, _update
from oarlock.optim import Optimizer


class XlaKernels:
    """The `TableKernels` that serve every platform, layout and optimizer."""

    name = "xla"
    platform: str | None = None
    is_default = True

    lookup = staticmethod(_lookup.lookup)
    update = staticmethod(_update.update)

    def availability(self) -> Availability:
        return Availability(True, "plain XLA operations")

    def supports_storage(self, storage: Storage) -> bool:
        return True

    def supports_optimizer(self, optimizer: Optimizer) -> bool:
        return True

    def fill(self, shape: tuple[int, ...], value: Array) -> Array:
        return jnp.full(shape, value)
