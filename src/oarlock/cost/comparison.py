"""Sets an estimate or a plan beside the profile of a run."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from oarlock._base.checks import printable
from oarlock._base.types import JsonObject
from oarlock.cost._results import Cost, Op
from oarlock.cost.plans import Plan, step_parts
from oarlock.html.numbers import format_seconds

_JSON_VERSION = 1
#: A printed comparison lists this many source lines.
_LISTED_LINES = 10
_US_PER_S = 1e6


# The profiler imports this package, so these protocols stand for what is read of its types.
class _MeanStep(Protocol):
    @property
    def time_us(self) -> float: ...
    @property
    def compute_us(self) -> float: ...
    @property
    def tables_us(self) -> float: ...
    @property
    def copies_us(self) -> float: ...
    @property
    def collectives_us(self) -> float: ...


class _Step(Protocol):
    @property
    def count(self) -> int: ...


class _Group(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def share(self) -> float: ...
    @property
    def time_per_step_us(self) -> float | None: ...


class _Profile(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def devices(self) -> Sequence[str]: ...
    @property
    def steps(self) -> Sequence[_Step]: ...
    @property
    def mean_step(self) -> _MeanStep | None: ...
    @property
    def ops(self) -> Sequence[_Group]: ...
    @property
    def lines(self) -> Sequence[_Group]: ...


@dataclass(frozen=True)
class Pair:
    """The predicted and the measured seconds of something in one step. A missing side is None."""

    name: str
    predicted_s: float | None
    measured_s: float | None


@dataclass(frozen=True)
class Comparison:
    """A prediction beside the mean step of a profile. `print(comparison)` shows it as a table.

    Attributes:
        hardware: The name of the hardware that the prediction is for.
        devices: How many devices the profile has.
        steps: How many steps the profile has.
        busy: The time in which a device is at work.
        parts: The parts of that time, and last the time in which it waits, which is not predicted.
        lines: The busy time by "file:line", the longest first. A plan has no lines.
    """

    hardware: str
    devices: int
    steps: int
    busy: Pair
    parts: tuple[Pair, ...]
    lines: tuple[Pair, ...]

    def to_dict(self) -> JsonObject:
        """Returns the fields, in a form that `json.dump` takes."""
        return {"version": _JSON_VERSION, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        lines = [
            f"Estimated for {self.devices:,} x {self.hardware}, "
            f"beside the mean of {self.steps:,} profiled steps:",
            f"{'Predicted':>10}  {'Measured':>10}  {'Error':>6}",
            *map(_pair_line, (self.busy, *self.parts, *self.lines[:_LISTED_LINES])),
        ]
        return "\n".join(map(printable, lines))


def compare(predicted: Cost | Plan, profile: _Profile) -> Comparison:
    """Sets the predicted time of a step beside the mean step of a profile.

    Args:
        predicted: What `estimate` returns for the function that makes one step, or a `Plan`.
        profile: What `oarlock.profiler.read` returns, for a run whose steps are marked.

    Returns:
        Pairs of predicted and measured seconds: `busy` for all work, `parts` for its kinds, and for
        a `Cost` also `lines`, by source line. It prints as a table, and has `to_dict`.

    Raises:
        TypeError: If an argument is of another type.
        ValueError: If the profile has no steps.
    """
    if not isinstance(predicted, Cost | Plan) or not hasattr(profile, "mean_step"):
        raise TypeError("compare takes a Cost or a Plan, and then what profiler.read returns.")
    step = profile.mean_step
    if step is None:
        raise ValueError(
            f"{profile.path} has no steps. Mark them with jax.profiler.StepTraceAnnotation."
        )
    measured = {
        # Predictions count copies as computing.
        "compute": (step.compute_us + step.copies_us) / _US_PER_S,
        "tables": step.tables_us / _US_PER_S,
        "exchange": step.collectives_us / _US_PER_S,
    }
    busy_s = sum(measured.values())
    if isinstance(predicted, Plan):
        hardware = predicted.hardware
        parts = [Pair(name, time, measured[name]) for name, time in step_parts(predicted).items()]
        lines = []
    else:
        hardware = predicted.hardware.name
        local_s = predicted.time_s - predicted.exchange_time_s
        parts = [
            Pair("compute and tables", local_s, measured["compute"] + measured["tables"]),
            Pair("exchange", predicted.exchange_time_s, measured["exchange"]),
        ]
        lines = _line_pairs(_predicted_by_line(predicted.ops), _measured_by_line(profile, busy_s))
    waiting = Pair("idle, input wait and compilation", None, step.time_us / _US_PER_S - busy_s)
    return Comparison(
        hardware=hardware,
        devices=len(profile.devices),
        steps=sum(each.count for each in profile.steps),
        busy=Pair("at work, in all", sum(part.predicted_s or 0 for part in parts), busy_s),
        parts=(*parts, waiting),
        lines=tuple(lines),
    )


def _predicted_by_line(ops: Sequence[Op]) -> dict[str, float]:
    """Seconds by source line. As in a profile, a fused kernel has the line of its slowest part."""
    kernels = defaultdict(list)
    for op in ops:
        if op.kernel is not None and op.file:
            kernels[op.kernel].append(op)
    seconds: dict[str, float] = defaultdict(float)
    for fused in kernels.values():
        slowest = max(fused, key=lambda op: op.time_s)
        seconds[f"{slowest.file}:{slowest.line}"] += sum(op.time_s for op in fused)
    return dict(seconds)


def _measured_by_line(profile: _Profile, busy_s: float) -> dict[str, float]:
    """Seconds by source line. Operations run side by side, so each gets its share of `busy_s`."""
    in_steps_us = sum(op.time_per_step_us or 0 for op in profile.ops)
    if not in_steps_us:
        # Some host has marked no steps, so only the shares of the whole profile are known.
        return {line.name: line.share * busy_s for line in profile.lines}
    # What ran outside the steps, such as an evaluation, is no part of one.
    return {
        line.name: line.time_per_step_us / in_steps_us * busy_s
        for line in profile.lines
        if line.time_per_step_us
    }


def _line_pairs(predicted: dict[str, float], measured: dict[str, float]) -> list[Pair]:
    """A pair for each line that either side has, the longest first."""
    pairs = [Pair(line, predicted.get(line), measured.get(line)) for line in predicted | measured]
    return sorted(pairs, key=lambda pair: -max(pair.predicted_s or 0, pair.measured_s or 0))


def _pair_line(pair: Pair) -> str:
    error = ""
    if pair.predicted_s and pair.measured_s:
        error = f"{pair.predicted_s / pair.measured_s - 1:+.0%}"
    predicted = format_seconds(pair.predicted_s)
    measured = format_seconds(pair.measured_s)
    return f"{predicted:>10}  {measured:>10}  {error:>6}  {pair.name}"
