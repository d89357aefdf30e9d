"""Turns a traced function into a graph, much as JAX hands it to XLA.

Calls and shard_maps are inlined, equal operations are merged, and each of Oarlock's kernels takes
the form that it has on the platform. A loop or a cond stays one node, with a graph for each body.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import NamedSharding

from oarlock._base.checks import suggest
from oarlock._compat import elements, jaxprs, operations
from oarlock._compat.dimension_labels import Labels
from oarlock._compat.jaxprs import Origin
from oarlock._compat.trip_counts import counted_trips
from oarlock.cost.estimator._graph import Graph, Node, Value
from oarlock.cost.estimator._recording import BodyCounts
from oarlock.cost.estimator._traced import Traced, pair_donations
from oarlock.cost.estimator._values import ValueFactory, split_of
from oarlock.cost.rules import kind_of

#: The primitives whose result is known if their one operand is.
_KEEP_CONSTANTS = ("convert_element_type", "copy", "pvary", "reshard", "stop_gradient")


class BuiltGraph(NamedTuple):
    graph: Graph
    #: The arrays that the function closes over, which take memory as its arguments do.
    constants: list[Value]
    #: The names in symbolic sizes that were given no number, and so count as 1.
    guessed_sizes: list[str]


def build_graph(
    traced: Traced,
    platform: str,
    sizes: Mapping[str, int],
    while_trips: int | None,
    recorded: BodyCounts,
) -> BuiltGraph:
    """The graph of a function, with global shapes.

    Args:
        traced: The function.
        platform: "cpu", "gpu" or "tpu".
        sizes: The numbers for symbolic sizes, by name.
        while_trips: The trips of a while loop that neither the program nor `recorded` tells.
        recorded: How often the bodies of while loops and conds ran in a real call.

    Raises:
        ValueError: If `sizes` has a name that no shape has.
    """
    factory = ValueFactory(sizes)
    builder = _Builder(factory, platform, while_trips, recorded)
    graph = builder.build(traced)
    for name in sizes:
        if name not in factory.symbols:
            raise ValueError(f"No shape has the size {name!r}. {suggest(name, factory.symbols)}")
    guessed_sizes = sorted(factory.symbols - sizes.keys())
    return BuiltGraph(graph, list(builder.constants.values()), guessed_sizes)


class _Builder:
    """Walks a jaxpr, and appends nodes to the graph that is being filled.

    The methods that add something return the values that stand for its results.
    """

    def __init__(
        self, factory: ValueFactory, platform: str, while_trips: int | None, recorded: BodyCounts
    ) -> None:
        self._factory = factory
        self._platform = platform
        self._while_trips = while_trips
        self._recorded = recorded
        #: By the `id` of its array, so that one which several jaxprs close over counts once.
        self.constants: dict[int, Value] = {}
        #: Whether any array so far is split between devices.
        self._is_sharded = False
        #: The sizes of the mesh axes of the enclosing shard_maps, by name.
        self._manual_axes: dict[Hashable, int] = {}
        self._graph = Graph([])
        #: The nodes of that graph by what they compute, so that equal ones can be merged.
        self._computed: dict[Hashable, Node] = {}

    def build(self, traced: Traced) -> Graph:
        """The graph of a whole function."""
        inputs = [
            self._factory.value(variable) for variable in jaxprs.opened(traced.jaxpr)[0].invars
        ]
        for value, name, array in zip(inputs, traced.names, traced.arrays, strict=True):
            split = split_of(getattr(array, "sharding", None))
            value.name = name
            value.split = split or {}
            value.has_fixed_split = split is not None
            if split:
                self._is_sharded = True
        with self._filling(Graph(inputs)) as graph:
            graph.outputs = self._inline(traced.jaxpr, inputs, Origin())
        graph.in_place = pair_donations(inputs, graph.outputs, traced.donated)
        for output, donor in graph.in_place.items():
            if not graph.outputs[output].split:
                graph.outputs[output].split = dict(inputs[donor].split)
        return graph

    @contextlib.contextmanager
    def _filling(self, graph: Graph) -> Iterator[Graph]:
        """Sends new nodes to `graph`. The block must set its outputs."""
        outer_graph = self._graph
        outer_computed = self._computed
        self._graph = graph
        self._computed = {}
        yield graph
        graph.prune()
        self._graph = outer_graph
        self._computed = outer_computed

    def _append(self, node: Node) -> list[Value]:
        self._graph.nodes.append(node)
        return node.outputs

    def _inline(
        self, closed: Jaxpr | ClosedJaxpr, inputs: Sequence[Value], caller: Origin
    ) -> list[Value]:
        """Adds all of a jaxpr's equations."""
        jaxpr, constants = jaxprs.opened(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, constants, strict=True):
            constant = self._factory.constant(variable, array)
            values[variable] = self.constants.setdefault(id(array), constant)

        def read(variable: Var | Literal) -> Value:
            if isinstance(variable, Literal):
                return self._factory.constant(variable, variable.val)
            return values[variable]

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            results = self._add_equation(equation, operands, jaxprs.origin_of(equation, caller))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add_equation(self, equation: JaxprEqn, inputs: list[Value], origin: Origin) -> list[Value]:
        name = equation.primitive.name
        params = equation.params
        called = jaxprs.called_jaxpr(equation)
        if called is not None:
            if name == "remat2":
                # Its purpose is to compute things again, so they must not be merged.
                inputs = [self._add_view("optimization_barrier", value, origin) for value in inputs]
            inputs = self._constrain(inputs, params.get("in_shardings", ()), origin)
            results = self._inline(called, inputs, origin)
            return self._constrain(results, params.get("out_shardings", ()), origin)
        if jaxprs.has_portable_form(equation) and not self._runs_in_cpp(equation):
            return self._add_xla_form(equation, inputs, origin)
        if name == "cond":
            branch = operations.branch_for(equation, self._platform)
            if branch is not None:
                return self._inline(branch, inputs[1:], origin)
        if name == "sharding_constraint":
            return self._constrain(inputs, [params["sharding"]], origin)

        outputs = [self._factory.value(variable) for variable in equation.outvars]
        node = Node(name, inputs, outputs, origin, equation)
        match name:
            case "shard_map":
                return self._add_shard_map(node)
            case "scan":
                return self._add_scan(node)
            case "while":
                return self._add_while(node)
            case "cond":
                return self._add_cond(node)
            case jaxprs.KERNEL:
                return self._add_table_kernel(node)
        return self._add_primitive(node)

    def _add_primitive(self, node: Node) -> list[Value]:
        """Adds an operation that has no body, unless an equal one has been added."""
        equation = node.traced_equation
        kind = kind_of(node.name)
        if kind != "unknown" and not equation.effects:
            operands = [v if v.constant is None else (v.constant, v.dtype) for v in node.inputs]
            first = self._computed.setdefault((node.name, repr(equation.params), *operands), node)
            if first is not node:
                return first.outputs
        if node.name == "optimization_barrier":
            return [self._add_view(node.name, value, node.origin) for value in node.inputs]

        node.terms = operations.terms(equation, self._factory.number)
        node.is_view = kind == "free" and len(node.inputs) == len(node.outputs) == 1
        if node.name in _KEEP_CONSTANTS:
            node.outputs[0].constant = node.inputs[0].constant
        elif node.name == "transpose":
            node.permutation = equation.params["permutation"]
        elif node.name == "ffi_call":
            aliases = equation.params["input_output_aliases"]
            node.in_place = {output: operand for operand, output in aliases}
        elif kind == "scatter":
            node.in_place = {0: 0}
        elif kind == "collective":
            node.devices = self._group_size(equation)
        return self._append(node)

    def _group_size(self, collective: JaxprEqn) -> int:
        groups = collective.params.get("axis_index_groups")
        if groups:
            return len(groups[0])
        return math.prod(self._manual_axes.get(axis, 1) for axis in elements.axes_of(collective))

    def _add_view(self, name: str, value: Value, origin: Origin) -> Value:
        """Gives the same memory a new value, which can have another sharding or other users."""
        result = Value(value.shape, value.dtype, value.symbolic_shape, value.constant)
        dimensions = range(len(value.shape))
        labels = Labels([dimensions], [dimensions])
        self._append(Node(name, [value], [result], origin, labels=labels, is_view=True))
        return result

    # Oarlock's kernels. Each has a C++ form for CPUs, and a portable one made of XLA's operations.

    def _runs_in_cpp(self, equation: JaxprEqn) -> bool:
        if self._platform != "cpu":
            return False
        if equation.primitive.name == jaxprs.KERNEL:
            return equation.params["work"] is not None
        # The C++ form of a fused function runs only where XLA does not have to partition it.
        return bool(self._manual_axes) or not self._is_sharded

    def _add_xla_form(self, equation: JaxprEqn, inputs: list[Value], origin: Origin) -> list[Value]:
        first_new = len(self._graph.nodes)
        results = self._inline(equation.params["portable"], inputs, origin)
        if equation.primitive.name == jaxprs.KERNEL:
            for node in self._graph.nodes[first_new:]:
                node.in_table_kernel = True
        return results

    def _add_table_kernel(self, node: Node) -> list[Value]:
        call = node.traced_equation.params["work"]
        node.table_call = call
        node.name = call.name
        if call.name == "table_update":
            node.in_place = {position: position for position in range(len(node.outputs))}
        return self._append(node)

    # Loops and branches.

    def _add_scan(self, node: Node) -> list[Value]:
        """Adds a scan as XLA gets it: a loop that slices whole arrays, and writes into whole ones.

        The node's inputs are the constants, the carry, the scanned arrays, and last a buffer for
        each stacked result.
        """
        equation = node.traced_equation
        step = equation.params["jaxpr"]
        constant_count, carry_count = jaxprs.scan_counts(equation)
        first_scanned = constant_count + carry_count
        first_buffer = len(node.inputs)
        buffers = [self._add_zeros(value, node.origin) for value in node.outputs[carry_count:]]
        node.inputs = [*node.inputs, *buffers]
        carried = [*range(constant_count, first_scanned), *range(first_buffer, len(node.inputs))]
        node.in_place = dict(enumerate(carried))
        node.body_counts = [Fraction(self._factory.number(equation.params["length"]))]

        with self._filling(_new_loop_body(node)) as body:
            scanned = body.inputs[first_scanned:first_buffer]
            row_variables = jaxprs.opened(step)[0].invars[first_scanned:]
            rows = [
                self._add_row_read(whole, self._factory.value(variable), node.origin)
                for whole, variable in zip(scanned, row_variables, strict=True)
            ]
            results = self._inline(step, [*body.inputs[:first_scanned], *rows], node.origin)
            stacked = [
                self._add_row_write(whole, row, node.origin)
                for whole, row in zip(
                    body.inputs[first_buffer:], results[carry_count:], strict=True
                )
            ]
            body.outputs = [*results[:carry_count], *stacked]
        node.bodies = [body]
        return self._append(node)

    def _add_zeros(self, template: Value, origin: Origin) -> Value:
        labels = Labels([], [range(len(template.shape))])
        node = Node("broadcast_in_dim", [], [template.like()], origin, labels=labels)
        return self._append(node)[0]

    def _add_row_read(self, whole: Value, row: Value, origin: Origin) -> Value:
        row_labels = range(len(row.shape))
        labels = Labels([[None, *row_labels]], [row_labels])
        return self._append(Node("dynamic_slice", [whole], [row], origin, labels=labels))[0]

    def _add_row_write(self, whole: Value, row: Value, origin: Origin) -> Value:
        row_labels = range(len(row.shape))
        whole_labels = [None, *row_labels]
        node = Node("dynamic_update_slice", [whole, row], [whole.like()], origin, in_place={0: 0})
        node.labels = Labels([whole_labels, row_labels], [whole_labels])
        return self._append(node)[0]

    def _add_while(self, node: Node) -> list[Value]:
        """Adds a while loop whose body also evaluates the condition for the next trip.

        The node's inputs are the condition's constants, the body's constants, the carry, and for
        a loop that does not simply count, the result of the condition before the first trip.
        """
        equation = node.traced_equation
        condition = equation.params["cond_jaxpr"]
        test_count, constant_count = jaxprs.while_counts(equation)
        first_carried = test_count + constant_count
        operand_count = len(node.inputs)
        node.in_place = dict(enumerate(range(first_carried, operand_count)))

        counted = counted_trips(equation, [value.constant for value in node.inputs])
        self._set_trips(node, counted)
        if counted is None:
            # The condition runs once more than the body does, and may be as costly.
            test_inputs = [*node.inputs[:test_count], *node.inputs[first_carried:]]
            node.inputs = [*node.inputs, *self._inline(condition, test_inputs, node.origin)]

        with self._filling(_new_loop_body(node)) as body:
            step_inputs = body.inputs[test_count:operand_count]
            carry = self._inline(equation.params["body_jaxpr"], step_inputs, node.origin)
            test_inputs = [*body.inputs[:test_count], *carry]
            body.outputs = [*carry, *self._inline(condition, test_inputs, node.origin)]
        node.bodies = [body]
        return self._append(node)

    def _set_trips(self, loop: Node, counted: int | None) -> None:
        """Takes a while loop's trips from a run, or else from the program, or else the user."""
        if id(loop.equation) in self._recorded:
            loop.body_counts = self._recorded[id(loop.equation)]
        elif counted is not None:
            loop.body_counts = [Fraction(counted)]
        elif self._while_trips is not None:
            loop.body_counts = [Fraction(self._while_trips)]
        else:
            loop.body_counts = [Fraction(1)]
            loop.has_guessed_trips = True

    def _add_cond(self, node: Node) -> list[Value]:
        """Adds a cond, whose first input is the index of the branch to take."""
        for branch in node.traced_equation.params["branches"]:
            with self._filling(Graph([value.like() for value in node.inputs])) as body:
                body.outputs = self._inline(branch, body.inputs[1:], node.origin)
            node.bodies.append(body)

        index = node.inputs[0].constant
        if index is None:
            node.body_counts = self._recorded.get(id(node.equation))
        else:
            node.body_counts = [Fraction(1 if i == index else 0) for i in range(len(node.bodies))]

        # An output can have an input's memory only if every branch leaves it there.
        first, *others = map(_outputs_in_inputs, node.bodies)
        for output, operand in first.items():
            if all(other.get(output) == operand for other in others):
                node.in_place[output] = operand
        for body in node.bodies:
            body.in_place = node.in_place
        return self._append(node)

    # Shardings.

    def _add_shard_map(self, node: Node) -> list[Value]:
        """Inlines the body, whose shapes are those of one device already, between views."""
        params = node.traced_equation.params
        body = params["jaxpr"]
        in_shardings = [NamedSharding(params["mesh"], spec) for spec in params["in_specs"]]
        operands = self._constrain(node.inputs, in_shardings, node.origin)
        local_inputs = [
            self._add_boundary(operand, self._factory.value(variable), node.origin)
            for operand, variable in zip(operands, body.invars, strict=True)
        ]

        outer_axes = self._manual_axes
        self._manual_axes = outer_axes | jaxprs.manual_axes(node.traced_equation)
        local_results = self._inline(body, local_inputs, node.origin)
        self._manual_axes = outer_axes

        for local, result, spec in zip(
            local_results, node.outputs, params["out_specs"], strict=True
        ):
            result.split = split_of(NamedSharding(params["mesh"], spec)) or {}
            self._add_boundary(local, result, node.origin)
        return node.outputs

    def _add_boundary(self, source: Value, result: Value, origin: Origin) -> Value:
        """Joins a global array and its shard. The view has no labels, so no sharding crosses it."""
        result.constant = source.constant
        result.has_fixed_split = True
        self._append(Node("shard_map", [source], [result], origin, is_view=True))
        return result

    def _constrain(
        self, values: list[Value], shardings: Sequence[object], origin: Origin
    ) -> list[Value]:
        """The values, resharded to those of `shardings` that name a mesh. There may be none."""
        results = list(values)
        for position, sharding in enumerate(shardings):
            split = split_of(sharding)
            if split is None:
                continue
            value = values[position]
            # An argument that has no sharding of its own arrives as the function wants it.
            if value.has_fixed_split or not value.name:
                value = self._add_view("reshard", value, origin)
            value.split = split
            value.has_fixed_split = True
            results[position] = value
            if split:
                self._is_sharded = True
        return results


def _new_loop_body(loop: Node) -> Graph:
    """An empty body for a loop. An input that the loop does not carry keeps its known value."""
    body = Graph([value.like() for value in loop.inputs], in_place=loop.in_place)
    carried = set(loop.in_place.values())
    for position, value in enumerate(loop.inputs):
        if position not in carried:
            body.inputs[position].constant = value.constant
    return body


def _outputs_in_inputs(graph: Graph) -> dict[int, int]:
    """The position of each output that is an input, perhaps updated in place, with the input's."""
    input_of = {value: position for position, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        aliases = {0: 0} if node.is_view else node.in_place
        for output, operand in aliases.items():
            if node.inputs[operand] in input_of:
                input_of[node.outputs[output]] = input_of[node.inputs[operand]]
    return {
        position: input_of[value]
        for position, value in enumerate(graph.outputs)
        if value in input_of
    }
