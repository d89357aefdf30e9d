"""`oarlock recommend`, and what `train` and `evaluate` do and print for a recommender."""

import json
import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from oarlock._base.checks import printable
from oarlock.cli._common import IncludeSeen, Run, note, open_model
from oarlock.cli._flags import Command

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from oarlock._base.types import JsonObject
    from oarlock.fitting.recommending import Settings

app = typer.Typer()

_TITLES = {"recall": "Recall", "ndcg": "NDCG", "hit_rate": "Hit rate"}


@app.command("recommend", cls=Command)
def _recommend(
    run: Run,
    out: Annotated[str, typer.Option(help="The .csv, .tsv or .parquet file to write.")],
    users: Annotated[
        list[str] | None, typer.Argument(help="Files with the user's column. Without them, all.")
    ] = None,
    k: Annotated[int, typer.Option("-k", help="How many items each user gets.")] = 10,
    history: Annotated[
        list[str] | None, typer.Option(help="A file of events since training, also of new users.")
    ] = None,
    candidates: Annotated[
        list[str] | None, typer.Option(help="A file of the only items to choose from.")
    ] = None,
    include_seen: IncludeSeen = False,
) -> None:
    """Write each user's best items, from a model trained with --user and --item."""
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

    result = train_recommender(data, out, settings, mesh, join, checkpoint_every, show).validation
    if jax.process_index() > 0:
        return
    write_page(RunFolder(out))
    if as_json:
        print(json.dumps(result))
        return
    print(f"\nKept the model in {printable(out)}.")
    if result["users"]:
        print(
            "On the held-out events, before it learned them:",
            *figure_lines(result, result["k"]),
            sep="\n  ",
        )
    command = ["oarlock", "recommend", out, "--out", os.path.join(out, "recommendations.csv")]
    print(f"Next, list each user's top ten:\n  {printable(shlex.join(command))}")


def figure_lines(figures: "JsonObject", k: int) -> list[str]:
    """Shows a recommender's figures beside those of the popular items."""
    return [f"{figures['users']:,} users"] + [
        f"{f'{title}@{k}':<13} {figures[name]:.4f}  (popular items: {figures['popular'][name]:.4f})"
        for name, title in _TITLES.items()
    ]
