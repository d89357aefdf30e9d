"""Draws part of a table from an initializer that was written for the whole of it.

An initializer may scale its numbers by the table's shape, so calling it with a smaller shape would
change their distribution. Instead it is traced with the whole shape, and its jaxpr is evaluated
with the shape of a part. That is sound only if it treats every element alike.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from oarlock._compat import jaxprs
from oarlock._compat.jaxprs import RuntimeValue

_ELEMENTWISE = frozenset(
    """abs add and bitcast_convert_type clamp convert_element_type copy cos div eq erf_inv exp ge
    gt integer_pow le log log1p lt max min mul ne neg or pow reduce_precision rsqrt
    select_n shift_right_logical sign sin sqrt square sub tanh xor""".split()  # noqa: SIM905
)


def is_elementwise(function: Callable[[jax.Array], jax.Array], key: jax.Array) -> bool:
    """Returns whether each element of `function(key)` depends on no other element.

    An element may depend only on the random bits at its position, and on scalars.
    """
    closed = jax.make_jaxpr(function)(key)
    if any(getattr(constant, "size", 1) > 1 for constant in closed.consts):
        return False
    return _treats_elements_alike(closed.jaxpr, closed.out_avals[0].shape)


def resized(
    function: Callable[[jax.Array], jax.Array], key: jax.Array, shape: Sequence[int]
) -> jax.Array:
    """Evaluates a function that `is_elementwise`, with `shape` for each of its arrays."""
    closed = jax.make_jaxpr(function)(key)
    return _evaluate(closed, [key], old_shape=closed.out_avals[0].shape, new_shape=shape)[0]


def _treats_elements_alike(jaxpr: core.Jaxpr, shape: tuple[int, ...]) -> bool:
    """Returns whether every array has `shape`, and is computed element by element."""
    computed = set(jaxpr.invars)

    def are_computed(arrays: Iterable[object]) -> bool:
        # Any other array is a constant, which may differ from element to element.
        return all(not jaxprs.is_literal(array) and array in computed for array in arrays)

    for equation in jaxpr.eqns:
        inputs = _arrays_among(equation.invars)
        outputs = _arrays_among(equation.outvars)
        name = equation.primitive.name
        if name == "jit":
            is_allowed = _treats_elements_alike(equation.params["jaxpr"].jaxpr, shape)
        elif name == "random_bits":
            key: Any = equation.invars[0]
            is_allowed = key.aval.size == 1
        else:
            is_on_scalars = not inputs and not outputs
            is_allowed = is_on_scalars or name in _ELEMENTWISE or name == "broadcast_in_dim"
        keeps_shape = all(output.aval.shape == shape for output in outputs)
        if not (is_allowed and are_computed(inputs) and keeps_shape):
            return False
        computed.update(outputs)
    return are_computed(_arrays_among(jaxpr.outvars))


def _arrays_among(variables: Iterable[Any]) -> list[Any]:
    """Returns the variables that hold more than one element and are not random keys."""
    return [
        variable
        for variable in variables
        if variable.aval.size > 1 and not jnp.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)
    ]


def _evaluate(
    closed: core.ClosedJaxpr,
    args: Sequence[RuntimeValue],
    old_shape: Sequence[int],
    new_shape: Sequence[int],
) -> list[RuntimeValue]:
    """Evaluates a jaxpr, with `new_shape` wherever an equation asks for `old_shape`."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(variable: core.Var | core.Literal) -> RuntimeValue:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        primitive = equation.primitive
        params = equation.params
        operands = list(map(read, equation.invars))
        if primitive.name == "jit":
            results = _evaluate(params["jaxpr"], operands, old_shape, new_shape)
        else:
            if params.get("shape") == old_shape:
                params = params | {"shape": new_shape}
            bound = primitive.bind(*operands, **primitive.get_bind_params(params))
            results = bound if primitive.multiple_results else [bound]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
