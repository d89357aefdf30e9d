"""Decides which validation is the best, and when training has stopped improving."""

from dataclasses import KW_ONLY, dataclass

from oarlock._base.checks import check_integer, suggest
from oarlock._base.types import JsonObject
from oarlock.training._progress import Progress

_MORE_IS_BETTER = {"loss": False, "log_loss": False, "rmse": False, "auc": True, "accuracy": True}
_MORE_IS_BETTER |= {"recall": True, "ndcg": True, "hit_rate": True}


@dataclass(frozen=True)
class EarlyStopping:
    """Says which validation is the best, and stops after `patience` without a better one.

    Attributes:
        metric: A key of the validation's record.
        patience: How many validations in a row may fail to improve. None never stops.
        maximize: Whether more is better. It has to be given for a metric of your own.

    Raises:
        ValueError: The metric is not known, and `maximize` is not given.

    Example:
        >>> import oarlock as ol
        >>> ol.training.EarlyStopping("auc", patience=2)
        EarlyStopping(metric='auc', patience=2, maximize=True)
    """

    metric: str = "loss"
    _: KW_ONLY
    patience: int | None = 3
    maximize: bool | None = None

    def __post_init__(self) -> None:
        if self.patience is not None:
            check_integer("patience", self.patience, 1)
        if self.maximize is None:
            if self.metric not in _MORE_IS_BETTER:
                raise ValueError(
                    f"Say whether more {self.metric!r} is better, with maximize=. "
                    + suggest(self.metric, _MORE_IS_BETTER)
                )
            object.__setattr__(self, "maximize", _MORE_IS_BETTER[self.metric])


def judge(rule: EarlyStopping, progress: Progress, record: JsonObject) -> bool:
    """Count a validation in `progress`, and say whether it is the new best."""
    if rule.metric not in record:
        raise ValueError(f"There is no metric {rule.metric!r}. {suggest(rule.metric, record)}")
    value = record[rule.metric]
    best = None if progress.best is None else progress.best.get(rule.metric)
    if value is None or best is None:
        is_better = value is not None
    else:
        is_better = value > best if rule.maximize else value < best
    if is_better:
        progress.best = record
        progress.waited = 0
    elif rule.patience is not None:
        progress.waited += 1
    return is_better


def has_run_out(rule: EarlyStopping, progress: Progress) -> bool:
    """Whether the patience is used up."""
    return rule.patience is not None and progress.waited >= rule.patience
