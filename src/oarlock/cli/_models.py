"""The commands that use a trained model."""

import json
from typing import Annotated, Any

import typer

from oarlock.cli._common import Data, Json, note, summary
from oarlock.cli._flags import Command

app = typer.Typer()

_Run = Annotated[str, typer.Argument(help="The folder that `oarlock train` or `export` wrote.")]


def _model(run: str) -> Any:
    from oarlock._base.cache import keep_programs
    from oarlock.serving._scoring import model_at

    keep_programs()
    return model_at(run, note)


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
    from oarlock.serving._scoring import evaluate

    metrics = evaluate(_model(run), data, weight, group_by, note)
    print(json.dumps(metrics) if as_json else "\n".join(summary(metrics)))


@app.command("predict", cls=Command)
def _predict(
    run: _Run,
    data: Data,
    out: Annotated[str, typer.Option(help="The .csv, .tsv or .parquet file to write.")],
    keep: Annotated[list[str] | None, typer.Option(help="A column to copy from the input.")] = None,
) -> None:
    """Write each row's probability, class or quantity, in input order."""
    from oarlock.serving._scoring import predict

    rows = predict(_model(run), data, out, keep or [], note)
    print(f"Wrote {rows:,} predictions to {out}.")


@app.command("export", cls=Command)
def _export(
    run: _Run,
    out: Annotated[str, typer.Option(help="A new folder for the model.")],
    int8: Annotated[bool, typer.Option("--int8", help="Store tables in 8 bits.")] = False,
) -> None:
    """Write the best model without its optimizers, for serving."""
    from oarlock.storage.exports import check_unused

    check_unused(out)
    _model(run)._export(out, int8)
    print(f"Wrote {out}. In Python:\n  oarlock.serving.load({out!r}).predict(rows)")
