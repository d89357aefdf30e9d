"""What attaches to a training run."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from oarlock._base.checks import check_integer, suggest
from oarlock.training._state import Progress
from oarlock.training.periods import NEVER

if TYPE_CHECKING:
    from oarlock.training._trainer import Trainer

_MAXIMIZE = {"loss": False, "log_loss": False, "rmse": False, "auc": True, "accuracy": True}


class Hook:
    """Override the methods that you need. They run in every process, between device loops."""

    def begin(self, trainer: "Trainer") -> None:
        pass

    def after_step(self, step: int, outputs: Any) -> None:
        """A host call: the loss function's outputs for a step's real rows, as NumPy arrays."""

    def after_loop(self, trainer: "Trainer", record: dict[str, Any]) -> None:
        """`record` is the loop's line in metrics.jsonl."""

    def after_validation(self, trainer: "Trainer", record: dict[str, Any]) -> None:
        pass

    def before_save(self, step: int) -> None:
        """Runs on the writing thread, while training goes on."""

    def after_save(self, step: int, path: Any) -> None:
        """Runs on the writing thread, once the checkpoint is whole. `path` is a Path, or a URL."""

    def end(self, trainer: "Trainer") -> None:
        """After the last save, unless training ends in an error or by a signal."""

    def _steps_left(self, step: int) -> int:
        """How many steps may follow `step` before `after_loop` must run. At least 1."""
        return NEVER

    def _leave(self) -> None:
        """On every way out of training, an error or a signal included, and before `end`."""


@dataclass(frozen=True)
class EarlyStopping:
    """Says which validation is the best, and stops after `patience` without a better one.

    `maximize` has to be given for a metric of your own.
    """

    metric: str = "loss"
    _: KW_ONLY
    patience: int | None = 3
    maximize: bool | None = None

    def __post_init__(self) -> None:
        if self.patience is not None:
            check_integer("patience", self.patience, 1)
        if self.maximize is None:
            if self.metric not in _MAXIMIZE:
                raise ValueError(
                    f"Say whether more {self.metric!r} is better, with maximize=. "
                    + suggest(self.metric, _MAXIMIZE)
                )
            object.__setattr__(self, "maximize", _MAXIMIZE[self.metric])

    def _judge(self, progress: Progress, record: dict[str, Any]) -> None:
        if self.metric not in record:
            raise ValueError(f"There is no metric {self.metric!r}. {suggest(self.metric, record)}")
        value, best = record[self.metric], (progress.best or {}).get(self.metric)
        if value is not None and (
            best is None or (value > best if self.maximize else value < best)
        ):
            progress.best, progress.waited = record, 0
        elif self.patience is not None:
            progress.waited += 1

    def _is_over(self, progress: Progress) -> bool:
        return self.patience is not None and progress.waited >= self.patience
