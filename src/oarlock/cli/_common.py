"""The flags that several subcommands take, and how they open a model and make a remark."""

import sys
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from oarlock._base.checks import printable

if TYPE_CHECKING:
    from oarlock.models.ranking.model import ReadyModel
    from oarlock.models.retrieval.model import Recommender

Run = Annotated[str, typer.Argument(help="The folder that `oarlock train` or `export` wrote.")]
IncludeSeen = Annotated[
    bool, typer.Option("--include-seen", help="Also recommend items that the user has had.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Data = Annotated[
    list[str],
    typer.Argument(help="CSV, TSV, JSON Lines, Parquet or TFRecord: files, folders or patterns."),
]
Processes = Annotated[int | None, typer.Option(help="How many, on this machine or in all.")]
Devices = Annotated[int | None, typer.Option(help="For each process; virtual ones on a CPU.")]
Coordinator = Annotated[str | None, typer.Option(help="Across hosts: HOST:PORT of process 0.")]
Rank = Annotated[int | None, typer.Option(help="Across hosts: this one's number, from 0.")]
Detect = Annotated[
    bool, typer.Option("--detect-cluster", help="Ask Slurm, Kubernetes or Cloud TPU for those.")
]
Restarts = Annotated[int, typer.Option(help="How often to restart after a lost or stuck process.")]
StallLimit = Annotated[float, typer.Option(help="Seconds without a step that count as stuck.")]


class Invocation(NamedTuple):
    """How the command was called. A subcommand finds this in its context's `obj`."""

    arguments: list[str]
    #: Whether a supervisor has started this process.
    is_worker: bool


def note(text: str) -> None:
    """Prints a line on standard error, where it does not disturb the output of --json."""
    print(printable(text), file=sys.stderr)


def open_model(folder: str) -> "ReadyModel | Recommender":
    """Reads the model of an export or of a run. Only a run needs the training code."""
    from oarlock import serving
    from oarlock._base import remote
    from oarlock._base.cache import keep_programs
    from oarlock.models.ranking.model import ReadyModel
    from oarlock.models.retrieval.model import Recommender
    from oarlock.storage.exports import DESCRIPTION

    keep_programs()
    if DESCRIPTION not in remote.names(folder):
        from oarlock.fitting.recommending import RecommenderFolder
        from oarlock.fitting.run_folder import RunFolder

        if RecommenderFolder(folder).has_run():
            return RecommenderFolder(folder).recommender()
        return RunFolder(folder).model()
    model = serving.load(folder)
    if not isinstance(model, ReadyModel | Recommender):
        raise ValueError(f"{folder} has a model of your own. Use oarlock.serving.load in Python.")
    return model
