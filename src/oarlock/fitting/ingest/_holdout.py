"""Chooses how to pick the validation rows, so that validation resembles the model's use.

Dated rows are validated on their latest ones, and others on a random share, unless the settings
ask for something else. What is chosen is written into the settings, so that a run resumes with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from oarlock._base import notices
from oarlock._base.options import option
from oarlock.data.cells import Chunk, Floats
from oarlock.data.column_store import ColumnStore
from oarlock.fitting import _defaults
from oarlock.fitting.config import Config, Split, resolved
from oarlock.fitting.ingest import splits
from oarlock.fitting.ingest._dating import find_time_column
from oarlock.fitting.ingest._timeline import Timeline, split_for
from oarlock.fitting.ingest.splits import TRAIN_ONLY, VALIDATE_ONLY, Folds
from oarlock.models.heads import BinaryHead, ModelHead

HoldoutKind: TypeAlias = Literal["latest", "groups", "random", "files"]

#: In a first fit, all members together hold out at most this share of the rows.
_MAX_HELD_BY_MEMBERS = 0.5


@dataclass(frozen=True)
class Holdout:
    """Which of the training files' rows are validated on.

    Attributes:
        kind: How the rows were picked. Dated rows that all have one time are picked at random.
        folds: The fold of each row.
        timeline: Set if the rows are dated, and so the model is for later ones.
        cut: The first time that is held out, if the kind is "latest".
    """

    kind: HoldoutKind
    folds: Folds
    timeline: Timeline | None = None
    cut: float | None = None

    @staticmethod
    def for_validation_files(rows: int) -> "Holdout":
        return Holdout("files", np.full(rows, TRAIN_ONLY, np.int8))

    @property
    def shares_a_day(self) -> bool:
        """Whether validation rows have the day of training rows, as later rows will not."""
        if self.timeline is None:
            return False
        return self.cut is None or self.timeline.is_within_a_day(self.cut)

    def recency_weights(self, chunk: Chunk) -> Floats | float:
        """Returns a factor on each row's weight, which favours the later ones of dated rows."""
        if self.timeline is None or self.cut is None:
            return 1.0
        return self.timeline.recency_weights(chunk[self.timeline.column], self.cut)


def choose_holdout(
    store: ColumnStore, head: ModelHead, config: Config, time_candidates: Sequence[Sequence[str]]
) -> tuple[Config, Holdout]:
    """Picks the validation rows, and returns the settings with what it has decided.

    Args:
        store: All rows.
        head: The label's head.
        config: The settings, with `members` worked out.
        time_candidates: Where to look for the rows' time if the settings name no column. The first
            of these groups of columns that has one is used.
    """
    if config.split == "random":
        return _at_random(store, head, config.without("split_by"))
    if config.split_by:
        return _by_column(store, head, config)
    if config.split == "groups":
        raise ValueError(
            f"{option('split', 'groups')} needs a column. Name it with {option('split_by')}."
        )

    found = (find_time_column(store.sample(names, config.seed)) for names in time_candidates)
    column = next(filter(None, found), None)
    if column is None:
        if config.split == "latest":
            raise ValueError(
                f"No column looks like the time of a row. Name one with {option('split_by')}."
            )
        return _at_random(store, head, config.replace(split="random"))
    dated_config, holdout = _by_column(store, head, config.replace(split_by=column, split="latest"))
    if config.split or config.init_from or _has_both_classes_on_each_side(store, head, holdout):
        return dated_config, holdout
    notices.warn(
        f"the rows are dated by {column!r}, but the latest ones or the others have only one "
        "class. So rows are held out at random, and later rows may score worse than those."
    )
    return _at_random(store, head, config.replace(split="random"))


def stratified_folds(store: ColumnStore, head: ModelHead, config: Config) -> Folds:
    """Holds out the settings' share of each class at random."""
    strata = (head.strata(head.encode_rows(chunk)) for _, chunk in store.chunks(head.columns))
    fraction = resolved(config.validation_fraction)
    return splits.stratified(strata, fraction, resolved(config.members), config.seed)


def _at_random(store: ColumnStore, head: ModelHead, config: Config) -> tuple[Config, Holdout]:
    fraction = _fraction(config, "random", store.rows)
    config = config.replace(validation_fraction=fraction)
    if config.weight_is_count:
        folds = splits.independent(store.rows, fraction, resolved(config.members), config.seed)
    else:
        folds = stratified_folds(store, head, config)
    return config, Holdout("random", folds)


def _by_column(store: ColumnStore, head: ModelHead, config: Config) -> tuple[Config, Holdout]:
    column = resolved(config.split_by)
    # The draw must not depend on the other columns, of which a resumed run reads fewer.
    sample = store.take_column(column, store.draw_rows(config.seed, num_columns=1))
    config = config.with_defaults(split=split_for(column, sample))
    if config.split == "groups":
        return _by_groups(store, column, config)
    timeline = Timeline(column, sample)
    if not timeline.can_be_cut:
        config, holdout = _at_random(store, head, config)
        return config, Holdout("random", holdout.folds, timeline)
    fraction = _fraction(config, "latest", store.rows)
    cut = timeline.cut(fraction)
    holdout = Holdout("latest", timeline.folds(store.column(column), cut), timeline, cut)
    return config.replace(validation_fraction=fraction), holdout


def _by_groups(store: ColumnStore, column: str, config: Config) -> tuple[Config, Holdout]:
    fraction = _fraction(config, "groups", store.rows)
    folds = splits.by_groups(store.column(column), fraction, resolved(config.members), config.seed)
    # A first fit needs rows that no member holds out, to find its crosses and priors in.
    lacks_training_rows = not config.init_from and not (folds == TRAIN_ONLY).any()
    if folds.min() == folds.max() or lacks_training_rows:
        raise ValueError(
            f"{column!r} has too few groups to hold some out. Pass {option('validation')}, or "
            "split by another."
        )
    return config.replace(validation_fraction=fraction), Holdout("groups", folds)


def _fraction(config: Config, split: Split, rows: int) -> float:
    """Returns the share of the rows to hold out."""
    members = resolved(config.members)
    is_retrain = config.init_from is not None
    fraction = config.validation_fraction
    if fraction is None:
        fraction = _defaults.validation_fraction(split, rows, members, is_retrain)
    if split != "latest" and members > 1 and not is_retrain:
        fraction = min(fraction, _MAX_HELD_BY_MEMBERS / members)
    return fraction


def _has_both_classes_on_each_side(store: ColumnStore, head: ModelHead, holdout: Holdout) -> bool:
    if holdout.kind != "latest" or not isinstance(head, BinaryHead):
        return True
    earlier_classes: set[float] = set()
    later_classes: set[float] = set()
    for rows, chunk in store.chunks([head.column]):
        labels = head.encode(chunk[head.column])
        is_later = holdout.folds[rows] == VALIDATE_ONLY
        earlier_classes.update(np.unique(labels[~is_later]))
        later_classes.update(np.unique(labels[is_later]))
    return len(earlier_classes) == len(later_classes) == 2
