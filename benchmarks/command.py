"""What the command adds to its training step: input, validation and saves, start-up, and help.

python -m benchmarks.command FILE LABEL
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

from oarlock.cli._progress import TrainingDisplay
from oarlock.fitting.config import Config
from oarlock.fitting.run import train_run
from oarlock.training._steps import Variant
from tests.processes import OARLOCK

BARE_BATCHES = 32


class Compared(TrainingDisplay):
    """After each loop, takes as many jitted steps alone, with a separate state and batches.

    A shared machine changes speed within seconds, so the two sides take short turns.
    """

    def started(self, job, trainer):
        ranker = job.first.ranker()
        batches = ranker.epochs(job.first.examples.training)(0)
        with trainer._run.feeder.prefetched(batches) as infeed:
            self.fed = list(itertools.islice(infeed, BARE_BATCHES))
        self.state = jax.tree.map(lambda x: x.copy(), trainer._run.state)
        self.epochs, self.rows = [], ranker.rows
        self.start, self.bare_s, self.step = time.perf_counter(), 0.0, 0
        return super().started(job, trainer)

    def started_final(self, stage, trainer):
        return []

    def after_loop(self, trainer, record):
        super().after_loop(trainer, record)
        # A save must slow the command's own steps, and not these.
        trainer._loop._saver.wait()
        state, start = self.state, time.perf_counter()
        for fed in itertools.islice(itertools.cycle(self.fed), trainer.step - self.step):
            state, *_ = trainer._run.steps.train_one(
                state, fed.values, fed.ids, fed.is_real, Variant()
            )
        self.state, self.step = jax.block_until_ready(state), trainer.step
        self.bare_s += time.perf_counter() - start

    def after_validation(self, trainer, record):
        self.epochs.append((time.perf_counter() - self.start - self.bare_s, self.bare_s))
        self.start, self.bare_s = time.perf_counter(), 0.0


def sustained(path: str, label: str) -> None:
    mesh = jax.sharding.Mesh(jax.devices()[:1], "devices")
    both = Compared(to_stderr=True)
    with tempfile.TemporaryDirectory() as out, both.showing():
        train_run(path, None, out, Config(label=label), mesh, "10m", both)
    # The first epoch compiles.
    whole, bare = both.rows / np.transpose(both.epochs[1:])
    print(f"rows/s: {np.median(whole):,.0f} in whole epochs, {np.median(bare):,.0f} bare")
    print(f"  {np.median(whole / bare):.2f} of the bare rate; by epoch {(whole / bare).round(2)}")


def seconds(*arguments: str, **environment: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [*OARLOCK, *arguments], env=os.environ | environment, check=True, capture_output=True
    )
    return time.perf_counter() - start


if __name__ == "__main__":
    path, label = sys.argv[1:]
    print(f"--help: {np.median([seconds('--help') for _ in range(21)]):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        for run in "first", "second":
            flags = f"--label={label}", f"--out={folder}/{run}", "--epochs=1"
            took = seconds("train", path, *flags, XDG_CACHE_HOME=folder)
            print(f"One epoch, {run} run: {took:.0f} s", flush=True)
    sustained(path, label)
