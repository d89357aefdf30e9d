"""A profile as one HTML page."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from oarlock.html import charts
from oarlock.html.charts import GRAY, Axis, Line, Part, Point, legend
from oarlock.html.elements import Content, page, section, tag, tiles
from oarlock.html.numbers import format_amount, format_share, format_time
from oarlock.html.tables import Branch, Figure, Name, table, tree
from oarlock.html.timeline import Kind, Spans, timeline
from oarlock.profiler._export import Row, rows_of
from oarlock.profiler._findings import short
from oarlock.profiler._intervals import lanes
from oarlock.profiler._results import Breakdown, Group, Node
from oarlock.profiler._sites import Site, has_roof
from oarlock.profiler._text import FIGURES, devices, figures, where
from oarlock.profiler._trace import Label

if TYPE_CHECKING:
    from oarlock.profiler._profile import Profile

#: For categories of operations and parts of a step. Tables and collectives look alike in both.
_COLORS = {
    "matmul": 0,
    "convolution": 10,
    "elementwise": 2,
    "reduction": 6,
    "data movement": 9,
    "gather": 8,
    "scatter": 7,
    "sort": 5,
    "table lookup": 1,
    "table update": 3,
    "collective": 4,
    "compute": 0,
    "tables": 1,
    "collectives": 4,
    "input wait": 3,
    "compilation": 5,
}
#: For other events, so that neighbours differ and operations stand out.
_MUTED = GRAY, GRAY + 1, GRAY + 2
#: Of operations, and again of other events. It keeps the page to a few megabytes.
_MAX_SPANS = 40_000
_MAX_LANES, _MAX_STEPS, _MAX_TEXT = 16, 300, 400
#: Operations below this share are left out of the trees and the roofline.
_SMALL = 0.001


def page_of(profile: "Profile") -> bytes:
    headlines = {
        "Devices": devices(profile),
        "Median step": format_time(profile.step_time_us),
        "Time on the clock": format_time(profile.breakdown.time_us),
        "Time in operations": format_time(profile.total_self_time_us),
        "Matrix units in use": format_share(profile.matrix_utilization),
    }
    trees = {"By category": profile.by_category, "By program": profile.by_program}
    return page(
        "Profile",
        profile.path,
        tiles(headlines),
        [tag("p", note, class_="note") for note in profile.notes],
        section("Largest costs", tag("ol", (tag("li", text) for text in profile.findings))),
        section("Breakdown", _breakdown(profile), note="On the clock, averaged over the devices."),
        _timeline(profile),
        _groups("Source lines", profile.lines),
        _operations(profile),
        _roofline(profile),
        tag("div", (section(t, tree(_branches(root))) for t, root in trees.items()), class_="pair"),
        _groups("Framework operations", profile.framework_ops),
    )


def _color(name: str) -> int:
    return _COLORS.get(name, GRAY)


def _parts(breakdown: Breakdown) -> list[Part]:
    return [
        Part(time or 0, _color(name), f"{name} {format_time(time)}")
        for name, time in breakdown.parts.items()
    ]


def _breakdown(profile: "Profile") -> Iterator[Content]:
    for title, each in {"Whole profile": profile.breakdown, "Mean step": profile.mean_step}.items():
        if each is not None:
            parts = _parts(each)
            yield tag("h3", f"{title}: {format_time(each.time_us)}")
            yield charts.bar(parts), legend({part.title: part.color for part in parts})
    if len(steps := profile.steps[:_MAX_STEPS]) > 1:
        title = "Steps" if all(step.count == 1 for step in steps) else "Device loops"
        title += f", the first {_MAX_STEPS}" if len(profile.steps) > _MAX_STEPS else ""
        axis = Axis("Time per step", 0, max(step.time_us for step in steps), format_time)
        yield charts.columns(title, axis, list(map(_parts, steps)))


def _cells(group: Group) -> list[Figure]:
    return [
        Figure(*pair, title == "Share") for title, pair in zip(FIGURES, figures(group), strict=True)
    ]


def _category(group: Group) -> Name:
    return Name(group.category, color=_color(group.category))


def _groups(title: str, groups: Sequence[Group]) -> Content:
    rows: list[list[Name | Figure]] = [
        [Name(short(g.name, 46), g.name), _category(g), *_cells(g)] for g in groups
    ]
    return section(title, table(["Name", "Mostly", *FIGURES], rows)) if rows else None


def _operations(profile: "Profile") -> Content:
    def lines(*texts: str | None) -> str:
        return "\n".join(filter(None, texts))

    rows: list[list[Name | Figure]] = [
        [
            Name(op.name[:_MAX_TEXT], lines(op.name, op.shape, op.program)),
            Name(where(op, 36), lines(op.source, op.scope)),
            _category(op),
            *_cells(op),
        ]
        for op in profile.ops
    ]
    note = "Summed over runs and devices. Self time leaves out the operations within one."
    if any(op.is_inferred for op in profile.ops):
        note += " ~ marks a neighbour's line, for an operation that the compiler added."
    return section("Operations", table(["Name", "Source", "Category", *FIGURES], rows), note=note)


def _branches(node: Node) -> list[Branch]:
    return [
        Branch(
            child.name[:_MAX_TEXT],
            [
                Figure(format_time(child.self_time_us), child.self_time_us),
                Figure(format_share(child.share), child.share, has_bar=True),
            ],
            _branches(child),
            is_open=child.share >= 0.25,
        )
        for child in node.children
        if child.share >= _SMALL
    ]


def _roofline(profile: "Profile") -> Content:
    points, colors = [], {}
    # The tiniest operations would stretch the axes over many more powers of ten.
    for op in (op for op in profile.ops if op.share >= _SMALL):
        if op.flops and op.bytes_accessed and has_roof(op.name, op.category):
            rate, color = op.flops / op.self_time_us * 1e6, _color(op.category)
            title = f"{short(op.name)}\n{where(op)}\n{format_amount(rate, 'FLOP/s')}, "
            title += f"{format_share(op.share)} of the time"
            radius = 3 + 22 * math.sqrt(op.share)
            points.append(Point(op.flops / op.bytes_accessed, rate, color, radius, title))
            colors[op.category] = color
    if not points:
        return section(
            "Roofline", note="The file gives no FLOPs for the operations that take time."
        )
    xs, ys, roof = [p.x for p in points], [p.y for p in points], []
    note = "A circle's area shows its operation's time. For the roof, name the hardware."
    if peaks := profile.peaks:
        top, slope = peaks.flops_per_s, peaks.memory_bytes_per_s
        xs, ys = [*xs, top / slope], [*ys, top, min(xs) / 2 * slope]
        corners = min(xs) / 2, top / slope, max(xs) * 2
        roof = [Line([(x, min(x * slope, top)) for x in corners], GRAY)]
        note = (
            f"A circle's area shows its operation's time. The roof is that of {peaks.name}: "
            f"{format_amount(slope, 'B/s')} and {format_amount(top, 'FLOP/s')}."
        )
    x = Axis("FLOPs per byte", min(xs) / 2, max(xs) * 2, is_log=True)
    y = Axis("FLOPs per second", min(ys) / 4, max(ys) * 4, format_amount, is_log=True)
    return section("Roofline", charts.plot(x, y, roof, points), legend(colors), note=note)


def _timeline(profile: "Profile") -> Content:
    rows = list(rows_of(profile))
    kinds: dict[Kind, int] = {}
    spans, shown = [], 0
    for are_ops in (True, False):
        alike = [row for row in rows if isinstance(row.meanings[0], Site) == are_ops]
        durations = np.concatenate([np.zeros(1, int), *(row.duration for row in alike)])
        # The longest are kept, and among equals the earliest.
        is_kept = np.zeros(len(durations), bool)
        is_kept[np.argsort(-durations, kind="stable")[:_MAX_SPANS]] = True
        position = 1
        for row in alike:
            keep = is_kept[position : (position := position + len(row.start))] & (row.duration > 0)
            if keep.any():
                spans.append(_spans(row, np.flatnonzero(keep), kinds))
                shown += len(spans[-1].start)
    # A process's rows go together. Devices come first, and a host's busiest threads.
    order = {group: i for i, group in enumerate(dict.fromkeys(row.group for row in spans))}
    spans.sort(key=lambda row: (order[row.group], "/device:" not in row.group and -_busy(row)))
    count, note = sum(int((row.duration > 0).sum()) for row in rows), None
    if shown < count:
        note = (
            f"It shows {shown:,} of {count:,} events, without the shortest and the most deeply "
            "nested. A Chrome trace has them all."
        )
    if not spans:
        return None
    return section("Timeline", timeline(spans, list(kinds), _focus(profile)), note=note)


def _busy(row: Spans) -> float:
    return sum(time for time, lane in zip(row.duration, row.lane, strict=True) if not lane)


def _focus(profile: "Profile") -> tuple[float, float] | None:
    """A few steps from the middle, as a whole profile is too dense to read."""
    if sum(step.count for step in profile.steps) <= 4:
        return None
    step = profile.steps[(len(profile.steps) - 1) // 2]
    return (step.start_us, step.start_us + 3 * step.time_us) if step.time_us else None


def _spans(row: Row, chosen: np.ndarray, kinds: dict[Kind, int]) -> Spans:
    lane = lanes(row.start[chosen], (row.start + row.duration)[chosen])
    chosen, lane = chosen[lane < _MAX_LANES], lane[lane < _MAX_LANES]
    indices = row.meaning[chosen].tolist()
    numbers = {i: kinds.setdefault(_kind(row.meanings[i]), len(kinds)) for i in set(indices)}
    times = ((column[chosen] / 1e6).round(3).tolist() for column in (row.start, row.duration))
    return Spans(row.process, row.thread, [numbers[i] for i in indices], lane.tolist(), *times)


def _kind(meaning: Site | Label) -> Kind:
    name = meaning.name[:_MAX_TEXT]
    if isinstance(meaning, Label):
        step = meaning.text("step_num")
        color = _COLORS.get(name, _MUTED[zlib.crc32(name.encode(errors="replace")) % len(_MUTED)])
        return Kind(f"{name} {step}" if step else name, "", color)
    details = meaning.category, meaning.shape, meaning.source, meaning.scope
    detail = "\n".join(text[-_MAX_TEXT:] for text in details if text)
    return Kind(name, detail, _color(meaning.category))
