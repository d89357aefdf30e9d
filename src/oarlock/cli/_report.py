"""`oarlock report`."""

from typing import Annotated

import typer

from oarlock._checks import printable
from oarlock.cli._common import note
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
    from oarlock.training.ranking._report._writing import write_page
    from oarlock.training.ranking._run import RunFolder

    print(printable(f"Wrote {write_page(RunFolder(run), out, note)}."))
