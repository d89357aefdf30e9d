"""The flags that several subcommands take, and how they open a model and print hints."""

import shlex
import shutil
import sys
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from oarlock._base.checks import printable

if TYPE_CHECKING:
    from oarlock.models.ranking.model import ReadyModel
    from oarlock.models.retrieval.model import Recommender

Run = Annotated[
    str,
    typer.Argument(metavar="RUN", help="A folder that `oarlock train` or `oarlock export` wrote."),
]
IncludeSeen = Annotated[
    bool,
    typer.Option(
        "--include-seen", help="Also recommend items that are already in the user's history."
    ),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print the result as one JSON object, and nothing else.")
]
Data = Annotated[
    list[str],
    typer.Argument(
        metavar="DATA",
        help="CSV, TSV, JSON Lines, Parquet or TFRecord files. Folders and patterns work too.",
    ),
]
Processes = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="The number of processes to start on this machine. With --coordinator, the "
        "number on all hosts together.",
    ),
]
Devices = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="The number of devices for each process. A CPU is split into that many "
        "virtual devices.",
    ),
]
Coordinator = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="For a job on several hosts: the address of process 0."),
]
Rank = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="For a job on several hosts: this host's number, counting from 0."
    ),
]
Detect = Annotated[
    bool,
    typer.Option(
        "--detect-cluster",
        help="Get --processes, --coordinator and --rank from Slurm, Open MPI, Kubernetes "
        "or Cloud TPU.",
    ),
]
Restarts = Annotated[
    int,
    typer.Option(
        metavar="N", help="How many times to restart the job after a process has died or got stuck."
    ),
]
StallLimit = Annotated[
    float,
    typer.Option(metavar="SECONDS", help="Treat the job as stuck after this long without a step."),
]


class Invocation(NamedTuple):
    """How the command was called. A subcommand finds this in its context's `obj`."""

    arguments: list[str]
    #: Whether a supervisor has started this process.
    is_worker: bool


def note(text: str) -> None:
    """Prints a line on standard error, where it does not disturb the output of --json."""
    print(printable(text), file=sys.stderr)


def print_command(introduction: str, *arguments: str) -> None:
    """Prints an `oarlock` command to type next, quoted for a shell."""
    # The environment that holds the command need not be active.
    program = ["oarlock"] if shutil.which("oarlock") else [sys.executable, "-m", "oarlock"]
    print(f"{introduction}\n  {printable(shlex.join([*program, *arguments]))}")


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
        raise ValueError(
            f"{folder} is the export of a Trainer, which this command cannot read. Use "
            "`oarlock serve`, or oarlock.serving.load in Python."
        )
    return model
