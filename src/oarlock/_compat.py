"""Everything that is undocumented in JAX, or that differs between the supported versions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_kernel_p = core.Primitive("oarlock_kernel")
_kernel_p.multiple_results = True


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def current_trace() -> object:
    """A token that is equal for two calls made under the same JAX transformation."""
    return core.get_opaque_trace_state()


def by_platform(*args: Any, cpu: Callable[..., Any], portable: Callable[..., Any]) -> Any:
    """Call `cpu` where the program is lowered to run on this CPU, and `portable` elsewhere.

    Unlike `lax.platform_dependent`, this picks `portable` for a CPU export too (`jax.export`
    refuses FFI calls) and under `vmap`. Both functions must return the same structure.
    """
    leaves, tree = jax.tree.flatten(args)
    jaxpr, shapes = jax.make_jaxpr(portable, return_shape=True)(*args)

    def flat_cpu(*flat: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(cpu(*jax.tree.unflatten(tree, flat)))

    results = _kernel_p.bind(*leaves, cpu=flat_cpu, portable=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(*args: Any, **params: Any) -> Any:
    # Under jax.disable_jit a kernel is still one compiled operation, as any primitive is.
    with jax.disable_jit(False):
        return jax.jit(lambda *operands: _kernel_p.bind(*operands, **params))(*args)


def _lower(ctx: Any, *args: Any, cpu: Callable[..., Any], portable: Any) -> Any:
    module = ctx.module_context
    native = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    function = cpu if native else core.jaxpr_as_fun(portable)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)


def _batch(args: Sequence[Any], axes: Sequence[Any], *, portable: Any, **_: Any) -> Any:
    results = jax.vmap(core.jaxpr_as_fun(portable), in_axes=tuple(axes))(*args)
    return results, [0] * len(results)


def _differentiate(primals: Any, tangents: Any, *, portable: Any, **_: Any) -> Any:
    raise TypeError(
        "An Embedding's state cannot be differentiated. Take the gradient with respect to the "
        "vectors that lookup() returns, and pass it to update()."
    )


_kernel_p.def_abstract_eval(lambda *_, cpu, portable: portable.out_avals)
_kernel_p.def_impl(_run)
mlir.register_lowering(_kernel_p, _lower)
batching.primitive_batchers[_kernel_p] = _batch
ad.primitive_jvps[_kernel_p] = _differentiate
