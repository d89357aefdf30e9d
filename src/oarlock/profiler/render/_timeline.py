"""The timeline of a profile's page. It holds only the longest events, to keep the page small."""

from collections.abc import Iterator, Sequence

import numpy as np

from oarlock.html.elements import Html, section
from oarlock.html.timeline import Kind, Spans, timeline
from oarlock.profiler.analysis.intervals import lanes
from oarlock.profiler.analysis.sites import Site
from oarlock.profiler.analysis.summary import Summary, timeline_rows
from oarlock.profiler.analysis.timeline import Row
from oarlock.profiler.formats.trace import PS_PER_US, Ints, Label
from oarlock.profiler.render._colors import color_of, color_of_event

#: The most operations that are shown, and the most other events. They make a few megabytes.
_MAX_SPANS = 40_000
_MAX_LANES = 16
#: A kernel's name or a scope is cut to this many characters.
MAX_NAME_LENGTH = 400
#: The timeline opens on this many steps, if the profile has a few more.
_FOCUS_STEPS = 3


def timeline_section(profile: Summary) -> Html | None:
    """The section with the timeline, or None if no event took any time."""
    rows = list(timeline_rows(profile))
    operations = [row for row in rows if row.has_operations]
    other_events = [row for row in rows if not row.has_operations]
    kinds: dict[Kind, int] = {}
    spans = [
        _spans(row, chosen, kinds)
        for row, chosen in (*_longest_events(operations), *_longest_events(other_events))
    ]
    if not spans:
        return None

    shown = sum(len(row.start) for row in spans)
    available = sum(np.count_nonzero(row.duration) for row in rows)
    note = None
    if shown < available:
        note = (
            f"It shows {shown:,} of {available:,} events, without the shortest and the most deeply "
            "nested. A Chrome trace has them all."
        )
    return section("Timeline", timeline(_in_order(spans), list(kinds), _focus(profile)), note=note)


def _longest_events(rows: Sequence[Row]) -> Iterator[tuple[Row, Ints]]:
    """Picks the longest events of all rows together, and gives each row with its picks' indices."""
    if not rows:
        return
    durations = np.concatenate([row.duration for row in rows])
    is_chosen = np.zeros(len(durations), bool)
    is_chosen[np.argsort(-durations, kind="stable")[:_MAX_SPANS]] = True
    is_chosen &= durations > 0
    row_ends = np.cumsum([len(row.duration) for row in rows])
    for row, is_chosen_in_row in zip(rows, np.split(is_chosen, row_ends[:-1]), strict=True):
        if is_chosen_in_row.any():
            yield row, np.flatnonzero(is_chosen_in_row)


def _spans(row: Row, chosen: Ints, kinds: dict[Kind, int]) -> Spans:
    """Lays out the chosen events of a row. Their kinds are added to `kinds`, with their indices."""
    lane = lanes(row.start[chosen], row.end[chosen])
    fits = lane < _MAX_LANES
    chosen = chosen[fits]
    descriptions = row.description[chosen].tolist()
    kind_of = {
        index: kinds.setdefault(_kind(row.descriptions[index]), len(kinds))
        for index in set(descriptions)
    }
    return Spans(
        group=row.process,
        name=row.thread,
        kind=[kind_of[index] for index in descriptions],
        lane=lane[fits].tolist(),
        start=(row.start[chosen] / PS_PER_US).round(3).tolist(),
        duration=(row.duration[chosen] / PS_PER_US).round(3).tolist(),
    )


def _kind(description: Site | Label) -> Kind:
    name = description.name[:MAX_NAME_LENGTH]
    if isinstance(description, Label):
        step = description.text("step_num")
        return Kind(name if step is None else f"{name} {step}", "", color_of_event(name))
    details = description.category, description.shape, description.source, description.scope
    hover_text = "\n".join(detail[-MAX_NAME_LENGTH:] for detail in details if detail)
    return Kind(name, hover_text, color_of(description.category))


def _in_order(rows: Sequence[Spans]) -> list[Spans]:
    """Puts each process's rows together, with a host's busiest threads first."""
    processes = dict.fromkeys(row.group for row in rows)
    position = {process: i for i, process in enumerate(processes)}

    def order(row: Spans) -> tuple[int, float]:
        if "/device:" in row.group:
            return position[row.group], 0
        busy_us = sum(time for time, lane in zip(row.duration, row.lane, strict=True) if lane == 0)
        return position[row.group], -busy_us

    return sorted(rows, key=order)


def _focus(profile: Summary) -> tuple[float, float] | None:
    """The microseconds to open on: a few steps from the middle, as the whole is too dense."""
    if sum(step.count for step in profile.steps) <= _FOCUS_STEPS + 1:
        return None
    middle = profile.steps[(len(profile.steps) - 1) // 2]
    if middle.time_us == 0:
        return None
    return middle.start_us, middle.start_us + _FOCUS_STEPS * middle.time_us
