"""The benchmark workloads. Needs NumPy alone, so that every side builds the same inputs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

LEARNING_RATE = 0.05
INITIAL_ACCUMULATOR = 0.1
#: The gradient of each vector is this times the vector, so that it depends on the lookup.
GRADIENT_SCALE = 0.01
#: DLRM's dense inputs.
NUMBERS = 13


@dataclass(frozen=True)
class Workload:
    tables: int
    rows: int
    dim: int
    batch: int
    ids_per_bag: int
    #: Of Zipf's law: 0 gives uniform ids, and infinity a single one.
    exponent: float = 1.05
    #: Whether `ids_per_bag` is only the mean.
    ragged: bool = False
    #: "Adagrad", "RowwiseAdagrad" or "SGD"; None looks up and updates nothing.
    rule: str | None = "Adagrad"
    l2: float = 0.0
    #: For a keyed table, how many of the `rows` ids it has room for.
    capacity: int | None = None

    def batches(self) -> Iterator[np.ndarray]:
        """int64 [tables, batch * ids_per_bag]: Zipf over each shuffled table."""
        rng = np.random.default_rng(0)
        cumulative = np.cumsum(np.arange(1.0, self.rows + 1) ** -self.exponent)
        shuffles = [rng.permutation(self.rows) for _ in range(self.tables)]
        while True:
            draws = rng.random((self.tables, self.batch * self.ids_per_bag)) * cumulative[-1]
            ranks = np.searchsorted(cumulative, draws)
            yield np.stack([shuffle[r] for shuffle, r in zip(shuffles, ranks, strict=True)])

    def lengths(self, batch: np.ndarray) -> np.ndarray:
        """[tables, batch]. Ragged ones are about geometric, and differ from batch to batch."""
        if not self.ragged:
            return np.full((self.tables, self.batch), self.ids_per_bag)
        ids = batch.shape[1]
        cuts = np.random.default_rng(batch[0, :8]).integers(ids, size=(self.tables, self.batch - 1))
        return np.diff(np.sort(cuts), prepend=0, append=ids)

    def bytes_moved(self) -> int:
        """The least for an Adagrad step, with a cache that holds whatever is needed twice."""
        distinct = sum(len(np.unique(ids)) for ids in next(self.batches()))
        # A row is read to look it up, then read and written with its accumulator. A vector is
        # written, and its gradient is read.
        accumulator = 1 if self.rule == "RowwiseAdagrad" else self.dim
        vectors = 2 * self.tables * self.batch * self.dim
        return 4 * (distinct * (3 * self.dim + 2 * accumulator) + vectors)

    def weights(self, table: int) -> np.ndarray:
        values = np.random.default_rng(table).random((self.rows, self.dim), np.float32)
        values -= 0.5
        return values


WORKLOADS = {
    "one-hot": Workload(tables=26, rows=400_000, dim=32, batch=4096, ids_per_bag=1),
    "multi-hot": Workload(tables=8, rows=1_000_000, dim=64, batch=2048, ids_per_bag=20),
}
_VARIANTS = {
    "Adagrad": {},
    "row-wise Adagrad": {"rule": "RowwiseAdagrad"},
    "SGD": {"rule": "SGD"},
    "l2": {"l2": 1e-5},
    "lookup alone": {"rule": None},
    "uniform ids": {"exponent": 0.0},
    "one hot id": {"exponent": np.inf},
}
#: What is compared with FBGEMM. Other dims keep the tables' bytes, up to the usual rows.
CASES = {
    f"{name}, {variant}": replace(base, **changes)
    for name, base in WORKLOADS.items()
    for variant, changes in (
        _VARIANTS
        | {
            "one huge table": {
                "tables": 1,
                "rows": base.tables * base.rows,
                "batch": base.tables * base.batch,
            }
        }
        | ({"variable lengths": {"ragged": True}} if base.ids_per_bag > 1 else {})
        | {
            f"dim {dim}": {"dim": dim, "rows": min(base.rows, base.rows * base.dim // dim)}
            for dim in (8, 16, 128, 256)
        }
    ).items()
}


def as_keys(ids: np.ndarray) -> np.ndarray:
    """Spreads ids over the positive int64, one to one."""
    return (ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) << 1 >> 1).astype(np.int64)


def dense_weights(rng: np.random.Generator, inputs: int, outputs: int) -> np.ndarray:
    return rng.standard_normal((inputs, outputs), np.float32) / np.float32(inputs**0.5)


def dense_layers(rng: np.random.Generator, *sizes: int) -> list[dict]:
    pairs = itertools.pairwise(sizes)
    return [{"w": dense_weights(rng, a, b), "b": np.zeros(b, np.float32)} for a, b in pairs]


def dlrm_layers(workload: Workload) -> dict[str, list[dict]]:
    rng, pairs = np.random.default_rng(0), workload.tables * (workload.tables + 1) // 2
    return {
        "bottom": dense_layers(rng, NUMBERS, 128, workload.dim),
        "top": dense_layers(rng, workload.dim + pairs, 256, 128, 1),
    }


def dlrm_batches(workload: Workload) -> Iterator[dict]:
    rng = np.random.default_rng(1)
    for ids in workload.batches():
        numbers = rng.standard_normal((workload.batch, NUMBERS), np.float32)
        label = (numbers[:, 0] + rng.logistic(size=workload.batch) > 0).astype(np.float32)
        yield {"ids": ids, "numbers": numbers, "label": label}
