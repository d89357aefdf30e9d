"""Lists every operation of a program with its cost, times how often its loops run it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from oarlock.cost._hardware import Hardware
from oarlock.cost._results import Array, Op
from oarlock.cost.estimator._graph import Node, Value
from oarlock.cost.estimator._kernels import Kernel
from oarlock.cost.estimator._program import Program
from oarlock.cost.estimator._timing import NodeCost, cache_hit_rates, price_kernel
from oarlock.cost.estimator._usage import flops_of


class Entry(NamedTuple):
    """A node, with what it costs."""

    node: Node
    #: The operation as reports show it, with totals over all of its runs.
    op: Op
    #: The cost of one run.
    cost: NodeCost


class Accountant:
    """Prices programs, and notes the most memory that any one of their kernels needs.

    Args:
        hardware: One device.
        skew: The exponent of Zipf's law for the ids of table kernels.
        lists_unrun: Whether to list the operations of bodies that never run, with a count of 0.

    Attributes:
        largest_kernel_bytes: The most that a kernel reads and writes.
        largest_streamed_bytes: The same, without each kernel's largest input.
    """

    def __init__(self, hardware: Hardware, skew: float, lists_unrun: bool) -> None:
        self._hardware = hardware
        self._skew = skew
        self._lists_unrun = lists_unrun
        self._kernel_numbers = itertools.count()
        self.largest_kernel_bytes = 0
        self.largest_streamed_bytes = 0

    def entries(self, program: Program, runs: Fraction) -> Iterator[Entry]:
        """One for each node of a program that runs `runs` times, and for those of its bodies."""
        costs = {node: NodeCost() for node in program.graph.nodes}
        kernel_number: dict[Node, int] = {}
        # Only a CPU's cache is modelled.
        cache_bytes = self._hardware.cache_bytes if self._hardware.platform == "cpu" else 0
        hit_rates = cache_hit_rates(program.kernels, cache_bytes)
        for kernel in program.kernels:
            number = next(self._kernel_numbers)
            parts = price_kernel(kernel, self._hardware, self._skew, hit_rates[kernel])
            for node, part in parts.items():
                # Copies are in no graph, so they are new here.
                costs.setdefault(node, NodeCost()).add(part)
                # A node in several kernels has the number of the one that stores it, or the first.
                if node is kernel.root or node not in kernel_number:
                    kernel_number[node] = number
            self._note_footprint(kernel, program)

        for node, cost in costs.items():
            yield Entry(node, self._op(node, cost, runs, kernel_number.get(node)), cost)
            if not node.bodies:
                continue
            bodies = program.bodies[node]
            counts = node.body_counts
            if counts is None:
                counts = self._only_the_slowest(bodies, runs)
            for body, count in zip(bodies, counts, strict=True):
                if count or self._lists_unrun:
                    yield from self.entries(body, runs * count)

    def _only_the_slowest(self, branches: Sequence[Program], runs: Fraction) -> list[Fraction]:
        """A count of 1 for the branch that takes longest, and of 0 for the others."""
        times = [sum(entry.op.time_s for entry in self.entries(body, runs)) for body in branches]
        counts = [Fraction(0)] * len(branches)
        counts[times.index(max(times))] = Fraction(1)
        return counts

    def _note_footprint(self, kernel: Kernel, program: Program) -> None:
        inputs = [program.stored_bytes(value) for value, readers in kernel.reads.items() if readers]
        footprint = sum(inputs)
        if not kernel.root.bodies and not any(map(kernel.can_overwrite, kernel.reads)):
            new_results = [value for value in kernel.outputs if value not in kernel.in_place]
            footprint += sum(map(program.stored_bytes, new_results))
        streamed = footprint - max(inputs, default=0)
        self.largest_kernel_bytes = max(self.largest_kernel_bytes, footprint)
        self.largest_streamed_bytes = max(self.largest_streamed_bytes, streamed)

    def _op(self, node: Node, cost: NodeCost, runs: Fraction, kernel: int | None) -> Op:
        flops = flops_of(node, self._skew)
        frame = node.origin.frame
        return Op(
            primitive=node.name,
            inputs=tuple(map(describe_array, node.inputs)),
            outputs=tuple(map(describe_array, node.outputs)),
            count=int(runs) if runs.denominator == 1 else float(runs),
            flops=None if flops is None else round(flops * runs),
            bytes_accessed=round(cost.bytes * runs),
            compute_time_s=float(runs) * cost.compute_s,
            memory_time_s=float(runs) * cost.memory_s,
            time_s=float(runs) * cost.time_s,
            kernel=kernel,
            file=frame.file,
            line=frame.line,
            scope=node.origin.scope,
            backward=node.origin.backward,
        )


def describe_array(value: Value) -> Array:
    """A value as reports show it. A constant is left out if JSON could not hold it."""
    shape = value.shape if value.symbolic_shape is None else value.symbolic_shape
    if isinstance(value.constant, int | float) and math.isfinite(value.constant):
        return Array(shape, value.dtype, value.constant)
    return Array(shape, value.dtype)
