"""Says which dimensions of an equation's operands and results belong together.

Each dimension gets a label, as in an einsum. Dimensions with the same label can be split between
devices together, and one that is labelled None cannot be split. A label that the inputs have and
the outputs lack is summed over. The cost model propagates shardings along these labels.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

_Shape = tuple[int, ...]


class Labels(NamedTuple):
    """For each input and each output of an operation, a label for each of its dimensions."""

    inputs: Sequence[Sequence[Hashable]]
    outputs: Sequence[Sequence[Hashable]]


def labels_of(
    equation: JaxprEqn, kind: str, inputs: Sequence[_Shape], outputs: Sequence[_Shape]
) -> Labels:
    """The labels of an equation, given its kind in the cost model's rules and its shapes."""
    name = equation.primitive.name
    if name == "dot_general":
        return _of_dot(equation, inputs, outputs[0])
    if name == "conv_general_dilated":
        return _of_convolution(equation, inputs, outputs[0])
    if name == "broadcast_in_dim":
        placed = zip(inputs[0], equation.params["broadcast_dimensions"], strict=True)
        operand = [dimension if size > 1 else None for size, dimension in placed]
        return Labels([operand, *map(_unlabelled, inputs[1:])], [range(len(outputs[0]))])
    if name == "transpose":
        return Labels([range(len(inputs[0]))], [equation.params["permutation"]])
    if name in ("stack", "unstack") or (kind == "reduction" and not name.startswith("cum")):
        return _of_rank_change(equation, inputs, outputs, is_summed=kind == "reduction")
    if name in ("reshape", "squeeze"):
        return _of_reshape(inputs[0], outputs[0])
    if name == "gather" or name.startswith("scatter"):
        return _of_indexing(equation, inputs, outputs[0])
    if kind == "unknown" or not outputs:
        return Labels(list(map(_unlabelled, inputs)), list(map(_unlabelled, outputs)))
    return _by_position(
        equation, inputs, outputs, broadcasts=kind in ("elementwise", "transcendental")
    )


def _unlabelled(shape: _Shape) -> list[Hashable]:
    return [None] * len(shape)


def _of_dot(equation: JaxprEqn, inputs: Sequence[_Shape], result: _Shape) -> Labels:
    """A dimension that reaches the result is labelled with its position there."""
    contracted, batch = equation.params["dimension_numbers"]
    # The result has the batch dimensions first, and then the free ones of each operand in turn.
    free_positions = iter(range(len(batch[0]), len(result)))
    operands = []
    for side, shape in enumerate(inputs):
        labels: list[Hashable] = []
        for dimension in range(len(shape)):
            if dimension in batch[side]:
                labels.append(tuple(batch[side]).index(dimension))
            elif dimension in contracted[side]:
                labels.append(("sum", tuple(contracted[side]).index(dimension)))
            else:
                labels.append(next(free_positions))
        operands.append(labels)
    return Labels(operands, [range(len(result))])


def _of_convolution(equation: JaxprEqn, inputs: Sequence[_Shape], output: _Shape) -> Labels:
    """The batch and the features can be split, unless they are grouped. Space cannot."""
    params = equation.params
    image_spec, kernel_spec, result_spec = params["dimension_numbers"]
    image = _unlabelled(inputs[0])
    kernel = _unlabelled(inputs[1])
    result = _unlabelled(output)
    if params["batch_group_count"] == 1:
        image[image_spec[0]] = result[result_spec[0]] = "batch"
    if params["feature_group_count"] == 1:
        image[image_spec[1]] = kernel[kernel_spec[1]] = "sum"
        kernel[kernel_spec[0]] = result[result_spec[1]] = "features"
    return Labels([image, kernel], [result])


def _of_rank_change(
    equation: JaxprEqn, inputs: Sequence[_Shape], outputs: Sequence[_Shape], is_summed: bool
) -> Labels:
    """A reduction, a stack or an unstack: one side has dimensions that the other lacks."""
    params = equation.params
    extra = params.get("axes", params.get("dimensions", (params.get("axis"),)))
    rank = max(map(len, [*inputs, *outputs]))
    longer = [d if is_summed or d not in extra else None for d in range(rank)]
    shorter = [d for d in range(rank) if d not in extra]

    def labels(shape: _Shape) -> Sequence[Hashable]:
        return longer if len(shape) == rank else shorter[: len(shape)]

    return Labels(list(map(labels, inputs)), list(map(labels, outputs)))


def _of_reshape(operand: _Shape, result: _Shape) -> Labels:
    """A dimension goes with the one on the other side that has as many elements before it."""

    def labels(shape: _Shape) -> list[Hashable]:
        return [math.prod(shape[:d]) if size > 1 else None for d, size in enumerate(shape)]

    result_labels = labels(result)
    operand_labels = [label if label in result_labels else None for label in labels(operand)]
    return Labels([operand_labels], [result_labels])


def _of_indexing(equation: JaxprEqn, inputs: Sequence[_Shape], output: _Shape) -> Labels:
    """A gather or a scatter. "Slices" are the result of the one, and the updates of the other."""
    is_gather = equation.primitive.name == "gather"
    array, indices = inputs[:2]
    slices = output if is_gather else inputs[2]
    # The two name these fields differently, but have them in the same order.
    numbers = tuple(equation.params["dimension_numbers"])
    window_dims, collapsed_dims, _, array_batch_dims, index_batch_dims = numbers[:5]

    array_labels: list[Hashable] = [("array", d) for d in range(len(array))]
    # The last dimension of the indices holds the coordinates of one slice.
    index_labels: list[Hashable] = [*(("index", d) for d in range(len(indices) - 1)), None]
    for array_dim, index_dim in zip(array_batch_dims, index_batch_dims, strict=True):
        index_labels[index_dim] = array_labels[array_dim]

    sliced_dims = [d for d in range(len(array)) if d not in (*collapsed_dims, *array_batch_dims)]
    array_dim_of = dict(zip(window_dims, sliced_dims, strict=True))
    remaining_index_labels = iter(index_labels)
    slice_labels = []
    for dimension, size in enumerate(slices):
        if dimension not in array_dim_of:
            slice_labels.append(next(remaining_index_labels))
            continue
        array_dim = array_dim_of[dimension]
        if size != array[array_dim]:
            # A window over part of a dimension may lie on any device.
            array_labels[array_dim] = None
        slice_labels.append(array_labels[array_dim])

    if is_gather:
        return Labels([array_labels, index_labels], [slice_labels])
    return Labels([array_labels, index_labels, slice_labels], [array_labels])


def _by_position(
    equation: JaxprEqn, inputs: Sequence[_Shape], outputs: Sequence[_Shape], broadcasts: bool
) -> Labels:
    """Ties the dimensions that have the same position and size in all arrays of the result's rank.

    The axis that the operation works along, as a sort or a concatenation does, cannot be split.
    """
    working_axis = equation.params.get("axis", equation.params.get("dimension"))
    rank = len(outputs[0])
    full_rank_shapes = [shape for shape in (*inputs, *outputs) if len(shape) == rank]
    tied = set()
    for dimension in range(rank):
        sizes = {shape[dimension] for shape in full_rank_shapes}
        if broadcasts:
            sizes.discard(1)
        if len(sizes) == 1 and dimension != working_axis:
            tied.add(dimension)

    def labels(shape: _Shape) -> list[Hashable]:
        if len(shape) != rank:
            return _unlabelled(shape)
        return [d if d in tied and size > 1 else None for d, size in enumerate(shape)]

    return Labels(list(map(labels, inputs)), list(map(labels, outputs)))
