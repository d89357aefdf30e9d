"""The rewrites that XLA makes before it fuses, where they change a program's time or memory."""

from collections.abc import Hashable, Sequence

from oarlock._base.tpu import LANES, WIDEST_UNCOPIED
from oarlock._compat import operations
from oarlock.cost.estimator._cpu_library import store_library_operands
from oarlock.cost.estimator._graph import Graph, Node, Value

_PRODUCTS = ("dot_general", "conv_general_dilated")
#: XLA runs Threefry on a CPU as a loop that holds this many arrays of the result's size.
_THREEFRY_ARRAYS = 4


def lower(graph: Graph, platform: str) -> None:
    """Rewrites a graph for a "cpu", a "gpu" or a "tpu". Those inside it are left as they are."""
    _mark_views(graph, platform)
    if platform == "cpu":
        _lower_for_cpu(graph)
    elif platform == "tpu":
        graph.nodes = [new for node in graph.nodes for new in _lower_for_tpu(node)]


def _mark_views(graph: Graph, platform: str) -> None:
    """Marks the broadcasts, conversions and transposes that move no data."""
    producers = graph.producers()
    consumers = graph.consumers()
    outputs = set(graph.outputs)

    def is_part_of_product(source: Value, result: Value) -> bool:
        """A product can take its operands, and give its result, in either order."""
        if platform == "cpu" and len(source.shape) != 2:
            return False
        is_from_product = source in producers and producers[source].name in _PRODUCTS
        if is_from_product and len(consumers[source]) == 1:
            return True
        return result not in outputs and all(user.name in _PRODUCTS for user in consumers[result])

    for node in graph.nodes:
        if node.name not in ("transpose", "broadcast_in_dim", "convert_element_type"):
            continue
        if not node.inputs:
            continue
        source = node.inputs[0]
        result = node.outputs[0]
        if node.name == "transpose":
            moves_nothing = _keeps_order(source, node.permutation)
            node.is_view = moves_nothing or is_part_of_product(source, result)
        else:
            node.is_view = source.dtype == result.dtype and source.size == result.size


def _keeps_order(value: Value, permutation: Sequence[int]) -> bool:
    """Whether a permutation moves only dimensions of size 1, and so no element."""
    long_dimensions = [d for d in permutation if value.shape[d] > 1]
    return long_dimensions == sorted(long_dimensions)


def _lower_for_tpu(node: Node) -> list[Node]:
    """Copies a table for a gather if its rows are wide, but do not fill whole lanes.

    A TPU stores such a table transposed, and pads it to whole lanes to gather from it. This is how
    libtpu 0.0.42 compiles it for v5e and v6e.
    """
    if node.name != "gather" or node.in_table_kernel or len(node.inputs[0].shape) != 2:
        return [node]
    table = node.inputs[0]
    rows, width = table.shape
    if width <= WIDEST_UNCOPIED or width % LANES == 0 or rows < width:
        return [node]
    padded = table.like((rows, (width // LANES + 1) * LANES))
    node.inputs = [padded, *node.inputs[1:]]
    return [Node("relayout", [table], [padded], node.origin), node]


def _lower_for_cpu(graph: Graph) -> None:
    transposed = {
        node.outputs[0] for node in graph.nodes if node.name == "transpose" and not node.is_view
    }
    store_library_operands(graph)
    rearranged: dict[Hashable, Value] = {}
    nodes = []
    for node in graph.nodes:
        if node.name == "select_and_scatter_add":
            nodes += _expand_max_pool_gradient(node)
            continue
        if node.name in _PRODUCTS:
            nodes += _rearrange_operands(node, transposed, rearranged)
            # A product of 16-bit floats works on float32 copies, which are twice as large.
            narrow = [v for v in (*node.inputs, *node.outputs) if v.dtype.endswith("float16")]
            node.scratch_bytes = 2 * sum(value.bytes for value in narrow)
        elif node.kind == "random":
            node.scratch_bytes = _THREEFRY_ARRAYS * node.outputs[0].bytes
        nodes.append(node)
    graph.nodes = nodes


def _rearrange_operands(
    product: Node, transposed: set[Value], rearranged: dict[Hashable, Value]
) -> list[Node]:
    """Gives a product its operands in the layouts of a CPU's routine. Returns the new transposes.

    Args:
        product: A matrix product or a convolution.
        transposed: The results of the program's own transposes.
        rearranged: The operands that have been rearranged so far, which products can share.
    """
    layouts = operations.cpu_operand_layouts(
        product.traced_equation, [value in transposed for value in product.inputs]
    )
    product.has_transposed_operand = layouts.is_transposed
    product.inputs = list(product.inputs)
    added = []
    for position, order in enumerate(layouts.orders):
        operand = product.inputs[position]
        if _keeps_order(operand, order):
            continue
        if (operand, order) not in rearranged:
            result = operand.like()
            rearranged[operand, order] = result
            added.append(Node("transpose", [operand], [result], product.origin, permutation=order))
        product.inputs[position] = rearranged[operand, order]
    return added


def _expand_max_pool_gradient(node: Node) -> list[Node]:
    """On a CPU, it finds the coordinates of each window's maximum, and scatters to them."""
    grads, image = node.inputs
    origin = node.origin
    rank = len(image.shape)
    positions = [Value(image.shape, "int32") for _ in range(rank)]
    coordinates = [Value(grads.shape, "int32") for _ in range(rank)]
    indices = Value((grads.size, rank), "int32")
    zeros = image.like()
    return [
        *(Node("iota", [], [position], origin) for position in positions),
        Node(
            "reduce_window",
            [image, *positions],
            [grads.like(), *coordinates],
            origin,
            terms=node.terms,
        ),
        Node("concatenate", coordinates, [indices], origin),
        Node("broadcast_in_dim", [], [zeros], origin),
        Node("scatter_add", [zeros, indices, grads], list(node.outputs), origin, in_place={0: 0}),
    ]
