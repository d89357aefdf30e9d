"""A job: everything that is decided before a run's first step.

A run has up to two stages. The first trains on some rows and is validated on the others, which
gives the run's figures. If that has left rows untrained, a final stage updates its best model with
those, in the way that a retrain updates yesterday's model.
"""

from dataclasses import dataclass

from oarlock.fitting._evidence import Evidence
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.config import Config
from oarlock.fitting.ingest import ColumnDecision, Drift, Examples, HoldoutKind
from oarlock.models.schema import Schema


@dataclass(frozen=True)
class Stage:
    """One model's training.

    Attributes:
        config: The settings, all worked out.
        schema: The model's.
        examples: The encoded rows.
        evidence: What is behind the model once this stage has trained it. A run of format version
            2 has none.
        is_update: Whether it starts from a model and that model's evidence.
    """

    config: Config
    schema: Schema
    examples: Examples
    evidence: Evidence | None
    is_update: bool

    def ranker(self, first_step: int = 0) -> Ranker:
        """Returns the recipe that trains this stage."""
        drift = Drift() if self.evidence is None else self.evidence.summary.drift
        return Ranker(
            self.schema,
            self.config,
            self.examples.training.rows,
            first_step,
            drift,
            self.is_update,
            has_stacked_tables=self.evidence is None,
        )


@dataclass(frozen=True)
class Job:
    """The stages of a run, and what the user is told of them.

    Attributes:
        first: The stage that is validated.
        final: The stage that learns the held-out rows, if there is one still to run.
        decisions: How each column is used.
        held_out: How the validation rows were picked.
        constant: What the validation figures stand beside. It has not been fitted to those rows.
        has_suspect_labels: Whether the labels look broken beside the previous model's predictions.
    """

    first: Stage
    final: Stage | None
    decisions: list[ColumnDecision]
    held_out: HoldoutKind
    constant: list[float] | None
    has_suspect_labels: bool = False
