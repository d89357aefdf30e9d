"""What `oarlock train` shows while it runs."""

from typing import Any, Self

import jax
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from oarlock._checks import printable
from oarlock.embedding.kernels import describe
from oarlock.training import Hook, Trainer
from oarlock.training.ranking._job import Job

_USES = {"both": "category + number", "ignore": "ignored"}


class TrainingDisplay(Hook):
    """A live bar on a terminal, and a line for each epoch everywhere. Only process 0 shows it."""

    def __init__(self, stderr: bool, devices: int) -> None:
        self._devices, is_quiet = devices, jax.process_index() > 0
        # Markup is off because column names are the user's text.
        self._console = Console(
            stderr=stderr, quiet=is_quiet, markup=False, emoji=False, highlight=False
        )
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.fields[rate]:,.0f} rows/s, at least"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=10,
            disable=is_quiet or not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, rate=0)
        self._loops: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def note(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def started(self, job: Job, trainer: Trainer) -> Hook:
        self._job, label, config = job, job.schema.label, job.config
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
        where = platform if self._devices == 1 else f"{self._devices} {platform} devices"
        if jax.process_count() > 1:
            where += f" in {jax.process_count()} processes"
        self.note(
            f"DeepFM with dim {config.dim}, batch {config.batch_size}, l2 {config.l2:.2g}; "
            f"{describe(platform)[0]} kernels on {where}."
        )
        if trainer.step:
            self.note(f"Resuming from step {trainer.step:,}.")
        elif config.init_from is not None:
            self.note(f"Starting from the weights of {config.init_from}.")
        self._bar.start()
        return self

    def after_loop(self, trainer: Trainer, record: dict[str, Any]) -> None:
        self._loops.append(record)
        config = self._job.config
        assert config.batch_size is not None and config.patience is not None
        # Each improvement puts the early stop off.
        epochs = min(config.epochs, (trainer.best or {"epoch": 1})["epoch"] + config.patience)
        steps = epochs * -(-len(self._job.training.labels) // config.batch_size)
        self._bar.update(self._task, completed=trainer.step, total=steps, rate=record["rows_per_s"])

    def after_validation(self, trainer: Trainer, record: dict[str, Any]) -> None:
        line = "epoch {epoch:3}  validation {log_loss:.4f}  AUC {auc:.4f}".format(
            **{name: float("nan") if value is None else value for name, value in record.items()}
        )
        if rows := sum(loop["rows"] for loop in self._loops):
            loss = sum(loop["loss"] * loop["rows"] for loop in self._loops) / rows
            seconds = sum(loop["rows"] / max(loop["rows_per_s"], 1) for loop in self._loops)
            line += f"  training {loss:.4f}  {rows / seconds:9,.0f} rows/s"
        self._loops.clear()
        self.note(line + ("  best" if record == trainer.best else ""))
