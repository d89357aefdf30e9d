"""Times several implementations in turn, so that the machine's noise falls on all alike."""

import functools
import importlib
import os
import pickle
import subprocess
import sys
import time

import numpy as np
from workloads import Workload


class Timed:
    """Feeds one implementation a fresh batch for every step."""

    def __init__(self, side, workload: Workload):
        self.side = side
        self.batches = getattr(side, "batches", None) or workload.batches()

    def run(self, steps: int) -> list[float]:
        times = []
        for inputs in [self.side.inputs(next(self.batches)) for _ in range(steps)]:
            start = time.perf_counter()
            self.side.step(inputs)
            times.append(time.perf_counter() - start)
        return times

    def see_every_id(self) -> None:
        """Steps through all ids of every table, in batches of the usual size."""
        workload = self.side.workload
        size = workload.batch * workload.ids_per_bag
        for start in range(0, workload.rows, size):
            ids = np.arange(start, start + size) % workload.rows
            self.side.step(self.side.inputs(np.tile(ids, (workload.tables, 1))))

    def __getattr__(self, name: str):
        return getattr(self.side, name)


class Remote:
    """A `Timed` side from `module`, in a process of its own with its own Python and settings."""

    def __init__(self, python: str, module: str, side: str, workload: Workload, **environment: str):
        self.process = subprocess.Popen(
            [python, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment,
        )
        self._ask(module, side, workload)

    def _ask(self, *request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def __getattr__(self, name: str):
        return functools.partial(self._ask, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.communicate(pickle.dumps(None))


def _serve() -> None:
    # Libraries print, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb", buffering=2**20)
    os.dup2(2, 1)

    def reply(value):
        pickle.dump(value, replies)
        replies.flush()

    module, name, workload = pickle.load(sys.stdin.buffer)
    side = Timed(getattr(importlib.import_module(module), name)(workload), workload)
    reply(None)
    while request := pickle.load(sys.stdin.buffer):
        reply(getattr(side, request[0])(*request[1:]))


def median_ms(sides: dict, rounds: int = 8, steps: int = 10) -> dict[str, float]:
    times = {name: [] for name in sides}
    for side in sides.values():
        side.run(3)
    for _ in range(rounds):
        for name, side in sides.items():
            time.sleep(0.1)  # lets the last side's threads stop spinning
            times[name] += side.run(steps)
    return {name: 1000 * float(np.median(values)) for name, values in times.items()}


def check_same_update(workload: Workload, ours: Timed, *others: Timed) -> float:
    """Run three steps on new sides. Returns their largest difference in weights or slots."""
    for side in ours, *others:
        side.run(3)
    worst = 0.0
    for table, touched in enumerate(next(workload.batches())):
        ids = np.concatenate([touched, np.arange(1000)])
        actual = ours.rows(table, ids)
        moved = np.abs(actual[:, : workload.dim] - workload.weights(table)[ids]).max()
        assert moved > 0.01 or (moved > 1e-4 and not workload.exponent), "nothing moved"
        for expected in (side.rows(table, ids) for side in others):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
            worst = max(worst, (np.abs(actual - expected) / np.maximum(np.abs(expected), 1)).max())
    return worst


if __name__ == "__main__":
    _serve()
