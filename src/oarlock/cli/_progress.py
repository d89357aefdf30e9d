"""What `oarlock train` shows while it runs."""

from pathlib import Path
from typing import Self

import jax
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from oarlock._checks import printable
from oarlock.embedding.kernels import describe
from oarlock.training._fit import Job

_USES = {"both": "category + number", "ignore": "ignored"}


class TrainingDisplay:
    """An Observer with a live bar on a terminal, and a line for each epoch everywhere."""

    def __init__(self, out: Path, stderr: bool) -> None:
        self._out = out
        self._best_epoch = 0.0
        # Markup is off because column names are the user's text.
        self._console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.fields[rate]:,.0f} rows/s, at least"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=10,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, rate=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._bar.stop()
        if kind is not None and self._best_epoch:
            self.note(f"Stopped. The model from epoch {self._best_epoch} is in {self._out}.")

    def note(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def started(self, job: Job) -> None:
        label, config = job.schema.label, job.config
        self.note(
            f"Predicting {label.column!r} = {label.positive} ({job.training.labels.mean():.1%} of "
            f"rows), training on {len(job.training.labels):,} rows and validating on "
            f"{len(job.validation.labels):,}."
        )
        table = Table("column", "used as", "", box=box.SIMPLE)
        for decision in job.decisions:
            cells = decision.column, _USES.get(decision.use, decision.use), decision.detail
            table.add_row(*map(printable, cells))
        self._console.print(table)
        platform = jax.default_backend()
        self.note(
            f"DeepFM with dim {config.dim}, batch {config.batch_size}, l2 {config.l2:.2g}; "
            f"{describe(platform)[0]} kernels on {platform}."
        )
        self._bar.start()

    def advanced(self, rows_done: int, rows_planned: int) -> None:
        rate = self._bar.tasks[0].speed or 0
        self._bar.update(self._task, completed=rows_done, total=rows_planned, rate=rate)

    def evaluated(self, record: dict[str, float], is_best: bool) -> None:
        if is_best:
            self._best_epoch = record["epoch"]
        line = (
            "epoch {epoch:3}  loss {train_loss:.4f}  validation {log_loss:.4f}  AUC {auc:.4f}  "
            "{rows_per_s:9,} rows/s"
        )
        self.note(line.format(**record) + ("  best" if is_best else ""))
