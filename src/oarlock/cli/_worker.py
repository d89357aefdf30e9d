"""What the supervisor starts: joins the job, then runs a script or one of our commands."""

import io
import json
import runpy
import sys
import traceback
from pathlib import Path

import jax

from oarlock import cli
from oarlock.cli._errors import UserError, as_user_error
from oarlock.parallel import initialize
from oarlock.runtime import heartbeat, messages
from oarlock.runtime.supervisor import WorkerSettings


def main(settings: WorkerSettings, arguments: list[str]) -> None:
    """Run to the end, or report a failure to the supervisor, which then ends every process."""
    heartbeat.attach(settings["heartbeat"])
    _write_whole_lines()
    try:
        with as_user_error():
            _join(settings)
        try:
            _run(settings["is_script"], arguments)
        except SystemExit as stop:
            if stop.code:
                raise
        messages.wait_for_all()
    except UserError as error:
        heartbeat.fail(f"{error}\n", 2)
    except SystemExit as stop:
        if isinstance(stop.code, int):
            heartbeat.fail("", stop.code)
        heartbeat.fail(f"{stop.code}\n", 1)
    except KeyboardInterrupt:
        heartbeat.fail("", 130)
    except BaseException as error:
        could_be_a_peers = isinstance(
            error, messages.ChannelClosedError | jax.errors.JaxRuntimeError
        )
        text = f"Process {_rank(settings)} failed:\n{traceback.format_exc()}"
        heartbeat.fail(text, 1, is_consequence=could_be_a_peers)


def _write_whole_lines() -> None:
    """Make each printed line one write, so that the lines of two processes are never spliced.

    With `PYTHONUNBUFFERED`, `print` writes its text and its line end apart. Without it, output
    to a pipe is cut wherever a buffer fills, and what is buffered is lost when a worker is killed.
    """
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


def _join(settings: WorkerSettings) -> None:
    if settings["devices"] is not None:
        jax.config.update("jax_num_cpu_devices", settings["devices"])
    initialize(**settings["joining"])


def _run(is_script: bool, arguments: list[str]) -> None:
    if is_script:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        cli.run(arguments, is_worker=True)


def _rank(settings: WorkerSettings) -> int:
    rank = settings["joining"].get("rank")
    return jax.process_index() if rank is None else rank


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
