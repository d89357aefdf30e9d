"""Turns a function and its arguments' shapes into a graph. Calls are inlined; loops stay."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from oarlock._compat import elements, jaxprs, operations
from oarlock._compat.jaxprs import Origin
from oarlock.cost._graph import Axes, Graph, Node, Value
from oarlock.cost.rules import kind_of

#: From a run: by the `id` of a while or a cond, how often each body ran for each time it did.
Recorded = Mapping[int, list[Fraction]]
#: Each has the value of its one operand.
_SAME_VALUE = ("convert_element_type", "copy", "pvary", "reshard", "stop_gradient")


class Builder:
    def __init__(
        self, platform: str, sizes: Mapping[str, int], trips: int | None, recorded: Recorded
    ) -> None:
        self._platform, self._sizes, self._trips, self._recorded = platform, sizes, trips, recorded
        #: What had to be guessed, as sentences.
        self.unknowns: list[str] = []
        self.symbols: set[str] = set()
        self.constants: dict[int, Value] = {}
        #: Whether any array so far is split between devices.
        self.is_split = False
        self._manual: dict[Any, int] = {}
        self._graph = Graph([])
        self._seen: dict[Any, Node] = {}

    def size(self, size: Any) -> int:
        if not (symbols := operations.symbols_in(size)):
            return int(size)
        self.symbols |= symbols
        return operations.evaluated(size, {name: self._sizes.get(name, 1) for name in symbols})

    def value(self, aval: Any) -> Value:
        shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", None)
        value = Value(tuple(map(self.size, shape)), _dtype_name(dtype))
        if any(map(operations.symbols_in, shape)):
            value.symbolic = tuple(str(n) if operations.symbols_in(n) else n for n in shape)
        # Types name the explicit axes that split an array.
        value.split = split_of(getattr(aval, "sharding", None)) or {}
        return value

    def graph(self, inputs: list[Value], fill: Callable[[], list[Value]]) -> Graph:
        outer = self._graph, self._seen
        graph = self._graph = Graph(inputs)
        self._seen = {}
        graph.outputs = fill()
        graph.prune()
        self._graph, self._seen = outer
        return graph

    def inline(
        self, closed: Any, inputs: Sequence[Value], outer: Origin, constants: Any = None
    ) -> list[Value]:
        jaxpr, own = jaxprs.opened(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, constants or own, strict=True):
            made = self._constant(variable.aval, array)
            values[variable] = self.constants.setdefault(id(array), made)

        def read(variables: Any) -> list[Value]:
            return [
                self._constant(v.aval, v.val) if jaxprs.is_literal(v) else values[v]
                for v in variables
            ]

        for equation in jaxpr.eqns:
            results = self._add(equation, read(equation.invars), jaxprs.origin_of(equation, outer))
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _constant(self, aval: Any, array: Any) -> Value:
        value = self.value(aval)
        value.name, value.is_placed = "a constant", True
        value.split = split_of(getattr(array, "sharding", None)) or {}
        if value.shape == () and isinstance(array, int | float | np.generic | np.ndarray):
            value.constant = np.asarray(array).item() if value.tensor.bytes else None
        return value

    def _add(self, equation: Any, inputs: list[Value], origin: Origin) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if (called := jaxprs.called_jaxpr(equation)) is not None:
            if name == "remat2":
                # Its point is to compute again what has been computed.
                inputs = [self._through("optimization_barrier", v, origin) for v in inputs]
            inputs = self._placed(inputs, params.get("in_shardings"), origin)
            results = self.inline(called, inputs, origin)
            return self._placed(results, params.get("out_shardings"), origin)
        if name == jaxprs.KERNEL and not (self._platform == "cpu" and params["work"]):
            return self._portable(params["portable"], inputs, origin)
        # A fused function's C++ form runs only where XLA does not have to divide it.
        is_native = self._platform == "cpu" and (self._manual or not self.is_split)
        if name != jaxprs.KERNEL and jaxprs.is_ours(equation) and not is_native:
            return self.inline(params["portable"], inputs, origin)
        if name == "cond" and (chosen := operations.branch_for(equation, self._platform)):
            return self.inline(chosen, inputs[1:], origin)
        if name == "sharding_constraint":
            return self._placed(inputs, [params["sharding"]], origin)
        node = Node(name, inputs, [self.value(v.aval) for v in equation.outvars], origin, equation)
        if name == "shard_map":
            return self._shard_map(node)
        special = {"scan": self._scan, "while": self._while, "cond": self._cond}
        if name not in (*special, jaxprs.KERNEL):
            return self._plain(node)
        special.get(name, self._table_kernel)(node)
        return self._append(node)

    def _plain(self, node: Node) -> list[Value]:
        equation, kind = node.equation, kind_of(node.name)
        if kind != "unknown" and not equation.effects:
            operands = (v if v.constant is None else (v.constant, v.dtype) for v in node.inputs)
            key = node.name, repr(equation.params), *operands
            if self._seen.setdefault(key, node) is not node:
                return self._seen[key].outputs
        node.terms = operations.terms(equation, self.size)
        node.is_view = kind == "free" and len(node.inputs) == len(node.outputs) == 1
        if node.name == "optimization_barrier":
            return [self._through(node.name, value, node.origin) for value in node.inputs]
        if node.name in _SAME_VALUE:
            node.outputs[0].constant = node.inputs[0].constant
        if kind == "scatter":
            node.in_place = {0: 0}
        if kind == "collective":
            axes = elements.axes_of(equation)
            groups = equation.params.get("axis_index_groups")
            every = math.prod(self._manual.get(axis, 1) for axis in axes)
            node.devices = len(groups[0]) if groups else every
        if node.name == "ffi_call":
            node.in_place = {to: of for of, to in equation.params["input_output_aliases"]}
        return self._append(node)

    def _portable(self, jaxpr: Any, inputs: list[Value], origin: Origin) -> list[Value]:
        first = len(self._graph.nodes)
        results = self.inline(jaxpr, inputs, origin)
        for node in self._graph.nodes[first:]:
            node.is_ours = True
        return results

    def _table_kernel(self, node: Node) -> None:
        node.call = node.equation.params["work"]
        assert node.call is not None
        node.name = node.call.name
        if node.name == "table_update":
            node.in_place = {i: i for i in range(len(node.outputs))}

    def _scan(self, node: Node) -> None:
        """As XLA gets it: the body slices whole arrays, and writes into whole arrays."""
        constants, carried = jaxprs.scan_counts(node.equation)
        jaxpr, first = node.equation.params["jaxpr"], constants + carried
        sliced = jaxprs.opened(jaxpr)[0].invars[first:]
        given, stacked = len(node.inputs), node.outputs[carried:]
        for value in stacked:
            zeros = Node("broadcast_in_dim", [], [value.like()], node.origin)
            zeros.labels = [], [range(len(value.shape))]
            node.inputs = [*node.inputs, *self._append(zeros)]
        inputs = [value.like() for value in node.inputs]

        def one_row(name: str, operands: list[Value], result: Value) -> Value:
            rank = len(operands[0].shape)
            named = [[None, *range(rank - 1)][rank - len(v.shape) :] for v in (*operands, result)]
            step = Node(name, operands, [result], node.origin, labels=(named[:-1], named[-1:]))  # type: ignore[arg-type]
            step.in_place = {0: 0} if len(operands) > 1 else {}
            return self._append(step)[0]

        def fill() -> list[Value]:
            rows = [
                one_row("dynamic_slice", [whole], self.value(variable.aval))
                for whole, variable in zip(inputs[first:given], sliced, strict=True)
            ]
            results = self.inline(jaxpr, [*inputs[:first], *rows], node.origin)
            return results[:carried] + [
                one_row("dynamic_update_slice", [whole, row], whole.like())
                for whole, row in zip(inputs[given:], results[carried:], strict=True)
            ]

        node.in_place = dict(enumerate([*range(constants, first), *range(given, len(inputs))]))
        node.counts = [Fraction(self.size(node.equation.params["length"]))]
        self._loop(node, inputs, fill)

    def _while(self, node: Node) -> None:
        tests, constants = jaxprs.while_counts(node.equation)
        params, inputs = node.equation.params, [value.like() for value in node.inputs]

        def fill() -> list[Value]:
            results = self.inline(params["body_jaxpr"], inputs[tests:], node.origin)
            test = self.inline(params["cond_jaxpr"], [*inputs[:tests], *results], node.origin)
            return [*results, *test]

        node.in_place = dict(enumerate(range(tests + constants, len(inputs))))
        node.counts = self._recorded.get(id(node.equation))
        if node.counts is None:
            trips = operations.counted_trips(node.equation, [v.constant for v in node.inputs])
            trips = self._trips if trips is None else trips
            if trips is None:
                self.unknowns.append(
                    f"The while loop at {where(node.origin)} is counted once. Give while_trips."
                )
            node.counts = [Fraction(1 if trips is None else trips)]
        self._loop(node, inputs, fill)

    def _loop(self, node: Node, inputs: list[Value], fill: Callable[[], list[Value]]) -> None:
        for position, (inner, outer) in enumerate(zip(inputs, node.inputs, strict=True)):
            inner.constant = None if position in node.in_place.values() else outer.constant
        node.bodies = [self.graph(inputs, fill)]
        node.bodies[0].in_place = node.in_place

    def _cond(self, node: Node) -> None:
        def branch(jaxpr: Any) -> Graph:
            inputs = [value.like() for value in node.inputs]
            return self.graph(inputs, lambda: self.inline(jaxpr, inputs[1:], node.origin))

        node.bodies = list(map(branch, node.equation.params["branches"]))
        node.counts = self._recorded.get(id(node.equation))
        if (index := node.inputs[0].constant) is not None:
            node.counts = [Fraction(i == index) for i in range(len(node.bodies))]
        first, *others = map(_overwritten, node.bodies)
        node.in_place = {to: of for to, of in first.items() if all(o.get(to) == of for o in others)}
        for body in node.bodies:
            body.in_place = node.in_place

    def _shard_map(self, node: Node) -> list[Value]:
        params, outer = node.equation.params, self._manual
        before, after = (
            [NamedSharding(params["mesh"], spec) for spec in params[name]]
            for name in ("in_specs", "out_specs")
        )

        def crossed(source: Value, result: Value) -> Value:
            crossing = Node("shard_map", [source], [result], node.origin, is_view=True)
            result.constant, result.is_placed = source.constant, True
            return self._append(crossing)[0]

        placed, variables = self._placed(node.inputs, before, node.origin), params["jaxpr"].invars
        inputs = [crossed(v, self.value(to.aval)) for v, to in zip(placed, variables, strict=True)]
        self._manual = outer | jaxprs.manual_axes(node.equation)
        results = self.inline(params["jaxpr"], inputs, node.origin)
        self._manual = outer
        for value, sharding in zip(node.outputs, after, strict=True):
            value.split = split_of(sharding) or {}
        return list(map(crossed, results, node.outputs))

    def _placed(self, values: list[Value], shardings: Any, origin: Origin) -> list[Value]:
        results = list(values)
        for position, sharding in enumerate(shardings or ()):
            if (split := split_of(sharding)) is None:
                continue
            if values[position].name and not values[position].is_placed:
                # An argument without a sharding arrives as the function wants it.
                value = values[position]
            else:
                value = results[position] = self._through("reshard", values[position], origin)
            value.split, value.is_placed = split, True
            self.is_split |= bool(split)
        return results

    def _through(self, name: str, value: Value, origin: Origin) -> Value:
        result = Value(value.shape, value.dtype, value.symbolic, value.constant)
        same = range(len(value.shape))
        node = Node(name, [value], [result], origin, labels=([same], [same]), is_view=True)
        return self._append(node)[0]

    def _append(self, node: Node) -> list[Value]:
        self._graph.nodes.append(node)
        return node.outputs


def split_of(sharding: Any) -> dict[int, Axes] | None:
    """None for a sharding that names no mesh."""
    if not isinstance(sharding, NamedSharding):
        return None
    sizes, split = sharding.mesh.shape, {}
    for dimension, part in enumerate(sharding.spec.partitions if sizes else ()):
        names = part if isinstance(part, tuple) else (part,)
        if axes := tuple((name, sizes[name]) for name in names if sizes.get(name, 1) > 1):
            split[dimension] = axes
    return split


def where(origin: Origin) -> str:
    return f"{origin.frame.file}:{origin.frame.line}"


def _dtype_name(dtype: Any) -> str:
    if dtype is None or dtype == jax.dtypes.float0:
        return "token"
    is_key = jnp.issubdtype(dtype, jax.dtypes.extended)
    return f"key{8 * dtype.itemsize}" if is_key else dtype.name


def _overwritten(graph: Graph) -> dict[int, int]:
    """The positions of the outputs that are an input, perhaps changed in place, with its."""
    sources = {value: position for position, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        for to, of in ({0: 0} if node.is_view else node.in_place).items():
            if node.inputs[of] in sources:
                sources[node.outputs[to]] = sources[node.inputs[of]]
    return {to: sources[value] for to, value in enumerate(graph.outputs) if value in sources}
