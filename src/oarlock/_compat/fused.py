"""Pure functions that have a C++ form for a CPU, as primitives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from oarlock._compat.dispatch import runs_on_this_cpu

Function = Callable[..., Sequence[jax.Array]]


class Fused:
    """Runs `native` on one CPU device, and `portable` elsewhere and under `jvp`.

    All arrays have a first axis of examples, which must not affect each other. The equation's
    parameter "portable" is a jaxpr of that form, which the cost model reads where it runs.
    """

    def __init__(self, name: str, native: Function, portable: Function) -> None:
        self._native, self._portable = native, portable
        self._primitive = primitive = core.Primitive(name)
        primitive.multiple_results = True
        primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
        primitive.def_abstract_eval(lambda *_, portable: portable.out_avals)
        primitive.def_impl(self._run)
        self._compiled, self._mapped = jax.jit(self.__call__), functools.cache(self._map)
        mlir.register_lowering(primitive, self._lower)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._differentiate

    def __call__(self, *args: jax.Array) -> Sequence[jax.Array]:
        return self._primitive.bind(*args, portable=jax.make_jaxpr(self._portable)(*args))

    def _run(self, *args: Any, portable: Any) -> Any:
        with jax.disable_jit(False):
            return self._compiled(*args)

    def _lower(self, ctx: Any, *args: Any, portable: Any) -> Any:
        # XLA cannot split a C++ call between devices: it would gather the batch on each.
        axes = ctx.module_context.axis_context
        if hasattr(axes, "manual_axes") and hasattr(axes, "mesh"):
            is_whole = set(axes.manual_axes) >= set(axes.mesh.axis_names)
        else:
            is_whole = axes.num_devices == 1
        native = is_whole and runs_on_this_cpu(ctx)
        function = self._native if native else core.jaxpr_as_fun(portable)
        return mlir.lower_fun(function, multiple_results=True)(ctx, *args)

    def _batch(self, args: Sequence[Any], axes: Sequence[Any], portable: Any) -> Any:
        results = self._mapped(tuple(axes))(*args)
        return results, [0] * len(results)

    def _map(self, axes: tuple[int | None, ...]) -> "Fused":
        """Only `native` merges the mapped axis with the examples', as either may be sharded."""

        def native(*args: jax.Array) -> list[jax.Array]:
            moved = jax.vmap(lambda *x: x, axes)(*args)
            results = self._native(*(jax.lax.collapse(x, 0, 2) for x in moved))
            return [x.reshape(*moved[0].shape[:2], *x.shape[1:]) for x in results]

        return Fused(self._primitive.name, native, jax.vmap(self._portable, axes))

    def _differentiate(self, primals: Any, tangents: Any, portable: Any) -> Any:
        return jax.jvp(self._portable, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))
