"""A run: the state that lasts from one call of a trainer to the next, and what reads it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from oarlock._base.types import JsonObject, PyTree
from oarlock.models.metrics import Metrics
from oarlock.runtime import heartbeat
from oarlock.runtime.messages import first_of, gather
from oarlock.training._averaging import Averager
from oarlock.training._data import Data, arrays_of, of_epoch
from oarlock.training._feed import DeviceBatch, Feeder
from oarlock.training._model import PredictionFunction, Tallies
from oarlock.training._progress import Progress
from oarlock.training._state import StateLayout, TrainState, first_not_finite
from oarlock.training._steps import Steps
from oarlock.training.folder import Folder


class Evaluation(NamedTuple):
    """The result of a pass over some data."""

    #: "rows", the mean "loss", and the user's metrics, with None for one that is not finite.
    metrics: JsonObject
    #: Tells these rows from others, whatever their order and their division between processes.
    checksum: int


class LossMeans:
    """Keeps the weighted means of the loss and of what is logged with it, in float64."""

    def __init__(self) -> None:
        self._weight = 0.0
        self._sums: dict[str, float] = {"loss": 0.0}

    def add(self, losses: PyTree, rows: PyTree, tallies: Tallies | None) -> None:
        """Takes sums for some rows or steps. Without tallies, their `rows` are their weight."""
        self._weight += float(np.sum(rows if tallies is None else tallies.weight, dtype=float))
        for name, sums in {"loss": losses, **(tallies.logged if tallies else {})}.items():
            self._sums[name] = self._sums.get(name, 0.0) + float(sums.sum(dtype=float))

    def result(self) -> dict[str, float | None]:
        """The means by name, which are None if nothing has had any weight."""
        return {name: x / self._weight if self._weight else None for name, x in self._sums.items()}


@dataclass(eq=False)
class Run:
    """All processes call its methods together."""

    #: A step consumes it and puts the next in its place.
    state: TrainState
    layout: StateLayout
    steps: Steps
    feeder: Feeder
    folder: Folder | None
    make_metrics: Callable[[], Metrics] | None
    averager: Averager | None
    progress: Progress = field(default_factory=Progress)

    def state_to_evaluate(self) -> TrainState:
        """The state, with the average in place of the weights if the run keeps one."""
        if self.averager is None or self.state.average is None:
            return self.state
        return self.averager.applied(self.state, self.progress.step)

    def evaluate(
        self, data: Data, is_cut_off: Callable[[], bool] = lambda: False
    ) -> Evaluation | None:
        """Measure every row once. It gives None as soon as `is_cut_off()` between two batches."""
        # One process measures, so that all take the same decisions on any mix of hardware.
        is_measuring = jax.process_index() == 0
        metrics = self.make_metrics() if self.make_metrics and is_measuring else None
        rows = checksum = 0
        means = LossMeans()
        with self.feeder.prefetched(of_epoch(data, 0)) as batches:
            for state, batch in self._with_states(batches):
                if is_cut_off():
                    return None
                losses, outputs, tallies = self._losses_and_outputs(state, batch)
                rows += len(losses)
                means.add(losses, len(losses), tallies)
                if is_measuring or self.feeder.feed == "per_process":
                    checksum += _sum_of_bits(batch.source)
                if metrics is not None:
                    _update(metrics, outputs)
        if not rows:
            raise ValueError("The data to evaluate has no batches.")

        def results() -> JsonObject:
            values = {**means.result(), **(metrics.result() if metrics else {})}
            return {name: finite_or_none(value) for name, value in values.items()}

        return Evaluation({"rows": rows} | first_of(results), sum(gather(checksum)) % 2**64)

    def outputs(self, data: Data, min_rows: int) -> Iterator[PyTree]:
        """The loss function's outputs in evaluation, for the real rows of each batch."""
        # These barriers show a process that has given up, which the devices would wait for.
        gather(None)
        with self.feeder.prefetched(of_epoch(data, 0), min_rows) as batches:
            for state, batch in self._with_states(batches):
                gather(None)
                yield self._losses_and_outputs(state, batch)[1]

    def predict(self, function: PredictionFunction, data: Data) -> Iterator[PyTree]:
        """The function's results for each batch that this process has given."""
        with self.feeder.prefetched(of_epoch(data, 0)) as batches:
            for state, batch in self._with_states(batches):
                results, is_real = jax.device_get(self.steps.predict(function, state, batch))
                heartbeat.advanced()
                rows = np.flatnonzero(is_real)
                if self.feeder.feed == "per_process":
                    rows = np.intersect1d(rows, self.feeder.local_rows(len(is_real)))
                if len(rows):
                    yield rows_of(results, rows)

    def check_finite(self) -> None:
        """Refuse a dense state that is ruined. Tables are looked through only when saved."""
        dense = self.state._replace(tables=None, average=None)
        name = first_not_finite(dense, self.layout.never_finite)
        if name is not None:
            raise FloatingPointError(
                f"{name!r} is not finite at step {self.progress.step}. The optimizer made it so "
                "from finite gradients: check its learning rate, also at step 0, and its epsilon."
            )

    def record(self, split: str, metrics: JsonObject) -> JsonObject:
        """An evaluation's line for the logs. Epochs count from 1, and a begun one counts."""
        progress = self.progress
        epoch = progress.epoch + 1 if progress.batch else progress.epoch
        return {"split": split, "step": progress.step, "epoch": epoch} | metrics

    def log(self, record: JsonObject) -> None:
        """Add a line to the folder's logs, if there is a folder."""
        if self.folder is not None:
            self.folder.log(record)

    def _with_states(
        self, batches: Iterator[DeviceBatch]
    ) -> Iterator[tuple[TrainState, DeviceBatch]]:
        """Pairs each batch with `state_to_evaluate`. The caller may train between two batches."""
        source = state = None
        for batch in batches:
            if state is None or source is not self.state:
                source, state = self.state, self.state_to_evaluate()
            yield state, batch

    def _losses_and_outputs(self, state: TrainState, batch: DeviceBatch) -> PyTree:
        results, is_real = jax.device_get(self.steps.evaluate(state, batch))
        heartbeat.advanced()
        return rows_of(results, is_real)


def rows_of(tree: PyTree, rows: PyTree) -> PyTree:
    """Each array of the tree indexed with `rows`."""
    return jax.tree.map(lambda array: array[rows], tree)


def _update(metrics: Metrics, outputs: PyTree) -> None:
    if outputs is None:
        raise ValueError("For metrics, the loss function must return (losses, outputs).")
    if isinstance(outputs, Mapping):
        metrics.update(**outputs)
    elif isinstance(outputs, tuple | list):
        metrics.update(*outputs)
    else:
        metrics.update(outputs)


def finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN."""
    return float(value) if value is not None and math.isfinite(value) else None


def _sum_of_bits(batch: PyTree) -> int:
    """The sum of all elements read as unsigned integers, which no order of rows changes."""
    total = 0
    for array in arrays_of(batch):
        total += int(array.view(f"u{min(array.itemsize, 8)}").sum(dtype=np.uint64))
    return total
