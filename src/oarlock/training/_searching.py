"""`batch["top_k"]`, by which a function that evaluates or predicts searches the run's tables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from oarlock._base.types import PyTree
from oarlock.embedding import Embedding

TOP_K = "top_k"


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Search:
    """A function that is a pytree without leaves, so that it can lie in a batch."""

    function: Callable[[str, Array, int], tuple[Array, PyTree]]

    def __call__(self, table: str, queries: Array, k: int) -> tuple[Array, PyTree]:
        return self.function(table, queries, k)


def _refuse(table: str, queries: Array, k: int) -> NoReturn:
    raise ValueError(
        f'batch["{TOP_K}"] is not for training, as no gradient could reach the table. Search in '
        "the Trainer's `evaluation` function, and train with oarlock.sampled_softmax."
    )


IN_TRAINING = Search(_refuse)


def in_tables(embedding: Embedding | None, tables: PyTree) -> Search:
    """Searches an embedding's state."""

    def top_k(table: str, queries: Array, k: int) -> tuple[Array, PyTree]:
        assert embedding is not None
        return embedding.top_k(tables, table, queries, k)

    return Search(top_k)


def stand_in(like: Search, searched: set[str] | None = None) -> Search:
    """Gives results of the right types, in which each row depends on its own query alone.

    It is for looking at a function's program, and adds the tables that it asks for to `searched`.
    """

    def top_k(table: str, queries: Array, k: int) -> tuple[Array, PyTree]:
        if searched is not None:
            searched.add(table)
        one = jax.ShapeDtypeStruct(queries.shape[-1:], queries.dtype)

        def for_each_query(result: jax.ShapeDtypeStruct) -> Array:
            total = queries.sum(-1).astype(result.dtype)
            total = jnp.expand_dims(total, range(total.ndim, total.ndim + result.ndim))
            return jnp.broadcast_to(total, (*queries.shape[:-1], *result.shape))

        return jax.tree.map(for_each_query, jax.eval_shape(lambda x: like(table, x, k), one))

    return Search(top_k)
