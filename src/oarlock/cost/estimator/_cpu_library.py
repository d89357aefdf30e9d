"""Finds what XLA hands to its CPU library in one piece, and stores the arrays that feed it.

Such a region starts at a matrix product, and runs on through elementwise work and reductions, as
the gradient of a softmax or of a layer norm does. The library repeats no work that is also needed
outside the region. So arrays that XLA's own fusion would have computed again must be stored.
"""

from collections import defaultdict
from collections.abc import Hashable

from oarlock.cost.estimator._graph import Graph, Node, Value

#: The library leaves an operation with fewer elements than this to XLA's own loops.
_MIN_ELEMENTS = 4096
_SUPPORTED_KINDS = ("elementwise", "reduction", "free")


def store_library_operands(graph: Graph) -> None:
    """Marks what a region's elementwise work takes from outside it as stored, broadcasts too."""
    producers = graph.producers()
    broadcast_users = _broadcast_users(graph)
    region_of = {node: region for region in _regions(graph) for node in region}
    stored_broadcasts: dict[Hashable, Value] = {}
    nodes = []
    for node in graph.nodes:
        if node in region_of and node.kind == "elementwise":
            region = region_of[node]
            node.inputs = list(node.inputs)
            for position, value in enumerate(node.inputs):
                if value in producers and producers[value] not in region:
                    producers[value].must_store = True
                # A smaller operand is broadcast, and that is work which others may need too.
                key = _broadcast_key(value, node)
                if value.size >= node.size or broadcast_users[key] <= region:
                    continue
                if key not in stored_broadcasts:
                    stored_broadcasts[key] = value.like(node.outputs[0].shape)
                    nodes.append(Node("relayout", [value], [stored_broadcasts[key]], node.origin))
                node.inputs[position] = stored_broadcasts[key]
        nodes.append(node)
    graph.nodes = nodes


def _broadcast_key(value: Value, user: Node) -> Hashable:
    """What identifies the broadcast of an operand to its user's shape. XLA merges equal ones."""
    shape = user.outputs[0].shape if user.outputs else ()
    if isinstance(value.constant, int | float):
        return value.constant, shape
    return value, shape


def _broadcast_users(graph: Graph) -> defaultdict[Hashable, set[Node]]:
    users = defaultdict(set)
    for node in graph.nodes:
        for value in node.inputs:
            users[_broadcast_key(value, node)].add(node)
        if node.name == "logistic":
            # It becomes 1 / (1 + exp(-x)), which broadcasts a 1.
            users[1, node.outputs[0].shape].add(node)
    return users


def _regions(graph: Graph) -> list[set[Node]]:
    """The library's regions. Only the result of a region's last node, its root, leaves it."""
    consumers = graph.consumers()
    outputs = set(graph.outputs)
    root_of: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        if not _is_supported(node):
            continue
        # A node joins the region that all of its users are in. A product takes in nothing.
        user_roots = {
            None if user.kind == "matmul" else root_of.get(user)
            for user in consumers[node.outputs[0]]
        }
        root = user_roots.pop() if len(user_roots) == 1 else None
        if root is None or not outputs.isdisjoint(node.outputs):
            root = node
        root_of[node] = root

    candidates: dict[Node, set[Node]] = defaultdict(set)
    for node, root in root_of.items():
        candidates[root].add(node)
    return [
        region
        for root, region in candidates.items()
        if any(node.kind == "matmul" and node.size == root.size for node in region)
        and any(node.kind == "reduction" for node in region)
    ]


def _is_supported(node: Node) -> bool:
    if node.name == "select_n" or node.size < _MIN_ELEMENTS:
        return False
    return node.kind in _SUPPORTED_KINDS or node.name in ("dot_general", "broadcast_in_dim")
