"""The dense part of the ready recommenders, which turns a history of items into a query.

Items and queries are compared by their cosine. In training, a row of a batch holds the events of
several users one after the other, and `owners` tells them apart, so that nothing is padding.
"""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock._base import bags as ragged
from oarlock._base.bags import Bags
from oarlock._base.types import PyTree
from oarlock.data.cells import Floats, Integers, Mask

Family: TypeAlias = Literal["sequence", "towers"]

HEADS = 2
#: A block's hidden layer is this many times as wide as an item's vector.
_EXPANSION = 2
#: The factor of an event's own vector beside what attention adds. Below 1, the whole history counts
#: for more than its newest item from the start.
_RESIDUAL = 0.25
_BLOCK_VALUES = 2**15
#: Keeps a vector of zeros at zero when it is scaled to length 1.
_TINY = 1e-12


@dataclass(frozen=True)
class Network:
    """The settings that shape the weights, and the functions of those weights.

    "sequence" is SASRec (Kang and McAuley, 2018), with a learned bias for each distance in place of
    position vectors. "towers" takes the direction of the sum of a user's items, in any order. Both
    add the vector of the user's own columns, if there are any.
    """

    family: Family
    dim: int
    #: How many of the newest events a sequence model reads, and the length of a batch's rows.
    history: int
    #: The blocks of attention. Two towers have none.
    blocks: int

    def init(self, seed: int) -> PyTree:
        """Returns weights with which a query starts as a mean of the items, the newest first."""
        rng = np.random.default_rng(seed)
        dim, hidden = self.dim, _EXPANSION * self.dim

        def small(*shape: int) -> Floats:
            return rng.normal(0, 0.02, shape)

        def block() -> PyTree:
            return {
                "query": small(dim, dim),
                "key": small(dim, dim),
                "value": np.eye(dim),
                "output": np.eye(dim),
                "distance": np.tile(-0.5 * np.log1p(np.arange(self.history)), (HEADS, 1)),
                "expand": small(dim, hidden),
                "contract": small(hidden, dim),
            }

        weights = {"blocks": [block() for _ in range(self.blocks)], "offset": np.zeros(dim)}
        return jax.tree.map(np.float32, weights)

    def at_every_event(
        self, params: PyTree, items: Array, users: Array, owners: Array, dropout: float, key: Array
    ) -> Array:
        """Returns [rows, history, dim] queries for training.

        A sequence's query has seen its own event and the earlier ones. That of two towers has seen
        some of the user's other events, and never its own.

        Args:
            params: From `init`.
            items: [rows, history, dim] vectors of length 1.
            users: The vectors of each event's user, which broadcast against the items.
            owners: [rows, history], equal for the events of one user.
            dropout: The share of a sequence's activations, or of the towers' items, to leave out.
            key: For the dropout.
        """
        is_visible = owners[:, :, None] == owners[:, None, :]
        if self.family == "towers":
            is_visible &= ~jnp.eye(self.history, dtype=bool)[None]
            is_visible &= _kept(key, is_visible.shape, dropout)
            return self.from_sum(params, is_visible.astype(items.dtype) @ items, users)
        is_visible &= jnp.tri(self.history, dtype=bool)[None]
        return self._attend(params, items + users, is_visible, dropout, key)

    def after_history(self, params: PyTree, items: Array, users: Array, mask: Array) -> Array:
        """Returns a [rows, dim] query for each history.

        Args:
            params: From `init`.
            items: [rows, length, dim] vectors of length 1, with any padding before the oldest.
            users: [rows, dim].
            mask: [rows, length], false for the padding.
        """
        if self.family == "towers":
            return self.from_sum(params, (items * mask[..., None]).sum(1), users)
        is_visible = mask[:, None, :] & jnp.tri(mask.shape[1], dtype=bool)[None]
        return self._attend(params, items + users[:, None], is_visible, 0, None)[:, 0]

    def from_sum(self, params: PyTree, total: Array, users: Array) -> Array:
        """Returns the towers' queries, given the sum of each history's vectors."""
        return unit(unit(total) + users + jnp.broadcast_to(params["offset"], total.shape))

    def _attend(
        self, params: PyTree, x: Array, is_visible: Array, dropout: float, key: Array | None
    ) -> Array:
        """Runs the blocks. Without a key, it gives only the last position's query."""
        rows, length, dim = x.shape
        keys = iter(() if key is None else jax.random.split(key, 1 + 2 * self.blocks))

        def drop(x: Array) -> Array:
            return x if key is None else _kept(next(keys), x.shape, dropout) * x / (1 - dropout)

        def by_head(x: Array) -> Array:
            return x.reshape(rows, x.shape[1], HEADS, dim // HEADS).swapaxes(1, 2)

        scale = math.sqrt(dim)
        distances = np.maximum(np.arange(length)[:, None] - np.arange(length), 0)
        x = drop(x * scale)
        for number, block in enumerate(params["blocks"], 1):
            wanted = slice(-1 if key is None and number == self.blocks else None, None)
            normed = unit(x) * scale
            queries = by_head(normed[:, wanted] @ block["query"]) / math.sqrt(dim // HEADS)
            logits = queries @ by_head(normed @ block["key"]).swapaxes(2, 3)
            logits += block["distance"][None, :, distances[wanted]]
            attention = jax.nn.softmax(jnp.where(is_visible[:, None, wanted], logits, -1e9))
            mixed = (attention @ by_head(normed @ block["value"])).swapaxes(1, 2)
            x = x[:, wanted]
            x = _RESIDUAL * x + drop(mixed.reshape(x.shape) @ block["output"])
            x += drop(jax.nn.relu(unit(x) * scale @ block["expand"]) @ block["contract"])
        return unit(x + params["offset"][None, None])


def unit(vectors: Array) -> Array:
    """Scales each vector to length 1."""
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + _TINY)


def _kept(key: Array, shape: tuple[int, ...], dropout: float) -> Array:
    """A random mask. Each drawn word serves four elements, since drawing is slow on a CPU."""
    size = math.prod(shape)
    words = jax.random.bits(key, (-(-size // 4),), jnp.uint32)
    draws = jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()[:size]
    return draws.reshape(shape) >= int(dropout * 256)


def newest(histories: Bags, length: int) -> tuple[Integers, Mask]:
    """Returns each history's newest items as `after_history` takes them, and their mask."""
    back = np.arange(length, 0, -1)
    mask = back <= histories.lengths[:, None]
    items = np.zeros(mask.shape, histories.values.dtype)
    items[mask] = histories.values[(np.cumsum(histories.lengths)[:, None] - back)[mask]]
    return items, mask


def summed(vectors: Floats, bags: Bags) -> Floats:
    """Adds up the vectors of each bag on the host, a block of values at a time."""
    sums = np.zeros((len(bags.lengths), vectors.shape[1]), np.float32)
    all_owners = ragged.owners(bags.lengths)
    for start in range(0, len(all_owners), _BLOCK_VALUES):
        block = slice(start, start + _BLOCK_VALUES)
        rows, firsts = np.unique(all_owners[block], return_index=True)
        sums[rows] += np.add.reduceat(vectors[bags.values[block]], firsts)
    return sums
