"""An exact search for the rows with the highest dot products, in memory of a fixed size.

Selecting from every score would take far longer than computing them. So the first pass keeps only
the maximum of each *group* of neighbouring rows. The best k rows must lie in the k groups with the
highest maxima, and a second pass scores just those again.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from oarlock._base.arithmetic import ceil_div
from oarlock._base.checks import check_integer

#: The id in a place for which there is no row.
NO_ID = -1

#: About so many scores, or weights, are held at a time.
_BLOCK_ELEMENTS = 2**20
_MOST_SCORES_AT_ONCE = 2**22
_FEWEST_BLOCK_ROWS = 2048
_LARGEST_GROUP = 64


class Candidates(NamedTuple):
    """The rows that one device searches, by their positions from 0 to `size`."""

    size: int
    #: Gives the float32 weights of so many rows from a position on.
    read_range: Callable[[Array, int], Array]
    #: Gives those at some positions.
    gather: Callable[[Array], Array]
    #: Whether reading all of them copies nothing, as they are one float32 array.
    is_one_array: bool
    #: Says which positions hold a row.
    is_used: Callable[[Array], Array] = lambda positions: jnp.ones(positions.shape, bool)
    #: Completes dot products of which this device has only some terms.
    summed: Callable[[Array], Array] = lambda scores: scores


def top_k(table: ArrayLike, queries: ArrayLike, k: int) -> tuple[Array, Array]:
    """Finds the rows of an ordinary array that have the highest dot products with each query.

    It is exact, works under `jit`, and holds only a block of scores at a time. `Embedding.top_k`
    does the same for a table of an `Embedding`.

    Args:
        table: [rows, dim] floats.
        queries: [..., dim] floats.
        k: How many to find for each query.

    Returns:
        The float32 scores, the highest first, and the rows' int32 ids, both [..., k]. Of equal
        scores the lower id comes first. Places past the table's rows have -inf and the id -1.

    Raises:
        ValueError: If the shapes do not agree, or `k` is below 1.

    Example:
        >>> import numpy as np
        >>> import oarlock as ol
        >>> scores, ids = ol.top_k(np.array([[1.0], [4.0], [2.0]]), np.array([[1.0], [-1.0]]), 2)
        >>> scores.tolist(), ids.tolist()
        ([[4.0, 2.0], [-1.0, -2.0]], [[1, 2], [0, 2]])
    """
    table = jnp.asarray(table)
    if table.ndim != 2 or not len(table):
        raise ValueError(f"top_k needs a table of shape [rows, dim], got {table.shape}.")
    return _in_array(table, checked_queries(queries, table.shape[1]), check_integer("k", k, 1))


def checked_queries(queries: ArrayLike, dim: int) -> Array:
    """Returns queries as float32, if they are as wide as their table."""
    queries = jnp.asarray(queries, jnp.float32)
    if queries.shape[-1:] != (dim,):
        raise ValueError(f"The queries must have the shape [..., {dim}], got {queries.shape}.")
    return queries


@functools.partial(jax.jit, static_argnums=2)
def _in_array(table: Array, queries: Array, k: int) -> tuple[Array, Array]:
    candidates = Candidates(
        len(table),
        lambda first, size: lax.dynamic_slice_in_dim(table, first, size).astype(jnp.float32),
        lambda positions: table.at[positions].get(mode="clip").astype(jnp.float32),
        is_one_array=table.dtype == jnp.float32,
    )
    return search(candidates, queries, k)


def search(candidates: Candidates, queries: Array, k: int) -> tuple[Array, Array]:
    """Returns the [..., k] best scores and their positions, with -inf and `NO_ID` for the rest."""
    flat = queries.reshape(-1, queries.shape[-1])
    count = flat.shape[0]
    found = min(k, candidates.size)
    # In an export the number of queries is symbolic, and the server bounds it.
    is_symbolic = jax.export.is_symbolic_dim(count)
    blocks = _Blocks.of(candidates, found, None if is_symbolic else count, flat.shape[1])
    if is_symbolic or count <= blocks.queries:
        scores, positions = _search_for(candidates, blocks, flat, found)
    else:
        parts = ceil_div(count, blocks.queries)
        padded = jnp.pad(flat, ((0, -count % parts), (0, 0))).reshape(parts, -1, flat.shape[1])
        results = lax.map(lambda part: _search_for(candidates, blocks, part, found), padded)
        scores, positions = (x.reshape(-1, found)[:count] for x in results)
    rest = ((0, 0), (0, k - found))
    scores = jnp.pad(scores, rest, constant_values=-jnp.inf)
    positions = jnp.where(scores == -jnp.inf, NO_ID, jnp.pad(positions, rest))
    shape = (*queries.shape[:-1], k)
    return scores.reshape(shape), positions.reshape(shape)


class _Blocks(NamedTuple):
    """How many rows make a group and a block, and how many queries meet a block at once."""

    group: int
    rows: int
    queries: int

    @staticmethod
    def of(candidates: Candidates, k: int, queries: int | None, dim: int) -> "_Blocks":
        count = candidates.size
        # This balances selecting among the groups against scoring the chosen ones again.
        group = min(_LARGEST_GROUP, 1 << max(math.isqrt(count // (8 * k)).bit_length() - 1, 0))
        if candidates.is_one_array and queries and queries * count <= _MOST_SCORES_AT_ONCE:
            # For so few queries, copying each block out would take as long as scoring it.
            return _Blocks(group, ceil_div(count, group) * group, queries)
        wanted = _BLOCK_ELEMENTS // max(queries or _BLOCK_ELEMENTS, 4 * dim)
        # Each block is merged with the k best groups so far, so it should bring more than those.
        wanted = max(wanted, _FEWEST_BLOCK_ROWS, 4 * k * group)
        # A block has whole groups, and cannot be longer than the table.
        blocks = max(ceil_div(count, wanted), 2 if count % group else 1)
        rows = ceil_div(count, blocks * group) * group
        return _Blocks(group, rows, max(1, _BLOCK_ELEMENTS // rows))


def _search_for(
    candidates: Candidates, blocks: _Blocks, queries: Array, k: int
) -> tuple[Array, Array]:
    group, rows, _ = blocks
    count = queries.shape[0]
    groups = rows // group
    # A block that has all rows may end with a part of a group.
    read = min(rows, candidates.size)

    def start_of(block: Array) -> Array:
        # The last block steps back to fit.
        return jnp.minimum(block * rows, candidates.size - read)

    def masked(scores: Array, positions: Array, block: Array) -> Array:
        is_new = candidates.is_used(positions) & (positions >= block * rows)
        is_new &= positions < candidates.size
        return jnp.where(is_new, candidates.summed(scores), -jnp.inf)

    def add_block(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        first = start_of(block)
        weights = candidates.read_range(first, read)
        scores = jnp.matmul(weights, queries.T, precision=lax.Precision.HIGHEST)
        scores = jnp.pad(scores, ((0, rows - read), (0, 0)))
        scores = masked(scores, first + jnp.arange(rows, dtype=jnp.int32)[:, None], block)
        maxima = scores.reshape(groups, group, count).max(1).T
        highest, places = lax.top_k(jnp.concatenate([best[0], maxima], 1), k)
        earlier = jnp.take_along_axis(best[1], places, 1, mode="clip")
        return highest, jnp.where(places < k, earlier, block * groups + places - k)

    nothing = jnp.full((count, k), -jnp.inf, jnp.float32), jnp.full((count, k), NO_ID, jnp.int32)
    last = jnp.int32(ceil_div(candidates.size, rows))
    maxima, chosen = lax.fori_loop(jnp.int32(0), last, add_block, nothing)
    if group == 1:
        return maxima, start_of(chosen // groups) + chosen % groups

    def best_in(query: Array, chosen: Array) -> tuple[Array, Array]:
        # In rising order, the lower of two equal rows wins.
        chosen = jnp.sort(chosen)[:, None]
        block = chosen // groups
        positions = start_of(block) + chosen % groups * group
        positions += jnp.arange(group, dtype=jnp.int32)[None]
        weights = candidates.gather(positions.ravel())
        scores = jnp.matmul(weights, query, precision=lax.Precision.HIGHEST).reshape(k, group)
        scores = jnp.where(chosen == NO_ID, -jnp.inf, masked(scores, positions, block))
        highest, places = lax.top_k(scores.ravel(), k)
        return highest, positions.ravel()[places]

    return lax.map(lambda pair: best_in(*pair), (queries, chosen))
