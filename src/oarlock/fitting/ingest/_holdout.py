"""Picks the rows to validate on, so that validation resembles the model's use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Chunk
from oarlock.data._spool import Spool
from oarlock.fitting import _defaults
from oarlock.fitting._config import Config
from oarlock.fitting.ingest import _split
from oarlock.fitting.ingest._dating import time_column
from oarlock.fitting.ingest._split import HELD, TRAINED, Folds, Timeline
from oarlock.models.schema._labels import Binary, Label, Quantity

Kind: TypeAlias = Literal["latest", "groups", "random", "files"]

#: In a first fit, all members together hold out at most this share of the rows.
_MOST_JUDGING = 0.5


@dataclass(frozen=True)
class Holdout:
    """Which rows are validated on.

    Attributes:
        kind: How the rows were picked. Dated rows that all have one time are picked at random.
        timeline: If the rows are dated and the model is for later ones.
        cut: The first time that is held out, if the kind is "latest".
    """

    kind: Kind
    folds: Folds
    timeline: Timeline | None = None
    cut: float | None = None

    @property
    def shares_a_day(self) -> bool:
        """Whether validation rows have the day of training rows, as later rows will not."""
        if self.timeline is None:
            return False
        return self.cut is None or self.timeline.is_within_a_day(self.cut)

    def recency(self, chunk: Chunk) -> NDArray[np.float64] | float:
        if self.timeline is None or self.cut is None:
            return 1.0
        return self.timeline.recency(chunk[self.timeline.name], self.cut)


def hold_out(
    spool: Spool,
    label: Label,
    config: Config,
    has_own_files: bool,
    time_columns: Sequence[Sequence[str]],
    note: Callable[[str], None],
) -> tuple[Config, Holdout]:
    """Picks the rows, and returns the settings with what it has decided.

    Args:
        time_columns: Where to look for the rows' time if the settings name no column: in the first
            of these groups of columns that has one.
    """
    if has_own_files:
        if config.split_by:
            raise ValueError("Give --eval or --split-by, not both: each picks the validation rows.")
        return config, Holdout("files", np.full(spool.rows, TRAINED, np.int8))
    if config.split == "random":
        return _at_random(spool, label, config.without("split_by"))
    if config.split_by:
        return _by_column(spool, label, config)
    if config.split == "groups":
        raise ValueError("--split groups needs a column. Name it with --split-by.")
    chosen = spool.draw(config.seed)
    found = (time_column(spool.sample(names, chosen)) for names in time_columns)
    name = next(filter(None, found), None)
    if name is None and config.split == "latest":
        raise ValueError("No column looks like the time of a row. Name one with --split-by.")
    if name is None:
        return _at_random(spool, label, config.replace(split="random"))
    dated, holdout = _by_column(spool, label, config.replace(split_by=name, split="latest"))
    if config.split or config.init_from or _has_both_classes(spool, label, holdout):
        return dated, holdout
    note(
        f"Warning: the rows are dated by {name!r}, but the latest ones or the others have only one "
        "class. So rows are held out at random, and later rows may score worse than those."
    )
    return _at_random(spool, label, config.replace(split="random"))


def as_when_stored(
    spool: Spool, label: Label, config: Any, has_own_files: bool, is_old_network: bool
) -> Holdout:
    """A run of an older format must resume with the rows that it held out."""
    if has_own_files:
        return Holdout("files", np.full(spool.rows, TRAINED, np.int8))
    name, fraction = config.split_by, config.validation_fraction
    if config.split == "latest":
        timeline = Timeline(name, spool.sample([name], spool.draw(config.seed))[name])
        cut = timeline.cut_as_in_version_2(fraction)
        return Holdout("latest", timeline.folds(spool.cells(name), cut))
    if config.split == "groups":
        folds = _split.by_groups(spool.cells(name), fraction, config.members, config.seed)
        return Holdout("groups", folds)
    if is_old_network:
        labels = np.concatenate([label.encode(own) for own in spool.cells(label.column)])
        return Holdout("random", _split.as_in_version_1(labels > 0, fraction, config.seed))
    return Holdout("random", _by_class(spool, label, config))


def _by_column(spool: Spool, label: Label, config: Any) -> tuple[Config, Holdout]:
    name = config.split_by
    # The draw does not depend on the other columns, of which a resumed run reads fewer.
    sample = spool.sample([name], spool.draw(config.seed, columns=1))[name]
    config = config.filled(split=_split.split_for(name, sample))
    if config.split == "groups":
        config = _with_fraction(config, "groups", spool.rows)
        sizes = config.validation_fraction, config.members, config.seed
        folds = _split.by_groups(spool.cells(name), *sizes)
        if folds.min() == folds.max() or not (config.init_from or (folds == TRAINED).any()):
            raise ValueError(
                f"{name!r} has too few groups to hold some out. Pass --eval, or split by another."
            )
        return config, Holdout("groups", folds)
    timeline = Timeline(name, sample)
    if not timeline.can_be_cut:
        config, holdout = _at_random(spool, label, config)
        return config, Holdout("random", holdout.folds, timeline)
    config = _with_fraction(config, "latest", spool.rows)
    cut = timeline.cut(config.validation_fraction)
    return config, Holdout("latest", timeline.folds(spool.cells(name), cut), timeline, cut)


def _at_random(spool: Spool, label: Label, config: Any) -> tuple[Config, Holdout]:
    config = _with_fraction(config, "random", spool.rows)
    if config.weight_is_count:
        sizes = config.validation_fraction, config.members, config.seed
        return config, Holdout("random", _split.independently(spool.rows, *sizes))
    return config, Holdout("random", _by_class(spool, label, config))


def _by_class(spool: Spool, label: Label, config: Any) -> Folds:
    labels = map(label.encode, spool.cells(label.column))
    if isinstance(label, Quantity):
        labels = map(np.zeros_like, labels)
    classes = (own.astype(int) for own in labels)
    return _split.at_random(classes, config.validation_fraction, config.members, config.seed)


def _with_fraction(config: Any, split: str, rows: int) -> Any:
    is_retrain = config.init_from is not None
    usual = _defaults.validation_fraction(split, rows, config.members, is_retrain)
    fraction = config.validation_fraction or usual
    if split != "latest" and config.members > 1 and not is_retrain:
        fraction = min(fraction, _MOST_JUDGING / config.members)
    return config.replace(validation_fraction=fraction)


def _has_both_classes(spool: Spool, label: Label, holdout: Holdout) -> bool:
    """On each side of the cut."""
    if holdout.kind != "latest" or not isinstance(label, Binary):
        return True
    found = set()
    for rows, cells in spool.column(label.column):
        found |= set(np.unique(2 * label.encode(cells) + (holdout.folds[rows] == HELD)))
    return len(found) == 4
