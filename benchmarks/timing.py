"""Times several implementations in turn, so that the machine's noise falls on all alike."""

import time

import numpy as np
from workloads import Workload


class Timed:
    """Feeds one implementation a fresh batch for every step."""

    def __init__(self, side, workload: Workload):
        self.side = side
        self.batches = workload.batches()

    def run(self, steps: int) -> list[float]:
        times = []
        for inputs in [self.side.inputs(next(self.batches)) for _ in range(steps)]:
            start = time.perf_counter()
            self.side.step(inputs)
            times.append(time.perf_counter() - start)
        return times

    def rows(self, table: int, ids: np.ndarray) -> np.ndarray:
        return self.side.rows(table, ids)


def median_ms(sides: dict, rounds: int = 8, steps: int = 10) -> dict[str, float]:
    times = {name: [] for name in sides}
    for side in sides.values():
        side.run(3)
    for _ in range(rounds):
        for name, side in sides.items():
            time.sleep(0.1)  # lets the last side's threads stop spinning
            times[name] += side.run(steps)
    return {name: 1000 * float(np.median(values)) for name, values in times.items()}


def check_same_update(workload: Workload, ours: Timed, theirs: Timed) -> float:
    """Run three steps on two new sides. Returns their largest difference in weights or slots."""
    ours.run(3)
    theirs.run(3)
    worst = 0.0
    for table, touched in enumerate(next(workload.batches())):
        ids = np.concatenate([touched, np.arange(1000)])
        actual, expected = ours.rows(table, ids), theirs.rows(table, ids)
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
        assert np.abs(actual[0] - workload.weights(table)[ids]).max() > 0.01, "nothing moved"
        worst = max(
            worst, float((np.abs(actual - expected) / np.maximum(np.abs(expected), 1)).max())
        )
    return worst
