"""`oarlock recommend`, and what `oarlock train` does and prints for a recommender."""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from oarlock._base import notices
from oarlock._base.checks import printable
from oarlock.cli._common import IncludeSeen, Run, note, open_model, print_command
from oarlock.cli._figures import recommender_lines
from oarlock.cli._flags import Command

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from oarlock.fitting.recommending import Settings

app = typer.Typer()


@app.command("recommend", cls=Command)
def _recommend(
    run: Run,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="The .csv, .tsv or .parquet file to write.")
    ],
    users: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="USERS",
            help="Files that list the users to recommend to. The default is the users of "
            "--history, or else all users of the training data.",
        ),
    ] = None,
    k: Annotated[
        int, typer.Option("-k", min=1, metavar="N", help="How many items each user gets.")
    ] = 10,
    history: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="A file of events that happened after training. It may have new users. Can be "
            "repeated.",
        ),
    ] = None,
    candidates: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Recommend only the items in this file. Can be repeated."
        ),
    ] = None,
    include_seen: IncludeSeen = False,
) -> None:
    """Write each user's top items, from a recommender."""
    from oarlock.models.retrieval.model import Recommender
    from oarlock.serving.recommending import write_recommendations

    model = open_model(run)
    if not isinstance(model, Recommender):
        raise ValueError(
            f"{run} predicts a label. Use `oarlock predict`, or train with --user and --item."
        )
    count = write_recommendations(
        model, out, k, users or (), history or (), candidates or (), include_seen
    )
    print(f"Wrote the items of {count:,} users to {printable(out)}.")


def train(
    data: Sequence[str],
    out: str,
    settings: "Settings",
    mesh: "Mesh",
    join: Sequence[str],
    checkpoint_every: str,
    as_json: bool,
) -> None:
    """Trains a recommender, writes its report, and prints its figures."""
    import jax

    from oarlock.fitting.recommending import train_recommender
    from oarlock.fitting.report import write_page
    from oarlock.fitting.run_folder import RunFolder

    def show(line: str) -> None:
        if jax.process_index() > 0:
            return
        if as_json:
            note(line)
        else:
            print(printable(line), flush=True)

    # Every process reads the whole log, and would make the same remarks about it.
    with notices.shown_by(note if jax.process_index() == 0 else lambda line: None):
        model = train_recommender(data, out, settings, mesh, join, checkpoint_every, show)
    if jax.process_index() > 0:
        return
    result = model.validation
    show(f"Wrote {write_page(RunFolder(out))}.")
    if as_json:
        print(json.dumps(result))
        return
    is_new = result["kept"] == "new"
    print(f"\nKept the {'model' if is_new else 'previous model'} in {printable(out)}.")
    if result["users"]:
        print(
            f"On the held-out events{', before it learned them' if is_new else ''}:",
            *recommender_lines(result, result["k"]),
            sep="\n  ",
        )
    file = os.path.join(out, "recommendations.csv")
    print_command("Next, list each user's top ten:", "recommend", out, "--out", file)
