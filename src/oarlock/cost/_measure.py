"""`oarlock.cost.measure`: the cost of a function as it runs on this machine."""

import dataclasses
import os
import statistics
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from oarlock._base.checks import check_integer
from oarlock._base.types import PyTree
from oarlock.cost._results import Cost
from oarlock.cost.devices import Hardware, resolve
from oarlock.cost.estimator import ArrayArgument, Runner, Traced, analyse, record_body_counts
from oarlock.cost.traffic import DEFAULT_SKEW


def measure(
    fn: Callable[..., object],
    *args: PyTree,
    hardware: Hardware | str | os.PathLike[str] = "local",
    donate_argnums: int | Sequence[int] = (),
    skew: float = DEFAULT_SKEW,
    repeats: int = 10,
) -> Cost:
    """Compiles and runs `jax.jit(fn)(*args)` here, and returns the same record as `estimate`.

    Args:
        fn: Any function that JAX can compile. It may already be jitted.
        *args: Pytrees of arrays. A `jax.ShapeDtypeStruct` stands for zeros.
        hardware: What to estimate the times of single operations for, as in `estimate`.
        donate_argnums: As for `jax.jit`. These arguments are copied first, so the caller keeps
            them. Each run then gets the results of the last in their place, as in a training loop.
        skew: The exponent of Zipf's law for the ids of an `Embedding`; 0 is uniform.
        repeats: How many runs to time, after one to warm up.

    Returns:
        A `Cost` whose `time_s` is the median of the runs, and whose `peak_memory_bytes` is the
        compiler's. Its `ops` are only those that ran, as often as they did, with estimated times.

    Raises:
        TypeError: If `fn` is not callable, or an option has the wrong type.
        ValueError: If the hardware is unknown, an option is out of range, or a shape is symbolic.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> def halve_until_small(x):
        ...     return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
        >>> cost = ol.cost.measure(halve_until_small, jnp.float32(32), hardware="h100")
        >>> [op.count for op in cost.ops if op.primitive == "div"]
        [5]
    """
    check_integer("repeats", repeats, 1)
    traced = Traced(fn, args, donate_argnums)
    resolved = resolve(hardware)
    arrays = list(map(_on_device, traced.names, traced.arrays))
    recorded = record_body_counts(traced, arrays)
    cost = analyse(traced, resolved, skew=skew, recorded=recorded, checks_donations=True).cost
    runner = Runner(traced, arrays)
    return dataclasses.replace(
        cost,
        time_s=statistics.median(runner.seconds(repeats)),
        peak_memory_bytes=runner.peak_bytes(),
        measured=True,
    )


def _on_device(name: str, array: ArrayArgument) -> jax.Array:
    if not isinstance(array, jax.ShapeDtypeStruct):
        return jnp.asarray(array)
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise ValueError(f"To run, {name} needs numbers for its shape, not {array.shape}.")
    return jnp.zeros(array.shape, array.dtype, device=array.sharding)
