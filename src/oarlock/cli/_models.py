"""The commands that use a trained model: `oarlock evaluate`, `predict` and `export`."""

import json
import shlex
from typing import Annotated

import typer

from oarlock._base.checks import printable
from oarlock.cli._common import Data, IncludeSeen, Json, Run, open_model
from oarlock.cli._figures import summary_lines
from oarlock.cli._flags import Command
from oarlock.cli._recommend import figure_lines

app = typer.Typer()


@app.command("evaluate", cls=Command)
def _evaluate(
    run: Run,
    data: Data,
    weight: Annotated[str | None, typer.Option(help="The column with each row's weight.")] = None,
    group_by: Annotated[
        str | None, typer.Option(help="Also give the mean AUC within this column's groups.")
    ] = None,
    k: Annotated[
        int | None, typer.Option("-k", help="For a recommender: the length of a list. It is 10.")
    ] = None,
    include_seen: IncludeSeen = False,
    as_json: Json = False,
) -> None:
    """Measure a trained model on labelled files, or a recommender on later events."""
    from oarlock.models.retrieval.model import Recommender
    from oarlock.serving.scoring import evaluate

    model = open_model(run)
    if isinstance(model, Recommender):
        if weight or group_by:
            raise ValueError(f"{run} is a recommender, which takes no --weight and no --group-by.")
        k = 10 if k is None else k
        figures = model.evaluate(data, k, include_seen=include_seen)
        lines = figure_lines(figures, k)
    else:
        if k is not None or include_seen:
            raise ValueError(f"-k and --include-seen are for a recommender, and {run} is none.")
        figures = evaluate(model, data, weight, group_by)
        lines = list(summary_lines(figures))
    print(json.dumps(figures) if as_json else "\n".join(lines))


@app.command("predict", cls=Command)
def _predict(
    run: Run,
    data: Data,
    out: Annotated[str, typer.Option(help="The .csv, .tsv or .parquet file to write.")],
    keep: Annotated[list[str] | None, typer.Option(help="A column to copy from the input.")] = None,
) -> None:
    """Write each row's probability, class or quantity, in input order."""
    from oarlock.models.retrieval.model import Recommender
    from oarlock.serving.scoring import write_predictions

    model = open_model(run)
    if isinstance(model, Recommender):
        raise ValueError(f"{run} is a recommender, and has no label. Use `oarlock recommend`.")
    rows = write_predictions(model, data, out, keep or ())
    print(f"Wrote {rows:,} predictions to {printable(out)}.")


@app.command("export", cls=Command)
def _export(
    run: Run,
    out: Annotated[str, typer.Option(help="A new folder for the model.")],
    int8: Annotated[bool, typer.Option("--int8", help="Store tables in 8 bits.")] = False,
) -> None:
    """Write the best model without its optimizers, for serving."""
    from oarlock.models.retrieval.model import Recommender
    from oarlock.storage.exports import check_unused

    # A large model takes long to read, so this mistake is caught first.
    check_unused(out)
    model = open_model(run)
    model.export(out, int8=int8)
    call = "recommend(users)" if isinstance(model, Recommender) else "predict(rows)"
    print(f"Wrote {printable(out)}. In Python:\n  oarlock.serving.load({out!r}).{call}")
    print(f"Over HTTP:\n  oarlock serve {printable(shlex.quote(out))}")
