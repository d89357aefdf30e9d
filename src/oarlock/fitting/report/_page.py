"""A run as one HTML page."""

import base64
import shlex
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from oarlock._base.checks import printable
from oarlock.fitting._run import FINAL, PREVIOUS, Outcome
from oarlock.fitting.report import _learning, _model
from oarlock.fitting.report._contents import Contents
from oarlock.fitting.report._history import Start
from oarlock.html.elements import Content, page, section, tag, tiles
from oarlock.html.numbers import UNKNOWN, format_amount, format_bytes, format_seconds
from oarlock.html.tables import Figure, Name, table
from oarlock.profiler import page as profile_page

_HEADLINES = {
    "binary": ("auc", "log_loss"),
    "multiclass": ("accuracy", "log_loss"),
    "regression": ("rmse",),
}
_SHARDINGS = {"replicated": "whole on each device"}


def page_of(run: Contents) -> bytes:
    return page(
        "Training report",
        printable(run.location),
        tiles(_headlines(run)),
        tag("p", printable(" ".join(_summary(run))), id="summary"),
        [tag("p", f"Warning: {printable(text)}", class_="left-out") for text in _warnings(run)],
        [tag("p", f"Left out: {printable(note)}", class_="left-out") for note in run.notes],
        _model.figures(_kept_figures(run)) if run.is_ready_model else None,
        _learning.curves(run.records, run.progress.get("best"), run.is_ready_model),
        _model.sections(run) if run.is_ready_model else None,
        _tables(run),
        _learning.throughput(run.records.get("train", [])),
        _starts(run),
        _profile(run),
        _trace(run),
        _settings(run),
    )


def _kept_figures(run: Contents) -> dict[str, Any]:
    return run.outcome.result if run.outcome else run.progress.get("best") or {}


def _warnings(run: Contents) -> list[str]:
    return run.outcome.result.get("warnings", []) if run.outcome else []


def _headlines(run: Contents) -> dict[str, str]:
    best, steps = _kept_figures(run), run.records.get("train", [])
    names = _HEADLINES.get(getattr(run.config, "task", "")) or [
        name for name in best if name not in _learning.NOT_METRICS
    ]
    shown = {
        _learning.title_of(name): UNKNOWN if best.get(name) is None else f"{best[name]:#.4g}"
        for name in names[:4]
    }
    rate, last = _learning.median_rate(steps), steps[-1] if steps else run.progress
    return shown | {
        "Steps": f"{last['step']:,}" if last else UNKNOWN,
        "Rows per second": UNKNOWN if rate is None else f"{rate:,.0f}",
        "Restarts": str(_restarts(run.starts)) if run.starts else UNKNOWN,
    }


def _summary(run: Contents) -> Iterator[str]:
    progress, findings = run.progress, run.findings
    config: Any = run.config
    if config:
        positive = f" = {config.positive}" if config.positive else ""
        yield f"The {config.model} model predicts {config.label!r}{positive}."
    if findings:
        yield f"It trained on {findings.training_rows:,} rows."
    if config and not (run.outcome if run.has_outcomes else _has_ended(config, progress)):
        yield "The run has not finished: it is under way, or the same command resumes it."
    if best := progress.get("best"):
        yield (
            f"The best validation, on {best['rows']:,} rows, was at step {best['step']:,} in epoch "
            f"{best['epoch']:,}."
        )
    if findings and findings.overlap:
        yield "Each of those rows is judged by the one member that did not train on it."
    if run.outcome:
        yield from _ending(run.outcome)
    if not progress:
        yield "There is no checkpoint."
    elif not best or best["step"] != progress["step"]:
        yield f"The last checkpoint is of step {progress['step']:,}."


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


def _has_ended(config: Any, progress: dict[str, Any]) -> bool:
    if not progress or progress["validation_is_due"] or None in (config.epochs, config.patience):
        return False
    return bool(progress["epoch"] >= config.epochs or progress["waited"] >= config.patience)


def _tables(run: Contents) -> Content:
    if run.checkpoint is None:
        return section("Tables", note="Their sizes are not known, as there is no checkpoint.")
    arrays, findings = run.checkpoint.arrays, run.findings

    def size(prefix: str) -> int:
        own = (array for name, array in arrays.items() if name.startswith(prefix))
        return sum(int(np.prod(array.shape)) * array.dtype.itemsize for array in own)

    rows: list[list[Name | Figure]] = []
    for key, array in arrays.items():
        if key.startswith("table/") and key.endswith("/weights"):
            name = key.removeprefix("table/").removesuffix("/weights")
            sharding = findings.shardings.get(name, UNKNOWN) if findings else UNKNOWN
            sizes = size(key), size(f"table/{name}/") - size(key)
            rows.append(
                [
                    Name(printable(name)),
                    Name(_SHARDINGS.get(sharding, sharding)),
                    Name(array.dtype.name),
                    *(Figure(f"{length:,}", length) for length in array.shape),
                    *(Figure(format_bytes(own), own) for own in sizes),
                ]
            )
    header = "Table", "Placement", "Type", "Rows", "Width", "Weights", "Optimizer's state"
    note = (
        f"{'The other' if rows else 'The model has no tables. Its'} parameters take "
        f"{format_amount(size('params'), 'B')}, and their optimizer's state "
        f"{format_amount(size('optimizer'), 'B')}. "
    )
    note += f"Devices: {findings.devices if findings else UNKNOWN}."
    return section("Tables", table(header, rows) if rows else None, note=note)


def _restarts(starts: list[Start]) -> int:
    """Starting a run that has finished, which then does nothing, is none."""
    return max((n for n, own in enumerate(starts) if own.last_step > own.first_step), default=0)


def _starts(run: Contents) -> Content:
    rows: list[list[Name | Figure]] = []
    reached = 0
    for start in run.starts or ():
        counts = start.first_step, start.last_step, max(0, reached - start.first_step)
        rows.append(
            [
                Name(time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(start.time))),
                *(Figure(f"{count:,}", count) for count in counts),
                Figure(format_seconds(start.seconds), start.seconds),
            ]
        )
        reached = start.last_step
    notes = [
        "Each start of training. Lost steps were logged, but not saved, by the start before."
        if rows
        else "They are not known, as the folder has no TensorBoard events."
    ]
    if skipped := sum(own.get("skipped_steps", 0) for own in run.records.get("train", [])):
        notes.append(f"Steps that were skipped as not finite: {skipped:,}.")
    if batches := sorted(name for name in run.names if name.startswith("bad-batch-")):
        notes.append(f"Batches whose step was not finite: {printable(', '.join(batches))}.")
    header = "Started, in UTC", "From step", "To step", "Lost steps", "Time"
    return section("Restarts", table(header, rows) if rows else None, note=" ".join(notes))


def _profile(run: Contents) -> Content:
    if (profile := run.profile) is None:
        return None
    command = shlex.join(["oarlock", "profile", "report", run.location, "--html", "profile.html"])
    note = " ".join([*profile.notes, f"The latest capture. For all of it: {printable(command)}"])
    costs = tag("ol", (tag("li", text) for text in profile.findings))
    return [
        section("Profile", costs, profile_page._breakdown(profile), note=note),
        profile_page._timeline(profile),
        profile_page._groups("Source lines", profile.lines),
    ]


def _trace(run: Contents) -> Content:
    parts: list[Content] = []
    if run.heat_map:
        # As an image it can run nothing, whatever the file holds.
        source = f"data:image/svg+xml;base64,{base64.b64encode(run.heat_map).decode()}"
        image = tag("img", src=source, alt="A heat map of tensors by steps")
        parts.append(tag("div", image, class_="scroll", tabindex=0))
    if run.trace:
        step, stats = run.trace
        names = list(dict.fromkeys(name for own in stats.values() for name in own))
        rows: list[list[Name | Figure]] = [
            [Name(printable(tensor)), *(_statistic(own.get(name)) for name in names)]
            for tensor, own in stats.items()
        ]
        parts.append(tag("h3", f"The last traced step, {step:,}"))
        parts.append(table(["Tensor", *names], rows) if rows else tag("p", "It has no statistics."))
    return (
        section("Trace", parts, note="The folder trace/ has every traced step.") if parts else None
    )


def _statistic(value: Any) -> Figure:
    """It may be a list with one for each shard, or a word such as "nan"."""
    values = value if isinstance(value, list) else [] if value is None else [value]
    text = " ".join(f"{own:.4g}" if isinstance(own, float) else str(own) for own in values)
    return Figure(text or UNKNOWN, value if isinstance(value, int | float) else None)


def _settings(run: Contents) -> Content:
    if run.config:
        settings = run.config.model_dump(exclude={"format_version", "columns"}, exclude_none=True)
    elif run.checkpoint:
        settings = dict(run.checkpoint.notes["config"])
        settings |= settings.pop("config")
    else:
        return None
    rows = [[Name(printable(k)), Name(printable(f"{v!s:.400}"))] for k, v in settings.items()]
    return section("Settings", table(["Setting", "Value"], rows))
