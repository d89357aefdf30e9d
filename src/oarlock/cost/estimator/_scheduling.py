"""Puts kernels in the order in which XLA would run them, which decides the peak memory."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from oarlock.cost.estimator._graph import Value
from oarlock.cost.estimator._kernels import Kernel, dependencies_of, readers_of, writers_of


def schedule_breadth_first(kernels: Sequence[Kernel]) -> list[Kernel]:
    """The order of the CPU compiler, which starts each kernel early to keep all cores busy.

    Kernels that can start together come in an order of the compiler's own, so the worst is assumed:
    the largest result is made before the others have freed anything.
    """
    wave: dict[Kernel, int] = {}
    for kernel, dependencies in dependencies_of(kernels).items():
        wave[kernel] = 1 + max((wave[dependency] for dependency in dependencies), default=0)

    def priority(kernel: Kernel) -> tuple[int, int]:
        return wave[kernel], -sum(value.bytes for value in kernel.outputs)

    return sorted(kernels, key=priority)


def schedule_for_memory(
    kernels: Sequence[Kernel],
    outputs: Sequence[Value],
    in_donated_memory: Collection[Value],
    bytes_of: Callable[[Value], int],
) -> list[Kernel]:
    """The order of an accelerator's compiler, which keeps memory low.

    Of the kernels that are ready, it takes one that frees as much as it allocates, or else the
    program's next.

    Args:
        kernels: In program order.
        outputs: The arrays that are never freed.
        in_donated_memory: The arrays that are neither allocated nor freed.
        bytes_of: The memory that an array takes.
    """
    dependencies = dependencies_of(kernels)
    readers = readers_of(kernels)
    position = {kernel: index for index, kernel in enumerate(kernels)}
    allocated = writers_of(kernels).keys() - set(in_donated_memory)
    unmet_dependencies = {kernel: len(dependencies[kernel]) for kernel in kernels}
    remaining_reads = Counter({value: len(readers[value]) for value in readers})
    remaining_reads.update(outputs)

    def users_of(kernel: Kernel) -> list[Kernel]:
        return list(dict.fromkeys(user for value in kernel.outputs for user in readers[value]))

    def heap_entry(kernel: Kernel) -> tuple[bool, int, int]:
        """Whether it adds to the memory, when the program needs it, and its position."""
        last_read = [value for value in kernel.reads if remaining_reads[value] == 1]
        freed = sum(bytes_of(value) for value in last_read if value in allocated)
        taken = sum(bytes_of(value) for value in kernel.outputs if value in allocated)
        needed_at = position[kernel]
        if not dependencies[kernel]:
            # What depends on nothing is made just before its first use.
            needed_at = min((position[user] for user in users_of(kernel)), default=needed_at)
        return taken > freed, needed_at, position[kernel]

    ready = [heap_entry(kernel) for kernel in kernels if not dependencies[kernel]]
    heapq.heapify(ready)
    order = []
    scheduled = set()
    while ready:
        kernel = kernels[heapq.heappop(ready)[-1]]
        # A kernel is pushed again whenever its priority may have risen.
        if kernel in scheduled:
            continue
        order.append(kernel)
        scheduled.add(kernel)
        affected = users_of(kernel)
        for user in affected:
            unmet_dependencies[user] -= 1
        for value in kernel.reads:
            remaining_reads[value] -= 1
            if remaining_reads[value] == 1:
                affected += readers[value]
        for other in affected:
            if not unmet_dependencies[other] and other not in scheduled:
                heapq.heappush(ready, heap_entry(other))
    return order
