"""The roofline plot of a profile's page: each operation's FLOP/s against its FLOPs per byte."""

import math

from oarlock.html.charts import GRAY, Axis, Line, Point, legend, plot
from oarlock.html.elements import Html, section
from oarlock.html.numbers import format_amount, format_share
from oarlock.profiler.analysis.results import Op
from oarlock.profiler.analysis.sites import has_roofline, shorten
from oarlock.profiler.analysis.summary import Summary
from oarlock.profiler.render._cells import source_text
from oarlock.profiler.render._colors import color_of

#: Operations with a smaller share of the time would stretch the axes over more powers of ten.
_MIN_SHARE = 0.001


def roofline_section(profile: Summary) -> Html:
    """A circle for each operation whose work is known, under the hardware's roof if it has one."""
    points = []
    colors = {}
    for op in profile.ops:
        point = _point(op)
        if point is not None:
            points.append(point)
            colors[op.category] = point.color
    if not points:
        note = "The file gives no FLOPs for the operations that take time."
        return section("Roofline", note=note)

    intensities = [point.x for point in points]
    rates = [point.y for point in points]
    roof = []
    roof_note = "For the roof, name the hardware."
    peaks = profile.peaks
    if peaks is not None:
        bandwidth = peaks.memory_bytes_per_s
        # At this intensity the limit changes from the memory to the arithmetic.
        ridge = peaks.flops_per_s / bandwidth
        rates += [peaks.flops_per_s, min(intensities) / 2 * bandwidth]
        intensities.append(ridge)
        corners = min(intensities) / 2, ridge, max(intensities) * 2
        roof.append(Line([(x, min(x * bandwidth, peaks.flops_per_s)) for x in corners], GRAY))
        roof_note = (
            f"The roof is that of {peaks.name}: {format_amount(bandwidth, 'B/s')} and "
            f"{format_amount(peaks.flops_per_s, 'FLOP/s')}."
        )
    x_axis = Axis("FLOPs per byte", min(intensities) / 2, max(intensities) * 2, is_log=True)
    y_axis = Axis("FLOPs per second", min(rates) / 4, max(rates) * 4, format_amount, is_log=True)
    note = f"A circle's area shows its operation's time. {roof_note}"
    return section("Roofline", plot(x_axis, y_axis, roof, points), legend(colors), note=note)


def _point(op: Op) -> Point | None:
    """An operation's circle, or None if it has no place on the plot."""
    if op.share < _MIN_SHARE or not has_roofline(op.name, op.category):
        return None
    if not op.flops or not op.bytes_accessed:
        return None
    rate = op.flops / op.self_time_us * 1e6
    figures = f"{format_amount(rate, 'FLOP/s')}, {format_share(op.share)} of the time"
    return Point(
        x=op.flops / op.bytes_accessed,
        y=rate,
        color=color_of(op.category),
        radius=3 + 22 * math.sqrt(op.share),
        title=f"{shorten(op.name)}\n{source_text(op)}\n{figures}",
    )
