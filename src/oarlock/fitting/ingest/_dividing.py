"""Divides independent tasks between a job's processes, and gives every result to all."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import pyarrow as pa

from oarlock.data.packing import pack, unpack
from oarlock.runtime.sharing import gather_large

_Task = TypeVar("_Task")


def divided(
    work: Callable[[_Task], list[pa.Array]], tasks: Sequence[_Task], threads: int = 1
) -> list[list[pa.Array]]:
    """Returns the result of each task. All processes call this together, with the same tasks."""
    processes = jax.process_count()
    with ThreadPoolExecutor(threads) as pool:
        own = list(pool.map(work, tasks[jax.process_index() :: processes]))
    if processes == 1:
        return own
    results: list[list[pa.Array]] = []
    for first in range(0, len(tasks), processes):
        received = gather_large(memoryview(pack(own.pop(0))) if own else b"")
        results += map(unpack, received[: len(tasks) - first])
    return results
