"""The subcommands of `oarlock profile`: flags and display around `oarlock.profiler`.

Each imports the profiler only when it runs, so that `oarlock --help` stays quick. Their docstrings
are their help.
"""

import contextlib
import json
import threading
from typing import Annotated

import typer

from oarlock._base.checks import check_choice, check_integer, printable
from oarlock.cli._common import Json, note, print_command
from oarlock.cli._flags import Command

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Capture profiles, and see where the time went.",
)

_PROFILE_HELP = "An .xplane.pb file, a Chrome trace, or a folder, whose latest profile is read."
_Workers = Annotated[
    list[str],
    typer.Argument(metavar="HOST:PORT", help="The address of each process's profile server."),
]
_Out = Annotated[
    str, typer.Option(metavar="FOLDER", help="Write the profile under FOLDER/plugins/profile/.")
]
_Top = Annotated[
    int, typer.Option(metavar="N", help="The number of rows in each table of the output.")
]


@app.command("capture", cls=Command)
def _capture(
    workers: _Workers,
    out: _Out = ".",
    duration: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to record, up to 60 seconds.")
    ] = 2.0,
    attempts: Annotated[
        int,
        typer.Option(
            metavar="N", help="How many times to try, if the job runs nothing during a capture."
        ),
    ] = 3,
    python: Annotated[
        bool, typer.Option("--python", help="Also record calls of Python functions.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Profile a running job. Ctrl-C ends the capture early, and keeps it."""
    from oarlock.profiler.capturing.client import fetch_capture
    from oarlock.profiler.capturing.protocol import check_duration

    check_duration("--duration", duration)
    check_integer("--attempts", attempts, 1)
    (path,), warnings = fetch_capture(workers, out, duration, attempts, python)
    for warning in warnings:
        note(warning)
    if as_json:
        print(json.dumps({"path": path}))
    else:
        _announce(path)


@app.command("start", cls=Command)
def _start(workers: _Workers) -> None:
    """Start continuous recording in a running job, for later snapshots."""
    from oarlock.profiler import start_continuous

    start_continuous(workers)
    introduction = "Recording, until `oarlock profile stop`. To fetch the recent past:"
    print_command(introduction, "profile", "snapshot", *workers)


@app.command("snapshot", cls=Command)
def _snapshot(workers: _Workers, out: _Out = ".", as_json: Json = False) -> None:
    """Fetch what a job has recorded since `start` or the last snapshot."""
    from oarlock.profiler.capturing.snapshots import fetch_snapshot

    paths, warnings = fetch_snapshot(workers, out)
    for warning in warnings:
        note(warning)
    if as_json:
        print(json.dumps({"paths": paths}))
        return
    for path in paths[:-1]:
        print(f"Wrote {printable(path)}, with the time before.")
    _announce(paths[-1])


@app.command("stop", cls=Command)
def _stop(workers: _Workers) -> None:
    """Stop continuous recording. The job keeps running."""
    from oarlock.profiler import stop_continuous

    stop_continuous(workers)


@app.command("monitor", cls=Command)
def _monitor(
    workers: _Workers,
    duration: Annotated[
        float, typer.Option(metavar="SECONDS", help="The length of each sample.")
    ] = 1.0,
    samples: Annotated[int, typer.Option(metavar="N", help="The number of samples to take.")] = 100,
) -> None:
    """Show a running job's step time, input wait and idle time."""
    from oarlock.profiler.capturing.client import monitor
    from oarlock.profiler.capturing.protocol import check_duration

    check_duration("--duration", duration)
    check_integer("--samples", samples, 1)
    with contextlib.suppress(KeyboardInterrupt):
        for line in monitor(workers, duration, samples):
            print(printable(line), flush=True)


@app.command("report", cls=Command)
def _report(
    path: Annotated[str, typer.Argument(metavar="PATH", help=_PROFILE_HELP)],
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="VIEW",
            help="Group the time by op, line, framework, category or program. Can be repeated.",
        ),
    ] = None,
    top: _Top = 10,
    hardware: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The hardware whose peak rates to compare with: local, a name such as h100, "
            "or a TOML file.",
        ),
    ] = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write an HTML page.")
    ] = None,
    chrome_trace: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a trace that Perfetto opens.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say where the time went, by operation and by source line."""
    from oarlock.profiler import read
    from oarlock.profiler.render.text import VIEWS, profile_report

    check_integer("--top", top, 1)
    for view in by or ():
        check_choice("--by", view, VIEWS)
    profile = read(path, hardware)
    if html is not None:
        profile.write_html(html)
        note(f"Wrote {html}.")
    if chrome_trace is not None:
        profile.write_chrome_trace(chrome_trace)
        note(f"Wrote {chrome_trace}.")
    print(json.dumps(profile.to_dict()) if as_json else profile_report(profile, by, top))


@app.command("diff", cls=Command)
def _diff(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help=_PROFILE_HELP)],
    after: Annotated[
        str, typer.Argument(metavar="AFTER", help="The profile to compare with the first.")
    ],
    top: _Top = 10,
    as_json: Json = False,
) -> None:
    """Compare two profiles, and show what got slower or faster."""
    from oarlock.profiler import diff

    check_integer("--top", top, 1)
    changes = diff(before, after)
    print(json.dumps(changes.to_dict()) if as_json else changes.to_text(top))


@app.command("serve", cls=Command)
def _serve(
    folder: Annotated[
        str,
        typer.Argument(
            metavar="FOLDER", help="The folder whose plugins/profile/ has the profiles."
        ),
    ] = ".",
    address: Annotated[
        str,
        typer.Option(
            metavar="[HOST:]PORT",
            help="The address to listen on. A port alone listens on loopback.",
        ),
    ] = "8466",
    worker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST:PORT",
            help="The profile server of a job that clients may capture. Can be repeated.",
        ),
    ] = None,
) -> None:
    """Serve a folder's profiles over gRPC, until Ctrl-C.

    The service is TensorFlow's tensorflow.ProfileAnalysis.
    """
    from oarlock.profiler.capturing.analysis_server import AnalysisServer

    with AnalysisServer(address, folder, worker or []) as server:
        print(printable(f"Serving {folder} at {server.address}."), flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()


def _announce(path: str) -> None:
    """Says where a capture is, and gives the command that reads it."""
    introduction = f"Wrote {printable(path)}. To see where the time went:"
    print_command(introduction, "profile", "report", path)
