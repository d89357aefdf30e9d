"""`oarlock report`, which writes the page of a run or of a trainer's folder."""

from typing import Annotated

import typer

from oarlock._base.checks import printable
from oarlock.cli._flags import Command

app = typer.Typer()


@app.command("report", cls=Command)
def _report(
    run: Annotated[str, typer.Argument(help="The folder of `oarlock train`, or of a Trainer.")],
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Where to write, if not RUN/report.html.")
    ] = None,
) -> None:
    """Write one offline page on a run, finished or not."""
    from oarlock.fitting.report import write_page
    from oarlock.fitting.run_folder import RunFolder

    print(printable(f"Wrote {write_page(RunFolder(run), out)}."))
