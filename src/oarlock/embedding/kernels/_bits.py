"""Counter-based random bits and stochastic rounding. cpu/numerics.h gives the same bits."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_U32 = np.uint32


def mix(x: Array) -> Array:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * _U32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * _U32(0xC2B2AE35)
    return x ^ (x >> 16)


def noise(seed: Array, rows: Array, dim: int) -> Array:
    """uint32 [len(rows), dim] that depend on the seed, the row and the column alone."""
    columns = jnp.arange(dim, dtype=_U32) * _U32(0x9E3779B9)
    return mix(mix(rows.astype(_U32) ^ seed)[:, None] + columns[None, :])


def widen(stored: Array, dtype: Any) -> Array:
    return lax.bitcast_convert_type(stored, dtype).astype(jnp.float32)


def round_randomly(x: Array, random: Array, dtype: Any) -> Array:
    """The uint16 form of a neighbour of `x` in `dtype`, chosen so that its mean is `x`."""
    bits = lax.bitcast_convert_type(x, _U32)
    if dtype == jnp.bfloat16:
        return jnp.where(jnp.isnan(x), 0x7FC0, (bits + (random >> 16)) >> 16).astype(jnp.uint16)
    magnitude = bits & 0x7FFFFFFF
    is_subnormal = magnitude < 113 << 23
    # Both forms hold the float16 code above 13 bits of fraction.
    scaled = (jnp.where(is_subnormal, jnp.abs(x), 0) * 2.0**37).astype(_U32)
    fixed = jnp.where(is_subnormal, scaled, magnitude - (112 << 23))
    code = jnp.minimum((fixed + (random >> 19)) >> 13, 0x7C00)
    return (jnp.where(jnp.isnan(x), 0x7E00, code) | (bits >> 16 & 0x8000)).astype(jnp.uint16)
