"""A kernel is a group of operations that run as one loop. Only its last results are stored."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from oarlock.cost.estimator._graph import POINTWISE_KINDS, Node, Value


@dataclass(eq=False)
class Kernel:
    """Operations that XLA fuses. A cheap operation may be computed again in several kernels."""

    #: In program order.
    nodes: list[Node]
    #: The stored arrays that it needs, each with the nodes that read it.
    reads: dict[Value, list[Node]] = field(default_factory=dict)
    #: Each output that overwrites a stored array, with that array.
    in_place: dict[Value, Value] = field(default_factory=dict)

    @property
    def root(self) -> Node:
        """The node whose outputs are stored."""
        return self.nodes[-1]

    @property
    def outputs(self) -> list[Value]:
        return self.root.outputs

    def can_overwrite(self, value: Value) -> bool:
        """Whether its result can take the memory of an array that it reads, element by element."""
        if not self.outputs:
            return False
        result = self.outputs[0]
        if value.size != result.size or value.bytes != result.bytes:
            return False
        return all(node.kind in POINTWISE_KINDS for node in (self.root, *self.reads[value]))


def writers_of(kernels: Sequence[Kernel]) -> dict[Value, Kernel]:
    """The kernel that stores each array. Inputs and constants have none."""
    return {value: kernel for kernel in kernels for value in kernel.outputs}


def readers_of(kernels: Sequence[Kernel]) -> defaultdict[Value, list[Kernel]]:
    """The kernels that read each stored array."""
    readers = defaultdict(list)
    for kernel in kernels:
        for value in kernel.reads:
            readers[value].append(kernel)
    return readers


def dependencies_of(kernels: Sequence[Kernel]) -> dict[Kernel, set[Kernel]]:
    """For each kernel in turn, those whose results it reads."""
    writers = writers_of(kernels)
    return {
        kernel: {writers[value] for value in kernel.reads if value in writers} for kernel in kernels
    }
