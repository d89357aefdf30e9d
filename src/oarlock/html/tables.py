"""Tables that the reader can sort and filter, and trees that fold. tables.js does the first two."""

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.html.elements import Html, tag
from oarlock.html.numbers import UNKNOWN

#: A table shows at most this many rows, and says so if it has more.
MAX_ROWS = 1000
#: A table with more rows than this gets a box to filter them.
_MAX_UNFILTERED_ROWS = 10


class Name(NamedTuple):
    """A cell with text.

    Attributes:
        text: What is shown.
        whole: The full text, if `text` is shortened. It is shown on hover, and the filter uses it.
        color: The color of a small square before the text, if it has one.
    """

    text: str
    whole: str | None = None
    color: int | None = None


class Figure(NamedTuple):
    """A cell with a number.

    Attributes:
        text: What is shown.
        value: What the column is sorted by. None sorts last, in either direction.
        has_bar: Whether to show the value, which is then from 0 to 1, as a bar too.
    """

    text: str
    value: float | None
    has_bar: bool = False


class Branch(NamedTuple):
    """A row of a tree, with the rows below it. `is_open` unfolds it when the page opens."""

    name: str
    figures: Sequence[Figure]
    children: Sequence["Branch"]
    is_open: bool = False


def table(header: Sequence[str], rows: Sequence[Sequence[Name | Figure]]) -> Html:
    """A table of at least one row. The first row's cells tell which columns hold figures."""
    titles = []
    for title, first_cell in zip(header, rows[0], strict=True):
        style = "figure" if isinstance(first_cell, Figure) else None
        titles.append(tag("th", tag("button", title, type="button"), class_=style, scope="col"))
    body = [tag("tr", [_cell("td", cell) for cell in row]) for row in rows[:MAX_ROWS]]
    grid = tag("table", tag("thead", tag("tr", titles)), tag("tbody", body))

    content = []
    if len(rows) > _MAX_UNFILTERED_ROWS:
        content.append(
            tag("input", type="search", placeholder="Filter", aria_label="Filter the rows")
        )
    content.append(tag("div", grid, class_="scroll", tabindex=0))
    if len(rows) > MAX_ROWS:
        note = f"These are the first {MAX_ROWS:,} of {len(rows):,} rows."
        content.append(tag("p", note, class_="note"))
    return tag("div", content, class_="table")


def tree(branches: Sequence[Branch]) -> Html:
    """A tree with these branches at its top. It folds without any script."""
    return tag("div", map(_branch, branches), class_="tree scroll", tabindex=0)


def swatch(color: int) -> Html:
    """A small square of one of the colors that `charts` describes."""
    return tag("i", class_=f"swatch c{color}")


def _branch(branch: Branch) -> Html:
    row = _cell("span", Name(branch.name)), [_cell("span", figure) for figure in branch.figures]
    if not branch.children:
        return tag("div", row, class_="leaf")
    return tag("details", tag("summary", row), map(_branch, branch.children), open=branch.is_open)


def _cell(element: str, cell: Name | Figure) -> Html:
    """The class "unknown" dims a cell, and makes it sort last."""
    if isinstance(cell, Name):
        style = "name unknown" if cell.text == UNKNOWN else "name"
        mark = None if cell.color is None else swatch(cell.color)
        return tag(element, mark, cell.text, class_=style, title=cell.whole or cell.text)
    style = "figure unknown" if cell.text == UNKNOWN or cell.value is None else "figure"
    bar = tag("progress", value=cell.value, aria_hidden="true") if cell.has_bar else None
    # `tag` would round a float, and sorting needs all of its digits.
    exact_value = None if cell.value is None else repr(cell.value)
    return tag(element, cell.text, bar, class_=style, data_value=exact_value)
