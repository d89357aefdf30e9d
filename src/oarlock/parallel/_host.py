"""Runs NumPy code on the host in the middle of a compiled step, with an optional gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from oarlock._base.types import PyTree


def on_host(
    function: Callable[..., PyTree],
    result: PyTree | Callable[..., PyTree],
    *,
    vjp: Callable[..., tuple[PyTree, ...]] | None = None,
) -> Callable[..., PyTree]:
    """Wraps a Python function of NumPy arrays, so that compiled code can call it.

    Each replica calls it with its own arguments. It must be pure, because a call whose result is
    unused is dropped, and each of a replica's cores repeats the call. For side effects there is
    `jax.debug.callback`.

    Args:
        function: Takes pytrees of NumPy arrays, and returns a pytree of them.
        result: The shapes and dtypes of what it returns, as a pytree of `jax.ShapeDtypeStruct`. It
            may also be a function that is given the arguments and returns such a pytree.
        vjp: Makes it differentiable. `vjp(cotangent, *args)` runs on the host too, and returns a
            tuple with a gradient for each argument. Those of integer arguments are ignored.

    Returns:
        A function of JAX arrays. Differentiating it without a `vjp` raises a TypeError.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> cube = ol.parallel.on_host(
        ...     lambda x: x**3,
        ...     jax.ShapeDtypeStruct((), jnp.float32),
        ...     vjp=lambda cotangent, x: (3 * x**2 * cotangent,),
        ... )
        >>> value, slope = jax.jit(jax.value_and_grad(cube))(jnp.float32(2))
        >>> float(value), float(slope)
        (8.0, 12.0)
    """

    @jax.custom_vjp
    def call(*args: PyTree) -> PyTree:
        result_types = result(*args) if callable(result) else result
        return _call_on_host(function, result_types, *args)

    def forward(*args: PyTree) -> tuple[PyTree, tuple[PyTree, ...]]:
        return call(*args), args

    def backward(args: tuple[PyTree, ...], cotangent: PyTree) -> tuple[PyTree, ...]:
        if vjp is None:
            raise TypeError(
                f"To differentiate {getattr(function, '__name__', 'a function')} on the host, "
                "give on_host its vjp, or wrap its arguments in jax.lax.stop_gradient."
            )
        return _gradients_on_host(vjp, args, cotangent)

    call.defvjp(forward, backward)
    return call


def _gradients_on_host(
    vjp: Callable[..., tuple[PyTree, ...]], args: tuple[PyTree, ...], cotangent: PyTree
) -> tuple[PyTree, ...]:
    """Calls the user's `vjp`, with None in place of whatever belongs to an integer."""

    def if_differentiable(leaf: ArrayLike) -> ArrayLike | None:
        return leaf if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) else None

    gradient_types = jax.eval_shape(lambda: jax.tree.map(if_differentiable, args))

    def gradients(cotangent: PyTree, *args: PyTree) -> tuple[PyTree, ...]:
        return jax.tree.map(
            lambda expected, gradient: None if expected is None else gradient,
            gradient_types,
            tuple(vjp(cotangent, *args)),
            is_leaf=lambda node: node is None,
        )

    # The cotangent of an integer result has the dtype float0, which cannot be sent to the host.
    cotangent = jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, cotangent)
    return _call_on_host(gradients, gradient_types, cotangent, *args)


def _call_on_host(function: Callable[..., PyTree], result_types: PyTree, *args: PyTree) -> PyTree:
    """Stages out a callback that gets NumPy arrays, and whose results are cast to their dtypes."""

    def with_numpy(*args: PyTree) -> PyTree:
        # Arithmetic on the JAX arrays that a callback gets could wait for the running step.
        results = function(*jax.tree.map(np.asarray, args))
        return jax.tree.map(lambda wanted, x: np.asarray(x, wanted.dtype), result_types, results)

    def call(*args: PyTree) -> PyTree:
        return jax.pure_callback(with_numpy, result_types, *args, vmap_method="sequential")

    mesh = jax.sharding.get_abstract_mesh()
    core_axes = set(mesh.axis_names) - set(mesh.manual_axes)
    if not (mesh.manual_axes and core_axes):
        return call(*args)
    # JAX takes no callback while only some axes are manual. So the rest are made manual too, and
    # each of the replica's cores makes the call with the whole arrays.
    on_each_core = jax.shard_map(
        call, in_specs=jax.P(), out_specs=jax.P(), axis_names=core_axes, check_vma=False
    )
    return on_each_core(*args)
