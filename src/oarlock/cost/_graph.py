"""A traced function as a graph of operations, which the cost model's passes rewrite."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from oarlock._base.table_call import TableCall
from oarlock._compat.jaxprs import Origin
from oarlock._compat.operations import Labels
from oarlock.cost.rules import Tensor, kind_of

#: The mesh axes that split one dimension, each with its size.
Axes = tuple[tuple[Any, int], ...]


@dataclass(eq=False)
class Value:
    #: On one device, once `_sharding` has run.
    shape: tuple[int, ...]
    dtype: str
    #: The shape as traced, if it has symbolic sizes.
    symbolic: tuple[int | str, ...] | None = None
    #: A scalar's value, if it is known.
    constant: Any = None
    #: What an argument or a constant is called.
    name: str = ""
    #: By dimension. Those that are left out are whole.
    split: dict[int, Axes] = field(default_factory=dict)
    #: Whether `split` was given, and is not for propagation to add to.
    is_placed: bool = False

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.shape, self.dtype)

    def like(self, shape: tuple[int, ...] | None = None) -> "Value":
        return Value(self.shape if shape is None else shape, self.dtype)


@dataclass(eq=False)
class Node:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    origin: Origin
    #: None for an operation that the compiler adds.
    equation: Any = None
    terms: Fraction | None = None
    labels: Labels | None = None
    #: A loop's body or a cond's branches, whose inputs and outputs are the node's.
    bodies: list["Graph"] = field(default_factory=list)
    #: How often each body runs. None: the dearest one, once.
    counts: list[Fraction] | None = None
    #: Output positions, each with that of the input which it overwrites.
    in_place: dict[int, int] = field(default_factory=dict)
    #: How many devices take part in a collective.
    devices: int = 1
    call: TableCall | None = None
    #: Whether its output is its first input's memory.
    is_view: bool = False
    #: Whether its output is stored, however cheap it would be to compute again.
    is_stored: bool = False
    scratch_bytes: int = 0
    #: Whether it is part of a table kernel, whose arrays are laid out for the platform.
    is_ours: bool = False
    #: The permutation of a transpose that the compiler adds.
    order: tuple[int, ...] = ()
    #: Whether a CPU multiplies its first operand transposed, which takes a slower routine.
    is_transposed: bool = False

    @property
    def size(self) -> int:
        """The elements of its first output."""
        return self.outputs[0].tensor.size if self.outputs else 0

    @property
    def kind(self) -> str:
        if self.bodies or self.call:
            return "control" if self.bodies else "table"
        return "free" if self.is_view else kind_of(self.name)


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    #: Output positions, each with that of the input whose memory it gets.
    in_place: dict[int, int] = field(default_factory=dict)

    def graphs(self) -> Iterator["Graph"]:
        """This one and all those inside it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.graphs()

    def makers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def users(self) -> dict[Value, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found[value].append(node)
        return found

    def prune(self) -> None:
        """Drop the nodes that have no effect on the outputs or on anything else."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            has_effect = node.equation is not None and node.equation.effects
            if needed.intersection(node.outputs) or (has_effect and node.kind != "collective"):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
