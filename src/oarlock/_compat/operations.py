"""What the undocumented parameters of an equation say about its work, for the cost model.

A "product" here is a matrix product or a convolution.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from oarlock._compat.abstract_tracing import Size, shape_of


class OperandLayouts(NamedTuple):
    """How XLA's CPU routines take the two operands of a product."""

    #: For each operand, the order of its dimensions in memory.
    orders: list[tuple[int, ...]]
    #: Whether the first operand comes transposed, which is slower.
    is_transposed: bool


def terms(equation: JaxprEqn, as_number: Callable[[Size], int]) -> Fraction | None:
    """How many terms make up each output element of a product, a window or a sort, on average.

    It is None for any other operation. `as_number` gives the value of a size that may be symbolic.
    """
    name = equation.primitive.name
    params = equation.params
    shapes = [tuple(map(as_number, shape_of(operand))) for operand in equation.invars[:2]]
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return Fraction(math.prod(shapes[0][d] for d in contracted))
    if name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        (contracted, _), _ = numbers.dot_dimension_numbers
        count = Fraction(math.prod(shapes[0][d] for d in contracted))
        if numbers.lhs_ragged_dimensions[0] in contracted:
            # The groups share the contracted dimension, and each makes an output from its part.
            count /= as_number(shape_of(equation.invars[2])[-1])
        return count
    if name == "conv_general_dilated":
        result_shape = tuple(map(as_number, shape_of(equation.outvars[0])))
        return _convolution_terms(equation, shapes[0], shapes[1], result_shape)
    if "window_dimensions" in params:
        return Fraction(math.prod(map(as_number, params["window_dimensions"])))
    if name in ("sort", "top_k"):
        return Fraction(shapes[0][params.get("dimension", params.get("axis", -1))])
    return None


def _convolution_terms(
    equation: JaxprEqn, image: Sequence[int], kernel: Sequence[int], result: Sequence[int]
) -> Fraction:
    """`image`, `kernel` and `result` are shapes."""
    params = equation.params
    # Each spec lists two dimensions for the batch and the features, and then the spatial ones.
    image_spec, kernel_spec, result_spec = params["dimension_numbers"]
    count = Fraction(math.prod(kernel[d] for d in kernel_spec[1:]))
    for axis, dilation in enumerate(params["lhs_dilation"]):
        result_length = result[result_spec[2 + axis]]
        if dilation > 1 and result_length:
            # The zeros between a transposed convolution's inputs are no terms.
            dilated_length = result_length * params["window_strides"][axis]
            count *= Fraction(image[image_spec[2 + axis]], dilated_length)
    return count


def is_exact_product(equation: JaxprEqn) -> bool:
    """Whether a product asks for full float32 precision, which matrix units lack."""
    return "HIGHEST" in str(equation.params.get("precision"))


def cpu_operand_layouts(equation: JaxprEqn, is_rearranged: Sequence[bool]) -> OperandLayouts:
    """The layouts in which XLA's CPU routines take a product's operands.

    Args:
        equation: A `dot_general` or a convolution.
        is_rearranged: For each operand, whether it is the result of a transpose. That can give it
            the layout of the fastest routine at no further cost.
    """
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "conv_general_dilated":
        image, kernel, _ = numbers
        nhwc = (image[0], *image[2:], image[1])
        hwio = (*kernel[2:], kernel[1], kernel[0])
        return OperandLayouts([nhwc, hwio], is_transposed=image[0] > 0)

    orders = []
    comes_transposed = []
    for side, operand in enumerate(equation.invars):
        contracted = tuple(numbers[0][side])
        batch = tuple(numbers[1][side])
        given = tuple(range(len(shape_of(operand))))
        free = tuple(d for d in given if d not in contracted + batch)
        free_first = batch + free + contracted
        contracted_first = batch + contracted + free
        preferred = free_first if side == 0 else contracted_first
        transposed = contracted_first if side == 0 else free_first
        is_transposed = given == transposed and given != preferred and not is_rearranged[side]
        comes_transposed.append(is_transposed)
        # A routine can read a plain matrix transposed. Anything else has to be rearranged.
        is_matrix = len(free) == len(contracted) == 1
        orders.append(transposed if is_transposed and is_matrix else preferred)
    return OperandLayouts(orders, comes_transposed[0])


def output_features(equation: JaxprEqn, shape: tuple[int, ...]) -> int:
    """The channels or the columns of a product's result, which has this shape."""
    if equation.primitive.name == "conv_general_dilated":
        return shape[equation.params["dimension_numbers"].out_spec[1]]
    return shape[-1] if shape else 1


def batch_rank(equation: JaxprEqn) -> int:
    """How many leading dimensions of a product's result count its matrices."""
    if equation.primitive.name != "dot_general":
        return 0
    _, (batch, _) = equation.params["dimension_numbers"]
    return len(batch)


def input_dilation(equation: JaxprEqn) -> int:
    """By what factor zeros enlarge a transposed convolution's input. It is 1 for other products."""
    return math.prod(equation.params.get("lhs_dilation", ()))


def window_size(equation: JaxprEqn) -> int:
    """How many positions a convolution's kernel has. A symbolic size counts as 1."""
    shape = shape_of(equation.invars[1])
    spatial = equation.params["dimension_numbers"].rhs_spec[2:]
    return math.prod(shape[d] for d in spatial if isinstance(shape[d], int))


def indexes_last(equation: JaxprEqn) -> bool:
    """Whether a gather or a scatter picks from its array's last dimension."""
    # The two name this field differently, but have it in the same place.
    indexed = tuple(equation.params["dimension_numbers"])[2]
    return len(shape_of(equation.invars[0])) - 1 in indexed


def branch_for(equation: JaxprEqn, platform: str) -> ClosedJaxpr | None:
    """What `lax.platform_dependent` runs on a "cpu", "gpu" or "tpu". None for any other cond."""
    platforms = equation.params.get("branches_platforms")
    if platforms is None:
        return None
    branches = equation.params["branches"]
    wanted = "cuda" if platform == "gpu" else platform
    for branch, names in zip(branches, platforms, strict=True):
        # The default branch has no names.
        if names is None or wanted in names:
            return branch
    return branches[0]
