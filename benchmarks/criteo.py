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

from oarlock.fitting import _fit
from oarlock.fitting._config import Config
from oarlock.fitting._job import planned
from oarlock.parallel import Infeed
from oarlock.training import Hook
from tests.cli.clicks import write_criteo

#: Training stops here, which is many piles into an epoch.
SECONDS = 45


class Enough(Exception):
    pass


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


class Watch(Hook):
    """Its clocks start after the first loop, which compiles."""

    def __init__(self) -> None:
        self.figures, self._start = {}, time.perf_counter()
        self._first_step, self._waited, self._rows = None, 0.0, 0
        for name in ("__next__", "_has_next"):
            setattr(Infeed, name, self._timed(getattr(Infeed, name)))
        _fit.planned = self._planned

    @contextlib.contextmanager
    def _planned(self, *args):
        with planned(*args) as job:
            rows = job.first.examples.training.rows + job.first.examples.validation.rows
            self.figures["rows/s read and encoded"] = rows / (time.perf_counter() - self._start)
            yield job

    def note(self, text: str) -> None:
        pass

    def started(self, job, trainer) -> list[Hook]:
        # Each value is a Python string in a list, and also lies in an Arrow array.
        values = (value for view in job.first.schema.views for value in view.values)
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
        def timed(infeed):
            start = time.perf_counter()
            try:
                return method(infeed)
            finally:
                self._waited += time.perf_counter() - start

        return timed


def measure(path: Path) -> dict[str, float]:
    mesh, watch = jax.sharding.Mesh(jax.devices()[:1], "devices"), Watch()
    with tempfile.TemporaryDirectory() as out, contextlib.suppress(Enough):
        _fit.fit(path, None, out, Config(label="c0"), mesh, "10m", watch)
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
