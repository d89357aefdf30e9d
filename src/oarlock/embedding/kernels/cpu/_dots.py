"""Calls the C++ kernels of `oarlock.pairwise_dots`, which are in `dots.h`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock.embedding.kernels.cpu import library


def pairwise_dots(*parts: Array) -> list[Array]:
    """Returns a list with the [batch, pairs] dot products of float32 [batch, fields, dim] parts."""
    fields = sum(part.shape[1] for part in parts)
    result = jax.ShapeDtypeStruct((len(parts[0]), fields * (fields - 1) // 2), jnp.float32)
    call = jax.ffi.ffi_call("oarlock_dots", result)
    return [call(*parts, lanes=np.int32(library.load().lanes))]


def pairwise_dots_gradient(cotangent: Array, *parts: Array) -> Sequence[Array]:
    """Returns the gradient of each part, given the [batch, pairs] gradient of the products."""
    call = jax.ffi.ffi_call("oarlock_dots_gradient", parts)
    return call(cotangent, *parts, lanes=np.int32(library.load().lanes))
