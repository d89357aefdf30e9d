"""A prediction beside the profile of a run."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from oarlock._base.checks import printable
from oarlock.cost._records import Cost, Op
from oarlock.cost.plans import Plan
from oarlock.html.numbers import format_seconds

_LISTED_LINES = 10


@dataclass(frozen=True)
class Pair:
    name: str
    #: In one step. None where that side has no figure.
    predicted_s: float | None
    measured_s: float | None


@dataclass(frozen=True)
class Comparison:
    hardware: str
    #: These are the profile's.
    devices: int
    steps: int
    #: The time in which a device is at work.
    busy: Pair
    #: Its parts, and then the time in which the device waits, which is not predicted.
    parts: tuple[Pair, ...]
    #: By "file:line", the dearest first. A plan has none.
    lines: tuple[Pair, ...]

    def to_dict(self) -> dict[str, Any]:
        """For `json.dump`."""
        return {"version": 1, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        row = "{:>10}  {:>10}  {:>6}  {}".format
        site = f"{self.devices:,} x {self.hardware}"
        title = f"Estimated for {site}, beside the mean of {self.steps:,} profiled steps:"
        lines = [title, row("Predicted", "Measured", "Error", "").rstrip()]
        for pair in (self.busy, *self.parts, *self.lines[:_LISTED_LINES]):
            ours, real = pair.predicted_s, pair.measured_s
            times = map(format_seconds, (ours, real))
            lines.append(row(*times, f"{ours / real - 1:+.0%}" if ours and real else "", pair.name))
        return "\n".join(map(printable, lines))


def compare(predicted: Cost | Plan, profile: Any) -> Comparison:
    """The cost of a step, or a plan, beside the mean step of an `oarlock.profiler.Profile`."""
    if not isinstance(predicted, Cost | Plan) or not hasattr(profile, "mean_step"):
        raise TypeError("compare takes a Cost or a Plan, and then what profiler.read returns.")
    if (step := profile.mean_step) is None:
        raise ValueError(
            f"{profile.path} has no steps. Mark them with jax.profiler.StepTraceAnnotation."
        )
    measured = {
        "compute": step.compute_us / 1e6,
        "tables": step.tables_us / 1e6,
        "exchange": step.collectives_us / 1e6,
    }
    busy_s, lines = sum(measured.values()), []
    if isinstance(predicted, Plan):
        hardware, parts = predicted.hardware, predicted._parts()
    else:
        hardware, exchange_s = predicted.hardware.name, predicted.exchange_time_s
        parts = {"compute and tables": predicted.time_s - exchange_s, "exchange": exchange_s}
        measured["compute and tables"] = measured["compute"] + measured["tables"]
        ours = _by_line(predicted.ops)
        # Operations run side by side, so each gets its share of the time on the clock.
        real = {group.name: group.share * busy_s for group in profile.lines}
        lines = [Pair(name, ours.get(name), real.get(name)) for name in ours | real]
        lines.sort(key=lambda pair: -max(pair.predicted_s or 0, pair.measured_s or 0))
    waiting = Pair("idle, input wait and compilation", None, step.time_us / 1e6 - busy_s)
    return Comparison(
        hardware,
        len(profile.devices),
        sum(each.count for each in profile.steps),
        Pair("at work, in all", sum(parts.values()), busy_s),
        (*(Pair(name, time_s, measured[name]) for name, time_s in parts.items()), waiting),
        tuple(lines),
    )


def _by_line(ops: tuple[Op, ...]) -> dict[str, float]:
    """As in a profile, a kernel has the line of its dearest operation."""
    kernels = defaultdict(list)
    for op in ops:
        if op.kernel is not None and op.file:
            kernels[op.kernel].append(op)
    times: dict[str, float] = defaultdict(float)
    for fused in kernels.values():
        dearest = max(fused, key=lambda op: op.time_s)
        times[f"{dearest.file}:{dearest.line}"] += sum(op.time_s for op in fused)
    return dict(times)
