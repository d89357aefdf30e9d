"""The benchmark workloads. Needs NumPy alone, so that every side builds the same inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

LEARNING_RATE = 0.05
INITIAL_ACCUMULATOR = 0.1
#: The gradient of each vector is this times the vector, so that it depends on the lookup.
GRADIENT_SCALE = 0.01


@dataclass(frozen=True)
class Workload:
    tables: int
    rows: int
    dim: int
    batch: int
    ids_per_bag: int

    def batches(self) -> Iterator[np.ndarray]:
        """int64 [tables, batch * ids_per_bag]: Zipf(1.05) over each shuffled table."""
        rng = np.random.default_rng(0)
        cumulative = np.cumsum(np.arange(1, self.rows + 1) ** -1.05)
        shuffles = [rng.permutation(self.rows) for _ in range(self.tables)]
        while True:
            draws = rng.random((self.tables, self.batch * self.ids_per_bag)) * cumulative[-1]
            ranks = np.searchsorted(cumulative, draws)
            yield np.stack([shuffle[r] for shuffle, r in zip(shuffles, ranks, strict=True)])

    def weights(self, table: int) -> np.ndarray:
        values = np.random.default_rng(table).random((self.rows, self.dim), np.float32)
        values -= 0.5
        return values


WORKLOADS = {
    "one-hot": Workload(tables=26, rows=400_000, dim=32, batch=4096, ids_per_bag=1),
    "multi-hot": Workload(tables=8, rows=1_000_000, dim=64, batch=2048, ids_per_bag=20),
}
