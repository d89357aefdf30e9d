"""Finds the delimiter and the header of a text file from its first lines."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from oarlock.data.spelling import folded_name

#: The rarer a delimiter is within cells, the earlier it comes, which settles a tie.
DELIMITERS = "\t", "::", ";", ",", "|"
#: These files are often written without quoting, so a stray quote must not join rows.
SELDOM_QUOTED = "\t", "::"
#: Matches a whole cell in quotes, which spaces may come before.
QUOTED_CELL = r'^ *"((?:[^"]|"")*)"$'

#: Matches a blank line, and the one with which a program tells Excel the delimiter.
_NO_ROW = re.compile(r"(sep=.| *)[\r\n]*")
_MAX_TITLE_LINES = 10
_ROWS_EXAMINED = 10
#: How many lines `find_layout` has use for.
LINES_EXAMINED = 50
#: Text formats that have no columns, by how their lines start.
_OTHER_FORMATS = {
    "LIBSVM or libffm": re.compile(r"[-+]?[\d.]+( (\w+:){1,2}[-\d.e]+){2}"),
    "Vowpal Wabbit": re.compile(r"[-+]?[\d.]+( [^\s|]+){0,2}( | '\w*)\|(\w+ [^|]| [^|]*\w:)"),
}


class Layout(NamedTuple):
    """One way to read the start of a file."""

    delimiter: str
    #: The header, if the file has one.
    first_row: Sequence[str]
    #: The numbers, from 0, of the lines that the first row spans.
    lines: range
    #: The share of the following rows that have as many cells.
    agreement: float

    def has_any(self, folded_names: Collection[str]) -> bool:
        return any(folded_name(cell) in folded_names for cell in self.first_row)


def find_layout(
    lines: Sequence[str], delimiters: Sequence[str], names: Sequence[str], may_have_title: bool
) -> Layout:
    """Returns the likeliest layout.

    Args:
        lines: The file's first lines, with their ends.
        delimiters: Those that the file may have.
        names: Columns of which the header should have some.
        may_have_title: Whether the first row may come after other lines than blank ones.

    Raises:
        ValueError: If the lines are no table. The message is a clause.
    """
    starts = [number for number, line in enumerate(lines) if not _NO_ROW.fullmatch(line)]
    if not starts:
        raise ValueError("it is empty")
    for other_format, pattern in _OTHER_FORMATS.items():
        if pattern.match(lines[starts[0]]):
            raise ValueError(
                f"it looks like {other_format} text, which has no columns. Convert it to CSV, or "
                "to JSON Lines if its rows are sparse"
            )
    wanted = set(map(folded_name, names))

    def best_at(start: int) -> Layout:
        present = [mark for mark in delimiters if mark in lines[start]]
        # A quoted name with a line break may keep every delimiter off the header's first line.
        if '"' in lines[start]:
            present = list(delimiters)
        layouts = [_read_as(lines, start, mark) for mark in present]
        tables = [layout for layout in layouts if len(layout.first_row) > 1]
        if not tables:
            return _read_as(lines, start, "," if "," in delimiters else delimiters[0])
        return max(tables, key=lambda layout: (layout.has_any(wanted), layout.agreement))

    first = best_at(starts[0])
    if not may_have_title or (first.has_any(wanted) and first.agreement > 0.5):
        return first
    layouts = [first, *map(best_at, starts[1 : _MAX_TITLE_LINES + 1])]
    named = [layout for layout in layouts if layout.has_any(wanted)]
    if named:
        # A title may have a column's name too, but then it has fewer cells than the header.
        return max(named, key=lambda layout: len(layout.first_row))
    return next((layout for layout in layouts if len(layout.first_row) > 1), first)


def _read_as(lines: Sequence[str], start: int, delimiter: str) -> Layout:
    rows = _split_rows(lines[start:], delimiter)
    first_row, num_lines = next(rows, ([""], 1))
    widths = [len(row) for row, _ in itertools.islice(rows, _ROWS_EXAMINED) if "".join(row).strip()]
    agreement = widths.count(len(first_row)) / len(widths) if widths else 1
    if delimiter in SELDOM_QUOTED:
        first_row = list(map(_unquote, first_row))
    return Layout(delimiter, first_row, range(start, start + num_lines), agreement)


def _split_rows(lines: Sequence[str], delimiter: str) -> Iterator[tuple[list[str], int]]:
    """Yields the cells of each row, and how many lines there have been up to its end."""
    if delimiter in SELDOM_QUOTED:
        for count, line in enumerate(lines, 1):
            yield line.rstrip("\r\n").split(delimiter), count
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    # The module has a limit on the size of a cell. The rows before such a cell have to do.
    with contextlib.suppress(csv.Error):
        for row in reader:
            yield row, reader.line_num


def _unquote(cell: str) -> str:
    match = re.match(QUOTED_CELL, cell)
    return match[1].replace('""', '"') if match else cell
