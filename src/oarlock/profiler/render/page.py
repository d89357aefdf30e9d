"""A profile as one HTML page, or as a few sections for the page of a training run."""

from collections.abc import Sequence

from oarlock.html import charts
from oarlock.html.charts import Axis, Part, legend
from oarlock.html.elements import Content, Html, page, section, tag, tiles
from oarlock.html.numbers import format_share, format_time
from oarlock.html.tables import Branch, Figure, Name, table, tree
from oarlock.profiler.analysis.results import Breakdown, Group, Node, Op, Step
from oarlock.profiler.analysis.sites import shorten
from oarlock.profiler.analysis.summary import Summary
from oarlock.profiler.render._cells import (
    FIGURE_TITLES,
    devices_text,
    figures,
    source_text,
    titled_breakdowns,
)
from oarlock.profiler.render._colors import color_of
from oarlock.profiler.render._roofline import roofline_section
from oarlock.profiler.render._timeline import MAX_NAME_LENGTH, timeline_section

_MAX_STEP_COLUMNS = 300
#: A branch with a smaller share of the time is left out of a tree.
_MIN_BRANCH_SHARE = 0.001
#: A branch with at least this share is unfolded when the page opens.
_OPEN_BRANCH_SHARE = 0.25


def profile_page(profile: Summary) -> bytes:
    """The whole page, which needs no network."""
    headlines = {
        "Devices": devices_text(profile),
        "Median step": format_time(profile.step_time_us),
        "Time on the clock": format_time(profile.breakdown.time_us),
        "Time in operations": format_time(profile.total_self_time_us),
        "Matrix units in use": format_share(profile.matrix_utilization),
    }
    breakdown_note = "On the clock, averaged over the devices."
    trees = [
        section("By category", tree(_branches(profile.by_category))),
        section("By program", tree(_branches(profile.by_program))),
    ]
    return page(
        "Profile",
        profile.path,
        tiles(headlines),
        [tag("p", note, class_="note") for note in profile.notes],
        section("Largest costs", _findings_list(profile)),
        section("Breakdown", _breakdown_charts(profile), note=breakdown_note),
        timeline_section(profile),
        _groups_section("Source lines", profile.lines),
        _operations_section(profile.ops),
        roofline_section(profile),
        tag("div", trees, class_="pair"),
        _groups_section("Framework operations", profile.framework_ops),
    )


def summary_sections(profile: Summary, note: str) -> Content:
    """Sections for another page: the largest costs and the breakdown, the timeline and the lines.

    Args:
        profile: What to show.
        note: A sentence to go under the first section's title.
    """
    return [
        section("Profile", _findings_list(profile), _breakdown_charts(profile), note=note),
        timeline_section(profile),
        _groups_section("Source lines", profile.lines),
    ]


def _findings_list(profile: Summary) -> Html:
    return tag("ol", [tag("li", text) for text in profile.findings])


def _breakdown_charts(profile: Summary) -> list[Html]:
    """A bar for the whole profile and for the mean step, and a column for each step."""
    content = []
    for title, breakdown in titled_breakdowns(profile).items():
        parts = _chart_parts(breakdown)
        content += [
            tag("h3", f"{title}: {format_time(breakdown.time_us)}"),
            charts.bar(parts),
            legend({part.title: part.color for part in parts}),
        ]
    if len(profile.steps) > 1:
        content.append(_step_columns(profile.steps))
    return content


def _step_columns(steps: Sequence[Step]) -> Html:
    shown = steps[:_MAX_STEP_COLUMNS]
    title = "Steps" if all(step.count == 1 for step in shown) else "Device loops"
    if len(shown) < len(steps):
        title += f", the first {len(shown)}"
    axis = Axis("Time per step", 0, max(step.time_us for step in shown), format_time)
    return charts.columns(title, axis, [_chart_parts(step) for step in shown])


def _chart_parts(breakdown: Breakdown) -> list[Part]:
    return [
        Part(0 if time_us is None else time_us, color_of(name), f"{name} {format_time(time_us)}")
        for name, time_us in breakdown.parts.items()
    ]


def _category_cell(group: Group) -> Name:
    return Name(group.category, color=color_of(group.category))


def _groups_section(title: str, groups: Sequence[Group]) -> Html | None:
    if not groups:
        return None
    rows: list[list[Name | Figure]] = [
        [Name(shorten(group.name, 46), group.name), _category_cell(group), *figures(group)]
        for group in groups
    ]
    return section(title, table(["Name", "Mostly", *FIGURE_TITLES], rows))


def _operations_section(ops: Sequence[Op]) -> Html:
    def hover_text(*lines: str | None) -> str:
        return "\n".join(line for line in lines if line)

    rows: list[list[Name | Figure]] = [
        [
            Name(op.name[:MAX_NAME_LENGTH], hover_text(op.name, op.shape, op.program)),
            Name(source_text(op, 36), hover_text(op.source, op.scope)),
            _category_cell(op),
            *figures(op),
        ]
        for op in ops
    ]
    note = "Summed over runs and devices. Self time leaves out the operations within one."
    if any(op.is_inferred for op in ops):
        note += " ~ marks a neighbour's line, for an operation that the compiler added."
    header = ["Name", "Source", "Category", *FIGURE_TITLES]
    return section("Operations", table(header, rows), note=note)


def _branches(node: Node) -> list[Branch]:
    return [
        Branch(
            name=child.name[:MAX_NAME_LENGTH],
            figures=[
                Figure(format_time(child.self_time_us), child.self_time_us),
                Figure(format_share(child.share), child.share, has_bar=True),
            ],
            children=_branches(child),
            is_open=child.share >= _OPEN_BRANCH_SHARE,
        )
        for child in node.children
        if child.share >= _MIN_BRANCH_SHARE
    ]
