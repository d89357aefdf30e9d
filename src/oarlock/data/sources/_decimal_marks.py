"""Reads the numbers of a file with semicolons, as programs write that have 1,5 for 1.5.

There, 1.170 may be a little over one or over a thousand. The rest of the file has to tell which.
"""

from collections.abc import Callable, Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from oarlock.data.cells import ArrowColumn, Cells
from oarlock.data.spelling import PADDING

_SIGN = "^[-+]?"
_GROUPS = r"[1-9]\d{0,2}"
#: By decimal mark, the pattern of a number that has it, with or without thousands separators.
_FRACTION = {
    ",": rf"{_SIGN}(\d+|{_GROUPS}(\.\d{{3}})+),\d+([eE][-+]?\d+)?$",
    ".": rf"{_SIGN}(\d+|{_GROUPS}(,\d{{3}})+)\.\d+([eE][-+]?\d+)?$",
}
#: By mark, the pattern of a number in which it may as well separate thousands.
_DOUBTFUL = {mark: rf"{_SIGN}{_GROUPS}[{mark}]\d{{3}}$" for mark in ",."}


class AmbiguousNumberError(ValueError):
    """The message is a clause."""


def find_marks(tables: Iterable[Mapping[str, ArrowColumn]]) -> dict[str, set[str]]:
    """Returns, by column, the marks that some number shows to be decimal ones."""
    marks: dict[str, set[str]] = {}
    for table in tables:
        for name, column in table.items():
            marks.setdefault(name, set()).update(_sure_marks(_trimmed(column)))
    return marks


def with_decimal_points(
    name: str, column: ArrowColumn, marks_of_file: Callable[[], Mapping[str, set[str]]]
) -> ArrowColumn:
    """Rewrites a column's numbers as Python writes them.

    Args:
        name: The column's name.
        column: Some of its rows.
        marks_of_file: Gives `find_marks` of the whole file. It is called only in case of doubt.
    """
    cells = _trimmed(column)
    is_fraction = cells.matches(_FRACTION[","])
    has_doubtful_point = cells.matches(_DOUBTFUL["."])
    has_doubtful_comma = cells.matches(_DOUBTFUL[","])
    if not is_fraction.any() and not has_doubtful_point.any():
        return column

    if has_doubtful_point.any() or has_doubtful_comma.any():
        marks = marks_of_file()
        has_points = (marks[name] or set().union(*marks.values())) == {"."}
        if has_points:
            # Commas separate thousands here, which a model works out as in any other file.
            return column
        if has_doubtful_point.any() and marks[name] != {","}:
            raise AmbiguousNumberError(
                f"{cells.example(has_doubtful_point)} in column {name!r} is ambiguous, since "
                "between semicolons a point may separate thousands. Save its numbers without "
                "thousands separators and with decimal commas. If the point is a decimal one, save "
                "the file with commas or tabs between its cells"
            )
    rewritten = pc.replace_substring(pc.replace_substring(cells.array, ".", ""), ",", ".")
    is_rewritten = pa.array(is_fraction | has_doubtful_point)
    return pc.if_else(is_rewritten, rewritten, cells.array).take(cells.codes)


def _trimmed(column: ArrowColumn) -> Cells:
    cells = Cells.from_arrow(column)
    return Cells(pc.utf8_trim(cells.array, PADDING), cells.codes)


def _sure_marks(cells: Cells) -> set[str]:
    return {
        mark
        for mark, pattern in _FRACTION.items()
        if (cells.matches(pattern) & ~cells.matches(_DOUBTFUL[mark])).any()
    }
