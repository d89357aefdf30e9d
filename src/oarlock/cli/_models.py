"""The commands that use a trained model: `oarlock evaluate`, `predict` and `export`."""

import json
import os
from typing import Annotated

import typer

from oarlock._base.checks import printable
from oarlock.cli._common import Data, IncludeSeen, Json, Run, open_model, print_command
from oarlock.cli._figures import recommender_lines, summary_lines
from oarlock.cli._flags import Command

app = typer.Typer()


@app.command("evaluate", cls=Command)
def _evaluate(
    run: Run,
    data: Data,
    weight: Annotated[
        str | None, typer.Option(metavar="COL", help="The column with each row's weight.")
    ] = None,
    group_by: Annotated[
        str | None,
        typer.Option(
            metavar="COL",
            help="Also compute the AUC for each value of this column, such as each user, and "
            "print the mean.",
        ),
    ] = None,
    k: Annotated[
        int | None,
        typer.Option(
            "-k",
            min=1,
            metavar="N",
            help="For a recommender: how many items each user gets, by default 10.",
        ),
    ] = None,
    include_seen: IncludeSeen = False,
    as_json: Json = False,
) -> None:
    """Measure a model or a recommender on data that it has not seen."""
    from oarlock.models.heads import BinaryHead
    from oarlock.models.retrieval.model import Recommender
    from oarlock.serving.scoring import evaluate

    model = open_model(run)
    if isinstance(model, Recommender):
        if weight or group_by:
            raise ValueError(f"{run} is a recommender, which takes no --weight and no --group-by.")
        k = 10 if k is None else k
        figures = model.evaluate(data, k, include_seen=include_seen)
        lines = recommender_lines(figures, k)
    else:
        if k is not None or include_seen:
            raise ValueError(
                f"-k and --include-seen are for a recommender, and {run} predicts a label."
            )
        if group_by and not isinstance(model.schema.head, BinaryHead):
            raise ValueError("--group-by gives an AUC, which needs one label of two classes.")
        figures = evaluate(model, data, weight, group_by)
        lines = summary_lines(figures)
    print(json.dumps(figures) if as_json else "\n".join(lines))


@app.command("predict", cls=Command)
def _predict(
    run: Run,
    data: Data,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="The .csv, .tsv or .parquet file to write.")
    ],
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COL", help="Copy this column from the input to the output. Can be repeated."
        ),
    ] = None,
) -> None:
    """Write a prediction for each row of some files, in their order."""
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
    out: Annotated[
        str,
        typer.Option(
            metavar="FOLDER",
            help="A new folder for the export. Name it MODEL/1, MODEL/2 and so on to give the "
            "server versions.",
        ),
    ],
    int8: Annotated[
        bool,
        typer.Option(
            "--int8", help="Store the embedding tables in 8 bits, at about a quarter of their size."
        ),
    ] = False,
) -> None:
    """Write a run's model without its training state, for serving."""
    from oarlock.models.retrieval.model import Recommender
    from oarlock.storage.exports import check_unused

    # A large model takes long to read, so this mistake is caught first.
    check_unused(out)
    model = open_model(run)
    model.export(out, int8=int8)
    call = "recommend(users)" if isinstance(model, Recommender) else "predict(rows)"
    print(f"Wrote {printable(out)}. In Python:\n  oarlock.serving.load({out!r}).{call}")
    # A numbered export is one version of a model, and the server follows the folder of all of them.
    parent, name = os.path.split(out.rstrip("/"))
    served = parent if parent and name.isdecimal() else out
    print_command("Over HTTP:", "serve", served)
