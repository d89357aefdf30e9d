"""Orders kernels as XLA would, and follows which arrays are alive."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from oarlock._compat.jaxprs import Origin
from oarlock.cost._fusion import Kernel, fuse, sources_of
from oarlock.cost._graph import Graph, Node, Value
from oarlock.cost._heap import Life, packed_bytes
from oarlock.cost.rules import Tensor, bits


class Held(NamedTuple):
    value: Value
    #: None for an argument, a constant or the gaps.
    maker: Node | None
    bytes: int


def stored_bytes(tensor: Tensor, platform: str) -> int:
    """A TPU stores tiles of up to 8 by 128, over the two dimensions that waste least."""
    if platform != "tpu" or not tensor.size or len(tensor.shape) < 2:
        return tensor.bytes

    def padded(second: int, last: int) -> int:
        tile = min(8, 1 << (second - 1).bit_length())
        return tensor.size // (second * last) * -(-second // tile) * tile * -(-last // 128) * 128

    size = min(itertools.starmap(padded, itertools.permutations(tensor.shape, 2)))
    return size * bits(tensor.dtype) // 8


class Program:
    """A graph's kernels in the order that they run, with the copies that running in place needs."""

    def __init__(self, graph: Graph, platform: str) -> None:
        self.graph, self._platform = graph, platform
        sources = sources_of(graph)
        self._outputs = [sources.get(value, value) for value in graph.outputs]
        self.kernels = fuse(graph, platform)
        self.bodies = {k: [Program(b, platform) for b in k.root.bodies] for k in self.kernels}
        #: The arrays that lie in memory which the caller has provided.
        self._provided: set[Value] = set()
        self._add_copies()
        self.kernels = (_breadth_first if platform == "cpu" else self._frugal)(self.kernels)

    def bytes(self, value: Value) -> int:
        return stored_bytes(value.tensor, self._platform)

    def peak(self, is_nested: bool = False) -> list[Held]:
        """What is alive when most is, apart from inputs, and from a nested graph's outputs."""
        homes: dict[Value, Value] = {}
        last: dict[Value, int] = {}
        for step, kernel in enumerate(self.kernels):
            homes |= {new: homes.get(old, old) for new, old in kernel.in_place.items()}
            last |= {homes.get(v, v): step for v in (*kernel.reads, *kernel.root.outputs)}
        results = {homes.get(value, value) for value in self._outputs}
        last |= dict.fromkeys(results, len(self.kernels))
        provided = self._provided | (results if is_nested else set())
        alive: dict[Value, Held] = {}
        # By the last array to use it, the life of each piece of memory.
        lives: dict[Value, Life] = {}
        total, most, found = 0, -1, []
        for step, kernel in enumerate(self.kernels):
            root, first = kernel.root, step
            touched = dict.fromkeys(homes.get(v, v) for v in (*kernel.reads, *root.outputs))
            for value in kernel.reads:
                home = homes.get(value, value)
                if home in alive and last[home] == step and kernel.can_overwrite(value):
                    total -= alive.pop(home).bytes
                    first = lives.pop(home).first if root.outputs[0] not in provided else step
                    break
            for value in root.outputs:
                if value not in homes and value not in provided:
                    alive[value] = Held(value, root, size := self.bytes(value))
                    lives[value], total = Life(size, first, last[value]), total + size
            inside = max((body.peak(True) for body in self.bodies[kernel]), key=_sum, default=[])
            if root.scratch_bytes:
                inside = [Held(Value((root.scratch_bytes,), "uint8"), root, root.scratch_bytes)]
            lives |= {held.value: Life(held.bytes, step, step) for held in inside}
            if total + _sum(inside) > most:
                most, found = total + _sum(inside), [*alive.values(), *inside]
            total -= sum(alive.pop(v).bytes for v in touched if v in alive and last[v] == step)
        if not is_nested and (gaps := packed_bytes(lives.values()) - _sum(found)) > 0:
            found.append(Held(Value((gaps,), "uint8", name="gaps between buffers"), None, gaps))
        return found

    def blocks(self, at_peak: list[Held]) -> list[int]:
        """The sizes that a call allocates: one for each result, and one for all temporaries."""
        results = [
            self.bytes(v) for i, v in enumerate(self._outputs) if i not in self.graph.in_place
        ]
        return [*results, max(0, _sum(at_peak) - sum(results))]

    def _add_copies(self) -> None:
        """XLA overwrites an array only if it can tell that every reader has finished."""
        made = {value for kernel in self.kernels for value in kernel.root.outputs}
        donated = {self.graph.inputs[of] for of in self.graph.in_place.values()}
        seen: set[Value] = set()
        for position, value in enumerate(self._outputs):
            of = self.graph.in_place.get(position)
            stays = of is not None and self.graph.inputs[of] is value
            if not stays and (value not in made or value in seen):
                self._outputs[position] = self._copy(value, len(self.kernels))
            seen.add(value)
        readers = _readers(self.kernels)
        is_safe = self._order()
        heads: dict[Value, Value] = {}
        writers = {value: kernel for kernel in self.kernels for value in kernel.root.outputs}
        for kernel in list(self.kernels):
            taken: set[Value] = set()
            for new, old in kernel.in_place.items():
                is_own = (old in made or old in donated) and old not in taken
                taken.add(old)
                others = (reader for reader in readers[old] if reader is not kernel)
                if old in self._outputs or not (is_own and all(is_safe(r, kernel) for r in others)):
                    old = kernel.in_place[new] = self._copy(old, self.kernels.index(kernel))
                    kernel.reads[old] = []
                    writers[old] = kernel
                heads[new] = heads.get(old, old)
        for to, of in self.graph.in_place.items():
            argument, head = self.graph.inputs[of], heads.get(self._outputs[to], self._outputs[to])
            self._provided.add(head)
            if (writer := writers.get(head)) is None or all(
                writer.can_overwrite(argument) if reader is writer else is_safe(reader, writer)
                for reader in readers[argument]
            ):
                continue
            copy = self._copy(argument, 0)
            for reader in readers[argument]:
                reader.reads[copy] = reader.reads.pop(argument)

    def _copy(self, value: Value, position: int) -> Value:
        following = self.kernels[position : position + 1] or self.kernels[-1:]
        origin = following[0].root.origin if following and position else Origin()
        node = Node("copy", [value], [value.like()], origin)
        self.kernels.insert(position, kernel := Kernel([node], {value: [node]}))
        self.bodies[kernel] = []
        return node.outputs[0]

    def _order(self) -> Callable[[Kernel, Kernel], bool]:
        """Whether one kernel is sure to run before another."""
        bit = {kernel: 1 << index for index, kernel in enumerate(self.kernels)}
        above: dict[Kernel, int] = {}
        for kernel, feeders in _feeders(self.kernels).items():
            above[kernel] = 0
            for feeder in feeders:
                above[kernel] |= above[feeder] | bit[feeder]
        if self._platform == "tpu":
            # This compiler orders what the data leaves open.
            return lambda first, second: not above[first] & bit[second]
        return lambda first, second: bool(above[second] & bit[first])

    def _frugal(self, kernels: list[Kernel]) -> list[Kernel]:
        """Of the kernels that can run, one that frees memory, or else the program's next."""
        feeders, readers = _feeders(kernels), _readers(kernels)
        position = {kernel: index for index, kernel in enumerate(kernels)}
        waiting = {kernel: len(own) for kernel, own in feeders.items()}
        unread = Counter({value: len(own) for value, own in readers.items()})
        unread.update(self._outputs)
        made = {value for kernel in kernels for value in kernel.root.outputs} - self._provided

        def rank(kernel: Kernel) -> tuple[bool, int]:
            freed = sum(self.bytes(v) for v in kernel.reads if v in made and unread[v] == 1)
            taken = sum(self.bytes(v) for v in kernel.root.outputs if v in made)
            # What needs nothing is made just before its first use.
            uses = [position[r] for v in kernel.root.outputs for r in readers[v]]
            return taken > freed, position[kernel] if feeders[kernel] or not uses else min(uses)

        ready = [(rank(k), position[k]) for k in kernels if not waiting[k]]
        heapq.heapify(ready)
        order: dict[Kernel, None] = {}
        while ready:
            if (kernel := kernels[heapq.heappop(ready)[1]]) in order:
                continue
            order[kernel] = None
            unread.subtract(kernel.reads.keys())
            users = dict.fromkeys(r for v in kernel.root.outputs for r in readers[v])
            waiting |= {user: waiting[user] - 1 for user in users}
            for other in (*users, *(r for v in kernel.reads if unread[v] == 1 for r in readers[v])):
                if not waiting[other] and other not in order:
                    heapq.heappush(ready, (rank(other), position[other]))
        return list(order)


def _breadth_first(kernels: list[Kernel]) -> list[Kernel]:
    """The CPU compiler starts each kernel as early as it can, to keep all cores busy.

    Those that can start together come in an order of its own, so the worse is assumed: the largest
    result is made before the others have freed anything.
    """
    waves: dict[Kernel, int] = {}
    for kernel, feeders in _feeders(kernels).items():
        waves[kernel] = 1 + max((waves[feeder] for feeder in feeders), default=0)
    return sorted(kernels, key=lambda k: (waves[k], -sum(v.tensor.bytes for v in k.root.outputs)))


def _readers(kernels: list[Kernel]) -> dict[Value, list[Kernel]]:
    readers = defaultdict(list)
    for kernel in kernels:
        for value in kernel.reads:
            readers[value].append(kernel)
    return readers


def _feeders(kernels: list[Kernel]) -> dict[Kernel, set[Kernel]]:
    makers = {value: kernel for kernel in kernels for value in kernel.root.outputs}
    return {kernel: {makers[v] for v in kernel.reads if v in makers} for kernel in kernels}


def _sum(held: list[Held]) -> int:
    return sum(each.bytes for each in held)
