"""Statistics that can be taken of a tensor's equal parts, and then merged exactly."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

#: By name. "parts" is the number of shards and iterations so far; with 0 the rest mean nothing.
Sums = dict[str, Any]

_NEAR_ZERO = 1e-6
_NEEDS = {
    "nan-inf": ("total",),
    "norm": ("squares",),
    # On a CPU, jax 0.10's max passes over a NaN in a large array. The squares show it.
    "min": ("min", "squares"),
    "max": ("max", "squares"),
    "max-abs": ("peak", "squares"),
    "mean": ("mean",),
    "variance": ("mean", "variance"),
    "size": (),
    "sparsity": ("sparsity",),
}


def measure(x: Array, statistics: Collection[str], axes: Sequence[int] | None = None) -> Sums:
    x = real(x)
    formulas = {
        # A sum is faster than a test of each element, and this one cannot overflow. Scaling x down
        # would not do, as XLA folds the scale into the very constant that made x infinite.
        "total": lambda: jnp.sum(x - x, axes),
        "squares": lambda: jnp.sum(x * x, axes),
        "min": lambda: jnp.min(x, axes),
        "max": lambda: jnp.max(x, axes),
        "peak": lambda: jnp.max(jnp.abs(x), axes),
        "mean": lambda: jnp.mean(x, axes),
        "variance": lambda: jnp.var(x, axes),
        "sparsity": lambda: jnp.mean(jnp.abs(x) < _NEAR_ZERO, axes, x.dtype),
    }
    needed = sorted({name for statistic in statistics for name in _NEEDS[statistic]})
    # In the sums' own shape and sharding.
    parts = np.int32(1) if axes is None else jnp.ones_like(jnp.sum(x, axes), jnp.int32)
    return {name: formulas[name]() for name in needed} | {"parts": parts}


def has_non_finite(tree: Any) -> Array:
    totals = (measure(x, ["nan-inf"])["total"] for x in jax.tree.leaves(tree))
    return ~jnp.isfinite(sum(totals))


def real(x: Any) -> Array:
    """As float32, unless it is float64. A complex number counts by its magnitude."""
    x = jnp.abs(x) if jnp.iscomplexobj(x) else jnp.asarray(x)
    return x.astype(x.dtype if x.dtype == jnp.float64 else jnp.float32)


def merge(a: Sums, b: Sums, xp: Any = jnp) -> Sums:
    parts = a["parts"] + b["parts"]

    def merged(name: str) -> Any:
        x, y = a[name], b[name]
        if name in ("total", "squares"):
            return x + y
        if name in ("min", "max", "peak"):
            return xp.minimum(x, y) if name == "min" else xp.maximum(x, y)
        share = b["parts"].astype(x.dtype) / xp.maximum(parts, 1).astype(x.dtype)
        between = share * (1 - share) * (a["mean"] - b["mean"]) ** 2 if name == "variance" else 0
        return xp.where(x == y, x, x * (1 - share) + y * share) + between

    def of_those_run(name: str) -> Any:
        return xp.where(a["parts"] == 0, b[name], xp.where(b["parts"] == 0, a[name], merged(name)))

    return {name: of_those_run(name) for name in a if name != "parts"} | {"parts": parts}


def merge_first_axis(sums: Sums) -> Sums:
    parts = ({name: x[i] for name, x in sums.items()} for i in range(len(sums["parts"])))
    with np.errstate(all="ignore"):
        return functools.reduce(functools.partial(merge, xp=np), parts)


def finish(sums: Sums, statistics: Sequence[str], part_size: Any) -> dict[str, Any]:
    """On the host. A part that never ran has the size 0, and NaN for the rest."""

    def value(name: str) -> Any:
        if name == "size":
            return sums["parts"].astype(np.int64) * part_size
        if name == "nan-inf":
            return (~np.isfinite(sums["total"])).astype(np.int64)
        found = np.sqrt(sums["squares"]) if name == "norm" else sums[_NEEDS[name][0]]
        found = sums["variance"] if name == "variance" else found
        has_nan = name in ("min", "max", "max-abs") and np.isnan(sums["squares"])
        return np.where((sums["parts"] == 0) | has_nan, np.nan, found)

    return {name: value(name) for name in statistics}
