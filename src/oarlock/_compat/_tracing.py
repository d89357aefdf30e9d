"""Questions about JAX's tracing: what is being traced, and what a traced function uses."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core


def is_traced(value: object) -> bool:
    """Returns whether a value stands in for an array under `jit`, `grad`, `vmap` or the like."""
    return isinstance(value, jax.core.Tracer)


def current_trace() -> object:
    """Returns a token that is equal for two calls made under the same JAX transformation."""
    return core.get_opaque_trace_state()


def used_arguments(function: Callable[..., object], *args: object) -> tuple[Any, ...]:
    """Returns a pytree like `args` that says for each leaf whether `function` uses it at all."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    # Operands are compared by identity, because literals among them cannot be hashed.
    used = set(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        used.update(map(id, equation.invars))
    is_used = [id(variable) in used for variable in jaxpr.invars]
    return jax.tree.unflatten(jax.tree.structure(args), is_used)
