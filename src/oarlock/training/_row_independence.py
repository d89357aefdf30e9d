"""Proves, where it can, that a function treats each row of a batch on its own.

Padding cannot change the real rows' results under such a function, so it needs only one compiled
shape. With batch statistics or in-batch negatives, a row's result depends on the others.

The function is traced with a symbol for the number of rows, which marks the *row axis* of every
array in its jaxpr. Rows stay apart if each operation is of a known kind that keeps that axis and
moves nothing along it. Whatever is not known counts as mixing rows, which costs only a compilation.
"""

import math
from collections.abc import Callable

import jax
from jax.core import AbstractValue
from jax.extend.core import JaxprEqn

from oarlock._base.types import PyTree
from oarlock._compat.jaxprs import all_equations

#: These work on each element alone, or move whole axes, or act only along the axes that they
#: remove. The last kind mixes rows only if it removes the row axis, which is checked for all.
_ALWAYS_KEEP_ROWS_APART = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh device_put digamma div eq eq_to erf erf_inv
    erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le le_to lgamma log log1p logistic lt
    lt_to max min mul name ne neg nextafter not optimization_barrier or population_count pow real
    reduce_precision rem round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor

    random_bits random_fold_in random_seed random_split random_unwrap random_wrap

    broadcast_in_dim squeeze stack transpose unstack

    argmax argmin dot_general reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    top_k
    """.split()  # noqa: SIM905
)
#: These only call other jaxprs, which are checked too.
_CALLS = frozenset(
    "checkpoint closed_call cond custom_jvp_call custom_vjp_call jit remat2 while".split()  # noqa: SIM905
)
#: These move values along one axis, which the named parameter gives.
_AXIS_PARAMETERS = {
    "concatenate": "dimension",
    "cumlogsumexp": "axis",
    "cummax": "axis",
    "cummin": "axis",
    "cumprod": "axis",
    "cumsum": "axis",
    "iota": "dimension",
    "sort": "dimension",
    "split": "axis",
}


def rows_are_independent(
    function: Callable[[PyTree, PyTree], PyTree], fixed: PyTree, batch: PyTree
) -> bool:
    """Whether each row of `function(fixed, batch)` is sure to depend on no other row of `batch`.

    Args:
        function: Is traced, and not run.
        fixed: Arrays, or their shapes, that have no row axis, such as the parameters.
        batch: Arrays, or their shapes, that all have a first axis of rows.
    """
    (rows,) = jax.export.symbolic_shape("rows")
    fixed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), fixed)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), batch)
    try:
        jaxpr = jax.make_jaxpr(function)(fixed, batch)
    except Exception:
        # It needs the number of rows in Python. A real mistake shows again when it is compiled.
        return False
    return all(map(_keeps_rows_apart, all_equations(jaxpr)))


def _keeps_rows_apart(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    operands = [variable.aval for variable in equation.invars]
    results = [variable.aval for variable in equation.outvars]
    if name == "dim_as_value":
        # This is the number of rows as a value, which padding changes.
        return False
    if any(len(_row_axes(array)) > 1 for array in operands + results):
        return False
    if not any(map(_row_axes, operands + results)):
        return True
    # Our own fused operations have their portable form as a jaxpr.
    if name in _CALLS or "portable" in equation.params:
        return True
    if name == "scan":
        return not jax.export.is_symbolic_dim(equation.params["length"])
    if not all(map(_row_axes, results)):
        return False
    if name in _ALWAYS_KEEP_ROWS_APART:
        return True
    (axis,) = _row_axes(results[0])
    if name in _AXIS_PARAMETERS:
        return equation.params[_AXIS_PARAMETERS[name]] != axis
    if name == "gather":
        return _gathers_within_rows(equation)
    if not operands or not _row_axes(operands[0]) or any(map(_row_axes, operands[1:])):
        return False
    return _leaves_row_axis_alone(equation, operands[0], results[0])


def _leaves_row_axis_alone(
    equation: JaxprEqn, operand: AbstractValue, result: AbstractValue
) -> bool:
    """For an operation in which only the first operand has rows."""
    name = equation.primitive.name
    params = equation.params
    (axis,) = _row_axes(operand)
    (result_axis,) = _row_axes(result)
    if name == "reshape":
        before = math.prod(_shape(operand)[:axis])
        return params["dimensions"] is None and before == math.prod(_shape(result)[:result_axis])
    if _shape(operand)[axis] != _shape(result)[result_axis]:
        return False
    if name in ("slice", "dynamic_slice"):
        return True
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name == "rev":
        return axis not in params["dimensions"]
    if name == "conv_general_dilated":
        return axis == params["dimension_numbers"].lhs_spec[0]
    if name.startswith("reduce_window"):
        return params["window_dimensions"][axis] == 1
    return False


def _gathers_within_rows(equation: JaxprEqn) -> bool:
    """It may read from an array without rows, from whole columns, or each row from itself."""
    operand = equation.invars[0].aval
    for axis in _row_axes(operand):
        is_whole = equation.params["slice_sizes"][axis] == _shape(operand)[axis]
        if not is_whole and axis not in equation.params["dimension_numbers"].operand_batching_dims:
            return False
    return True


def _row_axes(array: AbstractValue) -> list[int]:
    return [axis for axis, size in enumerate(_shape(array)) if jax.export.is_symbolic_dim(size)]


def _shape(array: AbstractValue) -> tuple[int, ...]:
    """A token, which only orders effects, has none."""
    return getattr(array, "shape", ())
