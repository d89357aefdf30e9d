"""Spans of time in rows, which timeline.js draws, zooms and pans."""

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.html.elements import Html, data, tag


class Kind(NamedTuple):
    """What many spans have in common."""

    name: str
    #: Shown on hover.
    detail: str
    color: int


class Spans(NamedTuple):
    """One row. Times are in microseconds, and spans come in the order of their starts."""

    group: str
    name: str
    #: Positions in the list of kinds.
    kind: Sequence[int]
    lane: Sequence[int]
    start: Sequence[float]
    duration: Sequence[float]


def timeline(
    rows: Sequence[Spans], kinds: Sequence[Kind], focus: tuple[float, float] | None = None
) -> Html:
    """It opens on the interval `focus`, or on the whole."""
    actions = {"in": "Zoom in", "out": "Zoom out", "all": "Show all"}
    buttons = (tag("button", text, type="button", data_zoom=key) for key, text in actions.items())
    search = tag("input", type="search", placeholder="Highlight", aria_label="Highlight by name")
    hint = "Drag to pan. Ctrl and the wheel, a double click, or W A S D to zoom and move."
    canvas = tag("canvas", tabindex=0, role="img", aria_label="Timeline")
    return tag(
        "div",
        tag("div", buttons, search, tag("span", hint, class_="note"), class_="tools"),
        tag("div", tag("div", canvas), class_="scroll"),
        tag("div", class_="tip", role="status", hidden=True),
        data({"rows": [row._asdict() for row in rows], "kinds": kinds, "focus": focus}),
        class_="timeline",
    )
