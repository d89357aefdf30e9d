"""A table step beside FBGEMM's, and the bandwidth floor. Run by `make benchmark`."""

import argparse
import contextlib
import dataclasses
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from timing import Remote, check_same_update, median_ms
from workloads import CASES, Workload


def bytes_per_s(threads: int) -> float:
    """Read and written, in the quickest of several copies that no cache can hold."""
    sources = [np.ones(2**26, np.float32) for _ in range(threads)]
    targets, times = [x.copy() for x in sources], []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.copyto, targets, sources))
            times.append(time.perf_counter() - start)
    return 2 * threads * sources[0].nbytes / min(times)


def check(workload: Workload, ours: Remote, *peers: Remote) -> str:
    batch = next(workload.batches())
    np.testing.assert_allclose(ours.vectors(batch), peers[0].vectors(batch), rtol=1e-4, atol=1e-5)
    if workload.l2 or not workload.rule:
        return "lookups agree"
    return f"updates agree within {check_same_update(workload, ours, *peers):.0e}"


def compare(name: str, workload: Workload, python: str, rate: float, other: str | None) -> None:
    with contextlib.ExitStack() as stack:
        sides = {
            "Oarlock": stack.enter_context(Remote(sys.executable, "ours", "Oarlock", workload))
        }
        for side, huge in {"FBGEMM": "0", "on huge pages": "1"}.items():
            peer = Remote(python, "peer", "FBGEMM", workload, THP_MEM_ALLOC_ENABLE=huge)
            sides[side] = stack.enter_context(peer)
        agreement = check(workload, *sides.values())
        if other:
            side = Remote(other, "ours", "Oarlock", workload)
            sides["other checkout"] = stack.enter_context(side)
        elif name.endswith(", Adagrad"):
            tenth = dataclasses.replace(workload, rows=workload.rows // 10)
            small = Remote(sys.executable, "ours", "Oarlock", tenth)
            sides["Oarlock with a tenth of the rows"] = stack.enter_context(small)
        ms = median_ms(sides)
    speed_up = min(ms["FBGEMM"], ms["on huge pages"]) / ms["Oarlock"]
    if name.endswith("Adagrad"):
        ms["floor"] = 1000 * workload.bytes_moved() / rate
    times = ", ".join(f"{side} {value:.1f}" for side, value in ms.items())
    print(f"{name}: {speed_up:.2f}x; {times} ms; {agreement}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="a Python that has torch and fbgemm-gpu-cpu")
    parser.add_argument("words", nargs="*", help="only the cases whose name has one of these")
    parser.add_argument("--other", help="the Python of another checkout, to time as well")
    arguments = parser.parse_args()
    rate = bytes_per_s(len(os.sched_getaffinity(0)))
    print(f"A copy moves {rate / 1e9:.1f} GB/s.")
    for name, workload in CASES.items():
        if not arguments.words or any(word in name for word in arguments.words):
            compare(name, workload, arguments.peer_python, rate, arguments.other)
