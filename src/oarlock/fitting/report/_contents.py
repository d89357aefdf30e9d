"""Gathers all that a folder has for its page. A part that cannot be read is left out."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from oarlock import profiler
from oarlock._base import remote
from oarlock._base.checks import describe_error
from oarlock._base.types import JsonObject
from oarlock.fitting.ingest import describe_columns
from oarlock.fitting.report import _logs
from oarlock.fitting.report._findings import FINDINGS_FILE, ColumnFindings, Findings
from oarlock.fitting.run_folder import RunFolder
from oarlock.models.heads import HEADS, JointHead, ModelHead
from oarlock.profiler import sessions
from oarlock.storage.checkpoints import Checkpoint
from oarlock.tracer.session import TRACE_FILE
from oarlock.training.folder import LOCK, METRICS

#: A trace's last step is looked for in this much of the end of its file.
_TRACE_TAIL_BYTES = 2**23

_T = TypeVar("_T")


class TracedStep(NamedTuple):
    step: int
    #: By tensor and by the name of the statistic.
    statistics: dict[str, JsonObject]


class Contents:
    """The parts of a folder. Each is None if it is absent or cannot be read.

    No weights are read and no device is started, so this is safe beside a job that still runs.

    Attributes:
        location: Where the folder is.
        names: What it holds.
        problems: Why each unreadable part was left out.
        is_ready_model: Whether it is a run of `oarlock train`, and not just a trainer's folder.
        config: The run's settings.
        is_version_2: Whether its format is the one that does not say when a run has finished.
        outcome: How it has ended.
        findings: What was measured of its model.
        columns: How it uses each column.
        records: The logged metrics by split, which may be empty.
        starts: Each start of training.
        checkpoint: The latest that is whole.
        profile: The latest capture.
        trace: The last traced step.
        heat_map: The tracer's picture, as SVG.

    Raises:
        ValueError: If the folder is no run's and no trainer's.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.location = folder.location
        self.names = folder.names()
        self.problems: list[str] = []
        self.is_ready_model = folder.has_run()
        steps = folder.checkpoints.steps()
        if not (steps or LOCK in self.names or self.is_ready_model):
            raise ValueError(
                f"{folder.location} is no run folder. Name the --out of `oarlock train`, or the "
                "folder of a Trainer."
            )
        self.config = self._try(folder.config) if self.is_ready_model else None
        self.is_version_2 = self.config is not None and folder.is_version_2()
        self.outcome = self._try(folder.outcome) if folder.is_finished() else None
        has_findings = FINDINGS_FILE in self.names
        self.findings = self._try(lambda: Findings.read(folder)) if has_findings else None
        self.columns = self._try(self._read_columns)
        self.records = self._try(self._read_records) or {}
        self.starts = self._try(lambda: _logs.read_starts(folder, self.names))
        self.checkpoint = self._latest_checkpoint(steps)
        self.profile = self._try(self._read_profile)

        traced = remote.names(remote.join(self.location, "trace"))
        self.trace = self._try(self._read_last_trace) if TRACE_FILE in traced else None
        has_heat_map = "heat_map.svg" in traced
        self.heat_map = (
            self._try(lambda: folder.read("trace/heat_map.svg")) if has_heat_map else None
        )

    @property
    def progress(self) -> JsonObject:
        """The trainer's counters and best validation at the latest checkpoint, or nothing."""
        return {} if self.checkpoint is None else self.checkpoint.notes["progress"]

    @property
    def head_class(self) -> type[ModelHead] | None:
        task = None if self.config is None else self.config.task
        if task is None:
            return None
        return JointHead if isinstance(task, dict) else HEADS[task]

    @property
    def kept_figures(self) -> JsonObject:
        """The validation of the kept model, or the best one so far, or nothing."""
        if self.outcome is not None:
            return self.outcome.result
        return self.progress.get("best") or {}

    def _try(self, read: Callable[[], _T]) -> _T | None:
        try:
            return read()
        except (OSError, ValueError) as error:
            self.problems.append(describe_error(error))
            return None

    def _read_columns(self) -> list[ColumnFindings] | None:
        if self.findings is not None:
            return self.findings.columns
        if self.config is None:
            return None
        schema = self._folder.schema()
        uses = self.config.columns
        used = [
            ColumnFindings(d.column, d.use, d.detail)
            for d in describe_columns(schema, schema, uses)
        ]
        return used + [
            ColumnFindings(name, use, "") for name, use in uses.items() if use == "ignore"
        ]

    def _read_records(self) -> dict[str, list[_logs.Record]]:
        return _logs.read_records(self._folder) if METRICS in self.names else {}

    def _latest_checkpoint(self, steps: list[int]) -> Checkpoint | None:
        for step in reversed(steps):
            checkpoint = self._try(functools.partial(Checkpoint, self._folder.checkpoints.at(step)))
            if checkpoint is not None:
                return checkpoint
        return None

    def _read_profile(self) -> profiler.Profile | None:
        if "plugins" in self.names and sessions.sessions(self.location):
            return profiler.read(self.location)
        return None

    def _read_last_trace(self) -> TracedStep:
        path = str(remote.join(self.location, "trace", TRACE_FILE))
        with sessions.open_file(path) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _TRACE_TAIL_BYTES))
            lines = file.read().splitlines()
        for line in reversed(lines):
            # The first and the last line may be cut off.
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                traced = json.loads(line)
                statistics = {tensor: dict(values) for tensor, values in traced["stats"].items()}
                return TracedStep(int(traced["step"]), statistics)
        raise ValueError(f"{path} has no whole step in its last {_TRACE_TAIL_BYTES >> 20} MiB.")
