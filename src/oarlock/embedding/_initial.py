"""A table's initial values, drawn without a table-sized temporary."""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import define_prng_impl, threefry_prng_impl

from oarlock._compat import is_elementwise, resized
from oarlock.embedding._specs import Table
from oarlock.embedding.kernels._bits import mix


def _random_bits(key: Array, bit_width: int, shape: Sequence[int]) -> Array:
    # Threefry's CPU lowering is a loop with temporaries of four times its output. A hash of the
    # position fuses into its user, and gives a row the same values in a table of any length.
    grid = (shape[0] if shape else 1, math.prod(shape[1:]))
    rows, columns = (lax.broadcasted_iota(jnp.uint32, grid, axis) for axis in (0, 1))
    if grid != (1, 1):
        rows, columns = rows * key[4] + key[2], columns + key[3]
    bits = mix(mix(mix(rows ^ key[0]) + key[1]) ^ mix(mix(columns ^ key[1]) + key[0]))
    if bit_width == 64:
        bits = bits.astype(jnp.uint64) << 32 | mix(bits + rows + key[0]).astype(jnp.uint64)
    return bits.astype(f"uint{bit_width}").reshape(shape)


def _with_origin(words: Array, origin: Any = (0, 0, 1)) -> Array:
    origin = jnp.broadcast_to(jnp.asarray(origin), (*words.shape[:-1], 3))
    return jnp.concatenate([words, origin.astype(jnp.uint32)], -1)


# A key is two random words, the row and column at which its draws start, and their stride in rows.
_POSITIONAL = define_prng_impl(
    key_shape=(5,),
    seed=lambda seed: _with_origin(threefry_prng_impl.seed(seed)),
    split=lambda key, shape: _with_origin(threefry_prng_impl.split(key[:2], shape), key[2:]),
    random_bits=_random_bits,
    fold_in=lambda key, data: _with_origin(threefry_prng_impl.fold_in(key[:2], data), key[2:]),
    name="oarlock_positional",
    tag="oar",
)


def table_seed(key: Array, table: str) -> Array:
    """Two words that depend on the table's name, and not on which other tables there are."""
    named = jax.random.fold_in(key, jnp.uint32(zlib.crc32(table.encode())))
    return jax.random.bits(named, (2,), jnp.uint32)


class Initializer:
    """A static argument of jit, equal for tables that can share a compiled program."""

    def __init__(self, table: Table) -> None:
        self._table = table.name
        self._function = table.initializer or _truncated_normal
        self.shape = (table.rows, table.dim)

    @functools.cached_property
    def has_parts(self) -> bool:
        """Whether some of its values can be computed without the others."""
        key = jax.random.key(0, impl=_POSITIONAL)
        return self.shape != (1, 1) and is_elementwise(self._from_key, key)

    def _from_key(self, key: Array) -> Array:
        values = self._function(key, self.shape, jnp.float32)
        if jnp.shape(values) != self.shape:
            raise ValueError(
                f"Table {self._table!r}: the initializer gave shape {jnp.shape(values)}, "
                f"not {self.shape}."
            )
        return jnp.asarray(values)

    def part(
        self, seed: Array, row: Any, stride: int, column: Any, shape: tuple[int, int]
    ) -> Array:
        """The start of `values[row::stride, column:]`, padded to `shape`."""
        (rows, dim), (count, width) = self.shape, shape
        origin = (row, column, stride) if self.has_parts else (0, 0, 1)
        key = jax.random.wrap_key_data(_with_origin(seed, origin), impl=_POSITIONAL)
        if self.has_parts:
            # A draw of one value is taken for a scalar, which ignores its origin.
            return resized(self._from_key, key, (max(count, 2), width))[:count]
        if (stride, width) == (1, dim):
            return self._from_key(key)
        padded = jnp.pad(self._from_key(key), ((0, -rows % stride), (0, width)))
        by_start = padded.reshape(-1, stride, dim + width)
        starts = (jnp.asarray(start, jnp.int32) for start in (0, row, column))
        return lax.dynamic_slice(by_start, tuple(starts), (count, 1, width))[:, 0]

    def __hash__(self) -> int:
        return hash((id(self._function), self.shape))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Initializer)
            and other._function is self._function
            and other.shape == self.shape
        )


def _truncated_normal(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
    return jax.random.truncated_normal(key, -2, 2, shape, dtype) * shape[1] ** -0.5
