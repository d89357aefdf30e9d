"""A profile, or the difference between two, as text for the terminal."""

from collections.abc import Iterable, Iterator, Sequence

from oarlock._base.checks import printable
from oarlock.html.numbers import UNKNOWN, format_share, format_time
from oarlock.profiler.analysis.results import Change, Group, Node, Op
from oarlock.profiler.analysis.sites import shorten
from oarlock.profiler.analysis.summary import Summary
from oarlock.profiler.render._cells import (
    FIGURE_TITLES,
    devices_text,
    figures,
    source_text,
    titled_breakdowns,
)
from oarlock.profiler.render._text_table import text_table

#: The tables that a report can show.
VIEWS = "op", "line", "framework", "category", "program"
#: How many rows a table has, and how many children a branch of a tree.
DEFAULT_TOP = 10
#: A branch with a smaller share of the time is left out of a tree.
_MIN_BRANCH_SHARE = 0.005
_CHANGE_TITLES = "Before", "After", "Change", ""


def profile_report(
    profile: Summary, views: Sequence[str] | None = None, top: int = DEFAULT_TOP
) -> str:
    """A headline, the tables of some `VIEWS`, the breakdown and the largest costs.

    By default the tables are those by operation and by source line.
    """
    if not views:
        views = "op", "line" if profile.lines else "framework"
    findings = [f"{rank}. {text}" for rank, text in enumerate(profile.findings, 1)]
    return _join_sections(
        [
            [_headline(profile), *profile.notes],
            *(_view_table(profile, view, top) for view in views),
            _breakdown_table(profile),
            ["Largest costs", *findings],
        ]
    )


def diff_report(parts: Sequence[Change], ops: Sequence[Change], *, per_step: bool, top: int) -> str:
    """The changes in the breakdown, and the operations that slowed most and that sped up most.

    Args:
        parts: The time on the clock and its parts.
        ops: The operations, from the most slowed to the most sped up.
        per_step: Whether the times are those of one step.
        top: How many operations to show in each direction.
    """
    title = "Mean step" if per_step else "Whole profile"
    rows = [[change.name, *_change_cells(change)] for change in parts]
    breakdown = text_table([title, *_CHANGE_TITLES], rows)
    if not per_step:
        breakdown.append("Without steps in both, this assumes that they did the same work.")
    slower = [change for change in ops if (change.change_us or 0) > 0]
    faster = [change for change in reversed(ops) if (change.change_us or 0) < 0]
    return _join_sections(
        [breakdown, _changes_table("Slower", slower[:top]), _changes_table("Faster", faster[:top])]
    )


def _join_sections(sections: Iterable[Sequence[str]]) -> str:
    """Names come from a file, so their control characters are spelled out."""
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _headline(profile: Summary) -> str:
    count = f"{len(profile.ops):,} operations" if len(profile.ops) > 1 else "One operation"
    text = f"{count} took {format_time(profile.total_self_time_us)} on {devices_text(profile)}."
    if profile.steps:
        steps = sum(step.count for step in profile.steps)
        text += f" Steps: {steps:,}, with a median of {format_time(profile.step_time_us)}."
    if profile.peaks is None and any(op.flops for op in profile.ops):
        hint = " (local, if it ran here)" if profile.device_name == "CPU" else ""
        text += f" For a roofline, name the hardware{hint}."
    return text


def _view_table(profile: Summary, view: str, top: int) -> list[str]:
    match view:
        case "op":
            return _ops_table(profile.ops[:top])
        case "line":
            return _groups_table("Source line", profile.lines[:top])
        case "framework":
            return _groups_table("Framework operation", profile.framework_ops[:top])
        case "category":
            return _tree_table("By category", profile.by_category, top)
        case "program":
            return _tree_table("By program", profile.by_program, top)
    raise AssertionError(f"{view!r} is not one of the views.")


def _ops_table(ops: Sequence[Op]) -> list[str]:
    rows = [[op.name, source_text(op), op.category, *_figure_cells(op)] for op in ops]
    return text_table(["Operation", "Source", "Category", *FIGURE_TITLES], rows, name_columns=3)


def _groups_table(title: str, groups: Sequence[Group]) -> list[str]:
    if not groups:
        return []
    rows = [[shorten(group.name, 200), group.category, *_figure_cells(group)] for group in groups]
    return text_table([title, "Mostly", *FIGURE_TITLES], rows, name_columns=2)


def _tree_table(title: str, root: Node, top: int) -> list[str]:
    def rows_below(node: Node, depth: int) -> Iterator[list[str]]:
        for child in node.children[:top]:
            if child.share >= _MIN_BRANCH_SHARE:
                yield ["  " * depth + child.name, *_figure_cells(child)]
                yield from rows_below(child, depth + 1)

    return text_table([title, *FIGURE_TITLES], list(rows_below(root, depth=0)))


def _figure_cells(group: Group) -> list[str]:
    return [figure.text for figure in figures(group)]


def _breakdown_table(profile: Summary) -> list[str]:
    """Each breakdown has a row of times, and below it a row of shares."""
    rows = []
    for title, breakdown in titled_breakdowns(profile).items():
        times = breakdown.parts.values()
        whole_us = breakdown.time_us or 1
        shares = ["" if time is None else format_share(time / whole_us) for time in times]
        rows.append([title, format_time(breakdown.time_us), *map(format_time, times)])
        rows.append(["", "", *shares])
    return text_table(["", "Time", *map(str.capitalize, profile.breakdown.parts)], rows)


def _changes_table(title: str, changes: Sequence[Change]) -> list[str]:
    if not changes:
        return [f"Nothing got {title.lower()}."]
    rows = [
        [change.name, shorten(change.source or UNKNOWN), *_change_cells(change)]
        for change in changes
    ]
    return text_table([title, "Source", *_CHANGE_TITLES], rows, name_columns=2)


def _change_cells(change: Change) -> list[str]:
    """The times before and after, and the difference as a time and as a percentage."""
    times = [format_time(change.before_us), format_time(change.after_us)]
    if change.change_us is None:
        return [*times, UNKNOWN, ""]
    if change.change_us == 0:
        return [*times, "0", ""]
    sign = "+" if change.change_us > 0 else "-"
    percentage = f"{change.change_us / change.before_us:+.0%}" if change.before_us else "new"
    return [*times, sign + format_time(abs(change.change_us)), percentage]
