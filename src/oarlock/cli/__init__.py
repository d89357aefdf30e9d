"""The `oarlock` command. Each subcommand imports what it needs, so that help is quick."""

import dataclasses
import io
import json
import sys
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

import oarlock
from oarlock.cli import _models, _plan, _profile, _report, _train
from oarlock.cli._common import (
    Coordinator,
    Detect,
    Devices,
    Json,
    Processes,
    Rank,
    Restarts,
    StallLimit,
)
from oarlock.cli._errors import UserError, as_user_error
from oarlock.cli._flags import Command

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Train ranking models with large embedding tables.",
)
_app.add_typer(_train.app)
_app.add_typer(_models.app)
_app.add_typer(_report.app)
_app.add_typer(_plan.app)
_app.add_typer(_profile.app, name="profile")


class _Invocation(NamedTuple):
    arguments: list[str]
    #: Whether a supervisor started this process.
    is_worker: bool


def main(arguments: list[str] | None = None) -> None:
    try:
        run(sys.argv[1:] if arguments is None else arguments, is_worker=False)
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


def run(arguments: list[str], is_worker: bool) -> None:
    # Users' names are printed, and the terminal's encoding may lack their letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with as_user_error():
        _app(arguments, prog_name="oarlock", obj=_Invocation(arguments, is_worker))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"oarlock {oarlock.__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@_app.command("launch", cls=Command, context_settings={"allow_interspersed_args": False})
def _launch(
    script: Annotated[Path, typer.Argument(help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="For the script.")] = None,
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


@_app.command("devices", cls=Command)
def _devices(as_json: Json = False) -> None:
    """List the devices, and say which table kernels run on them and why."""
    import jax

    from oarlock.embedding.kernels import describe
    from oarlock.parallel import System

    devices, system = jax.devices(), System.from_devices()
    kernels, reason = describe(devices[0].platform)
    listed = [{"id": d.id, "platform": d.platform, "kind": d.device_kind} for d in devices]
    if as_json:
        report = {"jax": jax.__version__, "devices": listed, "kernels": kernels, "reason": reason}
        print(json.dumps(report | {"system": dataclasses.asdict(system)}))
        return
    print(f"oarlock {oarlock.__version__}, jax {jax.__version__}")
    for device in listed:
        print("device {platform}:{id} ({kind})".format(**device))
    memory = (
        "the host's" if system.memory_bytes is None else f"{system.memory_bytes / 2**30:.1f} GiB"
    )
    print(f"hosts: {system.num_hosts}, devices per host: {system.num_cores_per_host}")
    print(f"memory per device: {memory}; embedding hardware: {system.embedding_feature}")
    print(f"table kernels: {kernels} ({reason})")
