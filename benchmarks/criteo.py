"""Reading, input wait and memory on files of Criteo's shape, with default settings.

python -m benchmarks.criteo FOLDER [ROWS...]    # keeps the files that it writes there
"""

import concurrent.futures
import contextlib
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import jax

from oarlock._base import notices
from oarlock.fitting import run
from oarlock.fitting._preparation import prepare_job
from oarlock.fitting.config import Config
from oarlock.runtime.prefetching import Prefetcher
from oarlock.training import Hook
from tests.cli.clicks import write_criteo

#: Training stops here, which is many partitions into an epoch.
SECONDS = 45


class Enough(Exception):
    pass


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


class Watch(Hook, run.Observer):
    """Its clocks start after the first loop, which compiles."""

    def __init__(self) -> None:
        self.figures, self._start = {}, time.perf_counter()
        self._first_step, self._waited, self._rows = None, 0.0, 0
        for name in ("__next__", "has_next"):
            setattr(Prefetcher, name, self._timed(getattr(Prefetcher, name)))
        run.prepare_job = self._timed_preparation

    @contextlib.contextmanager
    def _timed_preparation(self, *args, **keywords):
        with prepare_job(*args, **keywords) as job:
            rows = job.first.examples.training.rows + job.first.examples.validation.rows
            self.figures["rows/s read and encoded"] = rows / (time.perf_counter() - self._start)
            yield job

    def started(self, job, trainer) -> list[Hook]:
        # Each value is a Python string in a list, and also lies in an Arrow array.
        values = (value for feature in job.first.schema.categorical for value in feature.values)
        vocabularies = sum(sys.getsizeof(v) + 16 + len(v or "") for v in values)
        tables = sum(leaf.nbytes for leaf in jax.tree.leaves(trainer.tables))
        self.figures |= {"MB of tables": tables / 2**20, "MB of vocabularies": vocabularies / 2**20}
        self.figures["MB at the peak before training"] = peak_mb()
        return [self]

    def after_loop(self, trainer, record) -> None:
        if self._first_step is None:
            self._first_step, self._waited = time.perf_counter(), 0.0
            return
        self._rows += record["rows"]
        seconds = time.perf_counter() - self._first_step
        if record["epoch"] == 1:
            self.figures["rows/s in training"] = self._rows / seconds
            self.figures["% waiting for input"] = 100 * self._waited / seconds
            self.figures["MB at the peak before a save"] = peak_mb()
        if seconds > SECONDS or record["epoch"] > 1:
            raise Enough

    def _timed(self, method):
        def timed(prefetcher):
            start = time.perf_counter()
            try:
                return method(prefetcher)
            finally:
                self._waited += time.perf_counter() - start

        return timed


def measure(path: Path) -> dict[str, float]:
    mesh, watch = jax.sharding.Mesh(jax.devices()[:1], "devices"), Watch()
    quiet = notices.shown_by(lambda line: None)
    with tempfile.TemporaryDirectory() as out, contextlib.suppress(Enough), quiet:
        run.train_run(path, None, out, Config(label="c0"), mesh, "10m", watch)
    figures = watch.figures
    apart = figures["MB of tables"] + figures["MB of vocabularies"]
    return figures | {"MB apart from both": figures["MB at the peak before a save"] - apart}


def in_a_process(function, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure_each(measure) -> None:
    for rows in map(int, sys.argv[2:] or [1_000_000, 10_000_000]):
        if not (path := Path(sys.argv[1]) / f"criteo-{rows}.txt").exists():
            in_a_process(write_criteo, path, rows, 0)
        print(f"{rows:,} rows")
        for name, value in in_a_process(measure, path).items():
            print(f"  {value:12,.1f} {name}", flush=True)


if __name__ == "__main__":
    measure_each(measure)
