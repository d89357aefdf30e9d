"""The model that a retrain starts from, and what it makes of today's rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Chunk
from oarlock.fitting import _day_checks
from oarlock.fitting._config import Config
from oarlock.fitting._evidence import Evidence, Usual
from oarlock.fitting._run import RunFolder
from oarlock.fitting.ingest._rows import Sample
from oarlock.fitting.ingest._split import HELD, Folds
from oarlock.models.ranking._ready import ReadyModel
from oarlock.runtime.messages import first_of
from oarlock.serving._measures import mean_of_judges, with_negatives_scaled

_CHECKED_ROWS = 2**16


@dataclass(frozen=True)
class Parent:
    #: The folder whose own checkpoints have the model.
    folder: RunFolder
    model: ReadyModel
    evidence: Evidence
    #: The precision of the prior that the first fit put on each weight.
    penalty: float

    @staticmethod
    def load(folder: RunFolder, note: Callable[[str], None]) -> "Parent":
        """All processes call this together."""
        model, evidence = folder.best_model(note), folder.evidence(note)
        return Parent(folder, model, evidence, (folder.config().l2 or 0) * evidence.notes.rows)

    def constant_for(self, config: Config) -> list[float] | None:
        """The model's own, for rows whose negatives are kept at today's rate."""
        return with_negatives_scaled(self.model.schema.constant, math.exp(-self._shift(config)))

    def score(
        self, chunk: Chunk, folds: Folds, config: Config
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Scores validation rows by the members that will judge them in today's model too.

        Returns:
            The outputs, and for each view without slots whether a row's value is unknown.
        """
        schema = self.model.schema
        encoded = schema.encode(chunk)
        outputs = mean_of_judges(self.model._member_outputs(encoded), folds) + self._shift(config)
        return outputs.astype(np.float32), schema.is_unknown(encoded)

    def check(
        self, sample: Sample, config: Config, note: Callable[[str], None]
    ) -> tuple[Usual, bool]:
        """Warns of columns and labels that look broken. All processes call this together.

        Returns:
            What is usual for the columns from now on, and whether the labels look broken.
        """
        schema, notes = self.model.schema, self.evidence.notes
        today = _day_checks.oddities(schema, notes.drift, sample.cells, config.split_by)
        for text in _day_checks.odd_columns(today, notes.usual, sample.cells):
            note(text)
        problem = first_of(lambda: self._odd_labels(sample, config))
        if problem:
            note(f"Warning: {problem}. Check how they were made.")
        return _day_checks.adapted(notes.usual, today), problem is not None

    def _odd_labels(self, sample: Sample, config: Config) -> str | None:
        every = math.ceil(len(sample.folds) / _CHECKED_ROWS)
        cells, folds, weights = sample.where(np.arange(len(sample.folds)) % every == 0)
        label, is_held = self.model.schema.label, folds == HELD
        outputs = self.score(cells, np.full_like(folds, HELD), config)[0]
        labels = label.encode(cells[label.column])
        parts = {f"the labels in {label.column!r}": np.ones_like(is_held)}
        if is_held.any():
            # A log may break in the middle of a file.
            parts[f"the held-out rows' labels in {label.column!r}"] = is_held
            parts[f"the training rows' labels in {label.column!r}"] = ~is_held
        for subject, own in parts.items():
            if problem := _day_checks.odd_labels(label, outputs[own], labels[own], weights[own]):
                return f"{subject} {problem}"
        return None

    def _shift(self, config: Config) -> float:
        """What the model's logits gain for rows whose negatives are kept at today's rate."""
        return math.log(self.model._design.negative_rate / (config.negative_rate or 1.0))
