"""The `oarlock` command: flags and display only.

Each subcommand imports what it needs when it runs, so that help is quick.
"""

import gc
import io
import sys
from typing import Annotated

import typer

import oarlock
from oarlock._base import notices, options
from oarlock.cli import (
    _devices,
    _launch,
    _models,
    _plan,
    _profile,
    _recommend,
    _report,
    _serve,
    _train,
)
from oarlock.cli._common import Invocation, note
from oarlock.cli._errors import UserError, as_user_error

_ALLOCATIONS_PER_COLLECTION = 100_000

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Train ranking models and recommenders with large embedding tables.",
)
_app.add_typer(_train.app)
_app.add_typer(_models.app)
_app.add_typer(_recommend.app)
_app.add_typer(_serve.app)
_app.add_typer(_report.app)
_app.add_typer(_launch.app)
_app.add_typer(_devices.app)
_app.add_typer(_plan.app)
_app.add_typer(_profile.app, name="profile")


def main(arguments: list[str] | None = None) -> None:
    """Runs the command and exits. A user's mistake gives one line, and the exit status 2."""
    try:
        run(sys.argv[1:] if arguments is None else arguments, is_worker=False)
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


def run(arguments: list[str], is_worker: bool) -> None:
    """Runs the command, and raises a `UserError` for a user's mistake.

    `is_worker` says that a supervisor has started this process as one of a job's.
    """
    # Importing JAX and tracing make millions of objects and little garbage.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # Users' names are printed, and the terminal's encoding may lack their letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with as_user_error(), notices.shown_by(note), options.named_as_flags():
        _app(arguments, prog_name="oarlock", obj=Invocation(arguments, is_worker))


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"oarlock {oarlock.__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    # This only declares the flags that come before a subcommand.
    pass
