"""Pure functions of a batch that have a native form for a CPU, each as a primitive of its own.

A table kernel (see `dispatch`) always runs on one device's data and is never differentiated. A
fused function is called from a user's model, so it must also work on a batch that XLA splits
between devices, under `vmap`, and under `jvp`.
"""

import functools
from collections.abc import Sequence

import jax
from jax.interpreters import ad, mlir

from oarlock._compat.dispatch import ArrayFunction, Batched, define_primitive, native_platform


class Fused:
    """A function that runs `native` on one CPU device, and `portable` elsewhere and under `jvp`.

    Args:
        name: What jaxprs, traces and estimates call it.
        native: The form that calls C++.
        portable: The form in plain XLA operations, which the cost model prices where it runs. Both
            take and return arrays with a first axis of examples, which must not affect each other.
    """

    def __init__(self, name: str, native: ArrayFunction, portable: ArrayFunction) -> None:
        self._name = name
        self._native = native
        self._portable = portable
        self._mapped = functools.cache(self._map)
        compiled = jax.jit(self.__call__)
        self._primitive = define_primitive(
            name,
            compiled=lambda *args, **_: compiled(*args),
            choose=self._choose,
            batch=self._batch,
            differentiate=self._differentiate,
        )

    def __call__(self, *args: jax.Array) -> Sequence[jax.Array]:
        return self._primitive.bind(*args, portable=jax.make_jaxpr(self._portable)(*args))

    def _choose(self, ctx: mlir.LoweringRuleContext) -> ArrayFunction | None:
        # XLA cannot split a C++ call between devices: it would gather the whole batch on each.
        if native_platform(ctx) == "cpu" and _is_for_one_device(ctx):
            return self._native
        return None

    def _batch(self, args: Sequence[jax.Array], axes: Sequence[int | None], **_: object) -> Batched:
        results = self._mapped(tuple(axes))(*args)
        return results, [0] * len(results)

    def _map(self, axes: tuple[int | None, ...]) -> "Fused":
        """Returns this function mapped over `axes` of its arguments.

        Only the native form merges the mapped axis with that of the examples. In the portable one
        either may be sharded, and merging them would move data between devices.
        """

        def native(*args: jax.Array) -> list[jax.Array]:
            mapped_first = jax.vmap(lambda *arrays: arrays, axes)(*args)
            leading = mapped_first[0].shape[:2]
            results = self._native(*(jax.lax.collapse(array, 0, 2) for array in mapped_first))
            return [result.reshape(*leading, *result.shape[1:]) for result in results]

        return Fused(self._name, native, jax.vmap(self._portable, axes))

    def _differentiate(
        self, primals: Sequence[jax.Array], tangents: Sequence[object], **_: object
    ) -> object:
        return jax.jvp(self._portable, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _is_for_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the program has one device, or this part of it is manual along every mesh axis."""
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes") and hasattr(axes, "mesh"):
        return set(axes.manual_axes) >= set(axes.mesh.axis_names)
    return axes.num_devices == 1
