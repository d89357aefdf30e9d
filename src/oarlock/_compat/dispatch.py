"""A primitive that chooses a table kernel when its program is lowered."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_kernel_p = core.Primitive("oarlock_kernel")
_kernel_p.multiple_results = True


def by_platform(
    *args: Any,
    cpu: Callable[..., Any],
    portable: Callable[..., Any],
    work: Hashable = None,
    written: Callable[..., list[jax.Array]] | None = None,
) -> Any:
    """Call `cpu` where the program is lowered to run on this CPU, and `portable` elsewhere.

    Unlike `lax.platform_dependent`, this picks `portable` for a CPU export too (`jax.export`
    refuses FFI calls) and under `vmap`. Both functions must return the same structure.

    Args:
        work: For the cost model, what `cpu` does if it is a C++ kernel.
        written: For the tracer, a function of `args` that reads the rows which an update writes.
    """
    leaves, tree = jax.tree.flatten(args)
    jaxpr, shapes = jax.make_jaxpr(portable, return_shape=True)(*args)
    if jaxpr.jaxpr.is_high:
        # From 0.12.2 it holds composites such as `searchsorted`, which the cost model cannot read.
        jaxpr = jax.jit(core.jaxpr_as_fun(jaxpr)).trace(*leaves).lojax.jaxpr

    def on_leaves(function: Callable[..., Any]) -> Callable[..., list[jax.Array]]:
        return lambda *flat: jax.tree.leaves(function(*jax.tree.unflatten(tree, flat)))

    results = _kernel_p.bind(
        *leaves,
        cpu=on_leaves(cpu),
        portable=jaxpr,
        work=work,
        written=written and on_leaves(written),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(*args: Any, **params: Any) -> Any:
    # Under jax.disable_jit a kernel is still one compiled operation, as any primitive is.
    with jax.disable_jit(False):
        return jax.jit(lambda *operands: _kernel_p.bind(*operands, **params))(*args)


def runs_on_this_cpu(ctx: Any) -> bool:
    module = ctx.module_context
    return tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export


def _lower(ctx: Any, *args: Any, cpu: Callable[..., Any], portable: Any, **_: Any) -> Any:
    function = cpu if runs_on_this_cpu(ctx) else core.jaxpr_as_fun(portable)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)


def _batch(args: Sequence[Any], axes: Sequence[Any], *, portable: Any, **_: Any) -> Any:
    results = jax.vmap(core.jaxpr_as_fun(portable), in_axes=tuple(axes))(*args)
    return results, [0] * len(results)


def _differentiate(primals: Any, tangents: Any, *, portable: Any, **_: Any) -> Any:
    raise TypeError(
        "An Embedding's state cannot be differentiated. Take the gradient with respect to the "
        "vectors that lookup() returns, and pass it to update()."
    )


_kernel_p.def_abstract_eval(lambda *_, portable, **__: portable.out_avals)
_kernel_p.def_impl(_run)
# From 0.12.2, `portable` holds operations that JAX expands before lowering. `_lower` does that.
_kernel_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]
mlir.register_lowering(_kernel_p, _lower)
batching.primitive_batchers[_kernel_p] = _batch
ad.primitive_jvps[_kernel_p] = _differentiate
