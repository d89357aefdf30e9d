"""The commands that use a trained model: `oarlock evaluate`, `predict` and `export`."""

import json
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from oarlock._base.checks import printable
from oarlock.cli._common import Data, Json
from oarlock.cli._figures import summary_lines
from oarlock.cli._flags import Command

if TYPE_CHECKING:
    from oarlock.models.ranking.model import ReadyModel

app = typer.Typer()

_Run = Annotated[str, typer.Argument(help="The folder that `oarlock train` or `export` wrote.")]


@app.command("evaluate", cls=Command)
def _evaluate(
    run: _Run,
    data: Data,
    weight: Annotated[str | None, typer.Option(help="The column with each row's weight.")] = None,
    group_by: Annotated[
        str | None, typer.Option(help="Also give the mean AUC within this column's groups.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure a trained model on labelled files."""
    from oarlock.serving.scoring import evaluate

    figures = evaluate(_open_model(run), data, weight, group_by)
    print(json.dumps(figures) if as_json else "\n".join(summary_lines(figures)))


@app.command("predict", cls=Command)
def _predict(
    run: _Run,
    data: Data,
    out: Annotated[str, typer.Option(help="The .csv, .tsv or .parquet file to write.")],
    keep: Annotated[list[str] | None, typer.Option(help="A column to copy from the input.")] = None,
) -> None:
    """Write each row's probability, class or quantity, in input order."""
    from oarlock.serving.scoring import write_predictions

    rows = write_predictions(_open_model(run), data, out, keep or ())
    print(f"Wrote {rows:,} predictions to {printable(out)}.")


@app.command("export", cls=Command)
def _export(
    run: _Run,
    out: Annotated[str, typer.Option(help="A new folder for the model.")],
    int8: Annotated[bool, typer.Option("--int8", help="Store tables in 8 bits.")] = False,
) -> None:
    """Write the best model without its optimizers, for serving."""
    from oarlock.storage.exports import check_unused

    # A large model takes long to read, so this mistake is caught first.
    check_unused(out)
    _open_model(run).export(out, int8=int8)
    print(f"Wrote {printable(out)}. In Python:\n  oarlock.serving.load({out!r}).predict(rows)")
    print(f"Over HTTP:\n  oarlock serve {printable(shlex.quote(out))}")


def _open_model(folder: str) -> "ReadyModel":
    """Reads the model of an export or of a run. Only a run needs the training code."""
    from oarlock import serving
    from oarlock._base import remote
    from oarlock._base.cache import keep_programs
    from oarlock.models.ranking.model import ReadyModel
    from oarlock.storage.exports import DESCRIPTION

    keep_programs()
    if DESCRIPTION not in remote.names(folder):
        from oarlock.fitting.run_folder import RunFolder

        return RunFolder(folder).model()
    model = serving.load(folder)
    if not isinstance(model, ReadyModel):
        raise ValueError(f"{folder} has a model of your own. Use oarlock.serving.load in Python.")
    return model
