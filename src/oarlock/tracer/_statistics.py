"""Statistics that are taken of a tensor's equal parts on the devices, and then merged exactly.

A tensor in a loop or a shard_map is seen one part at a time. So a statistic is computed in three
stages, as a database computes an aggregate: `measure` reduces one part to partial *aggregates*,
`merge` combines those of two parts, and `finalize` turns them into the statistic on the host.
"""

import functools
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from oarlock._base.types import HostArray, PyTree

#: Arrays of one shape by name, which are JAX's on the devices and NumPy's on the host. "parts"
#: counts the shards and iterations that were merged. Where it is 0, the others mean nothing.
Aggregates: TypeAlias = dict[str, Any]

#: "sparsity" is the share of the elements whose magnitude is below this.
_NEAR_ZERO = 1e-6
#: The aggregates that each statistic needs.
_AGGREGATES_FOR = {
    "nan-inf": ("total",),
    "norm": ("squares",),
    # On a CPU, jax 0.10's max passes over a NaN in a large array. The sum of squares shows it.
    "min": ("min", "squares"),
    "max": ("max", "squares"),
    "max-abs": ("peak", "squares"),
    "mean": ("mean",),
    "variance": ("mean", "variance"),
    "size": (),
    "sparsity": ("sparsity",),
}


def as_real(array: ArrayLike) -> Array:
    """Converts to float32, unless it is float64. A complex number counts by its magnitude."""
    x = jnp.abs(array) if jnp.iscomplexobj(array) else jnp.asarray(array)
    return x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


def has_non_finite(tree: PyTree) -> Array:
    """Returns whether any array of a pytree holds a NaN or an infinity."""
    totals = (measure(leaf, ["nan-inf"])["total"] for leaf in jax.tree.leaves(tree))
    return ~jnp.isfinite(sum(totals))


def measure(
    array: ArrayLike, statistics: Collection[str], axes: Sequence[int] | None = None
) -> Aggregates:
    """Returns the aggregates that the statistics need, reduced over `axes` or over everything."""
    x = as_real(array)
    formulas = {
        # x - x is 0 for a finite number and NaN for any other. Its sum is faster than a test of
        # each element, and cannot overflow. Scaling x down would not do, since XLA folds the scale
        # into the very constant that made x infinite.
        "total": lambda: jnp.sum(x - x, axes),
        "squares": lambda: jnp.sum(x * x, axes),
        "min": lambda: jnp.min(x, axes),
        "max": lambda: jnp.max(x, axes),
        "peak": lambda: jnp.max(jnp.abs(x), axes),
        "mean": lambda: jnp.mean(x, axes),
        "variance": lambda: jnp.var(x, axes),
        "sparsity": lambda: jnp.mean(jnp.abs(x) < _NEAR_ZERO, axes, x.dtype),
    }
    needed = sorted({name for statistic in statistics for name in _AGGREGATES_FOR[statistic]})
    # The unused sum gives "parts" the shape and the sharding of the other aggregates.
    parts = np.int32(1) if axes is None else jnp.ones_like(jnp.sum(x, axes), jnp.int32)
    return {name: formulas[name]() for name in needed} | {"parts": parts}


def merge(a: Aggregates, b: Aggregates, xp: ModuleType = jnp) -> Aggregates:
    """Returns the aggregates of two groups of parts together. `xp` is `jax.numpy` or `numpy`."""
    parts = a["parts"] + b["parts"]

    def combine(name: str) -> ArrayLike:
        x = a[name]
        y = b[name]
        if name in ("total", "squares"):
            return x + y
        if name == "min":
            return xp.minimum(x, y)
        if name in ("max", "peak"):
            return xp.maximum(x, y)
        # The rest are averages, which are weighted by the number of parts. A variance also gains
        # the variance between the two means.
        share = b["parts"].astype(x.dtype) / xp.maximum(parts, 1).astype(x.dtype)
        between = share * (1 - share) * (a["mean"] - b["mean"]) ** 2 if name == "variance" else 0
        return xp.where(x == y, x, x * (1 - share) + y * share) + between

    merged = {}
    for name in a:
        if name != "parts":
            a_is_empty = a["parts"] == 0
            b_is_empty = b["parts"] == 0
            merged[name] = xp.where(
                a_is_empty, b[name], xp.where(b_is_empty, a[name], combine(name))
            )
    return merged | {"parts": parts}


def merge_first_axis(aggregates: Aggregates) -> Aggregates:
    """Merges aggregates along their first axis, on the host."""
    count = len(aggregates["parts"])
    rows = ({name: array[i] for name, array in aggregates.items()} for i in range(count))
    with np.errstate(all="ignore"):
        return functools.reduce(functools.partial(merge, xp=np), rows)


def finalize(
    aggregates: Aggregates, statistics: Sequence[str], part_size: int | HostArray
) -> dict[str, HostArray]:
    """Returns the statistics by name, on the host, each in the shape of the aggregates.

    Where no part ever ran, "size" and "nan-inf" are 0 and the others are NaN.

    Args:
        aggregates: What `measure` gave for these statistics, merged or not.
        statistics: The names of the statistics.
        part_size: The number of elements in one part.
    """
    return {name: _finalize_one(aggregates, name, part_size) for name in statistics}


def _finalize_one(aggregates: Aggregates, statistic: str, part_size: int | HostArray) -> HostArray:
    if statistic == "size":
        return aggregates["parts"].astype(np.int64) * part_size
    if statistic == "nan-inf":
        return (~np.isfinite(aggregates["total"])).astype(np.int64)
    if statistic == "norm":
        value = np.sqrt(aggregates["squares"])
    else:
        value = aggregates["peak" if statistic == "max-abs" else statistic]
    is_undefined = aggregates["parts"] == 0
    if statistic in ("min", "max", "max-abs"):
        is_undefined = is_undefined | np.isnan(aggregates["squares"])
    return np.where(is_undefined, np.nan, value)
