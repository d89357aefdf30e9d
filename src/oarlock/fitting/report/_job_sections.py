"""The sections of a page that any trainer's folder has: tables, restarts, diagnostics, settings."""

import base64
import math
import shlex
import time
from collections import Counter, defaultdict

from oarlock._base.checks import printable
from oarlock.fitting.report._contents import Contents
from oarlock.fitting.report._learning import KEY_PREFIX
from oarlock.html.elements import Content, section, tag
from oarlock.html.numbers import UNKNOWN, format_amount, format_bytes, format_seconds
from oarlock.html.tables import Figure, Name, table
from oarlock.profiler.render.page import summary_sections

_SHARDING_TITLES = {"replicated": "whole on each device"}
_KEY_COUNTS = "keys", "sightings", "misses", "overflows", "admissions", "evictions"


def tables(run: Contents) -> Content:
    """Shows the size and the placement of each table, from the latest checkpoint's manifest."""
    if run.checkpoint is None:
        return section("Tables", note="Their sizes are not known, as there is no checkpoint.")
    arrays = run.checkpoint.arrays
    shardings = {} if run.findings is None else run.findings.shardings

    def bytes_under(prefix: str) -> int:
        chosen = [array for key, array in arrays.items() if key.startswith(prefix)]
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in chosen)

    rows: list[list[Name | Figure]] = []
    for key, array in arrays.items():
        if key.startswith("table/") and key.endswith("/weights"):
            name = key.removeprefix("table/").removesuffix("/weights")
            sharding = shardings.get(name, UNKNOWN)
            weight_bytes = bytes_under(key)
            state_bytes = bytes_under(f"table/{name}/") - weight_bytes
            rows.append(
                [
                    Name(printable(name)),
                    Name(_SHARDING_TITLES.get(sharding, sharding)),
                    Name(array.dtype.name),
                    *(Figure(f"{length:,}", length) for length in array.shape),
                    Figure(format_bytes(weight_bytes), weight_bytes),
                    Figure(format_bytes(state_bytes), state_bytes),
                ]
            )
    header = "Table", "Placement", "Type", "Rows", "Width", "Weights", "Optimizer's state"
    subject = "The other parameters" if rows else "The model has no tables. Its parameters"
    devices = UNKNOWN if run.findings is None else run.findings.devices
    note = (
        f"{subject} take {format_amount(bytes_under('params'), 'B')}, and their optimizer's state "
        f"{format_amount(bytes_under('optimizer'), 'B')}. Devices: {devices}."
    )
    return section("Tables", table(header, rows) if rows else None, note=note)


def keys(run: Contents) -> Content:
    """Shows what all of training has done to each table that has keys, if there are any."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for record in run.records.get("train", []):
        for name in filter(lambda name: name.startswith(KEY_PREFIX), record):
            table_name, _, count = name.removeprefix(KEY_PREFIX).rpartition("/")
            # The number of keys is logged as it stands, and the others as they have grown.
            before = 0 if count == "keys" else totals[table_name][count]
            totals[table_name][count] = before + round(record[name])
    if not totals:
        return None
    rows: list[list[Name | Figure]] = [
        [Name(printable(name)), *(Figure(f"{counts[x]:,}", counts[x]) for x in _KEY_COUNTS)]
        for name, counts in totals.items()
    ]
    note = (
        "A miss reads the shared row. An overflow is a miss of a key that had earned a row and "
        "found none free: if those are over a tenth of the sightings, the table is too small."
    )
    return section("Keys", table(["Table", *map(str.title, _KEY_COUNTS)], rows), note=note)


def restarts(run: Contents) -> Content:
    """Lists each start of training, and the steps that were lost or skipped."""
    rows: list[list[Name | Figure]] = []
    step_reached = 0
    for start in run.starts or ():
        lost_steps = max(0, step_reached - start.first_step)
        rows.append(
            [
                Name(time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(start.time))),
                *(Figure(f"{n:,}", n) for n in (start.first_step, start.last_step, lost_steps)),
                Figure(format_seconds(start.seconds), start.seconds),
            ]
        )
        step_reached = start.last_step
    if rows:
        note = "Each start of training. Lost steps were logged, but not saved, by the start before."
    else:
        note = "They are not known, as the folder has no TensorBoard events."
    skipped = sum(record.get("skipped_steps", 0) for record in run.records.get("train", []))
    if skipped:
        note += f" Steps that were skipped as not finite: {skipped:,}."
    bad_batches = sorted(name for name in run.names if name.startswith("bad-batch-"))
    if bad_batches:
        note += f" Batches whose step was not finite: {printable(', '.join(bad_batches))}."
    header = "Started, in UTC", "From step", "To step", "Lost steps", "Time"
    return section("Restarts", table(header, rows) if rows else None, note=note)


def profile(run: Contents) -> Content:
    """Summarises the latest capture, if there is one."""
    if run.profile is None:
        return None
    command = shlex.join(["oarlock", "profile", "report", run.location, "--html", "profile.html"])
    sentences = [*run.profile.notes, f"The latest capture. For all of it: {printable(command)}"]
    return summary_sections(run.profile, " ".join(sentences))


def trace(run: Contents) -> Content:
    """Shows the tracer's heat map and its last step, if there are any."""
    parts: list[Content] = []
    if run.heat_map:
        # As an image it can run nothing, whatever the file holds.
        source = f"data:image/svg+xml;base64,{base64.b64encode(run.heat_map).decode()}"
        image = tag("img", src=source, alt="A heat map of tensors by steps")
        parts.append(tag("div", image, class_="scroll", tabindex=0))
    if run.trace is not None:
        step, statistics = run.trace
        names = list(dict.fromkeys(name for values in statistics.values() for name in values))
        rows: list[list[Name | Figure]] = [
            [Name(printable(tensor)), *(_statistic(values.get(name)) for name in names)]
            for tensor, values in statistics.items()
        ]
        parts.append(tag("h3", f"The last traced step, {step:,}"))
        parts.append(table(["Tensor", *names], rows) if rows else tag("p", "It has no statistics."))
    if not parts:
        return None
    return section("Trace", parts, note="The folder trace/ has every traced step.")


def settings(run: Contents) -> Content:
    """Lists a run's settings, or else those that a trainer has saved with its checkpoint."""
    if run.config is not None:
        values = run.config.model_dump(exclude={"format_version", "columns"}, exclude_none=True)
    elif run.checkpoint is not None:
        values = dict(run.checkpoint.notes["config"])
        # Among the trainer's own settings is the `config` that its user gave it.
        values |= values.pop("config")
    else:
        return None
    rows = [
        [Name(printable(name)), Name(printable(f"{value!s:.400}"))]
        for name, value in values.items()
    ]
    return section("Settings", table(["Setting", "Value"], rows))


def _statistic(value: object) -> Figure:
    """A value may be a number, a word such as "nan", or a list with one for each shard."""
    if value is None:
        return Figure(UNKNOWN, None)
    values = value if isinstance(value, list) else [value]
    text = " ".join(f"{x:.4g}" if isinstance(x, float) else str(x) for x in values)
    return Figure(text or UNKNOWN, value if isinstance(value, int | float) else None)
