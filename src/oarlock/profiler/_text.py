"""Profiles and their differences, for the terminal."""

import shutil
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from oarlock._base.checks import printable
from oarlock.html.numbers import UNKNOWN, format_amount, format_bytes, format_share, format_time
from oarlock.profiler._findings import short
from oarlock.profiler._results import Group, Node, Op

if TYPE_CHECKING:
    from oarlock.profiler._profile import Profile

VIEWS = "op", "line", "framework", "category", "program"
FIGURES = "Runs", "Total", "Self", "Share", "FLOPs", "Bytes", "Roofline"
#: Branches below this share are left out of a tree.
_SMALL = 0.005


def report(profile: "Profile", views: Sequence[str] | None = None, top: int = 10) -> str:
    sections = [[_summary(profile), *profile.notes]]
    views = views or ("op", "line" if profile.lines else "framework")
    sections += [_view(profile, view, top) for view in views]
    sections.append(_breakdown(profile))
    sections.append(["Largest costs", *(f"{i}. {f}" for i, f in enumerate(profile.findings, 1))])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def devices(profile: "Profile") -> str:
    return f"{len(profile.devices)} x {profile.device_name or 'process'}"


def _summary(profile: "Profile") -> str:
    count = f"{len(profile.ops):,} operations" if len(profile.ops) > 1 else "One operation"
    words = f"{count} took {format_time(profile.total_self_time_us)} on {devices(profile)}."
    if profile.steps:
        steps = sum(step.count for step in profile.steps)
        words += f" Steps: {steps:,}, with a median of {format_time(profile.step_time_us)}."
    if profile.peaks is None and any(op.flops for op in profile.ops):
        local = " (local, if it ran here)" if profile.device_name == "CPU" else ""
        words += f" For a roofline, name the hardware{local}."
    return words


def table(header: Sequence[str], rows: Sequence[Sequence[str]], texts: int = 1) -> list[str]:
    """The first `texts` columns hold names, which are cut to fit. The others hold figures."""
    rows = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    room = shutil.get_terminal_size((140, 0)).columns - sum(widths[texts:]) - 2 * len(widths)
    # The narrower columns are served first, and leave what they do not need to the others.
    for left, i in enumerate(sorted(range(texts), key=widths.__getitem__)):
        widths[i] = min(widths[i], max(room // (texts - left), 16))
        room -= widths[i]
    return [
        "  ".join(
            _cut(cell, width).ljust(width) if i < texts else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def where(op: Op, width: int = 100) -> str:
    """A tilde marks the place of a neighbour, for an operation that the compiler added."""
    place = op.source or op.scope
    return ("~" if op.is_inferred else "") + short(place, width) if place else UNKNOWN


def figures(group: Group) -> list[tuple[str, float | None]]:
    """The text and the value for each of `FIGURES`."""
    return [
        (f"{group.occurrences:,}", group.occurrences),
        (format_time(group.total_time_us), group.total_time_us),
        (format_time(group.self_time_us), group.self_time_us),
        (format_share(group.share), group.share),
        (format_amount(group.flops), group.flops),
        (format_bytes(group.bytes_accessed), group.bytes_accessed),
        (format_share(group.roofline_share), group.roofline_share),
    ]


def _cut(cell: str, width: int) -> str:
    name = cell.lstrip()
    indent = min(len(cell) - len(name), width - 8)
    return cell if len(cell) <= width else " " * indent + short(name, width - indent)


def _view(profile: "Profile", view: str, top: int) -> list[str]:
    if view == "op":
        rows = [[op.name, where(op), op.category, *_figures(op)] for op in profile.ops[:top]]
        return table(["Operation", "Source", "Category", *FIGURES], rows, texts=3)
    if view in ("category", "program"):
        root = profile.by_category if view == "category" else profile.by_program
        return table([f"By {view}", *FIGURES], list(_branches(root, 0, top)))
    title, groups = "Source line", profile.lines
    if view == "framework":
        title, groups = "Framework operation", profile.framework_ops
    rows = [[short(g.name, 200), g.category, *_figures(g)] for g in groups[:top]]
    return table([title, "Mostly", *FIGURES], rows, texts=2) if rows else []


def _branches(node: Node, depth: int, top: int) -> Iterator[list[str]]:
    for child in node.children[:top]:
        if child.share >= _SMALL:
            yield ["  " * depth + child.name, *_figures(child)]
            yield from _branches(child, depth + 1, top)


def _figures(group: Group) -> list[str]:
    return [text for text, _ in figures(group)]


def _breakdown(profile: "Profile") -> list[str]:
    rows = []
    for name, each in {"Whole profile": profile.breakdown, "Mean step": profile.mean_step}.items():
        if each is not None:
            times = each.parts.values()
            shares = ["" if t is None else format_share(t / (each.time_us or 1)) for t in times]
            rows += [[name, *map(format_time, (each.time_us, *times))], ["", "", *shares]]
    return table(["", "Time", *map(str.capitalize, profile.breakdown.parts)], rows)
