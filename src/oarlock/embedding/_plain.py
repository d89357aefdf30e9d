"""A differentiable lookup, for small tables that are kept as ordinary parameters."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock._base.checks import check_choice
from oarlock._base.id_checks import Bags, checked_bags, integers, invalid_ids
from oarlock._compat import is_traced
from oarlock.embedding._specs import COMBINERS, ON_INVALID


def lookup(
    table: Array,
    ids: Any,
    *,
    combiner: Literal["sum", "mean", "sqrtn"] = "mean",
    on_invalid: Literal["error", "zero"] = "error",
) -> Array:
    """The rows of a [rows, dim] array for an array of ids, or one combined row for each of `Bags`.

    Its gradient is as large as the table; `Embedding` is for tables where that matters.
    Traced ids cannot raise, so under "error" an invalid one gives NaN. Traced bags may have
    padding after their last value.
    """
    check_choice("combiner", combiner, COMBINERS)
    check_choice("on_invalid", on_invalid, ON_INVALID)
    table = jnp.asarray(table)
    if table.ndim != 2 or not jnp.issubdtype(table.dtype, jnp.floating):
        raise ValueError(f"lookup needs a floating [rows, dim] table, got {jax.typeof(table)}.")
    combine = functools.partial(_lookup, ids=ids, combiner=combiner, on_invalid=on_invalid)
    by_bag = ids.lengths if isinstance(ids, Bags) else ids
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return combine(table)
    # JAX cannot tell how a gather's result is to be sharded. It follows the ids.
    spec = jax.typeof(by_bag).sharding.spec if isinstance(by_bag, jax.Array) else jax.P()
    if any(map(is_traced, jax.tree.leaves(ids))):
        return jax.sharding.auto_axes(lambda t, i: combine(t, ids=i), out_sharding=spec)(table, ids)
    return jax.sharding.auto_axes(combine, out_sharding=spec)(table)


def _lookup(table: Array, ids: Any, combiner: str, on_invalid: str) -> Array:
    if not isinstance(ids, Bags):
        return _gather(table, ids, on_invalid)
    bags = ids if any(map(is_traced, jax.tree.leaves(ids))) else checked_bags("lookup", ids)
    lengths = jnp.asarray(bags.lengths, jnp.int32)
    vectors = _gather(table, bags.values, on_invalid)
    dtype = jnp.float64 if table.dtype == jnp.float64 else jnp.float32
    weights = jnp.asarray(np.ones(len(vectors)) if bags.weights is None else bags.weights, dtype)
    if weights.shape != vectors.shape[:-1]:
        raise ValueError(
            f"lookup: weights have shape {weights.shape}, but values have {vectors.shape[:-1]}."
        )
    owners = jnp.searchsorted(jnp.cumsum(lengths), jnp.arange(len(vectors)), side="right")

    def total(values: Array) -> Array:
        return jax.ops.segment_sum(values, owners, lengths.size, indices_are_sorted=True)

    pooled = total(vectors.astype(dtype) * weights[:, None])
    if combiner != "sum":
        divisor = total(weights if combiner == "mean" else weights * weights)[:, None]
        # Dividing by a stand-in keeps the gradient of an empty bag finite.
        safe = jnp.where(divisor == 0, 1, divisor)
        pooled = jnp.where(divisor == 0, 0, pooled / (safe if combiner == "mean" else safe**0.5))
    return pooled.astype(table.dtype).reshape(*lengths.shape, table.shape[1])


def _gather(table: Array, ids: Any, on_invalid: str) -> Array:
    if is_traced(ids):
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"lookup: ids must be integers, got {ids.dtype}.")
    else:
        ids = integers("lookup: ids", ids)
        invalid = invalid_ids("lookup", ids, "the table", len(table), on_invalid)
        ids = (ids if invalid is None else np.where(invalid, 0, ids)).astype(np.int32)
        ids = ids if invalid is None else np.where(invalid, -1, ids)
    # Compared in the ids' own type, so that no bits are lost.
    valid = (ids >= 0) & (ids <= min(len(table) - 1, jnp.iinfo(ids.dtype).max))
    vectors = table.at[jnp.where(valid, ids, 0).astype(jnp.int32)].get(mode="clip")
    return jnp.where(valid[..., None], vectors, jnp.nan if on_invalid == "error" else 0)
