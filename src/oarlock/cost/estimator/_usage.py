"""Counts the work of one operation: its FLOPs, and the units of each resource that it uses.

`_resources.RESOURCES` says what a unit of each resource is. The bytes that an operation moves
depend on what it is fused with, so `_timing` counts those.
"""

import math

from oarlock._compat import operations
from oarlock.cost._hardware import Hardware, matrix_rate, vector_rate
from oarlock.cost.estimator._graph import PRODUCT_KINDS, Node
from oarlock.cost.rates import table_usage
from oarlock.cost.traffic import distinct_rows

#: By platform, the tile that a product is rounded up to: in terms of the sum, and in output
#: features. They stand for a TPU's matrix unit, a GPU's tensor cores and a CPU's vector registers.
_TILES = {"tpu": (128, 128), "gpu": (16, 16), "cpu": (1, 16)}
#: A TPU makes a product of full float32 precision from this many products of bfloat16.
_EXACT_TPU_PASSES = 6
#: About how many FLOPs an optimizer spends on one element of each of a row's arrays.
_FLOPS_PER_STEPPED_ELEMENT = 4


def flops_of(node: Node, skew: float) -> int | None:
    """The FLOPs that reports show for one run of a node. None if no rule gives them."""
    call = node.table_call
    if call is not None:
        ids = sum(count for _, count in call.tables)
        stepped_rows = 0
        if node.in_place:
            stepped_rows = call.swept if call.swept else distinct_rows(call, skew)
        # Each element of each id's row takes a multiply-add.
        return (2 * ids + _FLOPS_PER_STEPPED_ELEMENT * call.arrays * stepped_rows) * call.dim
    if node.kind in ("control", "free") or node.name == "convert_element_type":
        return 0
    has_floats = any(
        value.dtype.startswith(("float", "bfloat", "complex")) for value in node.inputs
    )
    if has_floats or node.kind in (*PRODUCT_KINDS, "unknown"):
        return node.operation_count()
    return 0


def table_kernel_usage(node: Node, skew: float) -> dict[str, float]:
    """All that one run of a C++ table kernel uses, memory traffic included."""
    call = node.table_call
    assert call is not None
    return table_usage(
        writes=bool(node.in_place),
        ids=sum(count for _, count in call.tables),
        bags=call.bags,
        distinct=distinct_rows(call, skew),
        dim=call.dim,
        arrays=call.arrays,
        row_bytes=call.row_bytes,
        swept=call.swept,
        decays=call.decays,
    )


def operation_usage(node: Node, hardware: Hardware) -> dict[str, float]:
    """What one run of any other operation uses, apart from its bytes and its kernel's launch."""
    kind = node.kind
    count = node.operation_count() or 0
    output_size = sum(value.size for value in node.outputs)
    if kind in PRODUCT_KINDS:
        return _product_usage(node, count, hardware)
    if kind == "pairs":
        return _pairwise_dots_usage(node, count)
    if kind in ("gather", "scatter") and not node.name.startswith("dynamic"):
        return _indexing_usage(node, hardware)
    if kind == "movement" and node.name in ("transpose", "rev", "tile"):
        return {"transpose" if _moves_last_dimension(node) else "shuffle": output_size}
    if kind == "reduction" and node.name.startswith(("cum", "arg")):
        return {"running": count}
    if kind == "window" and len(node.outputs) > 1:
        # It gives the position of each window's maximum, too.
        return {"search": count}
    if kind == "window" and output_size > node.inputs[0].size:
        # This is the gradient of pooling, which searches the windows for each of its results.
        return {"search": output_size * float(node.terms or 1)}
    if kind in ("transcendental", "reduction", "sort", "window"):
        return {kind: count}
    return {"vector": count}


def _product_usage(node: Node, flops: int, hardware: Hardware) -> dict[str, float]:
    """A product's FLOPs are scaled to those of a float32 product that would take as long."""
    equation = node.traced_equation
    result = node.outputs[0]
    features = max(operations.output_features(equation, result.shape), 1)
    dilation = operations.input_dilation(equation)
    if hardware.platform == "cpu":
        # A CPU also multiplies the zeros between the inputs of a transposed convolution.
        flops *= dilation
    terms_tile, features_tile = _TILES[hardware.platform]
    padding = _padding(math.ceil(node.terms or 1), terms_tile) * _padding(features, features_tile)
    float32_flops = flops * padding * matrix_rate(hardware, "float32") / _rate_of(node, hardware)

    # The gradient of a strided convolution is dilated, and takes the slower routine too.
    is_slow = node.has_transposed_operand or dilation > 1
    usage = {f"transposed_{node.kind}" if is_slow else node.kind: float32_flops}
    batch_rank = operations.batch_rank(equation)
    if batch_rank:
        usage["matrices"] = math.prod(result.shape[:batch_rank])
        if is_slow:
            usage["transpose"] = node.inputs[0].size
    if node.kind == "convolution":
        usage["taps"] = operations.window_size(equation) * result.size / features
    return usage


def _rate_of(product: Node, hardware: Hardware) -> float:
    """The peak FLOP/s for a product's dtype and precision."""
    dtype = product.inputs[0].dtype
    rate = matrix_rate(hardware, dtype)
    if dtype == "float32" and operations.is_exact_product(product.traced_equation):
        if hardware.platform == "tpu":
            return rate / _EXACT_TPU_PASSES
        if hardware.platform == "gpu":
            # Tensor cores do not have this precision.
            return vector_rate(hardware)
    return rate


def _padding(size: int, tile: int) -> float:
    """By what factor a positive size grows when it is rounded up to whole tiles."""
    return math.ceil(size / tile) * tile / size


def _pairwise_dots_usage(node: Node, flops: int) -> dict[str, float]:
    """The C++ kernel multiplies about the whole square of fields, and not only the pairs."""
    if node.name.endswith("gradient"):
        # It first spreads each pair's gradient to both of its places in that square.
        return {"matmul": flops, "transpose": 2 * node.inputs[0].size}
    # It first transposes each example's vectors.
    return {"matmul": 2 * flops, "transpose": sum(value.size for value in node.inputs)}


def _indexing_usage(node: Node, hardware: Hardware) -> dict[str, float]:
    """A gather or a scatter pays for each element, for each row, and for each cache miss."""
    array, indices = node.inputs[:2]
    slices = node.outputs[0] if node.kind == "gather" else node.inputs[2]
    rows = indices.size // max(indices.shape[-1], 1)
    usage: dict[str, float] = {}
    if slices.size > rows and operations.indexes_last(node.traced_equation):
        # Each slice is a column, whose elements lie apart. It costs a transpose each way.
        usage["transpose"] = 2 * slices.size
    else:
        usage[node.kind] = slices.size
    usage["index"] = rows
    if array.bytes > hardware.cache_bytes:
        usage["row"] = rows
    return usage


def _moves_last_dimension(node: Node) -> bool:
    """Whether a transpose separates elements that were neighbours in memory."""
    long_dimensions = [d for d in node.permutation if node.inputs[0].shape[d] > 1]
    return bool(long_dimensions) and long_dimensions[-1] != max(long_dimensions)
