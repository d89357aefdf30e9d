"""How much of the machine this process may use. It needs no JAX."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_ROOT = Path("/")


def memory_bytes(with_swap: bool = False) -> int:
    """The machine's memory, or its container's limit if that is less."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = min([memory, *_limits("memory.max"), *_limits("memory.limit_in_bytes")])
    if not with_swap:
        return memory
    listed = _words("proc/meminfo")
    if "SwapTotal:" not in listed:
        # Such as macOS, whose swap grows as it is needed.
        return 2**63
    swap = min([1024 * int(listed[listed.index("SwapTotal:") + 1]), *_limits("memory.swap.max")])
    return min([memory + swap, *_limits("memory.memsw.limit_in_bytes")])


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_share(seconds: float = 0.1) -> float:
    """How much of its cores this process gets, from 0 to 1, when it asks for all of them."""
    block, end = bytes(2**20), time.perf_counter() + seconds

    def spin(_: int) -> float:
        start = time.thread_time()
        # Hashing lets go of the interpreter.
        while time.perf_counter() < end:
            hashlib.sha256(block)
        return time.thread_time() - start

    with ThreadPoolExecutor(cores()) as pool:
        return min(1, sum(pool.map(spin, range(cores()))) / cores() / seconds)


def _limits(name: str) -> list[int]:
    """From this process's control group and those above it, of version 2 or 1."""
    found = []
    for line in _words("proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path.startswith("/") and (not controllers or "memory" in controllers.split(",")):
            for group in (Path(path[1:]), *Path(path[1:]).parents):
                found += _words(Path("sys/fs/cgroup", controllers, group, name))
    return [int(word) for word in found if word.isdigit()]


def _words(path: str | Path) -> list[str]:
    try:
        return (_ROOT / path).read_text().split()
    except OSError:
        return []
