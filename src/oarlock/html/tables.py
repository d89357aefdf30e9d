"""Tables that sort and filter, and trees that fold."""

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.html.elements import Html, tag
from oarlock.html.numbers import UNKNOWN

MAX_ROWS = 1000


class Name(NamedTuple):
    """Text in a cell, with the whole of it shown on hover."""

    text: str
    whole: str | None = None
    #: Of a mark before the text.
    color: int | None = None


class Figure(NamedTuple):
    """A number in a cell. One that is None sorts last, in either direction."""

    text: str
    value: float | None
    #: Also shows the value, from 0 to 1, as a bar.
    has_bar: bool = False


class Branch(NamedTuple):
    name: str
    figures: Sequence[Figure]
    children: Sequence["Branch"]
    is_open: bool = False


def table(header: Sequence[str], rows: Sequence[Sequence[Name | Figure]]) -> Html:
    """It shows the first `MAX_ROWS`, of at least one."""
    kinds = ["figure" if isinstance(cell, Figure) else None for cell in rows[0]]
    titles = (
        tag("th", tag("button", title, type="button"), class_=kind, scope="col")
        for title, kind in zip(header, kinds, strict=True)
    )
    body = (tag("tr", (_cell("td", cell) for cell in row)) for row in rows[:MAX_ROWS])
    grid = tag("table", tag("thead", tag("tr", titles)), tag("tbody", body))
    left_out = f"These are the first {MAX_ROWS:,} of {len(rows):,} rows."
    search = tag("input", type="search", placeholder="Filter", aria_label="Filter the rows")
    return tag(
        "div",
        search if len(rows) > 10 else None,
        tag("div", grid, class_="scroll", tabindex=0),
        tag("p", left_out, class_="note") if len(rows) > MAX_ROWS else None,
        class_="table",
    )


def tree(branches: Sequence[Branch]) -> Html:
    def draw(branch: Branch) -> Html:
        row = _cell("span", Name(branch.name)), [_cell("span", f) for f in branch.figures]
        if not branch.children:
            return tag("div", row, class_="leaf")
        return tag("details", tag("summary", row), map(draw, branch.children), open=branch.is_open)

    return tag("div", map(draw, branches), class_="tree scroll", tabindex=0)


def swatch(color: int) -> Html:
    return tag("i", class_=f"swatch c{color}")


def _cell(element: str, cell: Name | Figure) -> Html:
    is_unknown = cell.text == UNKNOWN or (isinstance(cell, Figure) and cell.value is None)
    dim = " unknown" if is_unknown else ""
    if isinstance(cell, Name):
        mark = None if cell.color is None else swatch(cell.color)
        return tag(element, mark, cell.text, class_=f"name{dim}", title=cell.whole or cell.text)
    bar = tag("progress", value=cell.value, aria_hidden="true") if cell.has_bar else None
    value = None if cell.value is None else repr(cell.value)
    return tag(element, cell.text, bar, class_=f"figure{dim}", data_value=value)
