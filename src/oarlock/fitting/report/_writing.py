"""Writes the page: for `oarlock report`, and at the end of `oarlock train`."""

import contextlib
import warnings
from collections.abc import Callable

import jax

from oarlock._base import remote
from oarlock._base.checks import describe_error
from oarlock.fitting._job import Job
from oarlock.fitting._ranker import Ranker
from oarlock.fitting._run import RunFolder
from oarlock.fitting.report._contents import Contents
from oarlock.fitting.report._findings import FINDINGS, Findings
from oarlock.fitting.report._measuring import measure
from oarlock.fitting.report._page import page_of
from oarlock.runtime import heartbeat
from oarlock.runtime.messages import Channel, first_of
from oarlock.training import Trainer

Note = Callable[[str], None]
_SMALL_BYTES = 2**26


def write_page(folder: RunFolder, out: str | None, note: Note) -> remote.Location:
    """Returns where it is."""
    if out is not None and not out.lower().endswith((".html", ".htm")):
        raise ValueError(f"--out must name an .html file, got {out!r}.")
    contents, path = Contents(folder), out or remote.join(folder.location, "report.html")
    remote.write(path, page_of(contents))
    for text in contents.notes:
        note(f"Left out of the report: {text}")
    return path


class Reporting:
    """Measures the best model of a training run, and writes the page."""

    def __init__(self, job: Job, ranker: Ranker, folder: RunFolder, note: Note) -> None:
        self._job, self._ranker, self._folder, self._note = job, ranker, folder, note

    def measure(self, trainer: Trainer) -> None:
        """All processes call this, once the model is saved. `trainer` is of no use afterwards."""
        # The model matters more than its page, so nothing that goes wrong here fails the run.
        try:
            # On a channel of its own, a process that fails does not leave the others waiting.
            with Channel("report").used(), heartbeat.watched(trainer.step, resumable=True):
                findings = self._new_findings(trainer)
            if findings is not None and not jax.process_index():
                self._folder.write(FINDINGS, findings.model_dump_json().encode())
        except Exception as error:
            cause = _cause(error)
            self._note(f"Warning: the model is saved, but not measured for its report. {cause}")

    def write(self) -> None:
        try:
            if not jax.process_index():
                self._note(f"Wrote {write_page(self._folder, None, self._note)}.")
        except Exception as error:
            self._note(f"Warning: the model is saved, but its report is not. {_cause(error)}")

    def _new_findings(self, trainer: Trainer) -> Findings | None:
        assert trainer.best is not None
        if first_of(self._measured_step) == trainer.best["step"]:
            return None
        # If the best checkpoint is lost, another stands in, and that has been said already.
        with warnings.catch_warnings(action="ignore", category=UserWarning), trainer.best_weights():
            return measure(self._job, self._ranker, trainer, trainer.step)

    def _measured_step(self) -> int | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return Findings.of(self._folder).step
        return None


def _cause(error: Exception) -> str:
    return describe_error(error) if isinstance(error, OSError | ValueError) else repr(error)
