"""How much of the machine's memory and cores this process may use."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

#: Where /proc and /sys are looked for. Tests point it at a folder of their own.
_ROOT = Path("/")
_UNLIMITED_BYTES = 2**63


def memory_bytes(with_swap: bool = False) -> int:
    """The machine's memory, or its container's limit if that is less, with or without swap."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = min(
        [physical, *_cgroup_limits("memory.max"), *_cgroup_limits("memory.limit_in_bytes")]
    )
    if not with_swap:
        return memory
    meminfo = _words_in("proc/meminfo")
    if "SwapTotal:" not in meminfo:
        # This is a system such as macOS, whose swap grows as it is needed.
        return _UNLIMITED_BYTES
    swap_kib = int(meminfo[meminfo.index("SwapTotal:") + 1])
    swap = min([1024 * swap_kib, *_cgroup_limits("memory.swap.max")])
    return min([memory + swap, *_cgroup_limits("memory.memsw.limit_in_bytes")])


def cores() -> int:
    """How many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_share(seconds: float = 0.1) -> float:
    """How much of its cores this process gets, from 0 to 1, when it keeps them all busy."""
    block = bytes(2**20)
    deadline = time.perf_counter() + seconds

    def busy_seconds(_core: int) -> float:
        start = time.thread_time()
        # Hashing releases the GIL, so the threads run side by side.
        while time.perf_counter() < deadline:
            hashlib.sha256(block)
        return time.thread_time() - start

    with ThreadPoolExecutor(cores()) as pool:
        total = sum(pool.map(busy_seconds, range(cores())))
    return min(1, total / cores() / seconds)


def _cgroup_limits(file_name: str) -> list[int]:
    """The numbers in this file of the process's control group, and of each group above it."""
    words = []
    for line in _words_in("proc/self/cgroup"):
        # A line is "id:controllers:path". Version 2 of cgroups names no controllers.
        controllers, _, path = line.partition(":")[2].partition(":")
        limits_memory = not controllers or "memory" in controllers.split(",")
        if limits_memory and path.startswith("/"):
            innermost = Path(path[1:])
            for group in (innermost, *innermost.parents):
                words += _words_in(Path("sys/fs/cgroup", controllers, group, file_name))
    # A group without a limit says "max".
    return [int(word) for word in words if word.isdigit()]


def _words_in(path: str | Path) -> list[str]:
    try:
        return (_ROOT / path).read_text().split()
    except OSError:
        return []
