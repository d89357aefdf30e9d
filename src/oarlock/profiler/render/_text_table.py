"""Lays out a table in the width of the terminal."""

import shutil
from collections.abc import Sequence

from oarlock._base.checks import printable
from oarlock.profiler.analysis.sites import shorten

#: The width that is assumed when the output is not a terminal.
_DEFAULT_WIDTH = 140
_GAP = "  "
#: A column of names is never cut to less than this, even if the lines then wrap.
_MIN_NAME_WIDTH = 16
#: However deep a tree's branch is indented, this much of its name is shown.
_MIN_INDENTED_WIDTH = 8


def text_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], name_columns: int = 1
) -> list[str]:
    """The lines of a table.

    Args:
        header: The title of each column.
        rows: The cells of each row.
        name_columns: How many of the first columns hold names, which are aligned left and cut to
            fit. The others hold figures, which are aligned right and never cut.
    """
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = _column_widths(cells, name_columns)
    lines = []
    for row in cells:
        names = [_cut(row[i], widths[i]).ljust(widths[i]) for i in range(name_columns)]
        figures = [row[i].rjust(widths[i]) for i in range(name_columns, len(row))]
        lines.append(_GAP.join([*names, *figures]).rstrip())
    return lines


def _column_widths(cells: Sequence[Sequence[str]], name_columns: int) -> list[int]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    terminal_width = shutil.get_terminal_size((_DEFAULT_WIDTH, 0)).columns
    room = terminal_width - sum(widths[name_columns:]) - len(_GAP) * len(widths)
    # The narrower columns are served first, and leave what they do not need to the others.
    for served, column in enumerate(sorted(range(name_columns), key=widths.__getitem__)):
        fair_share = room // (name_columns - served)
        widths[column] = min(widths[column], max(fair_share, _MIN_NAME_WIDTH))
        room -= widths[column]
    return widths


def _cut(cell: str, width: int) -> str:
    """Shortens a name to `width`, and keeps the indentation that it has in a tree."""
    if len(cell) <= width:
        return cell
    name = cell.lstrip()
    indent = min(len(cell) - len(name), width - _MIN_INDENTED_WIDTH)
    return " " * indent + shorten(name, width - indent)
