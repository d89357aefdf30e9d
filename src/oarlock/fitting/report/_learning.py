"""The sections of a page that plot a run's records by step: its learning curves and throughput."""

from collections.abc import Mapping, Sequence

import numpy as np

from oarlock._base.checks import printable
from oarlock.fitting.report._logs import Record
from oarlock.html.charts import GRAY, Axis, Line, Point, legend, plot
from oarlock.html.elements import Content, section, tag
from oarlock.html.numbers import format_amount, format_seconds
from oarlock.models.evaluation import CONSTANT_PREFIX, GAIN, PREVIOUS_PREFIX
from oarlock.models.retrieval import metrics as retrieval_metrics

#: The keys of a record that are not metrics of the model.
NOT_METRICS = "split", "step", "epoch", "rows", "skipped_steps", "rows_per_s"
#: What the names of a keyed table's counts start with.
KEY_PREFIX = "keys/"
_TITLES = {
    "loss": "Loss",
    "log_loss": "Log-loss",
    "joint_loss": "Joint loss",
    "auc": "AUC",
    "accuracy": "Accuracy",
    "rmse": "RMSE",
    "calibration": "Mean prediction / mean label",
} | retrieval_metrics.TITLES
_MAX_POINTS = 400
#: A line with more points than this has no dots.
_MAX_DOTS = 60
_MAX_CHARTS = 24


def title_of(metric: str) -> str:
    name, _, label = metric.partition("/")
    if label and name in _TITLES:
        return f"{_TITLES[name]} of {printable(label)}"
    return _TITLES.get(metric, printable(metric))


def learning_curves(
    records: Mapping[str, Sequence[Record]], best: Record | None, is_ready_model: bool
) -> Content:
    """Plots each metric, with a line for each split and a large dot for the `best` validation."""
    all_records = [record for of_split in records.values() for record in of_split]
    metrics = _metrics_to_plot(all_records, is_ready_model)
    if not metrics:
        return section("Learning curves", note="No step has been logged.")
    colors = {split: number % GRAY for number, split in enumerate(records)}
    x = _step_axis(all_records)

    def chart(metric: str) -> Content:
        series = {split: _series(of_split, metric) for split, of_split in records.items()}
        lines = [Line(points, colors[split]) for split, points in series.items() if points]
        dots = [dot for line in lines for dot in _dots(line, title_of(metric))]
        if best and best.get(metric) is not None and best["step"] <= x.high:
            title = f"The best, step {best['step']:,}: {best[metric]:.5g}"
            dots.append(Point(best["step"], best[metric], colors.get("validation", GRAY), 7, title))
        y = Axis.around(title_of(metric), [value for line in lines for _, value in line.points])
        return plot(x, y, lines, dots, is_small=True)

    note = "A training point is a mean over the steps since the one before."
    if best:
        note += " The large dot is the best validation."
    if len(metrics) > _MAX_CHARTS:
        note += f" These are the first {_MAX_CHARTS} of {len(metrics):,} metrics."
    return section(
        "Learning curves",
        legend({printable(split): color for split, color in colors.items()}),
        tag("div", map(chart, metrics[:_MAX_CHARTS]), class_="charts"),
        note=note,
    )


def throughput(training_records: Sequence[Record]) -> Content:
    timed = [record for record in training_records if record.get("rows_per_s")]
    if not timed:
        return section("Throughput", note="No step has been logged.")
    line = Line(_series(timed, "rows_per_s"), color=0)
    y = Axis("Rows per second", 0, 1.08 * max(rate for _, rate in line.points), format_amount)
    rows = sum(record["rows"] for record in timed)
    seconds = sum(record["rows"] / record["rows_per_s"] for record in timed)
    note = (
        f"{rows:,} rows in {format_seconds(seconds)}, without validation. The first steps of "
        "each start include compilation."
    )
    chart = plot(_step_axis(timed), y, [line], _dots(line, y.title), height=220)
    return section("Throughput", chart, note=note)


def median_rate(training_records: Sequence[Record]) -> float | None:
    """Returns the rows per second that half of the rows were trained faster than."""
    timed = [record for record in training_records if "rows_per_s" in record]
    if not timed:
        return None
    timed.sort(key=lambda record: record["rows_per_s"])
    rows = np.cumsum([record["rows"] for record in timed])
    return float(timed[np.searchsorted(rows, rows[-1] / 2)]["rows_per_s"])


def _metrics_to_plot(records: Sequence[Record], is_ready_model: bool) -> list[str]:
    names = dict.fromkeys(name for record in records for name in record)
    metrics = [
        name for name in names if name not in NOT_METRICS and not name.startswith(KEY_PREFIX)
    ]
    if is_ready_model:
        of_others = CONSTANT_PREFIX, PREVIOUS_PREFIX, GAIN, "rows/"
        metrics = [name for name in metrics if not name.startswith(of_others)]
        if "log_loss" in metrics:
            # The log-loss is the loss again, and the RMSE says little of a class.
            metrics = [name for name in metrics if name not in ("log_loss", "rmse")]
    return sorted(metrics, key=lambda name: name == "calibration")


def _step_axis(records: Sequence[Record]) -> Axis:
    last_step = max(record["step"] for record in records)
    return Axis("Step", 0, max(last_step, 1), lambda n: f"{n:,.0f}" if n == round(n) else "")


def _series(records: Sequence[Record], name: str) -> list[tuple[float, float]]:
    """Returns a metric by step. Where there are many records, neighbours share a point."""
    logged = [record for record in records if name in record]
    if not logged:
        return []
    table = np.array([(x["step"], x[name], max(x["rows"], 1)) for x in logged], float)
    points = []
    for group in np.array_split(table, min(len(table), _MAX_POINTS)):
        steps, values, rows = group.T
        points.append((steps[-1], np.average(values, weights=rows)))
    return points


def _dots(line: Line, title: str) -> list[Point]:
    if len(line.points) > _MAX_DOTS:
        return []
    return [
        Point(x, y, line.color, 3.5, f"{title} at step {x:,.0f}: {y:,.6g}") for x, y in line.points
    ]
