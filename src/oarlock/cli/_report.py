"""`oarlock report`, which writes the page of a run or of a trainer's folder."""

from typing import Annotated

import typer

from oarlock._base.checks import printable
from oarlock.cli._flags import Command

app = typer.Typer()


@app.command("report", cls=Command)
def _report(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A folder that `oarlock train` or a Trainer wrote.")
    ],
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The file to write, by default RUN/report.html."),
    ] = None,
) -> None:
    """Write the HTML report of a run, whether or not it has finished."""
    from oarlock.fitting.report import write_page
    from oarlock.fitting.run_folder import RunFolder

    print(printable(f"Wrote {write_page(RunFolder(run), out)}."))
