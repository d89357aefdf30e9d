"""The base class of what a user attaches to a training run."""

from pathlib import Path
from typing import Any, TypeAlias

from oarlock._base.types import JsonObject, PyTree
from oarlock.training.periods import NEVER

#: An `oarlock.Trainer`. That class depends on this module, so it cannot be named here; a subclass
#: may annotate its methods with it.
AnyTrainer: TypeAlias = Any


class Hook:
    """Follows a call of `Trainer.train`. Override the methods that you need.

    They run in every process, between the loops of steps on the devices. A hook may read the
    trainer, evaluate and export with it, and call its `stop`. An error in a hook ends training.

    Example:
        >>> import numpy as np, optax, oarlock as ol
        >>> class StopEarly(ol.training.Hook):
        ...     def after_loop(self, trainer, record):
        ...         if record["loss"] < 0.1:
        ...             trainer.stop()
        >>> loss = lambda w, x, key: (w - x) ** 2
        >>> trainer = ol.Trainer(loss, np.zeros(()), optax.sgd(0.25), steps_per_loop=1)
        >>> trainer.train([np.ones(8)], epochs=100, hooks=[StopEarly()])
        >>> trainer.step
        3
    """

    def begin(self, trainer: AnyTrainer) -> None:
        """Runs before the first step of the call, with the trainer that makes it."""

    def after_step(self, step: int, outputs: PyTree) -> None:
        """Runs on the host for each step, with the loss function's outputs as NumPy arrays."""

    def after_loop(self, trainer: AnyTrainer, record: JsonObject) -> None:
        """Runs after each of the trainer's loops. `record` is the loop's line in metrics.jsonl."""

    def after_validation(self, trainer: AnyTrainer, record: JsonObject) -> None:
        """Runs after each of the trainer's validations. `record` is its line in metrics.jsonl."""

    def before_save(self, step: int) -> None:
        """Runs on the writing thread before a step is written, while training goes on."""

    def after_save(self, step: int, path: str | Path) -> None:
        """Runs on the writing thread once a step's checkpoint is whole at `path`, a Path or URL."""

    def end(self, trainer: AnyTrainer) -> None:
        """Runs after the trainer's last save, unless training ends in an error or by a signal."""

    # The next two methods are for Oarlock's own hooks.

    def _steps_left(self, step: int) -> int:
        """How many steps may follow `step` before `after_loop` must run. It is at least 1."""
        return NEVER

    def _leave(self) -> None:
        """Runs on every way out of training, an error or a signal included, and before `end`."""
