"""Plans for several kinds and numbers of devices, as a table and as a page with plots."""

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
_BAR_WIDTH = 24


def text_of(plans: Sequence[Plan]) -> str:
    rows = [_HEADER[:-1], *([printable(cell.text) for cell in _cells(p)[:-1]] for p in plans)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    most = max((plan.rows_per_s for plan in plans if plan.fits), default=1)
    bars = ["", *("#" * p.fits * math.ceil(_BAR_WIDTH * p.rows_per_s / most) for p in plans)]
    lines = [
        "  ".join([*map("{:{}{}}".format, row, "<>>>><", widths), bar]).rstrip()
        for row, bar in zip(rows, bars, strict=True)
    ]
    return "\n".join([_title(plans), "", *lines, "", *map(printable, _notes(plans))])


def page_of(name: str, plans: Sequence[Plan]) -> bytes:
    kinds = dict.fromkeys(plan.hardware for plan in plans)
    colors = {kind: number % GRAY for number, kind in enumerate(kinds)}
    fitting = [plan for plan in plans if plan.fits]
    speeds = _plot(fitting, colors, "Rows a second", lambda p: p.rows_per_s, format_amount)
    sizes = _plot(plans, colors, "Memory per device", lambda p: p.memory_bytes, format_bytes)
    return page(
        "Plan",
        name,
        [tag("p", note, class_="note") for note in (_title(plans), *_notes(plans))],
        section("Speed", speeds, note="Only what fits is drawn." if fitting else "Nothing fits."),
        section("Memory", sizes, note="A small point does not fit."),
        section("Plans", table(_HEADER, list(map(_cells, plans)))),
    )


def _title(plans: Sequence[Plan]) -> str:
    return f"Batch {plans[0].batch_size:,}. Memory is per device, and times are estimates."


def _notes(plans: Sequence[Plan]) -> list[str]:
    fewest = {plan.hardware: plan.fewest_devices for plan in plans}
    counts = (f"{f'{n:,} x' if n else 'no number of'} {kind}" for kind, n in fewest.items())
    notes = dict.fromkeys(note for plan in plans for note in plan.notes)
    return [f"Fewest devices that fit: {', '.join(counts)}.", *notes]


def _cells(plan: Plan) -> list[Name | Figure]:
    used = Counter(plan.shardings.values()).most_common()
    return [
        Name(plan.hardware),
        Figure(f"{plan.devices:,}", plan.devices),
        Figure(format_bytes(plan.memory_bytes), plan.memory_bytes),
        Figure(format_seconds(plan.step_time_s), plan.step_time_s)
        if plan.fits
        else Figure("", None),
        Figure(f"{plan.rows_per_s:,.0f}", plan.rows_per_s) if plan.fits else Figure("", None),
        Name(plan.bottleneck if plan.fits else "does not fit"),
        Name(", ".join(f"{count:,} {sharding}" for sharding, count in used)),
    ]


def _plot(
    plans: Sequence[Plan],
    colors: dict[str, int],
    title: str,
    value: Callable[[Plan], float],
    label: Callable[[float], str],
) -> Content:
    if not plans:
        return None
    points = [
        Point(
            math.log2(plan.devices),
            value(plan),
            colors[plan.hardware],
            5.5 if plan.fits else 3,
            f"{plan.devices:,} x {plan.hardware}: {label(value(plan))}",
        )
        for plan in plans
    ]
    by_kind: dict[str, list[tuple[float, float]]] = {kind: [] for kind in colors}
    for plan, point in zip(plans, points, strict=True):
        by_kind[plan.hardware].append((point.x, point.y))
    lines = [Line(sorted(own), colors[kind]) for kind, own in by_kind.items()]
    across, powers = [p.x for p in points], [math.log10(p.y) for p in points]
    x = Axis("Devices", min(across) // 1, math.ceil(max(across)), _devices)
    y = Axis(title, 10 ** (min(powers) // 1), 10 ** (max(powers) // 1 + 1), label, is_log=True)
    return plot(x, y, lines, points), legend(colors)


def _devices(power: float) -> str:
    return f"{2 ** round(power):,}" if math.isclose(power, round(power)) else ""
