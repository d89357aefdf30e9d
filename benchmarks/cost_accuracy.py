"""The cost model's step time and peak memory, beside runs on this CPU and the compiler's buffers.

python benchmarks/cost_accuracy.py [--development] [WORD...]

A shared machine changes speed within a minute. So each of several passes calibrates "local" afresh
and then runs every program, and both sides are medians over the passes.
"""

import argparse
import os
import statistics
import tempfile
import time
from unittest import mock

import jax
from cost_programs import DEVELOPMENT, HELD_OUT, Program
from sharding import total_bytes

import oarlock as ol
from oarlock.cost.devices._local import local_hardware

PASSES, WARM_UP, STEPS = 5, 2, 4


def chosen(description: str) -> dict:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="*", help="Only the programs with one of these in the name.")
    parser.add_argument("--development", action="store_true", help="The set to work on rules with.")
    given = parser.parse_args()
    programs = DEVELOPMENT if given.development else HELD_OUT
    return {k: v for k, v in programs.items() if any(word in k for word in given.words or [""])}


class Case:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._batches = [program.batch() for _ in range(WARM_UP + STEPS)]
        self._shapes = jax.eval_shape(program.init), self._batches[0]
        self._jitted = jax.jit(program.step, donate_argnums=0)
        self._step = self._jitted.lower(*self._shapes).compile()
        self.peak_bytes = total_bytes(self._step.memory_analysis())

    def estimate(self, hardware: ol.cost.Hardware) -> ol.cost.Cost:
        return ol.cost.estimate(self._jitted, *self._shapes, hardware=hardware)

    def seconds(self) -> float:
        """The median step. The state is made anew, since all of them would not fit at once."""
        state, times = jax.block_until_ready(self._program.init()), []
        for batch in self._batches:
            start = time.perf_counter()
            state, _ = jax.block_until_ready(self._step(state, batch))
            times.append(time.perf_counter() - start)
        return statistics.median(times[WARM_UP:])


def calibrated() -> ol.cost.Hardware:
    local_hardware.cache_clear()
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        return ol.cost.hardware("local")


def summary(what: str, errors: list[float]) -> str:
    median = statistics.median(map(abs, errors))
    return f"{what}: median error {median:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}"


def report(cases: dict[str, Case], passes: list) -> None:
    time_errors, memory_errors, by_pass = [], [], []
    print("| Program | Step, ms | Predicted | Error | Peak, MB | Predicted | Error |")
    for name, case in cases.items():
        costs = [case.estimate(hardware) for hardware, _ in passes]
        times = [seconds[name] for _, seconds in passes]
        ours = statistics.median(cost.time_s for cost in costs)
        real = statistics.median(times)
        peak = costs[0].peak_memory_bytes
        time_errors.append(ours / real - 1)
        memory_errors.append(peak / case.peak_bytes - 1)
        by_pass.append([abs(c.time_s / t - 1) for c, t in zip(costs, times, strict=True)])
        print(
            f"| {name} | {1e3 * real:.3g} | {1e3 * ours:.3g} | {time_errors[-1]:+.0%} "
            f"| {case.peak_bytes / 1e6:.1f} | {peak / 1e6:.1f} | {memory_errors[-1]:+.0%} |"
        )
    print(summary("Step time", time_errors), summary("Peak memory", memory_errors), sep="\n")
    medians = (f"{statistics.median(errors):.0%}" for errors in zip(*by_pass, strict=True))
    print("Step time in each pass alone:", *medians)


def one_pass(cases: dict[str, Case]) -> tuple[ol.cost.Hardware, dict[str, float]]:
    return calibrated(), {name: case.seconds() for name, case in cases.items()}


if __name__ == "__main__":
    cases = {name: Case(build()) for name, build in chosen(__doc__).items()}
    report(cases, [one_pass(cases) for _ in range(PASSES)])
