"""Divides independent tasks between a job's processes, and gives every result to all."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import pyarrow as pa

from oarlock.data.packing import pack, unpack
from oarlock.data.threads import MAX_THREADS, in_parallel
from oarlock.runtime.sharing import gather_large

_Task = TypeVar("_Task")


def divided(
    work: Callable[[_Task], pa.Array], tasks: Sequence[_Task], max_threads: int = MAX_THREADS
) -> list[pa.Array]:
    """Returns the result of each task. All processes call this together, with the same tasks."""
    processes = jax.process_count()
    own = in_parallel(work, tasks[jax.process_index() :: processes], max_threads)
    if processes == 1:
        return own
    received = gather_large(memoryview(pack(own)) if own else b"")
    by_process = list(map(unpack, received[: len(tasks)]))
    return [by_process[number % processes][number // processes] for number in range(len(tasks))]
