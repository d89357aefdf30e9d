"""A timeline of spans in rows. This module writes the data, and timeline.js draws it."""

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.html.elements import Html, json_script, tag

_ZOOM_BUTTONS = {"in": "Zoom in", "out": "Zoom out", "all": "Show all"}
_HINT = "Drag to pan. Ctrl and the wheel, a double click, or W A S D to zoom and move."


class Kind(NamedTuple):
    """What many spans have in common.

    Attributes:
        name: What is written on each span.
        detail: What is shown on hover.
        color: One of the colors that `charts` describes.
    """

    name: str
    detail: str
    color: int


class Spans(NamedTuple):
    """One row, with a column for each property of its spans, which are sorted by start.

    Attributes:
        group: The heading that neighbouring rows share, such as a device's name.
        name: The row's own label.
        kind: Each span's index in the timeline's kinds.
        lane: Each span's line within the row, from 0. Spans that overlap need different lanes.
        start: In microseconds.
        duration: In microseconds.
    """

    group: str
    name: str
    kind: Sequence[int]
    lane: Sequence[int]
    start: Sequence[float]
    duration: Sequence[float]


def timeline(
    rows: Sequence[Spans], kinds: Sequence[Kind], focus: tuple[float, float] | None = None
) -> Html:
    """A timeline that the reader can zoom, pan and search.

    Args:
        rows: From the top down. Each has at least one span.
        kinds: What the rows' `kind` indices refer to.
        focus: The start and the end of the time to show first. By default it is the whole.
    """
    tools = [
        *(tag("button", text, type="button", data_zoom=key) for key, text in _ZOOM_BUTTONS.items()),
        tag("input", type="search", placeholder="Highlight", aria_label="Highlight by name"),
        tag("span", _HINT, class_="note"),
    ]
    canvas = tag("canvas", tabindex=0, role="img", aria_label="Timeline")
    return tag(
        "div",
        tag("div", tools, class_="tools"),
        tag("div", tag("div", canvas), class_="scroll"),
        tag("div", class_="tip", role="status", hidden=True),
        json_script({"rows": [row._asdict() for row in rows], "kinds": kinds, "focus": focus}),
        class_="timeline",
    )
