"""The top of a recommender's page: its figures beside the popular items', counts and curves."""

from collections.abc import Iterator

from oarlock._base.types import JsonObject
from oarlock.fitting.report import _learning
from oarlock.fitting.report._contents import Contents
from oarlock.fitting.report._logs import Record
from oarlock.html.elements import Content, section
from oarlock.html.tables import Figure, Name, table
from oarlock.models.retrieval.metrics import TITLES

_POPULAR_PREFIX = "popular_"
_MODELS = {"sequence": "a sequence model", "towers": "two towers"}
_RIVALS = {
    "previous": "The previous model",
    "retrained": "The retrained model, turned down",
    "popular": "The most popular items",
}
_COUNTS = {
    "events": "Events",
    "new_events": "Events that came with this run's files",
    "skipped_rows": "Rows skipped for lack of a user, an item or a time",
    "repeats": "Rows that repeat an event, which counts once",
}


def headlines(result: JsonObject) -> dict[str, str]:
    """Returns the tiles of a finished run, from what `oarlock train --json` prints."""
    tiles = {}
    if result["users"]:
        tiles = {f"{title}@{result['k']}": f"{result[name]:.4f}" for name, title in TITLES.items()}
    counts = result["data"]
    return tiles | {name.title(): f"{counts[name]:,}" for name in ("users", "items", "events")}


def summary(result: JsonObject) -> Iterator[str]:
    """Yields the sentences below the headline figures of a finished run."""
    yield f"The recommender is {_MODELS[result['model']]}."
    if not result["users"]:
        return
    popular = result["popular"]
    yield (
        f"The figures are means over {result['users']:,} users with held-out events, for whom the "
        f"most popular items have a recall of {popular['recall']:.4f}, an NDCG of "
        f"{popular['ndcg']:.4f} and a hit rate of {popular['hit_rate']:.4f}."
    )
    if result["kept"] == "previous":
        yield (
            "The previous model was kept. The headline figures are its own, and the charts are of "
            "the retrained model that was turned down."
        )
    else:
        yield (
            f"The best epoch was number {result['epoch']:,}. The model has then learned from the "
            "held-out events too, in a final stage that the charts do not show."
        )


def sections(run: Contents) -> Content:
    """Returns the tables of a finished run, and the learning curves of any."""
    curves = _learning.learning_curves(_records(run), run.progress.get("best"), False)
    if run.outcome is None:
        return curves
    return _validation(run.outcome.result), _events(run.outcome.result["data"]), curves


def _validation(result: JsonObject) -> Content:
    if not result["users"]:
        return None
    is_previous = result["kept"] == "previous"
    compared = {"The previous model, kept" if is_previous else "The model": result}
    for key, title in _RIVALS.items():
        if key in result and key != result["kept"]:
            compared[title] = result[key]
    rows: list[list[Name | Figure]] = [
        [Name(title), *(Figure(f"{figures[name]:.4f}", figures[name]) for name in TITLES)]
        for title, figures in compared.items()
    ]
    header = ["", *(f"{title}@{result['k']}" for title in TITLES.values())]
    note = (
        "All are measured on the same held-out events. Each list is chosen from the whole "
        "catalogue, less the items that the user has had."
    )
    return section("Validation", table(header, rows), note=note)


def _events(counts: JsonObject) -> Content:
    rows: list[list[Name | Figure]] = [
        [Name(title), Figure(f"{counts[name]:,}", counts[name])] for name, title in _COUNTS.items()
    ]
    return section("Events", table(["", "Count"], rows))


def _records(run: Contents) -> dict[str, list[Record]]:
    """Makes the popular items' figures a split of their own, so that they share the charts."""
    own, popular = [], []
    for record in run.records.get("validation", []):
        own.append({name: x for name, x in record.items() if not name.startswith(_POPULAR_PREFIX)})
        figures = {name: record[_POPULAR_PREFIX + name] for name in TITLES}
        popular.append({"step": record["step"], "rows": record["rows"]} | figures)
    return run.records | {"validation": own, "popular items": popular} if own else run.records
