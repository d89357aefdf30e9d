"""What `oarlock train` shows while it runs."""

from typing import Any, Self

import jax
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from oarlock._base.checks import printable
from oarlock.embedding.kernels import describe
from oarlock.fitting._job import Job, Stage
from oarlock.fitting.ingest._uses import in_words
from oarlock.models.schema._labels import Binary, Classes
from oarlock.serving._measures import CONSTANT
from oarlock.training import Hook, ProfileServer, Profiling, Trainer

_MODELS = {"linear": "Linear", "fm": "FM", "deepfm": "DeepFM", "dlrm": "DLRM", "dcnv2": "DCNv2"}


class TrainingDisplay(Hook):
    """A live bar on a terminal, and a line for each epoch everywhere. Only process 0 shows it."""

    def __init__(
        self, stderr: bool, devices: int, profiled: str | None, server: ProfileServer | None
    ) -> None:
        self._profiled, self._server = profiled, server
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

    def started(self, job: Job, trainer: Trainer) -> list[Hook]:
        config: Any = job.first.config
        schema, rows = job.first.schema, job.first.examples.training.rows
        self._config, self._steps = config, -(-rows // config.batch_size)
        self.note(f"Predicting {_target(job.first)}.")
        self.note(f"Training on {rows:,} rows, and {_validation(job)}.")
        table = Table("column", "used as", "", box=box.SIMPLE)
        for decision in job.decisions:
            cells = decision.column, in_words(decision.use), decision.detail
            table.add_row(*map(printable, cells))
        self._console.print(table)
        if crosses := [" x ".join(schema.name_of(n) for n, _ in c.factors) for c in schema.crosses]:
            shown = "; ".join(crosses[:3]) + "; ..." * (len(crosses) > 3)
            verb = "Keeping" if config.init_from else "Found"
            self.note(f"{verb} {len(crosses)} cross{'es' * (len(crosses) > 1)}: {shown}")
        platform = jax.default_backend()
        where = platform if self._devices == 1 else f"{self._devices} {platform} devices"
        if jax.process_count() > 1:
            where += f" in {jax.process_count()} processes"
        self.note(
            f"{_MODELS[config.model]} with {f'{config.members} members, ' * (config.members > 1)}"
            f"dim {config.dim}, batch {config.batch_size}, l2 {config.l2:.2g}; "
            f"{describe(platform)[0]} kernels on {where}."
        )
        if trainer.step:
            self.note(f"Resuming from step {trainer.step:,}.")
        elif config.init_from is not None:
            self.note(f"Starting from the weights of {config.init_from}.")
        self._bar.start()
        hooks: list[Hook] = [self._server, self] if self._server else [self]
        if self._profiled is not None:
            left = config.epochs * self._steps - trainer.step
            hooks.append(Profiling(self._profiled, start=min(10, left // 2)))
        return hooks

    def started_final(self, stage: Stage, trainer: Trainer) -> list[Hook]:
        rows = stage.examples.training.rows
        self._config, self._steps = stage.config, -(-rows // (stage.config.batch_size or 1))
        self.note(f"Learning from the {rows:,} held-out rows too.")
        self._bar.reset(self._task, rate=0)
        self._server = None
        return [self]

    def begin(self, trainer: Trainer) -> None:
        if self._server is not None:
            self.note(f"Profiles can be captured from {self._server.address}.")

    def after_loop(self, trainer: Trainer, record: dict[str, Any]) -> None:
        self._loops.append(record)
        # Each improvement puts the early stop off.
        best = (trainer.best or {"epoch": 1})["epoch"]
        steps = min(self._config.epochs, best + self._config.patience) * self._steps
        self._bar.update(self._task, completed=trainer.step, total=steps, rate=record["rows_per_s"])

    def after_validation(self, trainer: Trainer, record: dict[str, Any]) -> None:
        names = (
            {"log_loss": "validation", "auc": "AUC"} if "log_loss" in record else {"rmse": "RMSE"}
        )
        line = f"epoch {record['epoch']:3}"
        line += "".join(
            f"  {names[k]} {record[k]:#.4g}" for k in names if record.get(k) is not None
        )
        judge = next(iter(names))
        if record.get(CONSTANT + judge) is not None:
            line += f"  constant {record[CONSTANT + judge]:#.4g}"
        if rows := sum(loop["rows"] for loop in self._loops):
            loss = sum(loop["loss"] * loop["rows"] for loop in self._loops) / rows
            seconds = sum(loop["rows"] / max(loop["rows_per_s"], 1) for loop in self._loops)
            line += f"  training {loss:.4f}  {rows / seconds:9,.0f} rows/s"
        self._loops.clear()
        self.note(line + ("  best" if record == trainer.best else ""))


def _target(stage: Stage) -> str:
    label = stage.schema.label
    if isinstance(label, Binary):
        share = stage.examples.trained.best_constant()[1]
        return f"{label.column!r} = {label.positive} ({share:.1%} of rows)"
    if isinstance(label, Classes):
        names = ", ".join(label.names[:5]) + ", ..." * (len(label.names) > 5)
        return f"{label.column!r} as one of {len(label.names)} classes ({names}); see --task"
    return f"{label.column!r} as a quantity (mean {label.mean:g}); see --task"


def _validation(job: Job) -> str:
    examples, column = job.first.examples, job.first.config.split_by
    text = f"validating on {examples.validation.rows:,}"
    if job.held_out == "latest":
        return (
            f"{text} that are the latest by {column!r}. To choose otherwise, use --split random "
            "or --split-by"
        )
    if job.held_out == "groups":
        text += f" in whole groups of {column!r} (see --split)"
    if examples.overlap:
        text += ", each held out from one member"
    if job.held_out == "random" and column:
        text += f". They are drawn at random, as {column!r} has no later time to hold out"
    return text
