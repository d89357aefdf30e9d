"""Measures a trained model on samples of its rows, with the program that validation compiled."""

from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from oarlock._base.arithmetic import ceil_div
from oarlock._base.types import HostArray
from oarlock.data.cells import Floats
from oarlock.data.record_store import Records, RecordStore
from oarlock.embedding.kernels import describe
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.ingest import LABEL, WEIGHT
from oarlock.fitting.job import Job
from oarlock.fitting.report import _quality
from oarlock.fitting.report._encoded_columns import EncodedColumns
from oarlock.fitting.report._findings import ColumnFindings, Findings, LabelFindings
from oarlock.models.heads import ModelHead
from oarlock.runtime import heartbeat
from oarlock.training import Trainer

_MAX_SAMPLE_ROWS = 2**16
_MAX_SAMPLE_BYTES = 2**25
#: For all columns' importance together, it scores this share of the rows that training took, but
#: keeps within these bounds.
_SHUFFLED_SHARE = 0.02
_SHUFFLED_ROWS_BOUNDS = 2**16, 2**20
_MIN_SHUFFLED_ROWS_PER_COLUMN = 256


def measure(job: Job, ranker: Ranker, trainer: Trainer) -> Findings:
    """Measures the model that the trainer holds. All processes call this together."""
    examples = job.first.examples
    head = ranker.schema.head
    columns = EncodedColumns(ranker.schema)
    # Training rows go to their partitions at random, so one partition is a fair sample.
    training = sample_rows(examples.training, [0])
    sample = sample_rows(examples.validation, range(len(examples.validation.partition_sizes)))
    scorer = _Scorer(ranker, trainer, examples.validation)
    outputs = np.concatenate(list(scorer.outputs([sample])))
    weights = sample[WEIGHT].astype(float)

    budget = _SHUFFLED_SHARE * trainer.step * ranker.settings.batch_size
    rows_per_column = int(np.clip(budget, *_SHUFFLED_ROWS_BOUNDS)) // len(columns.names)
    shuffled = sample[: max(_MIN_SHUFFLED_ROWS_PER_COLUMN, rows_per_column)]
    labels = [
        LabelFindings(
            task.head.column,
            task.head.task,
            _quality.roc_curves(*task),
            _quality.calibration(*task),
        )
        for task in head.tasks(outputs, sample[LABEL], weights)
    ]
    has_one_label = len(head.parts) == 1
    return Findings(
        step=trainer.step,
        training_rows=examples.training.rows,
        validation_rows=examples.validation.rows,
        overlap=examples.overlap,
        sampled_rows=len(sample),
        shuffled_rows=len(shuffled),
        rocs=labels[0].rocs if has_one_label else [],
        calibration=labels[0].calibration if has_one_label else [],
        labels=[] if has_one_label else labels,
        columns=_describe_columns(job, columns, training, sample),
        importance=_importance(head, columns, scorer, shuffled, outputs[: len(shuffled)]),
        devices=_describe_devices(trainer.mesh),
        shardings={} if trainer.embedding is None else trainer.embedding.shardings,
    )


def sample_rows(store: RecordStore, partitions: Sequence[int]) -> Records:
    """Returns rows that have a weight, from all over these partitions and in a random order."""
    rng = np.random.default_rng(0)
    total_rows = sum(store.partition_sizes[partition] for partition in partitions)
    parts = []
    for partition in partitions:
        records = store.read(partition)
        max_rows = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_BYTES // records.itemsize)
        count = ceil_div(max_rows * len(records), total_rows)
        parts.append(records[rng.permutation(np.flatnonzero(records[WEIGHT]))[:count]])
        heartbeat.advanced()
    joined = np.concatenate(parts)
    return joined[rng.permutation(len(joined))[:max_rows]]


class _Scorer:
    """Gets the trainer's outputs for any rows, in batches of the size that validation had."""

    def __init__(self, ranker: Ranker, trainer: Trainer, validation: RecordStore) -> None:
        self._ranker = ranker
        self._trainer = trainer
        # Any other size would be compiled anew.
        self._batch_size = ceil_div(validation.rows, len(ranker.validation_batches(validation)))

    def outputs(self, parts: Iterable[Records]) -> Iterator[Floats]:
        """Yields the outputs for all rows in order, a batch at a time."""
        batches = map(self._ranker.as_batch, _regroup(parts, self._batch_size))
        for outputs, *_ in self._trainer.outputs(batches, batch_size=self._batch_size):
            yield outputs


def _importance(
    head: ModelHead, columns: EncodedColumns, scorer: _Scorer, records: Records, outputs: Floats
) -> dict[str, dict[str, float]]:
    """Returns each column's permutation importance, given the outputs for the rows as they are."""

    def metrics(outputs: Floats) -> dict[str, float]:
        accumulator = head.new_metrics()
        accumulator.update(*head.metric_inputs(outputs, records[LABEL]), records[WEIGHT])
        return {name: value for name, value in accumulator.result().items() if value is not None}

    before = metrics(outputs)
    # The rows are in a random order, so taking each one's value from its neighbour is a shuffle.
    neighbours = np.roll(records, 1)
    variants = (columns.swapped(name, records, neighbours) for name in columns.names)
    importance = {}
    outputs_by_column = _regroup(scorer.outputs(variants), len(records))
    for name, shuffled_outputs in zip(columns.names, outputs_by_column, strict=True):
        after = metrics(shuffled_outputs)
        shared = sorted(before.keys() & after.keys())
        importance[name] = {metric: after[metric] - before[metric] for metric in shared}
    return importance


def _describe_columns(
    job: Job, columns: EncodedColumns, training: Records, validation: Records
) -> list[ColumnFindings]:
    decisions = {decision.column: decision for decision in job.decisions}
    found = []
    for name in dict.fromkeys([*decisions, *columns.names]):
        # A resumed run lists a declared feature by its columns, and not under their joint name.
        decision = decisions.get(name)
        found.append(
            ColumnFindings(
                name,
                use="declared" if decision is None else decision.use,
                detail="" if decision is None else decision.detail,
                training=columns.rates(name, training, were_counted=True),
                validation=columns.rates(name, validation, job.first.examples.overlap),
            )
        )
    return found


def _regroup(parts: Iterable[HostArray], size: int) -> Iterator[HostArray]:
    """Yields the same rows in arrays of `size`, but for the last."""
    pending = None
    for part in parts:
        pending = part if pending is None else np.concatenate([pending, part])
        while len(pending) >= size:
            yield pending[:size]
            pending = pending[size:]
    if pending is not None and len(pending):
        yield pending


def _describe_devices(mesh: jax.sharding.Mesh) -> str:
    device = mesh.devices.flat[0]
    kernels, _ = describe(device.platform)
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{mesh.size} x {device.device_kind}{processes}, {kernels} kernels"
