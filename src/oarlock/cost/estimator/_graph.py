"""A traced function as a graph of operations, which the estimator's passes rewrite in place.

Values and nodes compare by identity, so the passes use them as keys of dicts.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from oarlock._base.table_call import TableCall
from oarlock._compat.dimension_labels import Labels
from oarlock._compat.jaxprs import Origin
from oarlock.cost.rules import Tensor, kind_of, work

#: The kinds of operation that a matrix unit runs.
PRODUCT_KINDS = ("matmul", "convolution")
#: The kinds of operation whose result depends, at each index, only on the operands at that index.
POINTWISE_KINDS = ("elementwise", "transcendental")


class MeshAxis(NamedTuple):
    name: Hashable
    size: int


#: How an array is sharded: by dimension, the mesh axes that split it. Whole ones are left out.
Split = dict[int, tuple[MeshAxis, ...]]


@dataclass(eq=False)
class Value:
    """An array: an argument, a constant, or a result of a node."""

    #: The global shape, until partitioning replaces it with the shape on one device.
    shape: tuple[int, ...]
    dtype: str
    #: The shape as it was traced, if that has symbolic sizes.
    symbolic_shape: tuple[int | str, ...] | None = None
    #: The value of a scalar, if it is known.
    constant: float | None = None
    #: What reports call an argument or a constant. A node's result has no name.
    name: str = ""
    split: Split = field(default_factory=dict)
    #: Whether the program states `split`, so that propagation may not add to it.
    has_fixed_split: bool = False

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.shape, self.dtype)

    @property
    def size(self) -> int:
        """The number of its elements."""
        return self.tensor.size

    @property
    def bytes(self) -> int:
        """Its size without any padding."""
        return self.tensor.bytes

    def like(self, shape: tuple[int, ...] | None = None) -> "Value":
        """A new value with this one's dtype, and with its shape unless another is given."""
        return Value(self.shape if shape is None else shape, self.dtype)


@dataclass(eq=False)
class Node:
    """One operation."""

    #: The name of a primitive, or of an operation that the compiler adds, such as "copy".
    name: str
    inputs: list[Value]
    outputs: list[Value]
    #: The source line and the named scopes that it came from.
    origin: Origin
    #: None for an operation that the compiler adds.
    equation: JaxprEqn | None = None
    #: How many terms make up each output element of a product, a window or a sort.
    terms: Fraction | None = None
    #: Which dimensions of its inputs and outputs are sharded together.
    labels: Labels | None = None
    #: A loop's body or a cond's branches. Their inputs and outputs correspond to the node's.
    bodies: list["Graph"] = field(default_factory=list)
    #: How often each body runs when the node runs once. None means the slowest body, once.
    body_counts: list[Fraction] | None = None
    #: Whether it is a while loop whose trips nothing tells, so that one was assumed.
    has_guessed_trips: bool = False
    #: The position of each output that overwrites an input, with the position of that input.
    in_place: dict[int, int] = field(default_factory=dict)
    #: How many devices take part in a collective.
    devices: int = 1
    #: What a C++ table kernel says about its work.
    table_call: TableCall | None = None
    #: Whether it is part of the XLA form of a table kernel, whose arrays suit the platform already.
    in_table_kernel: bool = False
    #: Whether its output is its first input's memory, so that it does no work.
    is_view: bool = False
    #: Whether its output must be written to memory, however cheap it would be to compute again.
    must_store: bool = False
    #: The memory that it needs only while it runs.
    scratch_bytes: int = 0
    #: The permutation of a transpose.
    permutation: tuple[int, ...] = ()
    #: Whether a CPU gets the first operand of this product transposed, which is slower.
    has_transposed_operand: bool = False

    @property
    def size(self) -> int:
        """The number of elements in its first output."""
        return self.outputs[0].size if self.outputs else 0

    @property
    def kind(self) -> str:
        """Its kind in `rules`, or "control" for a loop or a cond, or "table" for a C++ kernel."""
        if self.bodies:
            return "control"
        if self.table_call is not None:
            return "table"
        return "free" if self.is_view else kind_of(self.name)

    @property
    def traced_equation(self) -> JaxprEqn:
        """The equation of a node that the compiler never adds, such as a product or a loop."""
        assert self.equation is not None
        return self.equation

    def operation_count(self) -> int | None:
        """The arithmetic of one run, on integers as well as floats. None if no rule gives it."""
        inputs = [value.tensor for value in self.inputs]
        outputs = [value.tensor for value in self.outputs]
        return work(self.name, inputs, outputs, self.terms).flops


@dataclass(eq=False)
class Graph:
    """A whole function, a loop's body or a cond's branch, with its nodes in program order."""

    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    #: The position of each output that gets an input's memory, with the position of that input.
    #: These are a function's donations, or the values that a loop carries.
    in_place: dict[int, int] = field(default_factory=dict)

    def graphs(self) -> Iterator["Graph"]:
        """This graph, and all those inside it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.graphs()

    def producers(self) -> dict[Value, Node]:
        """The node that makes each value. Inputs and constants have none."""
        return {value: node for node in self.nodes for value in node.outputs}

    def consumers(self) -> defaultdict[Value, list[Node]]:
        """The nodes that take each value."""
        consumers = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                consumers[value].append(node)
        return consumers

    def view_bases(self) -> dict[Value, Value]:
        """For the output of each view, the array whose memory it is."""
        bases: dict[Value, Value] = {}
        for node in self.nodes:
            if node.is_view:
                bases[node.outputs[0]] = bases.get(node.inputs[0], node.inputs[0])
        return bases

    def prune(self) -> None:
        """Drops the nodes that affect neither the outputs nor anything outside the program."""
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            # JAX gives a collective an effect too, but XLA drops one whose result is unused.
            has_effects = node.equation is not None and bool(node.equation.effects)
            if needed.intersection(node.outputs) or (has_effects and node.kind != "collective"):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
