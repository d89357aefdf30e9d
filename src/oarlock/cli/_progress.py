"""What `oarlock train` shows while it runs."""

import contextlib
import os
from collections.abc import Iterator

import jax
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from oarlock._base import notices
from oarlock._base.checks import printable
from oarlock._base.types import JsonObject
from oarlock.embedding.kernels import describe
from oarlock.fitting.config import describe_use
from oarlock.fitting.job import Job, Stage
from oarlock.fitting.run import Observer
from oarlock.models.evaluation import CONSTANT_PREFIX
from oarlock.models.heads import JOINT_LOSS
from oarlock.models.ranking.families import FAMILIES
from oarlock.training import Hook, ProfileServer, Profiling, Trainer

_SHOWN_CROSSES = 3
#: A profile skips this many steps, which include compilation, unless the run is very short.
_STEPS_BEFORE_PROFILE = 10
#: By a head's criterion, the metrics in each epoch's line, with their titles.
_EPOCH_METRICS = {
    "log_loss": {"log_loss": "validation", "auc": "AUC"},
    "rmse": {"rmse": "RMSE"},
    JOINT_LOSS: {JOINT_LOSS: "validation"},
}


class TrainingDisplay(Hook, Observer):
    """A live bar on a terminal, and a line for each epoch everywhere. Only process 0 shows it.

    Args:
        to_stderr: Whether to leave standard output free, as --json needs.
        profile_folder: Where to write a profile of some steps, if one is wanted.
        profile_server: Serves profiles during the first stage, if it is given.
    """

    def __init__(
        self,
        to_stderr: bool,
        profile_folder: str | None = None,
        profile_server: ProfileServer | None = None,
    ) -> None:
        self._profile_folder = profile_folder
        self._profile_server = profile_server
        is_quiet = jax.process_index() > 0
        # Markup is off because the names of columns are the user's text.
        self._console = Console(
            stderr=to_stderr, quiet=is_quiet, markup=False, emoji=False, highlight=False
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
        #: The training records since the last validation.
        self._loops: list[JsonObject] = []

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """Within the block, the library's notices appear here too. Afterwards the bar is gone."""
        try:
            with notices.shown_by(self._print):
                yield
        finally:
            self._bar.stop()

    def started(self, job: Job, trainer: Trainer) -> list[Hook]:
        stage = job.first
        self._ranker = stage.ranker()
        target = stage.schema.head.describe(stage.examples.training_labels.best_constant())
        self._print(f"Predicting {target}.")
        self._print(f"Training on {self._ranker.rows:,} rows, and {_describe_validation(job)}.")
        self._console.print(_table_of_columns(job))
        if stage.schema.crosses:
            self._print(_describe_crosses(stage))
        self._print(_describe_model(stage, trainer.mesh.size))
        if trainer.step:
            self._print(f"Resuming from step {trainer.step:,}.")
        elif stage.config.init_from is not None:
            earlier = stage.config.init_from.removeprefix(os.getcwd() + os.sep)
            self._print(f"Starting from the weights of {earlier}.")
        self._bar.start()

        hooks: list[Hook] = [self] if self._profile_server is None else [self._profile_server, self]
        if self._profile_folder is not None:
            steps_left = self._ranker.total_steps - trainer.step
            start = min(_STEPS_BEFORE_PROFILE, steps_left // 2)
            hooks.append(Profiling(self._profile_folder, start=start))
        return hooks

    def started_final(self, stage: Stage, trainer: Trainer) -> list[Hook]:
        self._ranker = stage.ranker()
        self._print(f"Learning from the {self._ranker.rows:,} held-out rows too.")
        self._bar.reset(self._task, rate=0)
        self._profile_server = None
        return [self]

    def begin(self, trainer: Trainer) -> None:
        if self._profile_server is not None:
            self._print(f"Profiles can be captured from {self._profile_server.address}.")

    def after_loop(self, trainer: Trainer, record: JsonObject) -> None:
        self._loops.append(record)
        # Each improvement puts the early stop off, so this is the least that is left.
        settings = self._ranker.settings
        best_epoch = 1 if trainer.best is None else trainer.best["epoch"]
        steps = min(settings.epochs, best_epoch + settings.patience) * self._ranker.steps_per_epoch
        self._bar.update(self._task, completed=trainer.step, total=steps, rate=record["rows_per_s"])

    def after_validation(self, trainer: Trainer, record: JsonObject) -> None:
        criterion = self._ranker.schema.head.criterion
        titles = _EPOCH_METRICS[criterion] | {CONSTANT_PREFIX + criterion: "constant"}
        parts = [f"epoch {record['epoch']:3}"]
        for name, title in titles.items():
            if record.get(name) is not None:
                parts.append(f"{title} {record[name]:#.4g}")
        rows = sum(loop["rows"] for loop in self._loops)
        if rows:
            loss = sum(loop["loss"] * loop["rows"] for loop in self._loops) / rows
            seconds = sum(loop["rows"] / max(loop["rows_per_s"], 1) for loop in self._loops)
            parts += [f"training {loss:.4f}", f"{rows / seconds:9,.0f} rows/s"]
        self._loops.clear()
        if record == trainer.best:
            parts.append("best")
        self._print("  ".join(parts))

    def _print(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)


def _table_of_columns(job: Job) -> Table:
    table = Table("column", "used as", "", box=box.SIMPLE)
    for decision in job.decisions:
        cells = decision.column, describe_use(decision.use), decision.detail
        table.add_row(*map(printable, cells))
    return table


def _describe_crosses(stage: Stage) -> str:
    schema = stage.schema
    # Two columns may be crossed twice, such as by coarse and by fine ranges of a number.
    crosses = list(dict.fromkeys(map(schema.name_of_cross, schema.keyed_crosses)))
    found = []
    if schema.trees:
        found.append(f"{len(schema.trees)} {'tree' if len(schema.trees) == 1 else 'trees'}")
    if crosses:
        names = crosses[:_SHOWN_CROSSES]
        if len(crosses) > _SHOWN_CROSSES:
            names.append("...")
        noun = "cross" if len(crosses) == 1 else "crosses"
        found.append(f"{len(crosses)} {noun}: {'; '.join(names)}")
    verb = "Keeping" if stage.config.init_from else "Found"
    return f"{verb} {' and '.join(found)}"


def _describe_model(stage: Stage, num_devices: int) -> str:
    architecture = stage.config.architecture()
    settings = stage.config.hyperparameters()
    family = FAMILIES[architecture.name]
    members = f"{architecture.members} members, " if architecture.members > 1 else ""
    # A linear model has no vectors, and so no width.
    dim = "" if family.interaction is None else f"dim {architecture.dim}, "
    platform = jax.default_backend()
    kernels, _ = describe(platform)
    where = platform if num_devices == 1 else f"{num_devices} {platform} devices"
    if jax.process_count() > 1:
        where += f" in {jax.process_count()} processes"
    return (
        f"{family.title} with {members}{dim}batch {settings.batch_size}, l2 {settings.l2:.2g}; "
        f"{kernels} kernels on {where}."
    )


def _describe_validation(job: Job) -> str:
    examples = job.first.examples
    column = job.first.config.split_by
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
