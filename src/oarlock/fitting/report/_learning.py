"""The sections that show a run's records by step."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from oarlock._base.checks import printable
from oarlock.fitting.report._history import Record
from oarlock.html.charts import GRAY, Axis, Line, Point, legend, plot
from oarlock.html.elements import Content, section, tag
from oarlock.html.numbers import format_amount, format_seconds
from oarlock.serving._measures import CONSTANT, GAIN, PREVIOUS

NOT_METRICS = "split", "step", "epoch", "rows", "skipped_steps", "rows_per_s"
_TITLES = {
    "loss": "Loss",
    "log_loss": "Log-loss",
    "auc": "AUC",
    "accuracy": "Accuracy",
    "rmse": "RMSE",
    "calibration": "Mean prediction / mean label",
}
_MAX_POINTS, _MAX_DOTS, _MAX_CHARTS = 400, 60, 24


def title_of(metric: str) -> str:
    return _TITLES.get(metric) or printable(metric)


def curves(
    records: Mapping[str, Sequence[Record]], best: Record | None, is_ready_model: bool
) -> Content:
    found = dict.fromkeys(name for own in records.values() for record in own for name in record)
    metrics = [name for name in found if name not in NOT_METRICS]
    if is_ready_model:
        metrics = [name for name in metrics if not name.startswith((CONSTANT, PREVIOUS, GAIN))]
    if is_ready_model and "log_loss" in metrics:
        # The first is the loss again, and the other says little of a class.
        metrics = [name for name in metrics if name not in ("log_loss", "rmse")]
    metrics.sort(key=lambda name: name == "calibration")
    if not metrics:
        return section("Learning curves", note="No step has been logged.")
    colors = {split: number % GRAY for number, split in enumerate(records)}
    x = _steps(max(record["step"] for own in records.values() for record in own))

    def chart(metric: str) -> Content:
        each = {split: _series(own, metric) for split, own in records.items()}
        lines = [Line(own, colors[split]) for split, own in each.items() if own]
        dots = [dot for line in lines for dot in _dots(line, title_of(metric))]
        if best and best.get(metric) is not None and best["step"] <= x.high:
            title = f"The best, step {best['step']:,}: {best[metric]:.5g}"
            dots.append(Point(best["step"], best[metric], colors.get("validation", GRAY), 7, title))
        y = Axis.around(title_of(metric), [y for line in lines for _, y in line.points])
        return plot(x, y, lines, dots, is_small=True)

    note = "A training point is a mean over the steps since the one before."
    note += " The large dot is the best validation." * bool(best)
    if len(metrics) > _MAX_CHARTS:
        note += f" These are the first {_MAX_CHARTS} of {len(metrics):,} metrics."
    return section(
        "Learning curves",
        legend({printable(split): color for split, color in colors.items()}),
        tag("div", map(chart, metrics[:_MAX_CHARTS]), class_="charts"),
        note=note,
    )


def throughput(records: Sequence[Record]) -> Content:
    if not (timed := [own for own in records if own.get("rows_per_s")]):
        return section("Throughput", note="No step has been logged.")
    line, rows = Line(_series(timed, "rows_per_s"), 0), sum(own["rows"] for own in timed)
    seconds = sum(own["rows"] / own["rows_per_s"] for own in timed)
    y = Axis("Rows per second", 0, 1.08 * max(y for _, y in line.points), format_amount)
    note = (
        f"{rows:,} rows in {format_seconds(seconds)}, without validation. The first steps of "
        "each start include compilation."
    )
    x = _steps(max(own["step"] for own in timed))
    return section("Throughput", plot(x, y, [line], [*_dots(line, y.title)], height=220), note=note)


def median_rate(records: Sequence[Record]) -> float | None:
    """Half of the rows went faster."""
    timed = sorted((own["rows_per_s"], own["rows"]) for own in records if "rows_per_s" in own)
    if not timed:
        return None
    rows = np.cumsum([rows for _, rows in timed])
    return float(timed[np.searchsorted(rows, rows[-1] / 2)][0])


def _steps(last: int) -> Axis:
    return Axis("Step", 0, max(last, 1), lambda n: f"{n:,.0f}" if n == round(n) else "")


def _series(records: Sequence[Record], name: str) -> list[tuple[float, float]]:
    """Where there are many records, neighbours share a point."""
    own = np.array([(r["step"], r[name], r["rows"] or 1) for r in records if name in r], float)
    parts = np.array_split(own, min(len(own), _MAX_POINTS)) if len(own) else []
    return [(part[-1, 0], np.average(part[:, 1], weights=part[:, 2])) for part in parts]


def _dots(line: Line, title: str) -> Iterator[Point]:
    for x, y in line.points if len(line.points) <= _MAX_DOTS else ():
        yield Point(x, y, line.color, 3.5, f"{title} at step {x:,.0f}: {y:,.6g}")
