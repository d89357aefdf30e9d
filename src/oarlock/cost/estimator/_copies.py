"""Adds the copies that XLA needs in order to update arrays in place.

A kernel may overwrite an array only if the program owns it, by having made it or by donation, and
if every other reader is sure to have finished. Otherwise it overwrites a copy. This is where a step
pays for updating a table that was not donated.
"""

from typing import NamedTuple

from oarlock._compat.jaxprs import Origin
from oarlock.cost.estimator._graph import Graph, Node, Value
from oarlock.cost.estimator._kernels import Kernel, dependencies_of, readers_of, writers_of


class WithCopies(NamedTuple):
    #: All kernels, each after those whose results it reads.
    kernels: list[Kernel]
    #: The stored array for each of the graph's outputs.
    outputs: list[Value]
    #: The arrays that lie in the memory of a donated input, and so take none of their own.
    in_donated_memory: set[Value]


def insert_copies(graph: Graph, kernels: list[Kernel], platform: str) -> WithCopies:
    """Adds copies to a graph's kernels, and makes the kernels use them."""
    return _CopyInsertion(graph, kernels, platform).run()


class _Ordering:
    """Knows which kernels are sure to run before which."""

    def __init__(self, kernels: list[Kernel], platform: str) -> None:
        self._platform = platform
        # A set of kernels is held as an int with a bit for each, since there may be thousands.
        self._bit = {kernel: 1 << index for index, kernel in enumerate(kernels)}
        self._ancestors: dict[Kernel, int] = {}
        for kernel, dependencies in dependencies_of(kernels).items():
            self._ancestors[kernel] = 0
            for dependency in dependencies:
                self._ancestors[kernel] |= self._ancestors[dependency] | self._bit[dependency]

    def runs_before(self, first: Kernel, second: Kernel) -> bool:
        if self._platform == "tpu":
            # This compiler chooses a safe order wherever the data leaves it open.
            return not self._depends_on(first, second)
        return self._depends_on(second, first)

    def _depends_on(self, kernel: Kernel, other: Kernel) -> bool:
        return bool(self._ancestors[kernel] & self._bit[other])


class _CopyInsertion:
    """The state of the pass for one graph."""

    def __init__(self, graph: Graph, kernels: list[Kernel], platform: str) -> None:
        self._graph = graph
        self._kernels = list(kernels)
        self._bases = graph.view_bases()
        self._made = set(writers_of(kernels))
        # The copies of outputs read arrays too, so they are added before the readers are found.
        self._outputs = self._copy_outputs()
        self._readers = readers_of(self._kernels)
        self._writers = writers_of(self._kernels)
        self._ordering = _Ordering(self._kernels, platform)

    def run(self) -> WithCopies:
        first_in_buffer = self._copy_overwritten_arrays()
        in_donated_memory = set()
        for output, donor in self._graph.in_place.items():
            result = self._outputs[output]
            first = first_in_buffer.get(result, result)
            in_donated_memory.add(first)
            self._protect_donor(self._graph.inputs[donor], self._writers.get(first))
        return WithCopies(self._kernels, self._outputs, in_donated_memory)

    def _copy_outputs(self) -> list[Value]:
        """Gives each output memory of its own. An input that is donated to itself can stay."""
        outputs = []
        seen = set()
        for position, output in enumerate(self._graph.outputs):
            value = self._bases.get(output, output)
            donor = self._graph.in_place.get(position)
            stays = donor is not None and self._graph.inputs[donor] is value
            if stays or (value in self._made and value not in seen):
                outputs.append(value)
            else:
                origin = self._kernels[-1].root.origin if self._kernels else Origin()
                outputs.append(self._insert_copy(value, len(self._kernels), origin))
            seen.add(value)
        return outputs

    def _copy_overwritten_arrays(self) -> dict[Value, Value]:
        """Gives a kernel a copy of each array that it may not overwrite.

        Returns:
            For each result that is written in place, the first array to have had its memory.
        """
        owned = self._made | {self._graph.inputs[donor] for donor in self._graph.in_place.values()}
        first_in_buffer: dict[Value, Value] = {}
        for kernel in list(self._kernels):
            # A kernel may be given one array twice, and can overwrite it only once.
            overwritten = set()
            for result, array in kernel.in_place.items():
                target = array
                if (
                    array not in owned
                    or array in overwritten
                    or self._is_needed_after(array, kernel)
                ):
                    target = self._copy_for(kernel, array)
                    kernel.in_place[result] = target
                overwritten.add(array)
                first_in_buffer[result] = first_in_buffer.get(target, target)
        return first_in_buffer

    def _copy_for(self, kernel: Kernel, array: Value) -> Value:
        """Copies an array just before a kernel, whose root then works on the copy."""
        root = kernel.root
        copy = self._insert_copy(array, self._kernels.index(kernel), root.origin)
        self._writers[copy] = kernel
        kernel.reads[copy] = [root]
        operands = [self._bases.get(value, value) for value in root.inputs]
        if operands.count(array) == 1:
            kernel.reads[array].remove(root)
        return copy

    def _is_needed_after(self, array: Value, kernel: Kernel) -> bool:
        """Whether the array is an output, or another kernel may still have to read it."""
        if array in self._outputs:
            return True
        others = [reader for reader in self._readers[array] if reader is not kernel]
        return not all(self._ordering.runs_before(reader, kernel) for reader in others)

    def _protect_donor(self, donor: Value, writer: Kernel | None) -> None:
        """Makes a donated input's readers read a copy, if `writer` could overwrite it too soon."""
        if writer is None:
            return

        def is_safe(reader: Kernel) -> bool:
            if reader is writer:
                return writer.can_overwrite(donor)
            return self._ordering.runs_before(reader, writer)

        if not all(map(is_safe, self._readers[donor])):
            copy = self._insert_copy(donor, 0, Origin())
            for reader in self._readers[donor]:
                reader.reads[copy] = reader.reads.pop(donor)

    def _insert_copy(self, value: Value, position: int, origin: Origin) -> Value:
        copy = value.like()
        node = Node("copy", [value], [copy], origin)
        self._kernels.insert(position, Kernel([node], reads={value: [node]}))
        return copy
