"""Rewrites that XLA makes before it fuses, where they change a program's time or memory."""

from oarlock._base.tpu import LANES, WIDEST_UNCOPIED
from oarlock._compat import operations
from oarlock.cost._graph import Graph, Node, Value
from oarlock.cost._library import store_operands

_PRODUCTS = ("dot_general", "conv_general_dilated")


def lower(graph: Graph, platform: str) -> None:
    makers, users, outputs = graph.makers(), graph.users(), set(graph.outputs)
    for node in graph.nodes:
        if node.name in ("transpose", "broadcast_in_dim", "convert_element_type") and node.inputs:
            node.is_view = _is_view(node, makers, users, outputs, platform)
    if platform == "cpu":
        store_operands(graph)
        transposed: dict[object, Value] = {}
        graph.nodes = [new for node in graph.nodes for new in _for_cpu(node, makers, transposed)]
    if platform == "tpu":
        graph.nodes = [new for node in graph.nodes for new in _for_tpu(node)]


def _is_view(
    node: Node,
    makers: dict[Value, Node],
    users: dict[Value, list[Node]],
    outputs: set[Value],
    platform: str,
) -> bool:
    source, result = node.inputs[0], node.outputs[0]
    if node.name != "transpose":
        return source.dtype == result.dtype and source.tensor.size == result.tensor.size
    if _is_in_order(source, node.equation.params["permutation"]):
        return True
    # A product takes its operands, and gives its result, in either order.
    is_made = source in makers and makers[source].name in _PRODUCTS and len(users[source]) == 1
    is_used = result not in outputs and all(user.name in _PRODUCTS for user in users[result])
    return (is_made or is_used) and (len(source.shape) == 2 or platform != "cpu")


def _is_in_order(value: Value, order: tuple[int, ...]) -> bool:
    moved = [d for d in order if value.shape[d] > 1]
    return moved == sorted(moved)


def _for_tpu(node: Node) -> list[Node]:
    """Wide rows that do not fill whole lanes are stored transposed, and copied for a gather."""
    if node.name != "gather" or node.is_ours or len((table := node.inputs[0]).shape) != 2:
        return [node]
    rows, width = table.shape
    if width <= WIDEST_UNCOPIED or width % LANES == 0 or rows < width:
        return [node]
    copy = table.like((rows, width + -width % LANES))
    node.inputs = [copy, *node.inputs[1:]]
    return [Node("relayout", [table], [copy], node.origin), node]


def _for_cpu(node: Node, makers: dict[Value, Node], transposed: dict[object, Value]) -> list[Node]:
    def added(name: str, inputs: list[Value], *outputs: Value) -> Node:
        return Node(name, inputs, list(outputs), node.origin)

    if node.name in _PRODUCTS:
        before, node.inputs = [], list(node.inputs)
        # An operand that is transposed anyway is put straight into the order of the best routine.
        made = [makers.get(value) for value in node.inputs]
        moved = [bool(m and m.name == "transpose" and not m.is_view) for m in made]
        orders, node.is_transposed = operations.operand_orders(node.equation, moved)
        for side, order in enumerate(orders):
            if not _is_in_order(value := node.inputs[side], order):
                if (value, order) not in transposed:
                    transposed[value, order] = value.like()
                    before.append(added("transpose", [value], transposed[value, order]))
                    before[-1].order = order
                node.inputs[side] = transposed[value, order]
        # 16-bit products go through float32.
        narrow = [v.tensor for v in (*node.inputs, *node.outputs) if v.dtype.endswith("float16")]
        node.scratch_bytes = 2 * sum(tensor.bytes for tensor in narrow)
        return [*before, node]
    if node.name == "select_and_scatter_add":
        # The gradient of max pooling finds each maximum's coordinates, and scatters to them.
        (grads, image), rank = node.inputs, len(node.inputs[1].shape)
        counters = [added("iota", [], Value(image.shape, "int32")) for _ in range(rank)]
        found = [grads.like(), *(Value(grads.shape, "int32") for _ in range(rank))]
        search = added("reduce_window", [image, *(c.outputs[0] for c in counters)], *found)
        search.terms = node.terms
        joined = added("concatenate", found[1:], Value((grads.tensor.size, rank), "int32"))
        zeros = added("broadcast_in_dim", [], image.like())
        scatter = added("scatter_add", [*zeros.outputs, *joined.outputs, grads], *node.outputs)
        scatter.in_place = {0: 0}
        return [*counters, search, joined, zeros, scatter]
    if node.kind == "random":
        # Threefry runs as a loop over arrays of the result's size.
        node.scratch_bytes = 4 * node.outputs[0].tensor.bytes
    return [node]
