"""Measures a run's best model and writes its page, at the end of `oarlock train`."""

import warnings

import jax

from oarlock._base import notices
from oarlock._base.checks import describe_error
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.job import Job
from oarlock.fitting.report._findings import FINDINGS_FILE, Findings
from oarlock.fitting.report._measuring import measure
from oarlock.fitting.report._page import write_page
from oarlock.fitting.run_folder import RunFolder
from oarlock.runtime import heartbeat
from oarlock.runtime.messages import Channel, first_of
from oarlock.training import Trainer


class Reporter:
    """The model matters more than its page, so whatever goes wrong here is only a warning."""

    def __init__(self, job: Job, ranker: Ranker, folder: RunFolder) -> None:
        self._job = job
        self._ranker = ranker
        self._folder = folder

    def measure(self, trainer: Trainer) -> None:
        """Stores the findings, unless they are there. All processes call this together.

        The model must have been saved, and `trainer` is of no use afterwards.
        """
        try:
            # On a channel of its own, a process that fails does not leave the others waiting.
            with Channel("report").used(), heartbeat.watched(trainer.step, resumable=True):
                findings = self._new_findings(trainer)
            if findings is not None and jax.process_index() == 0:
                self._folder.write(FINDINGS_FILE, findings.model_dump_json().encode())
        except Exception as error:
            _warn("the model is saved, but not measured for its report.", error)

    def write(self) -> None:
        """Writes the page, in the first process."""
        if jax.process_index() > 0:
            return
        try:
            notices.inform(f"Wrote {write_page(self._folder)}.")
        except Exception as error:
            _warn("the model is saved, but its report is not.", error)

    def _new_findings(self, trainer: Trainer) -> Findings | None:
        assert trainer.best is not None
        if first_of(self._measured_step) == trainer.best["step"]:
            return None
        # If the best checkpoint is lost, another stands in, and the user has been told already.
        with warnings.catch_warnings(action="ignore", category=UserWarning), trainer.best_weights():
            return measure(self._job, self._ranker, trainer)

    def _measured_step(self) -> int | None:
        try:
            return Findings.read(self._folder).step
        except (FileNotFoundError, ValueError):
            return None


def _warn(what: str, error: Exception) -> None:
    cause = describe_error(error) if isinstance(error, OSError | ValueError) else repr(error)
    # This says nothing of the model, so it is not among the run's own warnings.
    notices.warn(f"{what} {cause}", collect=False)
