"""Element-wise data flow through JAX's primitives: which operand elements feed which results.

This is taint propagation. A floating-point array has a shadow of *marks*, which is a uint32 array
of its shape, with UNMARKED for a clean element. `propagate` gives each element of a primitive's
results the least mark among the elements that it was computed from. In place of a shadow, None
means that nothing is marked, and a scalar is the mark of every element.

To follow another primitive, add its name to ELEMENTWISE or MOVES, or give it a rule in `_RULES`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from oarlock._compat import jaxprs
from oarlock._compat.jaxprs import Equation, RuntimeValue

UNMARKED = np.uint32(2**32 - 1)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: These primitives only move elements about, or choose among them.
MOVES = _names(
    """all_gather all_gather_invariant all_to_all broadcast_in_dim concatenate device_put
    dynamic_slice dynamic_update_slice optimization_barrier pad ppermute reshape reshard rev
    select_n sharding_constraint slice split squeeze stack tile transpose unstack"""
)
#: Each element of these primitives' results comes from the same position in their operands.
ELEMENTWISE = _names(
    """abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    complex conj convert_element_type copy cos cosh digamma div erf erf_inv erfc exp exp2 expm1
    floor fma igamma igammac imag integer_pow lgamma log log1p log2 logistic mul name neg nextafter
    one_minus_square polygamma pow pvary real reduce_precision regularized_incomplete_beta rem round
    rsqrt sign sin sinh sqrt square stop_gradient sub tan tanh zeta"""
)
SCATTERS = _names("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
#: These make, read or write a `jax.Ref`.
REFERENCES = _names("new_ref get swap addupdate freeze")
#: After these collectives, all shards along their axes hold the same values.
REPLICATING = _names("psum psum_invariant pmax pmin all_gather all_gather_invariant")


class _Application(NamedTuple):
    """What a rule is given: an equation, its values, and its operands' marks."""

    equation: Equation
    operands: Sequence[Array]
    results: Sequence[Array]
    #: A full shadow for each floating-point operand, and None for any other.
    marks: Sequence[RuntimeValue]

    def full_marks(self) -> list[Array]:
        """Returns a full shadow for every operand, floating-point or not."""
        return list(map(broadcast_marks, self.marks, self.operands))


#: Returns the marks of the results: one shadow, or a sequence with one for each result.
_Rule: TypeAlias = Callable[[_Application], object]


def propagate(
    equation: Equation,
    operands: Sequence[Array],
    results: Sequence[Array],
    marks: Sequence[Array | None],
) -> Sequence[Array | None]:
    """Returns the marks of each of an equation's results.

    For a primitive that has no rule, every element counts as coming from all elements.

    Args:
        equation: Any equation whose primitive is not among REFERENCES.
        operands: Its operands' values.
        results: Its results' values.
        marks: Each operand's marks. They are None for an operand that is not floating-point.
    """
    rule = _RULES.get(equation.primitive.name)
    if rule is None or all(mark is None for mark in marks):
        return [least_mark(marks)] * len(results)

    def run(
        operands: Sequence[Array], results: Sequence[Array], marks: Sequence[Array | None]
    ) -> list[Array]:
        shadows = [
            broadcast_marks(mark, operand) if _is_inexact(operand) else None
            for operand, mark in zip(operands, marks, strict=True)
        ]
        found = jax.tree.leaves(rule(_Application(equation, operands, results, shadows)))
        return [broadcast_marks(mark, result) for mark, result in zip(found, results, strict=True)]

    shardings = [jax.typeof(result).sharding for result in results]
    if shardings[0].mesh.explicit_axes and rule not in (_elementwise, _move):
        # On an explicit mesh, the operations of the other rules would each need an out_sharding.
        return jax.sharding.auto_axes(run, out_sharding=shardings)(operands, results, marks)
    return run(operands, results, marks)


def propagate_through_reference(
    equation: Equation, operands: Sequence[RuntimeValue], marks: Sequence[RuntimeValue]
) -> RuntimeValue:
    """Returns the marks of the result of one of REFERENCES.

    The shadow of a `jax.Ref` is a Ref of marks, which is read and written alongside it.
    """
    from jax._src.state.primitives import get_p, swap_p

    name = equation.primitive.name
    if name == "new_ref":
        if not _is_inexact(operands[0]):
            return None
        return jax.new_ref(broadcast_marks(marks[0], operands[0]))
    shadow = marks[0]
    if shadow is None:
        return None
    if name in ("get", "freeze"):
        return jaxprs.apply(equation, [shadow, *operands[1:]])[0]
    stored = broadcast_marks(marks[1], operands[1])
    indices = operands[2:]
    if name == "addupdate":
        stored = jnp.minimum(stored, get_p.bind(shadow, *indices, **equation.params))
    return swap_p.bind(shadow, stored, *indices, **equation.params)


def least_mark(marks: Sequence[Array | None]) -> Array | None:
    """Returns the least mark in any of the shadows as a scalar, or None if all are None."""
    minima = [jnp.min(mark, initial=UNMARKED) for mark in marks if mark is not None]
    return functools.reduce(jnp.minimum, minima) if minima else None


def broadcast_marks(marks: RuntimeValue, like: Array) -> Array:
    """Returns a mark for each element of `like`, from a shadow, a scalar or None."""
    if marks is not None and jnp.shape(marks) == jnp.shape(like):
        return marks
    # Starting from `like` gives the shadow its sharding.
    unmarked = jnp.full_like(like, UNMARKED, jnp.uint32)
    return unmarked if marks is None else lax.min(unmarked, marks)


def axes_of(equation: Equation) -> tuple[RuntimeValue, ...]:
    """Returns the axis numbers of a reduction, or the mesh axis names of a collective."""
    axes = equation.params.get("axes", equation.params.get("axis_name", ()))
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def scattered_elements(equation: Equation, result: Array, indices: Array, updates: Array) -> Array:
    """Returns the elements of `result` that a scatter wrote, and zeros for updates it dropped."""
    numbers = equation.params["dimension_numbers"]
    mode = equation.params["mode"]

    def scatter(updates: Array) -> Array:
        return lax.scatter_add(jnp.zeros_like(result), indices, updates, numbers, mode=mode)

    # The transpose of a scatter is the gather that reads the same positions.
    return jax.linear_transpose(scatter, updates)(result)[0]


def gathers_out_of_bounds(equation: Equation, operands: Sequence[RuntimeValue]) -> Array | None:
    """Returns whether a gather fills in values for indices that lie outside its operand.

    The result is None for an equation that never fills anything in.
    """
    params = equation.params
    if equation.primitive.name != "gather" or params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return None
    operand_shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
    indexed_axes = list(params["dimension_numbers"].start_index_map)
    last_starts = np.subtract(operand_shape, params["slice_sizes"])[indexed_axes]
    indices = operands[1]
    limits = np.expand_dims(last_starts, tuple(range(indices.ndim - 1)))
    return jnp.any((indices < 0) | (indices > limits))


def _is_inexact(value: object) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def _where_chosen(marks: Array, candidates: Array, chosen: Array) -> Array:
    """Keeps the marks of the candidates that a max or a min has chosen. A NaN is always chosen."""
    return jnp.where((candidates == chosen) | jnp.isnan(candidates), marks, UNMARKED)


def _elementwise(op: _Application) -> Array:
    return functools.reduce(jnp.minimum, (mark for mark in op.marks if mark is not None))


def _move(op: _Application) -> list[ArrayLike]:
    """Applies the primitive itself to the marks, with its indices and predicates as they are."""
    operands = [
        operand if mark is None else mark
        for operand, mark in zip(op.operands, op.marks, strict=True)
    ]
    moved = jaxprs.apply(op.equation, operands)
    return [
        mark if _is_inexact(result) else UNMARKED
        for mark, result in zip(moved, op.results, strict=True)
    ]


def _max_or_min(op: _Application) -> Array:
    (result,) = op.results
    left = _where_chosen(op.marks[0], op.operands[0], result)
    right = _where_chosen(op.marks[1], op.operands[1], result)
    return jnp.minimum(left, right)


def _reduce(op: _Application) -> Array:
    return jnp.min(op.marks[0], axes_of(op.equation), initial=UNMARKED)


def _reduce_max_or_min(op: _Application) -> Array:
    axes = axes_of(op.equation)
    chosen = jnp.expand_dims(op.results[0], axes)
    return jnp.min(_where_chosen(op.marks[0], op.operands[0], chosen), axes, initial=UNMARKED)


def _cumulative(op: _Application) -> Array:
    return lax.cummin(op.marks[0], op.equation.params["axis"], op.equation.params["reverse"])


def _reduce_window(op: _Application) -> Array:
    return lax.reduce_window(op.marks[0], UNMARKED, lax.min, **op.equation.params)


def _dot(op: _Application) -> Array:
    """An element of a product comes from one row of the left side and one column of the right."""
    contracted_axes, batch_axes = op.equation.params["dimension_numbers"]

    def contract(side: int) -> Array:
        """Returns one side's least marks along its contracted axes, of shape [*batch, *free]."""
        marks = broadcast_marks(op.marks[side], op.operands[side])
        batch = batch_axes[side]
        contracted = contracted_axes[side]
        free = [axis for axis in range(marks.ndim) if axis not in (*contracted, *batch)]
        ordered = jnp.transpose(marks, (*batch, *free, *contracted))
        return jnp.min(ordered, tuple(range(-len(contracted), 0)), initial=UNMARKED)

    left = contract(0)
    right = contract(1)
    # The result has the shape [*batch, *left's free axes, *right's free axes].
    left_free = left.ndim - len(batch_axes[0])
    right_free = right.ndim - len(batch_axes[1])
    left = jnp.expand_dims(left, range(-right_free, 0))
    right = jnp.expand_dims(right, range(-right_free - left_free, -right_free))
    return jnp.minimum(left, right)


def _convolution(op: _Application) -> Array | None:
    """Follows marks by example and by output feature, but not by position."""
    if op.equation.params["batch_group_count"] > 1:
        return least_mark(op.marks)
    # Each spec lists axes: that of the examples or of the output features first, then the others.
    input_spec, kernel_spec, output_spec = op.equation.params["dimension_numbers"]

    def along_first(marks: Array, spec: Sequence[int], output_axis: int) -> Array:
        least = jnp.min(marks, tuple(spec[1:]), initial=UNMARKED)
        return lax.broadcast_in_dim(least, op.results[0].shape, (output_axis,))

    by_example = along_first(op.marks[0], input_spec, output_spec[0])
    by_feature = along_first(op.marks[1], kernel_spec, output_spec[1])
    return jnp.minimum(by_example, by_feature)


def _gather(op: _Application) -> Array:
    params = op.equation.params | {"fill_value": int(UNMARKED)}
    return op.equation.primitive.bind(op.marks[0], op.operands[1], **params)


def _scatter(op: _Application) -> Array:
    """A plain scatter replaces elements, and every other kind combines the old with the new."""
    scatter = lax.scatter if op.equation.primitive.name == "scatter" else lax.scatter_min
    params = op.equation.params
    old_marks, _, update_marks = op.marks
    indices = op.operands[1]
    numbers = params["dimension_numbers"]
    return scatter(old_marks, indices, update_marks, numbers, mode=params["mode"])


def _sort(op: _Application) -> Sequence[Array]:
    """Sorts the marks by the same keys."""
    num_keys = op.equation.params["num_keys"]
    arrays = [*op.operands[:num_keys], *op.full_marks()]
    axis = op.equation.params["dimension"]
    return lax.sort(arrays, axis, is_stable=True, num_keys=num_keys)[num_keys:]


def _top_k(op: _Application) -> list[ArrayLike]:
    _, indices = op.results
    axis = op.equation.params.get("axis", -1)
    return [jnp.take_along_axis(op.marks[0], indices, axis), UNMARKED]


def _all_reduce(op: _Application) -> list[Array]:
    marks = op.full_marks()
    if op.equation.primitive.name in ("pmax", "pmin"):
        marks = list(map(_where_chosen, marks, op.operands, op.results))
    groups = op.equation.params.get("axis_index_groups")
    return lax.pmin(marks, axes_of(op.equation), axis_index_groups=groups)


def _reduce_scatter(op: _Application) -> Array:
    """JAX has no reduce-scatter by minimum, so each shard receives its parts and reduces them."""
    params = op.equation.params
    axis = params["scatter_dimension"]
    groups = params["axis_index_groups"]
    parts = lax.all_to_all(
        op.marks[0], axes_of(op.equation), axis, axis, axis_index_groups=groups, tiled=True
    )
    by_sender = jnp.stack(jnp.split(parts, params["axis_size"], axis))
    return by_sender.min(0).reshape(op.results[0].shape)


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(MOVES, _move),
    **dict.fromkeys(SCATTERS, _scatter),
    **dict.fromkeys(_names("max min"), _max_or_min),
    **dict.fromkeys(_names("reduce_sum reduce_prod"), _reduce),
    **dict.fromkeys(_names("reduce_max reduce_min"), _reduce_max_or_min),
    **dict.fromkeys(_names("cumsum cumprod cummax cummin cumlogsumexp"), _cumulative),
    **dict.fromkeys(
        _names("reduce_window_sum reduce_window_max reduce_window_min"), _reduce_window
    ),
    **dict.fromkeys(_names("psum psum_invariant pmax pmin"), _all_reduce),
    "reduce_scatter": _reduce_scatter,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "sort": _sort,
    "top_k": _top_k,
}
