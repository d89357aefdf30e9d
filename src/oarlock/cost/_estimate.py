"""`oarlock.cost.estimate`: the cost of any JAX function, from the shapes of its arguments."""

import os
from collections.abc import Callable, Mapping, Sequence

from oarlock._base.types import PyTree
from oarlock.cost._results import Cost
from oarlock.cost.devices import Hardware, resolve
from oarlock.cost.estimator import Traced, analyse
from oarlock.cost.traffic import DEFAULT_SKEW


def estimate(
    fn: Callable[..., object],
    *args: PyTree,
    hardware: Hardware | str | os.PathLike[str] = "local",
    donate_argnums: int | Sequence[int] = (),
    sizes: Mapping[str, int] | None = None,
    while_trips: int | None = None,
    skew: float = DEFAULT_SKEW,
) -> Cost:
    """Estimates what `jax.jit(fn)(*args)` would cost each device.

    The function is only traced. It is not compiled, and none of its arrays is allocated.

    Args:
        fn: Any function that JAX can trace. It may already be jitted.
        *args: Pytrees of arrays or of `jax.ShapeDtypeStruct`, whose shardings count. Other leaves
            are passed to `fn` as they are.
        hardware: A `Hardware`, or a name or a TOML file as for `oarlock.cost.hardware`.
        donate_argnums: As for `jax.jit`. A jitted `fn` also keeps its own, but as under `jax.jit`,
            a function that `fn` calls does not.
        sizes: By name, values for the sizes of `jax.export.symbolic_shape`. The default is 1.
        while_trips: The trips of each while loop whose count the program does not show. The
            default is 1.
        skew: The exponent of Zipf's law for the ids of an `Embedding`; 0 is uniform.

    Returns:
        The FLOPs, bytes, seconds and peak memory of one call, in all and by operation. Its
        `unknowns` say where a default had to stand in for a size or a trip count, and its
        `missed_donations` name large state that is copied because it is not donated.

    Raises:
        TypeError: If `fn` is not callable, or an option has the wrong type.
        ValueError: If the hardware is unknown, an option is out of range, a shape has a negative
            size, or `sizes` has a name that no shape has.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> x = jax.ShapeDtypeStruct((8192, 1024), "bfloat16")
        >>> w = jax.ShapeDtypeStruct((1024, 4096), "bfloat16")
        >>> cost = ol.cost.estimate(jnp.matmul, x, w, hardware="h100")
        >>> cost.flops == 2 * 8192 * 1024 * 4096
        True
        >>> print(f"{cost.time_s * 1e6:.0f} µs, {cost.peak_memory_bytes / 1e6:.0f} MB")
        77 µs, 92 MB

        A step that updates a table without donating it pays for a copy:

        >>> def step(table, ids):
        ...     return table.at[ids].add(1.0)
        >>> table = jax.ShapeDtypeStruct((100_000_000, 64), "float32")
        >>> ids = jax.ShapeDtypeStruct((4096,), "int32")
        >>> print(ol.cost.estimate(step, table, ids, hardware="h100").missed_donations[0])
        Every call makes a new copy of 25.6 GB of argument 0. Unless the old values are used again,
        give jax.jit donate_argnums=0, which saves 15.3 ms and 25.6 GB at the peak.
    """
    traced = Traced(fn, args, donate_argnums)
    return analyse(traced, resolve(hardware), sizes, while_trips, skew, checks_donations=True).cost
