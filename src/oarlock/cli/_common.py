"""The flags that several subcommands take, and the way in which all of them make a remark."""

import sys
from typing import Annotated, NamedTuple

import typer

from oarlock._base.checks import printable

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
