"""Static analyses: what a graph tells about its values before anything runs.

Each is a reachability question on the data-flow graph, and is answered when first asked.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

import jax

from oarlock._compat import elements, jaxprs
from oarlock.tracer._graph import Graph, Op, Value, dependencies_of, reachable
from oarlock.tracer._tables import find_tables, scanned_values

#: These turn an infinity in any element of any operand into a result that is not finite.
_PRESERVE_INFINITY = frozenset(
    """abs add add_any broadcast_in_dim concatenate convert_element_type copy dot_general log mul
    name neg psum psum_invariant pvary reduce_sum reshape sqrt square squeeze stack stop_gradient
    sub transpose""".split()  # noqa: SIM905
)
#: These collectives give each shard along their axes a different result.
_VARY_BY_SHARD = ("axis_index", "all_to_all", "reduce_scatter", "ppermute")


class Analysis:
    """A graph, with the results of the analyses of it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @functools.cached_property
    def tables(self) -> dict[Value, Value]:
        """Every version of an embedding table, and the argument or constant that it started as."""
        return find_tables(self.graph)

    @functools.cached_property
    def live(self) -> set[Value]:
        """The values that a result or an effect depends on. The others are dead code."""
        effects = [op for op in self.graph.ops if not op.bodies and jaxprs.has_effects(op.equation)]
        return reachable([*self.graph.body.outputs, *_operands_of(effects)], dependencies_of)

    @functools.cached_property
    def intolerant_of_infinity(self) -> set[Value]:
        """The values in which any infinity is sure to make a result of the program non-finite."""
        results = [value for value in self.graph.body.outputs if value.is_inexact]
        return reachable(results, _sure_sources_of_infinity)

    def is_backward(self, op: Op) -> bool:
        """Returns whether an operation is there only for a derivative.

        JAX computes a derivative's factors, such as 0.5 / sqrt(x), on the way forward. Those count
        as backward too.
        """
        if op.origin.backward:
            return True
        return op.origin.differentiated and self._primal.isdisjoint(op.outputs)

    def varies(self, value: Value, axis: str) -> bool:
        """Returns whether the shards along a shard_map's axis may hold different data for it."""
        return value in self._varying[axis]

    @functools.cached_property
    def _primal(self) -> set[Value]:
        """The values that the program would compute even without its backward pass."""
        graph = self.graph
        # The loss that `grad` drops is still in the graph, with no user.
        unused = [value for value in graph.values if not value.users and not value.flows_to]
        undifferentiated = [op for op in graph.ops if not (op.origin.differentiated or op.bodies)]

        def forward_dependencies(value: Value) -> list[Value]:
            if value.producer is not None and value.producer.origin.backward:
                return []
            return dependencies_of(value)

        needed = [*graph.body.outputs, *unused, *_operands_of(undifferentiated)]
        return reachable(needed, forward_dependencies)

    @functools.cached_property
    def _varying(self) -> dict[str, set[Value]]:
        """For each axis of a shard_map, the values that may differ between its shards."""
        dependents = defaultdict(list)
        for value in self.graph.values:
            for dependency in dependencies_of(value):
                dependents[dependency].append(value)
        axes = {axis for op in self.graph.ops for axis in op.mesh_axes()}
        return {axis: _varying_along(axis, self.graph, dependents) for axis in axes}


def _operands_of(ops: Iterable[Op]) -> list[Value]:
    return [value for op in ops for value in op.inputs]


def _sure_sources_of_infinity(value: Value) -> list[Value]:
    """Returns the values in which any infinity is sure to make this one non-finite."""
    op = value.producer
    if op is None or value.is_constant:
        return []
    if not op.bodies:
        if op.primitive in _PRESERVE_INFINITY:
            return [operand for operand in op.inputs if operand.is_inexact]
        # An infinite numerator survives a division, but an infinite denominator gives zero.
        if op.primitive == "div" and op.inputs[0].is_inexact:
            return [op.inputs[0]]
        return []
    if op.primitive not in ("scan", "while", "cond"):
        return value.flows_from
    if value not in op.outputs:
        return []
    if op.primitive == "cond" or value in scanned_values(op):
        return value.flows_from

    # A loop's carry must also keep the infinity from each iteration to the next, as a sum does.
    if op.primitive == "scan":
        num_constants, _ = jaxprs.scan_counts(op.equation)
    else:
        _, num_constants = jaxprs.while_counts(op.equation)
    body = op.bodies[0]
    position = op.outputs.index(value)
    carry = body.inputs[num_constants + position]
    is_kept = carry in reachable([body.outputs[position]], _sure_sources_of_infinity)
    return carry.flows_from if is_kept else []


def _varying_along(axis: str, graph: Graph, dependents: Mapping[Value, list[Value]]) -> set[Value]:
    def varying_dependents(value: Value) -> list[Value]:
        return [later for later in dependents[value] if not _ends_variation(later, axis)]

    starts = [value for op in graph.ops for value in _begins_variation(op, axis)]
    return reachable(starts, varying_dependents)


def _begins_variation(op: Op, axis: str) -> list[Value]:
    """Returns the values by which an operation makes the shards along `axis` differ."""
    if op.primitive == "shard_map":
        pairs = zip(op.bodies[0].inputs, op.equation.params["in_specs"], strict=True)
        return [value for value, spec in pairs if axis in jax.tree.leaves(tuple(spec))]
    if op.primitive in _VARY_BY_SHARD and axis in elements.axes_of(op.equation):
        return op.outputs
    return []


def _ends_variation(value: Value, axis: str) -> bool:
    """Returns whether a value does not inherit its dependencies' variation along `axis`."""
    op = value.producer
    assert op is not None
    if op.primitive == "shard_map":
        return axis in jaxprs.manual_axes(op.equation)
    spans_whole_axis = op.equation.params.get("axis_index_groups") is None
    is_replicating = op.primitive in elements.REPLICATING and spans_whole_axis
    return is_replicating and axis in elements.axes_of(op.equation)
