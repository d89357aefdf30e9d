"""All that a folder has for its page. A part that cannot be read is left out, with a note."""

import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from oarlock import profiler
from oarlock._base import remote
from oarlock._base.checks import describe_error
from oarlock.fitting._run import RunFolder
from oarlock.fitting.ingest._inference import described
from oarlock.fitting.report import _history
from oarlock.fitting.report._findings import FINDINGS, Column, Findings
from oarlock.profiler import sessions
from oarlock.storage.checkpoints import Checkpoint
from oarlock.tracer.session import _LINES
from oarlock.training.folder import LOCK, METRICS

_T = TypeVar("_T")
#: A trace's last step is looked for in this much of the end of its file.
_TAIL_BYTES = 2**23


class Contents:
    """It reads no weights and starts no device, so it is safe beside a job that still runs."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.location, self.names = folder, folder.location, folder.names()
        self.notes: list[str] = []
        steps = folder.checkpoints.steps()
        if not (steps or LOCK in self.names or folder.has_run()):
            raise ValueError(
                f"{folder.location} is no run folder. Name the --out of `oarlock train`, or the "
                "folder of a Trainer."
            )
        self.is_ready_model = folder.has_run()
        self.config = self._part(self.is_ready_model, folder.config)
        self.outcome = self._part(folder.is_finished(), folder.outcome)
        #: Whether the run's format says when it has finished.
        self.has_outcomes = self.config is not None and folder.version() >= 3
        self.findings = self._part(FINDINGS in self.names, lambda: Findings.of(folder))
        self.columns = (
            self.findings.columns if self.findings else self._part(self.config, self._columns)
        )
        self.records = self._part(METRICS in self.names, lambda: _history.records_of(folder)) or {}
        self.starts = self._part(True, lambda: _history.starts_of(folder, self.names))
        found = (self._part(True, Checkpoint, folder.checkpoints.at(n)) for n in reversed(steps))
        #: The latest that is whole.
        self.checkpoint = next(filter(None, found), None)
        self.profile = self._part("plugins" in self.names, self._profile)
        traced = remote.names(remote.join(self.location, "trace"))
        self.trace = self._part(_LINES in traced, self._last_trace)
        self.heat_map = self._part("heat_map.svg" in traced, folder.read, "trace/heat_map.svg")

    @property
    def progress(self) -> dict[str, Any]:
        return self.checkpoint.notes["progress"] if self.checkpoint else {}

    def _part(self, is_there: object, read: Callable[..., _T], *arguments: Any) -> _T | None:
        try:
            return read(*arguments) if is_there else None
        except (OSError, ValueError) as error:
            self.notes.append(describe_error(error))
            return None

    def _columns(self) -> list[Column]:
        assert self.config is not None
        schema, uses = self._folder.schema(), self.config.columns
        used = [Column(d.column, d.use, d.detail) for d in described(schema, schema, uses)]
        return used + [Column(name, use, "") for name, use in uses.items() if use == "ignore"]

    def _profile(self) -> profiler.Profile | None:
        return profiler.read(self.location) if sessions.sessions(self.location) else None

    def _last_trace(self) -> tuple[int, dict[str, dict[str, Any]]]:
        """Its step, and its statistics by tensor."""
        path = str(remote.join(self.location, "trace", _LINES))
        with sessions.open_file(path) as file:
            file.seek(max(0, file.seek(0, 2) - _TAIL_BYTES))
            lines = file.read().splitlines()
        for line in reversed(lines):
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                trace = json.loads(line)
                return int(trace["step"]), {k: dict(v) for k, v in trace["stats"].items()}
        raise ValueError(f"{path} has no whole step in its last {_TAIL_BYTES >> 20} MiB.")
