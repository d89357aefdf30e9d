"""`Embedding.prepare` alone, beside its NumPy form or beside another checkout's."""

import argparse
import contextlib
import dataclasses
import itertools
import sys
from dataclasses import dataclass

import jax
import numpy as np
from timing import Remote, median_ms

import oarlock as ol

ROWS = 100_000
SINGLE_FEATURES = 24
#: The combiner of each feature of bags.
BAG_FEATURES = ["sum", "mean", "sqrtn"] * 2
MEAN_BAG_LENGTH = 7


@dataclass(frozen=True)
class Case:
    batch: int
    #: Tables of each width make a stack.
    widths: int = 1
    devices: int = 1

    def batches(self):
        """Endless int64 ids of 30 features, with bags whose lengths differ from batch to batch."""
        rng = np.random.default_rng(0)
        while True:
            batch = [rng.integers(ROWS, size=self.batch) for _ in range(SINGLE_FEATURES)]
            for _ in BAG_FEATURES:
                lengths = rng.poisson(MEAN_BAG_LENGTH, self.batch)
                batch.append(ol.Bags(rng.integers(ROWS, size=lengths.sum()), lengths))
            yield {f"f{index:02}": ids for index, ids in enumerate(batch)}


CASES = {
    "batch 256": Case(256),
    "batch 4,096": Case(4096),
    "batch 4,096, 5 widths": Case(4096, widths=5),
    "batch 32,768": Case(32768),
    "batch 4,096, 4 devices": Case(4096, devices=4),
}


class Prepare:
    """A step ends when the ids are on the device."""

    def __init__(self, fields: tuple):
        case = Case(*fields)
        jax.config.update("jax_num_cpu_devices", case.devices)
        mesh = jax.sharding.Mesh(jax.devices()[: case.devices], "model")
        widths = itertools.cycle(range(8, 8 * case.widths + 1, 8))
        combiners = ["mean"] * SINGLE_FEATURES + BAG_FEATURES
        options = {"sharding": "rows"} if case.devices > 1 else {}
        features = {
            f"f{index:02}": ol.Feature(ol.Table(f"t{index:02}", ROWS, next(widths), **options), how)
            for index, how in enumerate(combiners)
        }
        self.embedding = ol.Embedding(features, mesh if case.devices > 1 else None)
        self.batches = case.batches()

    def inputs(self, batch):
        return batch

    def step(self, batch):
        jax.block_until_ready(self.embedding.prepare(batch))


class WithoutCompiler(Prepare):
    def __init__(self, fields: tuple):
        from oarlock.embedding.kernels.cpu import library

        numpy_only = dataclasses.replace(library.load(), pack=None, route=None)
        library.load = lambda: numpy_only
        super().__init__(fields)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose name has one of these")
    parser.add_argument("--other", help="the Python of another checkout")
    arguments = parser.parse_args()
    plans = {
        "Oarlock": (sys.executable, "Prepare"),
        "with NumPy": (sys.executable, "WithoutCompiler"),
    }
    if arguments.other:
        plans["other checkout"] = (arguments.other, "Prepare")
    for name, case in CASES.items():
        if arguments.words and not any(word in name for word in arguments.words):
            continue
        fields = dataclasses.astuple(case)
        with contextlib.ExitStack() as stack:
            sides = {
                side: stack.enter_context(Remote(python, "prepare", kind, fields))
                for side, (python, kind) in plans.items()
            }
            ms = median_ms(sides, rounds=5)
        times = [
            f"{side} {value:.2f} ms ({value / ms['Oarlock']:.1f}x)" for side, value in ms.items()
        ]
        print(f"{name}: {', '.join(times)}", flush=True)
