"""One sample of a running job, as the reply to a Monitor call."""

import contextlib
import math
import time
from typing import Any

from oarlock.html.numbers import format_share, format_time
from oarlock.profiler import xplane
from oarlock.profiler._profile import Profile
from oarlock.profiler._wire import messages

#: XLA's names for the kinds of reply are UTIL_IDLE and UTIL_IDLE_STEP.
_WITHOUT_STEPS, _WITH_STEPS = 2, 3


def summarize(data: bytes | None, with_time: bool) -> Any:
    """A figure that the sample does not give is "unknown" in the text, and NaN in the numbers."""
    stamp, profile = time.strftime("%H:%M:%S  ") if with_time else "", None
    with contextlib.suppress(ValueError):
        profile = Profile("the sample", [xplane.parse(data or b"", "")], None)
    if profile is None:
        return messages.MonitorResponse(data=f"{stamp}no operation ran\n")
    whole, steps, mean = profile.breakdown, profile.steps, profile.mean_step
    span = whole.time_us or math.inf
    waiting = None if whole.input_wait_us is None else whole.input_wait_us / span
    idle, used = (whole.idle_us + (whole.compilation_us or 0)) / span, profile.matrix_utilization
    times = [step.time_us for step in steps]
    waits = [
        s.input_wait_us / s.time_us for s in steps if s.input_wait_us is not None and s.time_us
    ]
    figures = {
        "device_idle_time_percent": 100 * (idle + (waiting or 0)),
        "matrix_unit_utilization_percent": math.nan if used is None else 100 * used,
        "step_time_ms_avg": mean.time_us / 1000 if mean else math.nan,
        "step_time_ms_min": min(times, default=math.nan) / 1000,
        "step_time_ms_max": max(times, default=math.nan) / 1000,
        "infeed_percent_avg": math.nan if waiting is None else 100 * waiting,
        "infeed_percent_min": 100 * min(waits, default=math.nan),
        "infeed_percent_max": 100 * max(waits, default=math.nan),
    }
    words = f"{stamp}step {format_time(mean.time_us if mean else None)}"
    words += f" ({format_time(min(times))} to {format_time(max(times))})" if len(steps) > 1 else ""
    words += f", input wait {format_share(waiting)}, idle {format_share(idle)}"
    words += "" if used is None else f", matrix units {format_share(used)}"
    result = messages.MonitorResult(
        response_type=_WITH_STEPS if steps else _WITHOUT_STEPS, **figures
    )
    return messages.MonitorResponse(data=f"{words}\n", monitor_result=result)
