"""What the profiler says of the DLRM workload, and what its server costs the step.

python benchmarks/profiler_dlrm.py [FOLDER]     # keeps the captures, if given a folder
"""

import dataclasses
import inspect
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from models import dlrm

import oarlock as ol
from oarlock.profiler.formats.files import load


def with_slow_line(model):
    """The model with a needless sort in its loss, and the "file:line" of that sort."""

    def loss(params, batch, key):
        numbers = batch["numbers"]
        slow = jnp.sort(numbers[:, :, None] * jnp.sin(jnp.arange(16.0)), axis=0).mean()  # planted
        return model.loss(params, batch, key) + 1e-9 * slow

    lines, first = inspect.getsourcelines(loss)
    planted = first + next(i for i, line in enumerate(lines) if line.endswith("# planted\n"))
    return dataclasses.replace(model, loss=loss), f"{__file__}:{planted}"


class Job:
    def __init__(self, model):
        self.model, self.batches = model, model.batches()
        self.step, self.state = jax.jit(model.step, donate_argnums=0), model.init()
        self.run(3)

    def run(self, steps):
        times = []
        for number, batch in enumerate([next(self.batches) for _ in range(steps)]):
            start = time.perf_counter()
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                self.state, loss = self.step(self.state, self.model.prepare(batch))
                jax.block_until_ready((self.state, loss))
            times.append(time.perf_counter() - start)
        return times

    def profile(self, folder):
        with ol.profiler.record(folder) as path:
            times = self.run(10)
        return ol.profiler.read(path), 1000 * np.median(times)


def idle_cost(job, rounds=120):
    """Steps with and without a server, in turn and in both orders."""
    ratios = []
    for i in range(rounds):
        times = {}
        for serves in (True, False) if i % 2 else (False, True):
            server = ol.profiler.start_server(0) if serves else None
            times[serves] = np.median(job.run(3))
            if server:
                server.close()
        ratios.append(times[True] / times[False] - 1)
    error = 2 * np.std(ratios, ddof=1) / len(ratios) ** 0.5
    print(f"step with an idle server: {np.mean(ratios):+.2%} (two standard errors: {error:.2%})")
    # Steps vary by more than the cost, but the processor time that the server takes does not.
    with ol.profiler.start_server(0):
        time.sleep(1)
        start = time.process_time()
        time.sleep(5)
        print(f"an idle server's processor time: {(time.process_time() - start) / 5:.3%} of a core")


def continuous_cost(job, folder, seconds=100):
    """Steps before, during and after continuous profiling, which lasts over several renewals."""

    def mean_step(seconds):
        times, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            times += job.run(5)
        return np.mean(times)

    with ol.profiler.start_server(0) as server:
        before = mean_step(seconds / 4)
        ol.profiler.start_continuous(server.address)
        during = mean_step(seconds)
        paths = ol.profiler.snapshot(server.address, folder)
        ol.profiler.stop_continuous(server.address)
        after = mean_step(seconds / 4)
    steps = ", ".join(f"{1000 * step_s:.1f}" for step_s in (before, during, after))
    print(f"step before, during and after continuous profiling: {steps} ms")
    files = [next(Path(path).iterdir()) for path in paths]
    print("a snapshot's files:", *(f"{file.stat().st_size / 1e6:.0f} MB" for file in files))
    starts = [load(str(file)).origin_ns / 1e9 for file in files]
    gap_s = starts[1] - starts[0] - ol.profiler.read(paths[0]).breakdown.time_us / 1e6
    print(f"not recorded between them: {gap_s:.2f} s")


def main(folder):
    job = Job(dlrm())
    plain_ms = 1000 * np.median(job.run(10))
    before, profiled_ms = job.profile(f"{folder}/plain")
    print(before, end="\n\n")
    print(f"step: {plain_ms:.1f} ms, and {profiled_ms:.1f} ms while profiled")
    placed = [op for op in before.ops if op.source or op.scope]
    direct = sum(op.share for op in placed if not op.is_inferred)
    print(f"time with a source line or scope: {sum(op.share for op in placed):.1%}", end="")
    print(f", or {direct:.1%} without those taken from a neighbour")
    idle_cost(job)
    continuous_cost(job, f"{folder}/continuous")

    del job
    model, planted = with_slow_line(dlrm())
    after, _ = Job(model).profile(f"{folder}/planted")
    first = after.lines[0]
    print(f"planted {planted}; first line {first.name} ({first.share:.0%})")
    print(f"first in the diff: {ol.profiler.diff(before, after).ops[0].source}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
