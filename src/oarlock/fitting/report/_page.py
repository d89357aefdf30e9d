"""Puts a run's page together: its headline figures, its summary, and the sections in order."""

from collections.abc import Iterator, Sequence

from oarlock._base import notices, remote
from oarlock._base.checks import printable
from oarlock.fitting.report import _job_sections, _learning, _model_sections, _recommender
from oarlock.fitting.report._contents import Contents
from oarlock.fitting.report._logs import Start
from oarlock.fitting.run_folder import FINAL, PREVIOUS, RECOMMENDER, Outcome, RunFolder
from oarlock.html.elements import page, tag, tiles
from oarlock.html.numbers import UNKNOWN
from oarlock.models.heads import HEADS, metric_name

_MAX_HEADLINE_METRICS = 4


def write_page(folder: RunFolder, out: str | None = None) -> remote.Location:
    """Writes the page to `out`, or else to report.html in the folder, and returns where it is."""
    if out is not None and not out.lower().endswith((".html", ".htm")):
        raise ValueError(f"--out must name an .html file, got {out!r}.")
    path = remote.join(folder.location, "report.html") if out is None else out
    contents = Contents(folder)
    remote.write(path, _render(contents))
    for problem in contents.problems:
        notices.inform(f"Left out of the report: {problem}")
    return path


def _render(run: Contents) -> bytes:
    warnings = [] if run.outcome is None else run.outcome.result.get("warnings", [])
    labels = [] if run.config is None else run.config.labels
    return page(
        "Training report",
        printable(run.location),
        tiles(_headlines(run)),
        tag("p", printable(" ".join(_summary(run))), id="summary"),
        [tag("p", f"Warning: {printable(text)}", class_="left-out") for text in warnings],
        [tag("p", f"Left out: {printable(text)}", class_="left-out") for text in run.problems],
        _model_sections.validation_tables(run.kept_figures, labels) if run.is_ready_model else None,
        _recommender.sections(run)
        if RECOMMENDER in run.names
        else _learning.learning_curves(run.records, run.progress.get("best"), run.is_ready_model),
        _model_sections.measured_sections(run) if run.is_ready_model else None,
        _job_sections.tables(run),
        _job_sections.keys(run),
        _learning.throughput(run.records.get("train", [])),
        _job_sections.restarts(run),
        _job_sections.profile(run),
        _job_sections.trace(run),
        _job_sections.settings(run),
    )


def _headlines(run: Contents) -> dict[str, str]:
    figures = run.kept_figures
    if RECOMMENDER in run.names and run.outcome is not None:
        return _recommender.headlines(figures)
    if run.head_class is None:
        metrics = [name for name in figures if name not in _learning.NOT_METRICS]
    elif run.config is not None and isinstance(run.config.task, dict):
        tasks = run.config.task.items()
        metrics = [metric_name(HEADS[task].headline_metrics[0], label) for label, task in tasks]
    else:
        metrics = list(run.head_class.headline_metrics)
    headlines = {}
    for name in metrics[:_MAX_HEADLINE_METRICS]:
        value = figures.get(name)
        headlines[_learning.title_of(name)] = UNKNOWN if value is None else f"{value:#.4g}"

    training_records = run.records.get("train", [])
    latest = training_records[-1] if training_records else run.progress
    rate = _learning.median_rate(training_records)
    return headlines | {
        "Steps": f"{latest['step']:,}" if latest else UNKNOWN,
        "Rows per second": UNKNOWN if rate is None else f"{rate:,.0f}",
        "Restarts": str(_count_restarts(run.starts)) if run.starts else UNKNOWN,
    }


def _count_restarts(starts: Sequence[Start]) -> int:
    """Starting a run that has finished, which then does nothing, is no restart."""
    with_steps = [n for n, start in enumerate(starts) if start.last_step > start.first_step]
    return max(with_steps, default=0)


def _summary(run: Contents) -> Iterator[str]:
    """Yields the sentences below the headline figures."""
    if RECOMMENDER in run.names and run.outcome is not None:
        yield from _recommender.summary(run.outcome.result)
        return
    config = run.config
    if config is not None:
        targets = []
        for label in config.labels:
            positive = config.for_label(config.positive, label)
            targets.append(f"{label!r} = {positive}" if positive else repr(label))
        yield f"The {config.model} model predicts {' and '.join(targets)}."
    if run.findings is not None:
        yield f"It trained on {run.findings.training_rows:,} rows."
    if config is not None and not _has_finished(run):
        yield "The run has not finished: it is under way, or the same command resumes it."
    best = run.progress.get("best")
    if best:
        yield (
            f"The best validation, on {best['rows']:,} rows, was at step {best['step']:,} in epoch "
            f"{best['epoch']:,}."
        )
    if run.findings is not None and run.findings.overlap:
        yield "Each of those rows is judged by the one member that did not train on it."
    if run.outcome is not None:
        yield from _ending(run.outcome)
    if not run.progress:
        yield "There is no checkpoint."
    elif not best or best["step"] != run.progress["step"]:
        yield f"The last checkpoint is of step {run.progress['step']:,}."


def _ending(outcome: Outcome) -> Iterator[str]:
    if outcome.result.get("held_out") == "latest":
        yield f"Those rows are the latest by {outcome.result['split_by']!r}."
    if outcome.part == FINAL:
        yield "The kept model has then learned from them too."
    if outcome.part == PREVIOUS:
        yield (
            "The previous model was kept. The headline figures are its own, and the charts are of "
            "the retrained model that was turned down."
        )


def _has_finished(run: Contents) -> bool:
    if not run.is_version_2:
        return run.outcome is not None
    # That format has no outcome, so the trainer's counters have to tell.
    config = run.config
    progress = run.progress
    if config is None or config.epochs is None or config.patience is None:
        return False
    if not progress or progress["validation_is_due"]:
        return False
    return progress["epoch"] >= config.epochs or progress["waited"] >= config.patience
