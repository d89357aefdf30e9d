"""Shows plans for several kinds and numbers of devices, as a table and as a page with plots."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from oarlock._base.checks import printable
from oarlock.cost.plans import Plan
from oarlock.html.charts import GRAY, Axis, Line, Point, legend, plot
from oarlock.html.elements import Content, page, section, tag
from oarlock.html.numbers import format_amount, format_bytes, format_seconds
from oarlock.html.tables import Figure, Name, table

_HEADER = "Hardware", "Devices", "Memory", "Step", "Rows/s", "Bottleneck", "Sharding"
#: How each column is aligned in the text, which has a bar in place of the last column.
_ALIGNMENTS = "<>>>><"
_BAR_WIDTH = 24


def text_of(plans: Sequence[Plan]) -> str:
    """Returns a table for a terminal, with a line for each plan and a bar for its speed."""
    columns = len(_ALIGNMENTS)
    rows = [list(_HEADER[:columns])]
    bars = [""]
    best_rate = max((plan.rows_per_s for plan in plans if plan.fits), default=1)
    for plan in plans:
        rows.append([printable(cell.text) for cell in _cells(plan)[:columns]])
        bar_length = math.ceil(_BAR_WIDTH * plan.rows_per_s / best_rate) if plan.fits else 0
        bars.append("#" * bar_length)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row, bar in zip(rows, bars, strict=True):
        cells = zip(row, _ALIGNMENTS, widths, strict=True)
        padded = [f"{text:{alignment}{width}}" for text, alignment, width in cells]
        lines.append("  ".join([*padded, bar]).rstrip())
    return "\n".join([_title(plans), "", *lines, "", *map(printable, _notes(plans))])


def page_of(name: str, plans: Sequence[Plan]) -> bytes:
    """Returns an HTML page about the job called `name`, with plots of its speed and memory."""
    hardware = dict.fromkeys(plan.hardware for plan in plans)
    # The colours before gray are used in turn.
    colors = {kind: number % GRAY for number, kind in enumerate(hardware)}
    fitting = [plan for plan in plans if plan.fits]
    speeds = _plot(fitting, colors, "Rows a second", lambda plan: plan.rows_per_s, format_amount)
    sizes = _plot(plans, colors, "Memory per device", lambda plan: plan.memory_bytes, format_bytes)
    return page(
        "Plan",
        name,
        [tag("p", note, class_="note") for note in (_title(plans), *_notes(plans))],
        section("Speed", speeds, note="Only what fits is drawn." if fitting else "Nothing fits."),
        section("Memory", sizes, note="A small point does not fit."),
        section("Plans", table(_HEADER, [_cells(plan) for plan in plans])),
    )


def _title(plans: Sequence[Plan]) -> str:
    return f"Batch {plans[0].batch_size:,}. Memory is per device, and times are estimates."


def _notes(plans: Sequence[Plan]) -> list[str]:
    """Returns a sentence on the fewest devices of each kind, and each of the plans' notes once."""
    fewest = {plan.hardware: plan.fewest_devices for plan in plans}
    counts = [
        f"no number of {kind}" if devices is None else f"{devices:,} x {kind}"
        for kind, devices in fewest.items()
    ]
    notes = dict.fromkeys(note for plan in plans for note in plan.notes)
    return [f"Fewest devices that fit: {', '.join(counts)}.", *notes]


def _cells(plan: Plan) -> list[Name | Figure]:
    """Returns a plan's cell in each column of `_HEADER`."""
    step = rate = Figure("", None)
    if plan.fits:
        step = Figure(format_seconds(plan.step_time_s), plan.step_time_s)
        rate = Figure(f"{plan.rows_per_s:,.0f}", plan.rows_per_s)
    shardings = Counter(plan.shardings.values()).most_common()
    return [
        Name(plan.hardware),
        Figure(f"{plan.devices:,}", plan.devices),
        Figure(format_bytes(plan.memory_bytes), plan.memory_bytes),
        step,
        rate,
        Name(plan.bottleneck if plan.fits else "does not fit"),
        Name(", ".join(f"{count:,} {sharding}" for sharding, count in shardings)),
    ]


def _plot(
    plans: Sequence[Plan],
    colors: dict[str, int],
    title: str,
    value: Callable[[Plan], float],
    label: Callable[[float], str],
) -> Content:
    """Plots a value against the number of devices on logarithmic axes, one line for each kind."""
    if not plans:
        return None
    points = []
    by_hardware: dict[str, list[tuple[float, float]]] = {kind: [] for kind in colors}
    for plan in plans:
        x = math.log2(plan.devices)
        y = value(plan)
        radius = 5.5 if plan.fits else 3
        tooltip = f"{plan.devices:,} x {plan.hardware}: {label(y)}"
        points.append(Point(x, y, colors[plan.hardware], radius, tooltip))
        by_hardware[plan.hardware].append((x, y))
    lines = [Line(sorted(positions), colors[kind]) for kind, positions in by_hardware.items()]

    # Both axes end at whole powers.
    doublings = [point.x for point in points]
    decades = [math.log10(point.y) // 1 for point in points]
    x_axis = Axis("Devices", min(doublings) // 1, math.ceil(max(doublings)), _devices_label)
    y_axis = Axis(title, 10 ** min(decades), 10 ** (max(decades) + 1), label, is_log=True)
    return plot(x_axis, y_axis, lines, points), legend(colors)


def _devices_label(doublings: float) -> str:
    """Labels a tick with its number of devices, if that is a whole power of two."""
    return f"{2 ** round(doublings):,}" if math.isclose(doublings, round(doublings)) else ""
