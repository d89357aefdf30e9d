"""Sums up a short profile of a running job, as the reply to a Monitor call."""

import math
import time
from typing import NamedTuple

from google.protobuf.message import Message

from oarlock.html.numbers import format_share, format_time
from oarlock.profiler.analysis.summary import Summary
from oarlock.profiler.capturing.protocol import messages
from oarlock.profiler.formats import xplane

#: The values of a result's `response_type` that XLA calls UTIL_IDLE and UTIL_IDLE_STEP.
_WITHOUT_STEPS = 2
_WITH_STEPS = 3


class _Sample(NamedTuple):
    """The figures of one profile. Shares are of the time on the clock, and None is unknown."""

    step_times_us: list[float]
    mean_step_us: float | None
    input_wait_share: float | None
    input_wait_share_by_step: list[float]
    #: It includes the wait for compilation, but not that for input.
    idle_share: float
    matrix_utilization: float | None


def monitor_response(data: bytes, with_time: bool) -> Message:
    """A MonitorResponse for a serialized XSpace, with its figures as a line of text and as numbers.

    A figure that the profile does not give is "unknown" in the text, and NaN among the numbers.
    """
    prefix = time.strftime("%H:%M:%S  ") if with_time else ""
    try:
        profile = Summary("the sample", [xplane.parse(data, host="")], hardware=None)
    except ValueError:
        return messages.MonitorResponse(data=f"{prefix}no operation ran\n")
    sample = _sample_of(profile)
    text = f"{prefix}{_describe(sample)}\n"
    return messages.MonitorResponse(data=text, monitor_result=_monitor_result(sample))


def _sample_of(profile: Summary) -> _Sample:
    whole = profile.breakdown
    # A profile that took no time has shares of zero.
    whole_us = whole.time_us or math.inf
    return _Sample(
        step_times_us=[step.time_us for step in profile.steps],
        mean_step_us=None if profile.mean_step is None else profile.mean_step.time_us,
        input_wait_share=None if whole.input_wait_us is None else whole.input_wait_us / whole_us,
        input_wait_share_by_step=[
            step.input_wait_us / step.time_us
            for step in profile.steps
            if step.input_wait_us is not None and step.time_us > 0
        ],
        idle_share=(whole.idle_us + (whole.compilation_us or 0)) / whole_us,
        matrix_utilization=profile.matrix_utilization,
    )


def _describe(sample: _Sample) -> str:
    """Such as "step 17.3 ms (8.52 ms to 22.7 ms), input wait 13.3%, idle 7.4%"."""
    text = f"step {format_time(sample.mean_step_us)}"
    times = sample.step_times_us
    if len(times) > 1:
        text += f" ({format_time(min(times))} to {format_time(max(times))})"
    text += f", input wait {format_share(sample.input_wait_share)}"
    text += f", idle {format_share(sample.idle_share)}"
    if sample.matrix_utilization is not None:
        text += f", matrix units {format_share(sample.matrix_utilization)}"
    return text


def _monitor_result(sample: _Sample) -> Message:
    return messages.MonitorResult(
        response_type=_WITH_STEPS if sample.step_times_us else _WITHOUT_STEPS,
        device_idle_time_percent=100 * (sample.idle_share + (sample.input_wait_share or 0)),
        matrix_unit_utilization_percent=100 * _or_nan(sample.matrix_utilization),
        step_time_ms_avg=_or_nan(sample.mean_step_us) / 1000,
        step_time_ms_min=min(sample.step_times_us, default=math.nan) / 1000,
        step_time_ms_max=max(sample.step_times_us, default=math.nan) / 1000,
        infeed_percent_avg=100 * _or_nan(sample.input_wait_share),
        infeed_percent_min=100 * min(sample.input_wait_share_by_step, default=math.nan),
        infeed_percent_max=100 * max(sample.input_wait_share_by_step, default=math.nan),
    )


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
