"""Measures a trained model on samples of its rows, with the program that validation compiled."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from oarlock.data._piles import Piles
from oarlock.embedding.kernels import describe
from oarlock.fitting._job import Job
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.report import _curves
from oarlock.fitting.report._columns import Columns, Records
from oarlock.fitting.report._findings import Column, Findings
from oarlock.runtime import heartbeat
from oarlock.runtime.batching import LARGEST
from oarlock.serving._measures import CONSTANT, Measures
from oarlock.training import Trainer

_SAMPLE_ROWS, _SAMPLE_BYTES = 2**16, 2**25
#: Over all columns, it shuffles this share of the rows that the steps took, within these bounds.
_SHUFFLED_SHARE, _SHUFFLED_ROWS = 0.02, (2**16, 2**20)
_FEWEST_ROWS_OF_A_COLUMN = 256


def measure(job: Job, ranker: Ranker, trainer: Trainer, step: int) -> Findings:
    """Of the trainer's state, which is that of `step`. All processes call this together."""
    examples, label, columns = job.first.examples, ranker.schema.label, Columns(ranker.schema)
    # Training rows are dealt into their piles at random, so one pile is a fair sample.
    training = _sample(examples.training, [0])
    sample = _sample(examples.validation, range(len(examples.validation.sizes)))
    scorer = _Scorer(ranker, trainer, examples.validation)
    outputs = np.concatenate([*scorer.outputs([sample])])
    scored = outputs, sample["label"], sample["weight"].astype(float)

    budget = np.clip(_SHUFFLED_SHARE * step * ranker.config.batch_size, *_SHUFFLED_ROWS)
    few = sample[: max(_FEWEST_ROWS_OF_A_COLUMN, int(budget) // len(columns.names))]

    def metrics(outputs: Any) -> dict[str, float]:
        (measures := Measures(label)).update(outputs, few["label"], few["weight"])
        own = {k: v for k, v in measures.result().items() if not k.startswith(CONSTANT)}
        return {name: value for name, value in own.items() if value is not None}

    before, others = metrics(outputs[: len(few)]), np.roll(few, 1)
    shuffled = scorer.outputs(columns.swapped(name, few, others) for name in columns.names)
    after = map(metrics, _cut(shuffled, len(few)))
    importance = {
        name: {metric: own[metric] - before[metric] for metric in before.keys() & own.keys()}
        for name, own in zip(columns.names, after, strict=True)
    }
    # A resumed run lists a declared feature by its columns, and not under their joint name.
    decisions = {decision.column: decision for decision in job.decisions}
    embedding = trainer.embedding
    return Findings(
        step=step,
        training_rows=examples.training.rows,
        validation_rows=examples.validation.rows,
        overlap=examples.overlap,
        sampled_rows=len(sample),
        shuffled_rows=len(few),
        rocs=_curves.rocs(label, *scored),
        calibration=_curves.calibration(label, *scored),
        columns=[
            Column(
                name,
                decisions[name].use if name in decisions else "declared",
                decisions[name].detail if name in decisions else "",
                columns.rates(name, training, are_counted=True),
                columns.rates(name, sample, are_counted=examples.overlap),
            )
            for name in dict.fromkeys([*decisions, *columns.names])
        ],
        importance={name: dict(sorted(own.items())) for name, own in importance.items()},
        devices=_devices(trainer.mesh),
        shardings=embedding.shardings if embedding else {},
    )


class _Scorer:
    def __init__(self, ranker: Ranker, trainer: Trainer, validation: Piles) -> None:
        self._trainer, self._batches = trainer, ranker.batches(validation, LARGEST)
        # That of the first batch. Any other would be compiled anew.
        self._size = -(-validation.rows // len(self._batches))

    def outputs(self, parts: Iterable[Records]) -> Iterator[Any]:
        """For all rows in order, a batch at a time."""
        batches = (self._batches._finish(own, 0) for own in _cut(parts, self._size))
        for outputs, *_ in self._trainer.outputs(batches, batch_size=self._size):
            yield outputs


def _sample(piles: Piles, numbers: Iterable[int]) -> Records:
    """Rows that have a weight, from all over these piles and in a random order."""
    rng, numbers, parts = np.random.default_rng(0), list(numbers), []
    for records in map(piles.read, numbers):
        most = min(_SAMPLE_ROWS, _SAMPLE_BYTES // records.itemsize)
        count = -(-most * len(records) // int(piles.sizes[numbers].sum()))
        parts.append(records[rng.permutation(np.flatnonzero(records["weight"]))[:count]])
        heartbeat.advanced()
    joined = np.concatenate(parts)
    return joined[rng.permutation(len(joined))[:most]]


def _cut(parts: Iterable[Any], size: int) -> Iterator[Any]:
    """The same rows in arrays of `size`, but for the last."""
    rest = None
    for part in parts:
        rest = part if rest is None else np.concatenate([rest, part])
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[size:]
    if rest is not None and len(rest):
        yield rest


def _devices(mesh: jax.sharding.Mesh) -> str:
    first, count = mesh.devices.flat[0], jax.process_count()
    processes = f" in {count} processes" * (count > 1)
    return f"{mesh.size} x {first.device_kind}{processes}, {describe(first.platform)[0]} kernels"
