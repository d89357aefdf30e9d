"""The tracer's intermediate representation: a jaxpr as a data-flow graph of operations and values.

JAX shares one inner jaxpr between all calls of a function, but the tracer must tell those calls
apart. So calls are inlined, and each gets operations and values of its own. What cannot be inlined
remains as an operation with *bodies*: a loop, a branch, a shard_map, or a call that does more than
its body. Values on the two sides of a body's boundary are linked, so that an analysis can follow
data through control flow without knowing each primitive's calling convention.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from oarlock._compat import jaxprs
from oarlock._compat.jaxprs import Equation, OpenOrClosed, Origin, RuntimeValue

_CONTROL_FLOW = ("scan", "while", "cond", "shard_map")


@dataclass(eq=False, repr=False)
class Value:
    """An argument, a constant, a body's input or an operation's result. It is assigned once.

    Attributes:
        aval: JAX's abstract value. Those of arrays and references have a shape and a dtype.
        producer: The operation whose result it is. A body's input has the operation that owns the
            body, and a constant has the first that takes it. An argument has None.
        constant: A constant's value, and otherwise None.
        name: An argument's name, such as "batch['price']", and otherwise None.
        users: The operations without bodies that take it as an operand.
        flows_to: The values that it becomes by crossing a body's boundary. For example, a loop's
            operand flows to the body's input, and so does the body's output.
        flows_from: The reverse of `flows_to`.
    """

    aval: Any
    producer: "Op | None" = None
    constant: RuntimeValue = None
    name: str | None = None
    users: list["Op"] = field(default_factory=list)
    flows_to: list["Value"] = field(default_factory=list)
    flows_from: list["Value"] = field(default_factory=list)

    @property
    def is_argument(self) -> bool:
        return self.name is not None

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    @property
    def is_array(self) -> bool:
        return isinstance(self.aval, jax.core.ShapedArray)

    @property
    def is_reference(self) -> bool:
        return isinstance(self.aval, jax.ref.AbstractRef)

    @property
    def is_numeric(self) -> bool:
        """Whether it is an array of numbers, and not of booleans or random keys."""
        return self.is_array and jnp.issubdtype(self.aval.dtype, jnp.number)

    @property
    def is_inexact(self) -> bool:
        """Whether it is an array of floating-point or complex numbers, and so can hold a NaN."""
        return self.is_array and jnp.issubdtype(self.aval.dtype, jnp.inexact)

    def mesh_axes(self) -> dict[str, int]:
        """Returns the sizes of the mesh axes that the shard_maps around it split."""
        return {} if self.producer is None else self.producer.mesh_axes()


@dataclass(eq=False, repr=False)
class Body:
    """A straight line of operations: the whole program, a loop's body or condition, or a branch."""

    inputs: list[Value]
    ops: list["Op"]
    outputs: list[Value]


@dataclass(eq=False, repr=False)
class Op:
    """One use of an equation.

    Attributes:
        index: Its number in program order. The arguments take the first numbers.
        equation: The jaxpr's equation, which other operations may share.
        origin: Its source lines and scopes.
        parent: The operation in whose body it lies, or None at the top level.
        inputs: Its operands.
        outputs: Its results.
        bodies: Empty for a simple operation. A while loop has its body and then its condition.
    """

    index: int
    equation: Equation
    origin: Origin
    parent: "Op | None"
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    bodies: list[Body] = field(default_factory=list)

    @property
    def primitive(self) -> str:
        return self.equation.primitive.name

    def enclosing(self) -> list["Op"]:
        """Returns the operations in whose bodies it lies, outermost first."""
        return [] if self.parent is None else [*self.parent.enclosing(), self.parent]

    def walk(self) -> Iterator["Op"]:
        """Yields this operation and all that are nested in it, in program order."""
        yield self
        for body in self.bodies:
            for op in body.ops:
                yield from op.walk()

    def mesh_axes(self) -> dict[str, int]:
        """Returns the sizes of the mesh axes along which it runs once for each shard."""
        sizes: dict[str, int] = {}
        for op in self.enclosing():
            if op.primitive == "shard_map":
                sizes |= jaxprs.manual_axes(op.equation)
        return sizes


class Graph:
    """The graph of a whole program.

    Args:
        jaxpr: The program.
        argument_names: A name for each of its inputs.

    Attributes:
        arguments: The program's inputs.
        body: Its top level.
        ops: Every operation at any depth, in program order.
        values: Every value at any depth.
    """

    def __init__(self, jaxpr: OpenOrClosed, argument_names: Sequence[str]) -> None:
        self.ops: list[Op] = []
        self.values: list[Value] = []
        self._op_indices = itertools.count(len(argument_names))
        self.arguments = self._add_inputs(jaxpr, owner=None)
        for argument, name in zip(self.arguments, argument_names, strict=True):
            argument.name = name
        self.body = self._add_body(jaxpr, self.arguments, None, Origin())

    def _add_value(self, value: Value) -> Value:
        self.values.append(value)
        return value

    def _add_inputs(self, jaxpr: OpenOrClosed, owner: Op | None) -> list[Value]:
        variables = jaxprs.opened(jaxpr)[0].invars
        return [self._add_value(Value(variable.aval, owner)) for variable in variables]

    def _add_body(
        self, jaxpr: OpenOrClosed, inputs: list[Value], parent: Op | None, origin: Origin
    ) -> Body:
        ops: list[Op] = []
        outputs = self._inline(jaxpr, inputs, parent, origin, ops)
        _claim_constants(outputs, parent)
        return Body(inputs, ops, outputs)

    def _inline(
        self,
        callee: OpenOrClosed,
        inputs: list[Value],
        parent: Op | None,
        call_origin: Origin,
        ops: list[Op],
    ) -> list[Value]:
        """Appends the callee's operations to `ops`, and returns its results."""
        jaxpr, constants = jaxprs.opened(callee)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = self._add_value(Value(variable.aval, constant=constant))

        def read(variable: core.Var | core.Literal) -> Value:
            if jaxprs.is_literal(variable):
                return self._add_value(Value(variable.aval, constant=variable.val))
            return values[variable]

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            origin = jaxprs.origin_of(equation, call_origin)
            called = jaxprs.called_jaxpr(equation)
            if called is not None and not _is_more_than_its_body(equation):
                results = self._inline(called, operands, parent, origin, ops)
            else:
                op = self._add_op(equation, origin, parent, operands)
                ops.append(op)
                results = op.outputs
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add_op(
        self, equation: Equation, origin: Origin, parent: Op | None, operands: list[Value]
    ) -> Op:
        op = Op(next(self._op_indices), equation, origin, parent, operands)
        self.ops.append(op)
        _claim_constants(operands, op)
        has_bodies = op.primitive in _CONTROL_FLOW or _is_more_than_its_body(equation)
        is_empty_scan = equation.params.get("length") == 0
        if has_bodies and not is_empty_scan:
            for jaxpr in jaxprs.bodies_of(equation):
                op.bodies.append(self._add_body(jaxpr, self._add_inputs(jaxpr, op), op, origin))
        op.outputs = [self._add_value(Value(variable.aval, op)) for variable in equation.outvars]
        if op.bodies:
            _link_boundaries(op)
        else:
            for operand in dict.fromkeys(operands):
                operand.users.append(op)
        return op


def reachable(
    starts: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]
) -> set[Value]:
    """Returns `starts` and all values that any number of steps to a neighbour lead to."""
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def users_of(value: Value) -> list[Op]:
    """Returns the simple operations that take a value, across any boundaries, in program order."""
    aliases = reachable([value], lambda alias: alias.flows_to)
    users = {op for alias in aliases for op in alias.users}
    return sorted(users, key=lambda op: op.index)


def dependencies_of(value: Value) -> list[Value]:
    """Returns what a value is computed from, and what decides its branch or its iteration."""
    op = value.producer
    if op is None or value.is_constant:
        return []
    if not op.bodies:
        return op.inputs
    if op.primitive == "cond":
        branch_index = op.inputs[0]
        return [*value.flows_from, branch_index]
    if op.primitive == "while":
        condition = op.bodies[1]
        return [*value.flows_from, *condition.outputs]
    return value.flows_from


def _is_more_than_its_body(equation: Equation) -> bool:
    """Returns whether inlining a call would lose something: a sharding, or a remat's barrier."""
    shardings = itertools.chain(*jaxprs.jit_shardings(equation))
    return jaxprs.is_recomputation(equation) or any(s is not None for s in shardings)


def _claim_constants(values: list[Value], op: Op | None) -> None:
    """Gives the constants among `values` a place in the program, if they have none yet."""
    for value in values:
        if value.is_constant and value.producer is None:
            value.producer = op


def _link_boundaries(op: Op) -> None:
    """Fills in `flows_to` and `flows_from` for the values that enter or leave an op's bodies."""
    if op.primitive == "while":
        body, condition = op.bodies
        num_condition_constants, num_body_constants = jaxprs.while_counts(op.equation)
        condition_constants = op.inputs[:num_condition_constants]
        body_operands = op.inputs[num_condition_constants:]
        carry = body.inputs[num_body_constants:]
        _link(body.outputs, op.outputs)
        _link(body_operands, body.inputs)
        _link(body.outputs, carry)
        _link([*condition_constants, *carry], condition.inputs)
        # A loop that never runs returns its initial carry.
        _link(body_operands[num_body_constants:], op.outputs)
        return

    # The first operand of a cond is the branch index, which the branches do not take.
    operands = op.inputs[1:] if op.primitive == "cond" else op.inputs
    for body in op.bodies:
        _link(body.outputs, op.outputs)
        _link(operands, body.inputs)
    if op.primitive == "scan":
        (body,) = op.bodies
        num_constants, num_carried = jaxprs.scan_counts(op.equation)
        _link(body.outputs[:num_carried], body.inputs[num_constants : num_constants + num_carried])


def _link(sources: list[Value], targets: list[Value]) -> None:
    for source, target in zip(sources, targets, strict=True):
        source.flows_to.append(target)
        target.flows_from.append(source)
