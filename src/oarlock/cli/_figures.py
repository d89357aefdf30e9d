"""Shows a model's figures as text, at the end of `oarlock train` and for `oarlock evaluate`."""

from collections.abc import Mapping
from typing import Any

from oarlock._base.checks import printable

_CLASS_METRIC_TITLES = {
    "auc": "AUC",
    "group_auc": "AUC by group",
    "log_loss": "log-loss",
    "accuracy": "accuracy",
}
_LIST_METRIC_TITLES = {"recall": "Recall", "ndcg": "NDCG", "hit_rate": "Hit rate"}


def summary_lines(result: Mapping[str, object]) -> list[str]:
    """Returns a line for the model, and one for each predictor that it stands beside.

    `result` is what the command prints with --json.
    """
    labels = dict.fromkeys(name.partition("/")[2] for name in result if "/" in name)
    if not labels:
        return _lines_of_one_label(result)

    from oarlock.models.evaluation import figures_of_label

    shared = {name: value for name, value in result.items() if "/" not in name}
    lines = []
    for label in labels:
        own = _lines_of_one_label(shared | figures_of_label(result, label))
        lines += [f"{printable(label)}:", *(f"  {line}" for line in own)]
    return lines


def recommender_lines(figures: Mapping[str, Any], k: int) -> list[str]:
    """Returns a line for each metric, beside the popular items and a retrain's other model."""
    other = "retrained" if "retrained" in figures else "previous"
    rivals = {"popular": "popular items", other: f"{other} model"}
    lines = [f"{figures['users']:,} users"]
    for name, title in _LIST_METRIC_TITLES.items():
        beside = [f"{text}: {figures[x][name]:.4f}" for x, text in rivals.items() if x in figures]
        lines.append(f"{f'{title}@{k}':<13} {figures[name]:.4f}  ({', '.join(beside)})")
    return lines


def _lines_of_one_label(result: Mapping[str, object]) -> list[str]:
    lines = [f"{_format_metrics(result, '')} ({result['rows']:,.0f} rows)"]
    of_previous = _format_metrics(result, "previous_")
    if of_previous and result.get("kept") != "previous":
        lines.append(f"{of_previous} for the previous model")
    of_constant = _format_metrics(result, "constant_")
    if of_constant:
        lines.append(f"{of_constant} for a constant")
    if "recent_runs" in result:
        of_recent = _format_metrics(result, "recent_")
        lines.append(f"{of_recent} on later rows, as the median of {result['recent_runs']} runs")
    return lines


def _format_metrics(result: Mapping[str, object], prefix: str) -> str:
    """Formats the metrics whose names have this prefix. It is empty if there are none."""
    values = {title: result.get(prefix + name) for name, title in _CLASS_METRIC_TITLES.items()}
    shown = [f"{title} {value:.4f}" for title, value in values.items() if value is not None]
    if not shown and prefix + "rmse" in result:
        return f"RMSE {result[prefix + 'rmse']:.5g}"
    return ", ".join(shown)
