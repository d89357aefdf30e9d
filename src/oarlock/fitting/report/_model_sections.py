"""The sections of a page on a ready model: its figures, its quality and its columns."""

from collections.abc import Sequence

from oarlock._base.checks import printable
from oarlock._base.types import JsonObject
from oarlock.fitting.config import describe_use
from oarlock.fitting.report._contents import Contents
from oarlock.fitting.report._findings import ColumnFindings, Findings, LabelFindings, Roc
from oarlock.fitting.report._learning import title_of
from oarlock.html.charts import GRAY, Axis, Line, Point, legend, plot
from oarlock.html.elements import Content, section, tag
from oarlock.html.numbers import format_share
from oarlock.html.tables import Figure, Name, table
from oarlock.models.evaluation import CONSTANT_PREFIX, PREVIOUS_PREFIX, figures_of_label
from oarlock.models.heads import HEADS, Head, ModelHead, MulticlassHead

_NOT_MEASURED = "Not known. To measure it, run the same oarlock train command again, to its end."
_PREDICTORS = {"Kept model": "", "Previous model": PREVIOUS_PREFIX, "Constant": CONSTANT_PREFIX}
_CHART_HEIGHT = 380


def validation_tables(record: JsonObject, labels: Sequence[str]) -> Content:
    """Shows the kept model's figures, beside those of the predictors that it has to beat."""
    if len(labels) < 2:
        return _validation_table("Validation", record)
    return [
        _validation_table(f"Validation of {printable(label)}", figures_of_label(record, label))
        for label in labels
    ]


def _validation_table(heading: str, record: JsonObject) -> Content:
    candidates = ["auc", "log_loss", "accuracy"] if "log_loss" in record else ["rmse"]
    metrics = [name for name in candidates if name in record]
    rows: list[list[Name | Figure]] = []
    for title, prefix in _PREDICTORS.items():
        values = [record.get(prefix + name) for name in metrics]
        if any(value is not None for value in values):
            figures = [Figure("" if value is None else f"{value:#.4g}", value) for value in values]
            rows.append([Name(title), *figures])
    if len(rows) < 2:
        return None
    note = (
        f"On the same {record['rows']:,.0f} rows, whose labels none of them was fitted to. The "
        "constant predicts the training rows' mean for every row."
    )
    return section(heading, table(["", *map(title_of, metrics)], rows), note=note)


def measured_sections(run: Contents) -> list[Content]:
    """Returns the sections that come from the findings, or says that there are none."""
    head = run.head_class
    has_roc = head is None or not issubclass(head, Head) or head.is_classification
    title = "ROC and calibration" if has_roc else "Calibration"
    columns = _columns(run.columns) if run.columns else section("Columns", note="Not known.")
    if run.findings is None or run.config is None or head is None:
        not_measured = [section(name, note=_NOT_MEASURED) for name in (title, "Feature importance")]
        return [not_measured, columns]
    is_downsampled = run.config.negative_rate is not None
    findings = run.findings
    quality = [
        _quality(f"{printable(x.name)}: {title}", findings, x, is_downsampled)
        for x in findings.labels
    ]
    if issubclass(head, Head):
        label = LabelFindings("", head.task, findings.rocs, findings.calibration)
        quality = [_quality(title, findings, label, is_downsampled)]
    return [quality, _importance(run.findings, head), columns]


def _quality(title: str, findings: Findings, label: LabelFindings, is_downsampled: bool) -> Content:
    head = HEADS[label.task]
    charts = [_roc_chart(label.rocs)] if label.rocs else []
    charts.append(_calibration_chart(label, head))
    note = (
        f"The model of step {findings.step:,}, on {findings.sampled_rows:,} of the "
        f"{findings.validation_rows:,} validation rows. If it is calibrated, its dots "
        "lie on the diagonal."
    )
    if is_downsampled:
        note += " This is for the rows as given, before the correction for --negative-rate."
    if issubclass(head, MulticlassHead):
        note += " Each ROC is of one of the commonest classes against all others."
    return section(title, tag("div", charts, class_="charts"), note=note)


def _roc_chart(rocs: Sequence[Roc]) -> Content:
    chance = Line([(0, 0), (1, 1)], GRAY)
    lines = [Line(roc.points, color) for color, roc in enumerate(rocs)]
    colors = {
        f"{printable(roc.name):.80} ({format_share(roc.share)}), AUC {roc.auc:.4f}": color
        for color, roc in enumerate(rocs)
    }
    x = Axis("False positive rate", 0, 1)
    y = Axis("True positive rate", 0, 1)
    chart = plot(x, y, [chance, *lines], height=_CHART_HEIGHT, is_small=True)
    return tag("div", chart, legend(colors))


def _calibration_chart(findings: LabelFindings, head: type[Head]) -> Content:
    points = [(bin_.predicted, bin_.actual) for bin_ in findings.calibration]
    predicted_title, actual_title = head.calibration_titles
    x = Axis.around(predicted_title, [value for point in points for value in point])
    y = x._replace(title=actual_title)
    diagonal = Line([(x.low, x.low), (x.high, x.high)], GRAY)
    dots = [
        Point(b.predicted, b.actual, 0, 4, f"{b.rows:,} rows: {b.predicted:.4g}, {b.actual:.4g}")
        for b in findings.calibration
    ]
    chart = plot(x, y, [diagonal, Line(points, 0)], dots, height=_CHART_HEIGHT, is_small=True)
    return tag("div", chart)


def _importance(findings: Findings, head: type[ModelHead]) -> Content:
    metrics = list(dict.fromkeys([head.criterion, *head.headline_metrics]))
    harm = {name: changes.get(head.criterion, 0) for name, changes in findings.importance.items()}
    total_harm = sum(max(value, 0) for value in harm.values())
    rows: list[list[Name | Figure]] = []
    for name in sorted(harm, key=lambda name: -harm[name]):
        share = max(harm[name], 0) / total_harm if total_harm else 0
        row: list[Name | Figure] = [
            Name(printable(name)),
            Figure(format_share(share), share, has_bar=True),
        ]
        for change in map(findings.importance[name].get, metrics):
            row.append(Figure("not known" if change is None else f"{change:+.3g}", change))
        rows.append(row)
    note = (
        f"What changes when a column is shuffled among {findings.shuffled_rows:,} validation rows. "
        "Small changes are noise, and columns that say the same cover for each other."
    )
    header = "Column", "Share", *map(title_of, metrics)
    return section("Feature importance", table(header, rows) if rows else None, note=note)


def _columns(columns: Sequence[ColumnFindings]) -> Content:
    header = [
        "Column",
        "Used as",
        "Detail",
        "Missing in training",
        "Missing in validation",
        "Unknown in training",
        "Unknown in validation",
    ]
    note = (
        "Shares of the rows, from a sample of each kind. An unknown value has no row of its own in "
        "the table, as it is new or was rare in training."
    )
    return section("Columns", table(header, [_column_row(column) for column in columns]), note=note)


def _column_row(column: ColumnFindings) -> list[Name | Figure]:
    shares = (
        column.training.missing,
        column.validation.missing,
        column.training.unknown,
        column.validation.unknown,
    )
    if_none = "" if column.use == "ignore" else "not known"
    return [
        Name(printable(column.name)),
        Name(describe_use(column.use)),
        Name(printable(column.detail)),
        *(Figure(if_none if share is None else format_share(share), share) for share in shares),
    ]
