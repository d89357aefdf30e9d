"""Groups operations into the kernels that XLA would make.

The nodes are visited from last to first. Each is either fused into the kernels of its users, which
then compute it as they go, or is stored and becomes the root of a new kernel. A cheap node can be
both: stored for one user, and computed again for another.
"""

from collections import defaultdict
from typing import NamedTuple

from oarlock.cost.estimator._graph import POINTWISE_KINDS, PRODUCT_KINDS, Graph, Node
from oarlock.cost.estimator._kernels import Kernel

#: The kinds of operation that can compute any one element on demand, inside another's loop.
_FUSIBLE_KINDS = (*POINTWISE_KINDS, "movement", "gather")
#: A node that more kernels than this need is stored, however cheap it is. Assumed.
_MAX_RECOMPUTATIONS = 32


class _Use(NamedTuple):
    """A place where a node's result is needed."""

    #: The root of the kernel that computes `user`.
    root: Node
    user: Node
    #: The position among the inputs of `user`.
    position: int


def fuse(graph: Graph, platform: str) -> list[Kernel]:
    """The kernels of a graph, in program order. Views belong to no kernel."""
    return _Fusion(graph, platform).kernels()


class _Fusion:
    """The data flow of one graph with its views looked through, and the choices made on it."""

    def __init__(self, graph: Graph, platform: str) -> None:
        self._platform = platform
        bases = graph.view_bases()
        self._nodes = [node for node in graph.nodes if not node.is_view]
        self._producers = graph.producers()
        self._outputs = {bases.get(value, value) for value in graph.outputs}
        self._operands = {
            node: [bases.get(value, value) for value in node.inputs] for node in self._nodes
        }
        #: The nodes that take each node's results, with the position among their inputs.
        self._users: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        #: How many operations that cannot be fused lie on the longest path to each node.
        self._depth: dict[Node, int] = {}
        for node in self._nodes:
            depth = 0
            for position, value in enumerate(self._operands[node]):
                if value in self._producers:
                    producer = self._producers[value]
                    self._users[producer].append((node, position))
                    depth = max(depth, self._depth[producer])
            self._depth[node] = depth if self._is_fusible(node) else depth + 1

    def kernels(self) -> list[Kernel]:
        roots_of: dict[Node, list[Node]] = {}
        for node in reversed(self._nodes):
            uses = dict.fromkeys(
                _Use(root, user, position)
                for user, position in self._users[node]
                for root in roots_of[user]
            )
            roots_of[node] = self._choose_roots(node, list(uses))

        members: dict[Node, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for root in roots_of[node]:
                members[root].append(node)
        return [self._kernel_of(members[node]) for node in self._nodes if node in members]

    def _choose_roots(self, node: Node, uses: list[_Use]) -> list[Node]:
        """The roots of the kernels that compute a node. It is among them if it is stored."""
        fusible_uses = [use for use in uses if self._can_fuse(node, use)]
        roots = list(dict.fromkeys(use.root for use in fusible_uses))
        is_stored = (
            node.must_store
            or not uses
            or len(fusible_uses) < len(uses)
            or not self._outputs.isdisjoint(node.outputs)
        )
        if is_stored or len(roots) > 1:
            if not self._is_worth_recomputing(node, roots, is_stored):
                return [node]
            if self._platform == "cpu" and node.name != "broadcast_in_dim":
                # Reductions go to a library first, which repeats no work that others need.
                loops = [root for root in roots if root.kind != "reduction"]
                if len(loops) < len(roots):
                    return [*loops, node]
        return [*roots, node] if is_stored else roots

    def _can_fuse(self, node: Node, use: _Use) -> bool:
        """Whether the kernel of a use can compute the node's elements as it needs them."""
        root, user, position = use
        if position in user.in_place.values():
            # What is to be overwritten has to be in memory.
            return False
        if node.kind in PRODUCT_KINDS and self._platform == "tpu":
            # A TPU applies elementwise work to a product as it comes out of the matrix unit.
            is_same_loop = root.size == node.size and root.kind in _FUSIBLE_KINDS
            return user.kind in POINTWISE_KINDS and is_same_loop
        if not self._is_fusible(node):
            return False
        is_broadcast = user.name == "broadcast_in_dim" and user.size > node.size
        if is_broadcast and node.kind == "transcendental":
            # Each element would be computed many times.
            return False
        if user.kind in PRODUCT_KINDS:
            return self._platform == "tpu" and node.kind != "gather"
        if root.kind == "reduction":
            if root.name.startswith("cum"):
                return False
            is_simple = node.kind in POINTWISE_KINDS or node.name == "broadcast_in_dim"
            return is_simple or self._platform != "cpu"
        if root.kind in ("scatter", "window"):
            return self._platform != "cpu" or root.name == "dynamic_update_slice"
        return self._is_fusible(root) or root.kind in PRODUCT_KINDS

    def _is_fusible(self, node: Node) -> bool:
        if node.kind == "random":
            return self._platform != "cpu"
        return node.kind in _FUSIBLE_KINDS and node.name != "relayout"

    def _is_worth_recomputing(self, node: Node, roots: list[Node], is_stored: bool) -> bool:
        """Whether XLA would compute the node again in each of these kernels."""
        if self._is_expensive(node) or len(roots) > _MAX_RECOMPUTATIONS:
            return False
        if self._reads_no_more_than_its_result(node):
            return True
        # Kernels with nothing unfusible between them can read the node's inputs together.
        return not is_stored and all(self._depth[root] == self._depth[node] for root in roots)

    def _is_expensive(self, node: Node) -> bool:
        if node.name in ("div", "rem"):
            # Dividing by a constant becomes multiplying.
            return node.inputs[1].constant is None and "int" not in node.outputs[0].dtype
        if node.name == "pad" and self._platform == "cpu":
            return True
        return node.kind not in ("elementwise", "movement") and node.name != "dynamic_slice"

    def _reads_no_more_than_its_result(self, node: Node) -> bool:
        """Whether at most one operand is as large as the result. A broadcast counts as small."""
        if node.name == "concatenate":
            return False
        large = set()
        for value in self._operands[node]:
            producer = self._producers.get(value)
            is_broadcast = producer is not None and producer.name in ("broadcast_in_dim", "iota")
            if value.size >= node.size and not is_broadcast:
                large.add(value)
        return len(large) <= 1

    def _kernel_of(self, nodes: list[Node]) -> Kernel:
        kernel = Kernel(nodes)
        internal = {value for node in nodes for value in node.outputs}
        for node in nodes:
            for value in dict.fromkeys(self._operands[node]):
                if value not in internal:
                    kernel.reads.setdefault(value, []).append(node)
        for output, operand in kernel.root.in_place.items():
            kernel.in_place[kernel.outputs[output]] = self._operands[kernel.root][operand]
        return kernel
