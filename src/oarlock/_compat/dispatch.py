"""Chooses between a native kernel and plain XLA operations when a program is lowered.

While a function is traced, it is not yet known where it will run. `by_platform` therefore binds a
primitive that carries every form of a kernel, and its lowering rule takes one of them. The cost
model and the tracer recognise the primitive by its name, and read its parameters "portable",
"work" and "written".
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

#: A function from arrays to a list of arrays.
ArrayFunction: TypeAlias = Callable[..., Sequence[jax.Array]]
#: What a batching rule returns: the results, and the axis along which each is mapped.
Batched: TypeAlias = tuple[Sequence[jax.Array], list[int]]

_Result = TypeVar("_Result")
#: Lowering names a GPU by its vendor's platform, where `jax.Device.platform` says "gpu".
_DEVICE_PLATFORMS = {"cuda": "gpu", "rocm": "gpu"}


def by_platform(
    *args: object,
    native: Mapping[str, Callable[..., _Result]],
    portable: Callable[..., _Result],
    work: Hashable = None,
    written: ArrayFunction | None = None,
) -> _Result:
    """Calls the native form of a kernel if the program's platform has one, and else `portable`.

    Unlike `lax.platform_dependent`, this also takes `portable` for an export, as `jax.export`
    refuses FFI calls, and under `vmap`. The result cannot be differentiated.

    Args:
        *args: The kernel's arguments, as pytrees of arrays.
        native: By platform, as `jax.Device.platform` names it, a form that runs only there.
        portable: The form in plain XLA operations. All forms must return the same structure.
        work: For the cost model, what the CPU's native form does, or None if there is none.
        written: For the tracer, a function of `args` that reads the rows which an update writes.
    """
    leaves, treedef = jax.tree.flatten(args)
    jaxpr, shapes = jax.make_jaxpr(portable, return_shape=True)(*args)
    if jaxpr.jaxpr.is_high:
        # From JAX 0.12.2 it holds composites such as `searchsorted`, which the cost model cannot
        # read. This expands them.
        jaxpr = jax.jit(core.jaxpr_as_fun(jaxpr)).trace(*leaves).lojax.jaxpr

    def on_leaves(function: Callable[..., object]) -> ArrayFunction:
        return lambda *arrays: jax.tree.leaves(function(*jax.tree.unflatten(treedef, arrays)))

    results = _kernel_p.bind(
        *leaves,
        # A primitive's parameters must be hashable, which a dict is not.
        native=tuple((platform, on_leaves(form)) for platform, form in native.items()),
        portable=jaxpr,
        work=work,
        written=None if written is None else on_leaves(written),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def native_platform(ctx: mlir.LoweringRuleContext) -> str | None:
    """The platform that a program is being lowered to run on, or None if it must be portable."""
    module = ctx.module_context
    if len(module.platforms) != 1 or module.lowering_parameters.for_export:
        return None
    return _DEVICE_PLATFORMS.get(module.platforms[0], module.platforms[0])


def define_primitive(
    name: str,
    *,
    compiled: ArrayFunction,
    choose: Callable[..., ArrayFunction | None],
    batch: Callable[..., Batched],
    differentiate: Callable[..., object],
) -> core.Primitive:
    """Defines a primitive whose parameter "portable" is the jaxpr of its form in XLA operations.

    Args:
        name: What jaxprs, traces and estimates call it.
        compiled: Runs it under `jit`, given its operands and its parameters as keywords.
        choose: Given the lowering context and the parameters, returns the native form to use, or
            None for the portable one.
        batch: Its rule for `vmap`.
        differentiate: Its rule for `jvp`.
    """

    def run_eagerly(*args: jax.Array, **params: object) -> Sequence[jax.Array]:
        # Under `jax.disable_jit` a kernel is still one compiled operation, as any primitive is.
        with jax.disable_jit(False):
            return compiled(*args, **params)

    def lower(
        ctx: mlir.LoweringRuleContext, *args: object, portable: core.ClosedJaxpr, **params: object
    ) -> Sequence[Any]:
        function = choose(ctx, **params)
        if function is None:
            function = core.jaxpr_as_fun(portable)
        return mlir.lower_fun(function, multiple_results=True)(ctx, *args)

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    # From JAX 0.12.2, "portable" may hold operations that JAX expands before lowering. `lower`
    # sees to that itself.
    primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
    primitive.def_abstract_eval(lambda *_, portable, **__: portable.out_avals)
    primitive.def_impl(run_eagerly)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = differentiate
    return primitive


def _compiled(*args: jax.Array, **params: object) -> Sequence[jax.Array]:
    return jax.jit(lambda *operands: _kernel_p.bind(*operands, **params))(*args)


def _choose(
    ctx: mlir.LoweringRuleContext, *, native: Sequence[tuple[str, ArrayFunction]], **_: object
) -> ArrayFunction | None:
    platform = native_platform(ctx)
    return None if platform is None else dict(native).get(platform)


def _batch(
    args: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    portable: core.ClosedJaxpr,
    **_: object,
) -> Batched:
    results = jax.vmap(core.jaxpr_as_fun(portable), in_axes=tuple(axes))(*args)
    return results, [0] * len(results)


def _refuse_to_differentiate(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "An Embedding's state cannot be differentiated. Take the gradient with respect to the "
        "vectors that lookup() returns, and pass it to update()."
    )


_kernel_p = define_primitive(
    "oarlock_kernel",
    compiled=_compiled,
    choose=_choose,
    batch=_batch,
    differentiate=_refuse_to_differentiate,
)
