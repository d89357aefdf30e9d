"""Traces a function from shapes alone, and reads the sizes in its jaxpr, for the cost model.

The parts of JAX that this takes are undocumented, and differ by version.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, Literal, Var, valid_jaxtype
from jax.interpreters import partial_eval

from oarlock._compat.jaxprs import opened

#: The size of a dimension: an int, or an expression from `jax.export.symbolic_shape`, whose class
#: JAX does not export.
Size: TypeAlias = Any


def trace(function: Callable[..., object], arrays: Sequence[object]) -> ClosedJaxpr:
    """A jaxpr in which composites, such as the `searchsorted` of newer JAX, are spelled out."""
    return jax.jit(function).trace(*arrays).lojax.jaxpr


def without_dead_code(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The equations that some result depends on. All arguments and constants are kept."""
    jaxpr, constants = opened(closed)
    used_outputs = [True] * len(jaxpr.outvars)
    pruned, _ = partial_eval.dce_jaxpr(jaxpr, used_outputs, instantiate=True)
    return ClosedJaxpr(pruned, constants)


def donated_arguments(closed: ClosedJaxpr) -> set[int]:
    """If the jaxpr is one call of a jitted function, the positions of the arguments it donates."""
    jaxpr, _ = opened(closed)
    if len(jaxpr.eqns) != 1:
        return set()
    (call,) = jaxpr.eqns
    flags = zip(call.invars, call.params.get("donated_invars", ()), strict=False)
    donated = {id(variable) for variable, is_donated in flags if is_donated}
    return {position for position, variable in enumerate(jaxpr.invars) if id(variable) in donated}


def is_jax_value(value: object) -> bool:
    """Whether a jitted function may return it as a leaf."""
    return valid_jaxtype(value)


def shape_of(variable: Var | Literal) -> tuple[Size, ...]:
    """The shape of an operand or a result. A token counts as a scalar."""
    return getattr(variable.aval, "shape", ())


def symbols_in(size: Size) -> set[str]:
    """The names in a symbolic size. A number has none."""
    # Nearly all sizes are plain ints, for which the first test is much the quicker.
    if type(size) is int or not jax.export.is_symbolic_dim(size):
        return set()
    return size._get_vars()


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """A symbolic size as a number, given a value for each of its names."""
    return int(size._evaluate(values))
