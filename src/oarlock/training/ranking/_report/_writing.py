"""Writes the page: for `oarlock report`, and at the end of `oarlock train`."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import jax

from oarlock import _remote
from oarlock._checks import describe_error
from oarlock.parallel import _link
from oarlock.parallel._messages import Channel, first_of
from oarlock.training._hooks import Hook
from oarlock.training._trainer import Trainer
from oarlock.training.ranking._job import Job
from oarlock.training.ranking._ranker import Ranker
from oarlock.training.ranking._report._contents import Contents
from oarlock.training.ranking._report._findings import FINDINGS, Findings
from oarlock.training.ranking._report._measuring import measure
from oarlock.training.ranking._report._page import page_of
from oarlock.training.ranking._run import RunFolder

Note = Callable[[str], None]
_SMALL_BYTES = 2**26


def write_page(folder: RunFolder, out: str | None, note: Note) -> _remote.Location:
    """Returns where it is."""
    if out is not None and not out.lower().endswith((".html", ".htm")):
        raise ValueError(f"--out must name an .html file, got {out!r}.")
    contents, path = Contents(folder), out or _remote.join(folder.location, "report.html")
    _remote.write(path, page_of(contents))
    for text in contents.notes:
        note(f"Left out of the report: {text}")
    return path


class Reporting(Hook):
    """Follows a training run, so that it can measure the best model and write the page."""

    def __init__(self, job: Job, ranker: Ranker, folder: RunFolder, note: Note) -> None:
        self._job, self._ranker, self._folder, self._note = job, ranker, folder, note
        self._best: dict[str, Any] | None = None

    def after_validation(self, trainer: Trainer, record: dict[str, Any]) -> None:
        """A copy spares a small run the programs that reading a checkpoint has to compile."""
        if record == trainer.best:
            model = {"params": trainer._state.params, "tables": trainer._state.tables}
            if sum(array.nbytes for array in jax.tree.leaves(model)) <= _SMALL_BYTES:
                shardings = jax.tree.map(lambda array: array.sharding, model)
                self._best = jax.block_until_ready(
                    jax.device_put(model, shardings, may_alias=False)
                )

    def measure(self, trainer: Trainer) -> None:
        """All processes call this, once the model is saved. `trainer` is of no use afterwards."""
        # The model matters more than its page, so nothing that goes wrong here fails the run.
        try:
            # On a channel of its own, a process that fails does not leave the others waiting.
            with Channel("report").used(), _link.watched(trainer.step, resumable=True):
                findings = self._new_findings(trainer)
            if findings is not None and not jax.process_index():
                self._folder.write(FINDINGS, findings.model_dump_json().encode())
        except Exception as error:
            cause = _cause(error)
            self._note(f"Warning: the model is saved, but not measured for its report. {cause}")
        self._best = None

    def write(self) -> None:
        try:
            if not jax.process_index():
                self._note(f"Wrote {write_page(self._folder, None, self._note)}.")
        except Exception as error:
            self._note(f"Warning: the model is saved, but its report is not. {_cause(error)}")

    def _new_findings(self, trainer: Trainer) -> Findings | None:
        assert trainer.best is not None
        if first_of(self._measured_step) == (step := trainer.best["step"]):
            return None
        if self._best is not None:
            trainer._state = trainer._state._replace(**self._best)
        elif step != trainer.step:
            # If the best checkpoint is lost, another stands in, and that has been said already.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                trainer.restore("best")
            step = trainer.step
        return measure(self._job, self._ranker, trainer, step)

    def _measured_step(self) -> int | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return Findings.of(self._folder).step
        return None


def _cause(error: Exception) -> str:
    return describe_error(error) if isinstance(error, OSError | ValueError) else repr(error)
