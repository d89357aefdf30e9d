"""Counter-based random bits, and the stochastic rounding of 16-bit tables.

`common/numerics.h` computes the same bits, so that every back end rounds a row alike.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

#: 2^32 over the golden ratio. Its multiples are spread evenly over the 32-bit integers.
GOLDEN_RATIO = np.uint32(0x9E3779B9)

_BFLOAT16_NAN = 0x7FC0
_FLOAT16_NAN = 0x7E00
_FLOAT16_INFINITY = 0x7C00
#: The float32 bits of the smallest normal float16.
_FLOAT16_SMALLEST_NORMAL = 113 << 23
#: The difference between the exponent biases of float32 and float16, as float32 bits.
_EXPONENT_BIAS_DIFFERENCE = 112 << 23


def mix(x: Array) -> Array:
    """Hashes each uint32 with the finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def noise(seed: Array, rows: Array, dim: int) -> Array:
    """Returns random uint32 [len(rows), dim] that depend only on the seed, row and column."""
    columns = jnp.arange(dim, dtype=np.uint32) * GOLDEN_RATIO
    return mix(mix(rows.astype(np.uint32) ^ seed)[:, None] + columns[None, :])


def widen(stored: Array, dtype: DTypeLike) -> Array:
    """Converts stored weights, whose bits are those of `dtype`, to float32."""
    return lax.bitcast_convert_type(stored, dtype).astype(jnp.float32)


def round_stochastically(x: Array, random: Array, dtype: DTypeLike) -> Array:
    """Rounds each float32 up or down to a 16-bit type, so that the mean of the result is `x`.

    Args:
        x: The values.
        random: A random uint32 for each value.
        dtype: bfloat16 or float16.

    Returns:
        The bits of the rounded values, as uint16.
    """
    # Both cases add noise to the bits that will be cut off, and then cut them off.
    bits = lax.bitcast_convert_type(x, np.uint32)
    if dtype == jnp.bfloat16:
        is_nan = jnp.isnan(x)
        return jnp.where(is_nan, _BFLOAT16_NAN, (bits + (random >> 16)) >> 16).astype(jnp.uint16)
    magnitude = bits & 0x7FFFFFFF
    is_subnormal = magnitude < _FLOAT16_SMALLEST_NORMAL
    # Either branch of `fixed` holds the float16 code above 13 bits of fraction.
    scaled = (jnp.where(is_subnormal, jnp.abs(x), 0) * 2.0**37).astype(np.uint32)
    fixed = jnp.where(is_subnormal, scaled, magnitude - _EXPONENT_BIAS_DIFFERENCE)
    code = jnp.minimum((fixed + (random >> 19)) >> 13, _FLOAT16_INFINITY)
    code = jnp.where(jnp.isnan(x), _FLOAT16_NAN, code)
    sign = bits >> 16 & 0x8000
    return (code | sign).astype(jnp.uint16)
