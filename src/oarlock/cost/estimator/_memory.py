"""Follows which arrays are alive as a program's kernels run, to find its peak memory."""

from collections.abc import Iterable
from typing import NamedTuple

from oarlock.cost.estimator._graph import Node, Value
from oarlock.cost.estimator._heap import LiveRange, packed_bytes
from oarlock.cost.estimator._kernels import Kernel
from oarlock.cost.estimator._program import Program

#: In bytes. This is glibc's highest mmap threshold on a 64-bit system. A larger block is mapped
#: afresh for every call, and the operating system then has to zero its pages.
_LARGEST_REUSED_BLOCK = 2**25


class Allocation(NamedTuple):
    """An array that takes memory."""

    value: Value
    #: None for an argument, a constant, or the gaps between buffers.
    producer: Node | None
    bytes: int


def allocations_at_peak(program: Program) -> list[Allocation]:
    """What a call has allocated at its fullest moment. Arguments and constants are left out."""
    simulation = _Simulation(program, is_body=False)
    peak = simulation.run()
    gap_bytes = packed_bytes(simulation.live_ranges.values()) - _total_bytes(peak)
    if gap_bytes > 0:
        gaps = Value((gap_bytes,), "uint8", name="gaps between buffers")
        peak.append(Allocation(gaps, None, gap_bytes))
    return peak


def fresh_bytes(program: Program, at_peak: list[Allocation]) -> int:
    """The memory that every call gets new from the operating system, and touches first.

    A call allocates one block for each result that no donation provides, and one for all of its
    temporaries.
    """
    results = [
        program.stored_bytes(value)
        for position, value in enumerate(program.outputs)
        if position not in program.graph.in_place
    ]
    temporaries = _total_bytes(at_peak) - sum(results)
    return sum(block for block in (*results, temporaries) if block > _LARGEST_REUSED_BLOCK)


class _Simulation:
    """Steps through a program, allocating each result and freeing each array after its last use.

    A chain of updates in place has just one buffer, which goes by the first array to lie in it.

    Args:
        program: What to run.
        is_body: Whether it is a loop's body or a branch, whose outputs its caller allocates.
    """

    def __init__(self, program: Program, is_body: bool) -> None:
        self._program = program
        self._buffer_of: dict[Value, Value] = {}
        #: By buffer, the position of the last kernel that needs it.
        self._last_use: dict[Value, int] = {}
        for step, kernel in enumerate(program.kernels):
            for result, overwritten in kernel.in_place.items():
                self._buffer_of[result] = self._buffer(overwritten)
            for value in (*kernel.reads, *kernel.outputs):
                self._last_use[self._buffer(value)] = step
        outputs = set(map(self._buffer, program.outputs))
        self._last_use |= dict.fromkeys(outputs, len(program.kernels))
        #: The buffers whose memory the caller provides.
        self._provided = (
            program.in_donated_memory | outputs if is_body else program.in_donated_memory
        )
        self._alive: dict[Value, Allocation] = {}
        self._alive_bytes = 0
        #: For each piece of memory, by the last buffer to use it.
        self.live_ranges: dict[Value, LiveRange] = {}

    def run(self) -> list[Allocation]:
        """Returns what is allocated when the most is."""
        peak: list[Allocation] = []
        peak_bytes = -1
        for step, kernel in enumerate(self._program.kernels):
            self._allocate_results(kernel, step)
            scratch = self._scratch_of(kernel)
            for allocation in scratch:
                self.live_ranges[allocation.value] = LiveRange(allocation.bytes, step, step)
            if self._alive_bytes + _total_bytes(scratch) > peak_bytes:
                peak = [*self._alive.values(), *scratch]
                peak_bytes = _total_bytes(peak)
            for value in (*kernel.reads, *kernel.outputs):
                if self._dies_at(value, step):
                    self._free(value)
        return peak

    def _allocate_results(self, kernel: Kernel, step: int) -> None:
        first_step = step
        for value in kernel.reads:
            if self._dies_at(value, step) and kernel.can_overwrite(value):
                # The result takes over the memory of an operand that is read for the last time.
                self._free(value)
                if kernel.outputs[0] not in self._provided:
                    first_step = self.live_ranges.pop(self._buffer(value)).first
                break
        for value in kernel.outputs:
            if value in self._buffer_of or value in self._provided:
                continue
            size = self._program.stored_bytes(value)
            self._alive[value] = Allocation(value, kernel.root, size)
            self._alive_bytes += size
            self.live_ranges[value] = LiveRange(size, first_step, self._last_use[value])

    def _scratch_of(self, kernel: Kernel) -> list[Allocation]:
        """What a kernel needs only while it runs. For a loop or a cond, that is its body's peak."""
        root = kernel.root
        if root.scratch_bytes:
            return [Allocation(Value((root.scratch_bytes,), "uint8"), root, root.scratch_bytes)]
        peaks = [_Simulation(body, is_body=True).run() for body in self._program.bodies[root]]
        return max(peaks, key=_total_bytes, default=[])

    def _buffer(self, value: Value) -> Value:
        return self._buffer_of.get(value, value)

    def _dies_at(self, value: Value, step: int) -> bool:
        buffer = self._buffer(value)
        return buffer in self._alive and self._last_use[buffer] == step

    def _free(self, value: Value) -> None:
        self._alive_bytes -= self._alive.pop(self._buffer(value)).bytes


def _total_bytes(allocations: Iterable[Allocation]) -> int:
    return sum(allocation.bytes for allocation in allocations)
