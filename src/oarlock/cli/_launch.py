"""`oarlock launch`, which runs a user's script as a job of several processes."""

from pathlib import Path
from typing import Annotated

import typer

from oarlock.cli._common import Coordinator, Detect, Devices, Processes, Rank, Restarts, StallLimit
from oarlock.cli._flags import Command

app = typer.Typer()


# Whatever follows the script's name is the script's own, even if it looks like one of our flags.
@app.command("launch", cls=Command, context_settings={"allow_interspersed_args": False})
def _launch(
    script: Annotated[
        Path, typer.Argument(metavar="SCRIPT", help="The Python file that each process runs.")
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="ARGUMENTS", help="Arguments to pass on to the script."),
    ] = None,
    processes: Processes = None,
    devices: Devices = None,
    coordinator: Coordinator = None,
    rank: Rank = None,
    detect_cluster: Detect = False,
    restarts: Restarts = 3,
    stall_limit: StallLimit = 600,
) -> None:
    """Run a script in several processes that form one JAX job."""
    from oarlock.runtime.supervisor import Layout, supervise

    layout = Layout(processes, devices, coordinator, rank, detect_cluster, restarts, stall_limit)
    if not script.is_file():
        raise ValueError(f"There is no file {script}.")
    raise typer.Exit(supervise(layout, [str(script), *(arguments or [])], is_script=True))
