"""The sections on a ready model and its columns."""

from collections.abc import Iterator
from typing import Any

from oarlock._base.checks import printable
from oarlock.fitting.ingest._uses import in_words
from oarlock.fitting.report._contents import Contents
from oarlock.fitting.report._findings import Column, Findings
from oarlock.fitting.report._learning import title_of
from oarlock.html.charts import GRAY, Axis, Line, Point, legend, plot
from oarlock.html.elements import Content, section, tag
from oarlock.html.numbers import format_share
from oarlock.html.tables import Figure, Name, table
from oarlock.serving._measures import CONSTANT, PREVIOUS

_NOT_MEASURED = "Not known. To measure it, run the same oarlock train command again, to its end."
_ROLES = "training", "validation"
#: By task, the axes of the calibration.
_CALIBRATED = {
    "binary": ("Predicted probability", "Share of positives"),
    "multiclass": ("Probability of the likeliest class", "Share in which it is right"),
    "regression": ("Mean prediction", "Mean label"),
}
#: By task, the metrics of importance. The first is the one that judges the model.
_COMPARED = {
    "binary": ("log_loss", "auc"),
    "multiclass": ("log_loss", "accuracy"),
    "regression": ("rmse",),
}


def figures(record: dict[str, Any]) -> Content:
    """The kept model's validation figures, beside those of the predictors that it has to beat."""
    names = ["auc", "log_loss", "accuracy"] if "log_loss" in record else ["rmse"]
    metrics = [name for name in names if name in record]
    rows: list[list[Name | Figure]] = []
    for title, prefix in ("Kept model", ""), ("Previous model", PREVIOUS), ("Constant", CONSTANT):
        values = [record.get(prefix + name) for name in metrics]
        if any(value is not None for value in values):
            shown = (Figure("" if own is None else f"{own:#.4g}", own) for own in values)
            rows.append([Name(title), *shown])
    if len(rows) < 2:
        return None
    note = (
        f"On the same {record['rows']:,} rows, whose labels none of them was fitted to. The "
        "constant predicts the training rows' mean for every row."
    )
    return section("Validation", table(["", *map(title_of, metrics)], rows), note=note)


def sections(run: Contents) -> Iterator[Content]:
    findings, task = run.findings, run.config.task if run.config else None
    if findings is None or task is None:
        title = "Calibration" if task == "regression" else "ROC and calibration"
        yield section(title, note=_NOT_MEASURED)
        yield section("Feature importance", note=_NOT_MEASURED)
    else:
        yield _quality(findings, task, bool(run.config and run.config.negative_rate))
        yield _importance(findings, _COMPARED[task])
    yield _columns(run.columns) if run.columns else section("Columns", note="Not known.")


def _quality(findings: Findings, task: str, is_downsampled: bool) -> Content:
    bins, (across, up) = findings.calibration, _CALIBRATED[task]
    x = Axis.around(across, [value for own in bins for value in (own.predicted, own.actual)])
    dots = [
        Point(b.predicted, b.actual, 0, 4, f"{b.rows:,} rows: {b.predicted:.4g}, {b.actual:.4g}")
        for b in bins
    ]
    lines = [Line([(x.low, x.low), (x.high, x.high)], GRAY), Line([d[:2] for d in dots], 0)]
    charts = [tag("div", plot(x, x._replace(title=up), lines, dots, height=380, is_small=True))]
    note = (
        f"The model of step {findings.step:,}, on {findings.sampled_rows:,} of the "
        f"{findings.validation_rows:,} validation rows. If it is calibrated, its dots "
        "lie on the diagonal."
    )
    if is_downsampled:
        note += " This is for the rows as given, before the correction for --negative-rate."
    if task == "multiclass":
        note += " Each ROC is of one of the commonest classes against all others."
    if findings.rocs:
        axes = (Axis(f"{kind} positive rate", 0, 1) for kind in ("False", "True"))
        lines = [Line(own.points, color) for color, own in enumerate(findings.rocs)]
        names = {
            f"{printable(own.name):.80} ({format_share(own.share)}), AUC {own.auc:.4f}": color
            for color, own in enumerate(findings.rocs)
        }
        chance = Line([(0, 0), (1, 1)], GRAY)
        chart = plot(next(axes), next(axes), [chance, *lines], height=380, is_small=True)
        charts.insert(0, tag("div", chart, legend(names)))
    title = "Calibration" if task == "regression" else "ROC and calibration"
    return section(title, tag("div", charts, class_="charts"), note=note)


def _importance(findings: Findings, metrics: tuple[str, ...]) -> Content:
    harm = {name: own.get(metrics[0], 0) for name, own in findings.importance.items()}
    total = sum(max(value, 0) for value in harm.values())
    rows: list[list[Name | Figure]] = []
    for name in sorted(harm, key=lambda name: -harm[name]):
        share = max(harm[name], 0) / total if total else 0
        changes = map(findings.importance[name].get, metrics)
        rows.append(
            [
                Name(printable(name)),
                Figure(format_share(share), share, has_bar=True),
                *(Figure("not known" if c is None else f"{c:+.3g}", c) for c in changes),
            ]
        )
    note = (
        f"What changes when a column is shuffled among {findings.shuffled_rows:,} validation rows. "
        "Small changes are noise, and columns that say the same cover for each other."
    )
    header = "Column", "Share", *map(title_of, metrics)
    return section("Feature importance", table(header, rows) if rows else None, note=note)


def _columns(columns: list[Column]) -> Content:
    def shares(own: Column) -> Iterator[Figure]:
        rates = own.training, own.validation
        for share in [r.missing for r in rates] + [r.unknown for r in rates]:
            absent = "" if own.use == "ignore" else "not known"
            yield Figure(absent if share is None else format_share(share), share)

    rows: list[list[Name | Figure]] = [
        [
            Name(printable(own.name)),
            Name(in_words(own.use)),
            Name(printable(own.detail)),
            *shares(own),
        ]
        for own in columns
    ]
    rates = [f"{what} in {role}" for what in ("Missing", "Unknown") for role in _ROLES]
    note = (
        "Shares of the rows, from a sample of each kind. An unknown value has no row of its own in "
        "the table, as it is new or was rare in training."
    )
    return section("Columns", table(["Column", "Used as", "Detail", *rates], rows), note=note)
