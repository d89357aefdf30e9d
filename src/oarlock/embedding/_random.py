"""Random keys for initializers, which fill a table without a table-sized temporary."""

import math
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import define_prng_impl, threefry_prng_impl

from oarlock.embedding.kernels._bits import mix


def _random_bits(key: Array, bit_width: int, shape: Sequence[int]) -> Array:
    # Threefry's CPU lowering is a loop with temporaries of four times its output. A hash of the
    # position fuses into its user, and gives a row the same values in a table of any length.
    grid = (shape[0] if shape else 1, math.prod(shape[1:]))
    rows, columns = (lax.broadcasted_iota(jnp.uint32, grid, axis) for axis in (0, 1))
    bits = mix(mix(mix(rows ^ key[0]) + key[1]) ^ mix(mix(columns ^ key[1]) + key[0]))
    if bit_width == 64:
        bits = bits.astype(jnp.uint64) << 32 | mix(bits + rows + key[0]).astype(jnp.uint64)
    return bits.astype(f"uint{bit_width}").reshape(shape)


_POSITIONAL = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=threefry_prng_impl.split,
    random_bits=_random_bits,
    fold_in=threefry_prng_impl.fold_in,
    name="oarlock_positional",
    tag="oar",
)


def table_key(key: Array, table: str) -> Array:
    """A key that depends on the table's name, and not on which other tables there are."""
    named = jax.random.fold_in(key, jnp.uint32(zlib.crc32(table.encode())))
    return jax.random.wrap_key_data(jax.random.bits(named, (2,), jnp.uint32), impl=_POSITIONAL)
