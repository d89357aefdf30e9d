"""A differentiable lookup, for small tables that are kept as ordinary parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from oarlock._base.bags import Bags
from oarlock._base.checks import check_choice
from oarlock._base.id_checks import checked_bags, integers, invalid_ids
from oarlock._base.types import HostArray
from oarlock._compat import is_traced
from oarlock.embedding._specs import COMBINERS, ON_INVALID, Combiner, OnInvalid


def lookup(
    table: Array,
    ids: npt.ArrayLike | Bags,
    *,
    combiner: Combiner = "mean",
    on_invalid: OnInvalid = "error",
) -> Array:
    """Looks ids up in an ordinary array, in a way that JAX can differentiate.

    The gradient is as large as the table. `Embedding` is for tables where that matters.

    Args:
        table: A floating-point [rows, dim] array.
        ids: An integer array of any shape, or `Bags`. Traced bags may have padding after their
            last value.
        combiner: What a bag's weighted sum of rows is divided by: nothing ("sum"), the sum of its
            weights ("mean"), or the root of the sum of their squares ("sqrtn").
        on_invalid: An id outside the table is an "error", or with "zero" a zero vector. A traced
            id cannot raise, so under "error" it gives a vector of NaN.

    Returns:
        [*ids.shape, dim] vectors or, for bags, [*lengths.shape, dim], in the table's dtype. An
        empty bag gives zeros.

    Raises:
        TypeError: If the ids are not integers.
        ValueError: If the table or the bags are malformed, or an id is invalid under "error".

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> table = jnp.array([[1.0], [2.0], [4.0]])
        >>> bags = ol.Bags(values=[1, 2], lengths=[2, 0])
        >>> ol.lookup(table, bags).tolist()
        [[3.0], [0.0]]
        >>> jax.grad(lambda table: ol.lookup(table, bags).sum())(table).tolist()
        [[0.0], [0.5], [0.5]]
    """
    check_choice("combiner", combiner, COMBINERS)
    check_choice("on_invalid", on_invalid, ON_INVALID)
    table = jnp.asarray(table)
    if table.ndim != 2 or not jnp.issubdtype(table.dtype, jnp.floating):
        raise ValueError(f"lookup needs a floating [rows, dim] table, got {jax.typeof(table)}.")

    def look_up(table: Array, ids: npt.ArrayLike | Bags = ids) -> Array:
        if isinstance(ids, Bags):
            return _pool(table, ids, combiner, on_invalid)
        return _gather(table, ids, on_invalid)

    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return look_up(table)
    # Under an explicit mesh, JAX cannot tell how to shard a gather's result. It follows the ids.
    one_per_vector = ids.lengths if isinstance(ids, Bags) else ids
    is_on_devices = isinstance(one_per_vector, jax.Array)
    spec = jax.typeof(one_per_vector).sharding.spec if is_on_devices else jax.P()
    automatic = jax.sharding.auto_axes(look_up, out_sharding=spec)
    # Ids that are not traced are not passed through it, so that they can be checked on the host.
    return automatic(table, ids) if _has_tracer(ids) else automatic(table)


def _has_tracer(ids: npt.ArrayLike | Bags) -> bool:
    return any(is_traced(leaf) for leaf in jax.tree.leaves(ids))


def _pool(table: Array, bags: Bags, combiner: Combiner, on_invalid: OnInvalid) -> Array:
    if not _has_tracer(bags):
        bags = checked_bags("lookup", bags)
    lengths = jnp.asarray(bags.lengths, jnp.int32)
    vectors = _gather(table, bags.values, on_invalid)
    dtype = jnp.float64 if table.dtype == jnp.float64 else jnp.float32
    weights = jnp.asarray(np.ones(len(vectors)) if bags.weights is None else bags.weights, dtype)
    if weights.shape != vectors.shape[:-1]:
        raise ValueError(
            f"lookup: weights have shape {weights.shape}, but values have {vectors.shape[:-1]}."
        )
    # Padding after the last bag gets a number past the end, which the sum drops.
    bag_of_value = jnp.searchsorted(jnp.cumsum(lengths), jnp.arange(len(vectors)), side="right")

    def sum_by_bag(values: Array) -> Array:
        return jax.ops.segment_sum(values, bag_of_value, lengths.size, indices_are_sorted=True)

    pooled = sum_by_bag(vectors.astype(dtype) * weights[:, None])
    if combiner != "sum":
        total = sum_by_bag(weights if combiner == "mean" else weights * weights)[:, None]
        # Dividing by a stand-in keeps the gradient of an empty bag finite.
        nonzero = jnp.where(total == 0, 1, total)
        divisor = nonzero if combiner == "mean" else nonzero**0.5
        pooled = jnp.where(total == 0, 0, pooled / divisor)
    return pooled.astype(table.dtype).reshape(*lengths.shape, table.shape[1])


def _gather(table: Array, given: npt.ArrayLike, on_invalid: OnInvalid) -> Array:
    ids: Array | HostArray
    if is_traced(given):
        ids = jnp.asarray(given)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"lookup: ids must be integers, got {ids.dtype}.")
    else:
        ids = _checked_on_host(given, len(table), on_invalid)
    # The ids are compared in their own type, so that no bits are lost.
    is_valid = (ids >= 0) & (ids <= min(len(table) - 1, jnp.iinfo(ids.dtype).max))
    vectors = table.at[jnp.where(is_valid, ids, 0).astype(jnp.int32)].get(mode="clip")
    return jnp.where(is_valid[..., None], vectors, jnp.nan if on_invalid == "error" else 0)


def _checked_on_host(given: npt.ArrayLike, rows: int, on_invalid: OnInvalid) -> HostArray:
    """Returns the ids as int32, with -1 for those that are invalid and tolerated."""
    ids = integers("lookup: ids", given)
    is_invalid = invalid_ids("lookup", ids, "the table", rows, on_invalid)
    if is_invalid is None:
        return ids.astype(np.int32)
    # An invalid id may not fit in int32, and -1 does not fit in an unsigned type.
    narrow = np.where(is_invalid, 0, ids).astype(np.int32)
    return np.where(is_invalid, -1, narrow)
