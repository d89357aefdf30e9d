"""What the subcommands share."""

import sys
from typing import Annotated, Any

import typer

from oarlock._base.checks import printable

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Data = Annotated[
    list[str],
    typer.Argument(help="CSV, TSV, JSON Lines, Parquet or TFRecord: files, folders or patterns."),
]
Processes = Annotated[int | None, typer.Option(help="How many, on this machine or in all.")]
Devices = Annotated[int | None, typer.Option(help="For each process; virtual ones on a CPU.")]
Coordinator = Annotated[str | None, typer.Option(help="Across hosts: HOST:PORT of process 0.")]
Rank = Annotated[int | None, typer.Option(help="Across hosts: this one's number, from 0.")]
Detect = Annotated[
    bool, typer.Option("--detect-cluster", help="Ask Slurm, Kubernetes or Cloud TPU for those.")
]
Restarts = Annotated[int, typer.Option(help="How often to restart after a lost or stuck process.")]
StallLimit = Annotated[float, typer.Option(help="Seconds without a step that count as stuck.")]


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def summary(metrics: dict[str, Any]) -> list[str]:
    """A line with the model's figures, and one for each predictor that they stand beside."""
    lines = [f"{_figures(metrics, '')} ({metrics['rows']:,} rows)"]
    if metrics.get("kept") != "previous" and _figures(metrics, "previous_"):
        lines.append(f"{_figures(metrics, 'previous_')} for the previous model")
    if _figures(metrics, "constant_"):
        lines.append(f"{_figures(metrics, 'constant_')} for a constant")
    if runs := metrics.get("recent_runs"):
        lines.append(f"{_figures(metrics, 'recent_')} on later rows, as the median of {runs} runs")
    return lines


def _figures(metrics: dict[str, Any], prefix: str) -> str:
    titles = {
        "auc": "AUC",
        "group_auc": "AUC by group",
        "log_loss": "log-loss",
        "accuracy": "accuracy",
    }
    values = {title: metrics.get(prefix + name) for name, title in titles.items()}
    shown = [f"{title} {value:.4f}" for title, value in values.items() if value is not None]
    if not shown and prefix + "rmse" in metrics:
        return f"RMSE {metrics[prefix + 'rmse']:.5g}"
    return ", ".join(shown)
