"""Draws any part of a table's initial values, without drawing the rest.

A user's initializer is written for the whole table. It is given a key of a generator whose bits
are a hash of each element's row and column. If it treats every element alike, it can then be run
at a smaller shape, with a key that says where that part lies in the table. So initial values do
not depend on the sharding, and take no table-sized temporary.
"""

import functools
import math
import zlib
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jax.typing import DTypeLike

from oarlock._compat import is_elementwise, resized
from oarlock.embedding._specs import Table
from oarlock.embedding.kernels.bits import mix

#: Where a draw lies in its table: the first id, the first column, and the distance between ids.
_Origin: TypeAlias = Array | tuple[Array | int, Array | int, int]
_WHOLE_TABLE = (0, 0, 1)


def _key_data(words: Array, origin: _Origin = _WHOLE_TABLE) -> Array:
    """Joins two random words and an origin into the five uint32 of a positional key."""
    origin = jnp.broadcast_to(jnp.asarray(origin), (*words.shape[:-1], 3))
    return jnp.concatenate([words, origin.astype(jnp.uint32)], -1)


def _random_bits(key: Array, bit_width: int, shape: Sequence[int]) -> Array:
    # Threefry's CPU lowering is a loop with temporaries of four times its output. A hash of the
    # position fuses into its user, and gives a row the same values in a table of any length.
    word0, word1, first_id, first_column, id_stride = (key[index] for index in range(5))
    matrix = (shape[0] if shape else 1, math.prod(shape[1:]))
    rows = lax.broadcasted_iota(jnp.uint32, matrix, 0)
    columns = lax.broadcasted_iota(jnp.uint32, matrix, 1)
    # A scalar, such as a random scale, must be the same in every part of the table.
    if matrix != (1, 1):
        rows = rows * id_stride + first_id
        columns = columns + first_column
    bits = mix(mix(mix(rows ^ word0) + word1) ^ mix(mix(columns ^ word1) + word0))
    if bit_width == 64:
        bits = bits.astype(jnp.uint64) << 32 | mix(bits + rows + word0).astype(jnp.uint64)
    return bits.astype(f"uint{bit_width}").reshape(shape)


# Splitting and folding change a key's random words as Threefry does, and keep its origin.
_POSITIONAL = define_prng_impl(
    key_shape=(5,),
    seed=lambda seed: _key_data(threefry_prng_impl.seed(seed)),
    split=lambda key, shape: _key_data(threefry_prng_impl.split(key[:2], shape), key[2:]),
    random_bits=_random_bits,
    fold_in=lambda key, data: _key_data(threefry_prng_impl.fold_in(key[:2], data), key[2:]),
    name="oarlock_positional",
    tag="oar",
)


def table_seed(key: Array, table: str) -> Array:
    """Returns two random words that depend on a table's name, and not on the other tables."""
    return _seed_of(key, np.uint32(zlib.crc32(table.encode())))


@jax.jit
def _seed_of(key: Array, name_checksum: Array) -> Array:
    # As one program, this compiles in half the time that its five operations take one by one.
    return jax.random.bits(jax.random.fold_in(key, name_checksum), (2,), jnp.uint32)


def positional_key(seed: Array, origin: _Origin = _WHOLE_TABLE) -> Array:
    """Returns the key that an initializer gets, for the part of a table at `origin`."""
    return jax.random.wrap_key_data(_key_data(seed, origin), impl=_POSITIONAL)


class Initializer:
    """A table's initializer and shape.

    It is a static argument of `jit`, and is equal for tables that can share a compiled program.
    """

    def __init__(self, table: Table) -> None:
        self._table_name = table.name
        self._function = _truncated_normal if table.initializer is None else table.initializer
        self.shape = (table.rows, table.dim)

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether some of its values can be computed without the others."""
        return self.shape != (1, 1) and is_elementwise(self._whole_table, _abstract_key())

    @property
    def block_rows(self) -> int:
        """How many rows to draw at a time, at most. Few sizes serve tables of all lengths."""
        rows = self.shape[0]
        return size_class(rows) if self.is_elementwise else rows

    def draw(
        self,
        seed: Array,
        *,
        first_id: Array | int,
        id_stride: int,
        first_column: Array | int,
        shape: tuple[int, int],
    ) -> Array:
        """Returns the start of `values[first_id::id_stride, first_column:]`, padded to `shape`."""
        count, width = shape
        if self.is_elementwise:
            key = positional_key(seed, (first_id, first_column, id_stride))
            # A draw of one value would be taken for a scalar, which ignores its origin.
            return resized(self._whole_table, key, (max(count, 2), width))[:count]
        rows, dim = self.shape
        values = self._whole_table(positional_key(seed))
        if id_stride == 1 and width == dim:
            return values
        # A slice with a traced start cannot have a stride, so the stride becomes an axis.
        padded = jnp.pad(values, ((0, -rows % id_stride), (0, width)))
        strided = padded.reshape(-1, id_stride, dim + width)
        starts = tuple(jnp.asarray(start, jnp.int32) for start in (0, first_id, first_column))
        return lax.dynamic_slice(strided, starts, (count, 1, width))[:, 0]

    def draw_each(self, seed: Array, ids: Array) -> Array:
        """Returns a row for each of any uint32 ids, which depends only on the id and on `seed`.

        An initializer that does not treat all elements alike is called for one row at a time.
        """
        dim = self.shape[1]

        def draw_one(row_id: Array) -> Array:
            if self.is_elementwise:
                key = positional_key(jnp.stack([seed, mix(seed)]), (row_id, 0, 1))
                # A draw of one value would be taken for a scalar, which ignores its origin.
                return resized(self._whole_table, key, (1, max(dim, 2)))[0, :dim]
            return self._called(positional_key(jnp.stack([seed, row_id])), (1, dim))[0]

        return jax.vmap(draw_one)(ids)

    def _whole_table(self, key: Array) -> Array:
        return self._called(key, self.shape)

    def _called(self, key: Array, shape: tuple[int, int]) -> Array:
        values = self._function(key, shape, jnp.float32)
        if jnp.shape(values) != shape:
            raise ValueError(
                f"Table {self._table_name!r}: the initializer gave shape {jnp.shape(values)}, "
                f"not {shape}."
            )
        return jnp.asarray(values)

    @functools.cached_property
    def _program(self) -> Hashable:
        """What a compiled draw depends on. That is not the length, if the values are alike."""
        if not self.is_elementwise:
            return id(self._function), self.shape
        dim = self.shape[1]
        draw_two_rows = jax.make_jaxpr(lambda key: resized(self._whole_table, key, (2, dim)))
        closed = draw_two_rows(_abstract_key())
        if closed.consts:
            return id(self._function), self.shape
        return id(self._function), self.block_rows, str(closed)

    def __hash__(self) -> int:
        return hash(self._program)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Initializer) and other._program == self._program


@functools.cache
def _abstract_key() -> Array:
    """Returns the shape and type of a positional key. Tracing needs no more than that."""
    return jax.eval_shape(lambda: jax.random.key(0, impl=_POSITIONAL))


def size_class(rows: int) -> int:
    """Returns the largest power of 64 that is at most `rows`."""
    return 64 ** ((rows.bit_length() - 1) // 6)


def _truncated_normal(key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """The default initializer: a normal of deviation `1/sqrt(dim)`, cut off at two deviations."""
    return jax.random.truncated_normal(key, -2, 2, shape, dtype) * shape[1] ** -0.5
