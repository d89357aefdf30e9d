"""The model that an update starts from, and what it makes of today's rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oarlock._base import notices
from oarlock.data.cells import Chunk, Floats, Mask, evenly_spaced
from oarlock.fitting import ingest
from oarlock.fitting._evidence import Evidence
from oarlock.fitting._label_checks import find_label_problem
from oarlock.fitting.config import Config
from oarlock.fitting.ingest.splits import VALIDATE_ONLY, Folds, out_of_fold_mean
from oarlock.fitting.run_folder import RunFolder
from oarlock.models.evaluation import with_negatives_scaled
from oarlock.models.ranking.model import ReadyModel
from oarlock.runtime.messages import first_of

#: Labels are checked in this many rows at most.
_MAX_CHECKED_ROWS = 2**16


class ParentScores(NamedTuple):
    #: Of shape [rows, outputs].
    outputs: Floats
    #: Whether each value is unknown to the parent, of shape [rows, single-valued features].
    is_unknown: Mask


@dataclass(frozen=True)
class Parent:
    """A trained model with its evidence.

    Attributes:
        folder: The folder whose own checkpoints have the model.
        model: Its best checkpoint.
        evidence: The data behind it.
        penalty: The precision of the prior that the first fit put on each weight.
    """

    folder: RunFolder
    model: ReadyModel
    evidence: Evidence
    penalty: float

    @staticmethod
    def load(folder: RunFolder) -> "Parent":
        """Reads a folder's best model. All processes call this together."""
        model = folder.best_model()
        evidence = folder.evidence()
        penalty = folder.config().hyperparameters().l2 * evidence.summary.rows
        return Parent(folder, model, evidence, penalty)

    def constant_for(self, config: Config) -> list[float] | None:
        """Returns the model's constant, for rows whose negatives are kept at today's rate."""
        factor = math.exp(-self.logit_shift(config))
        return with_negatives_scaled(self.model.schema.constant, factor)

    def logit_shift(self, config: Config) -> float:
        """Returns what the model's logits gain where negatives are kept at today's rate."""
        return math.log(self.model.architecture.negative_rate / config.share_of_negatives_kept)

    def score(self, chunk: Chunk, folds: Folds, config: Config) -> ParentScores:
        """Scores validation rows with the members that will score them in today's model too."""
        schema = self.model.schema
        encoded = schema.encode(chunk)
        outputs = out_of_fold_mean(self.model.member_outputs(encoded), folds)
        outputs = (outputs + self.logit_shift(config)).astype(np.float32)
        return ParentScores(outputs, schema.is_unknown(encoded))

    def check_columns(self, sample: ingest.Sample, config: Config) -> ingest.AnomalyShares:
        """Warns of columns that look broken, and returns what is usual from now on."""
        summary = self.evidence.summary
        today = ingest.measure_anomalies(
            self.model.schema, summary.drift, sample.cells, config.split_by
        )
        ingest.warn_of_changed_columns(today, summary.usual, rows=len(sample.folds))
        return ingest.adapt_usual_shares(summary.usual, today)

    def check_labels(self, sample: ingest.Sample, config: Config) -> bool:
        """Warns and returns True if the labels look broken. All processes call this together."""
        problem = first_of(lambda: self._find_label_problem(sample, config))
        if problem is not None:
            notices.warn(f"{problem}. Check how they were made.")
        return problem is not None

    def _find_label_problem(self, sample: ingest.Sample, config: Config) -> str | None:
        cells, folds, weights = sample.where(evenly_spaced(len(sample.folds), _MAX_CHECKED_ROWS))
        head = self.model.schema.head
        # No member of the parent has seen any of these rows, so all of them score each one.
        outputs = self.score(cells, np.full_like(folds, VALIDATE_ONLY), config).outputs
        labels = head.encode_rows(cells)

        is_held_out = folds == VALIDATE_ONLY
        subsets = {"the labels": np.ones_like(is_held_out)}
        if is_held_out.any():
            # A log may break in the middle of a file.
            subsets["the held-out rows' labels"] = is_held_out
            subsets["the training rows' labels"] = ~is_held_out
        for subject, chosen in subsets.items():
            for task in head.tasks(outputs[chosen], labels[chosen], weights[chosen]):
                problem = find_label_problem(*task)
                if problem is not None:
                    return f"{subject} in {task.head.column!r} {problem}"
        return None
