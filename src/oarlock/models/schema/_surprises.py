"""Keeps count of the values that a model cannot tell apart, so that none goes unmentioned."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Cells, Chunk, rows_in
from oarlock.data._lists import items_of
from oarlock.fitting.ingest._uses import describe_some
from oarlock.models.schema._curves import Curve
from oarlock.models.schema._declared import Declared
from oarlock.models.schema._schema import Encoded, Schema
from oarlock.models.schema._views import Category, Number

_NEW = "are new or rare"
_READ_AS_NUMBERS = (
    "are ids that were read as numbers, which changed them, and count as new. Read the column as "
    "text, as with dtype=str in pandas"
)


class Surprises:
    """Counts the cells that a schema cannot use, to warn of them.

    Args:
        of_training: Whether the rows are the ones that the schema was fitted to. Rare values are
            then no surprise.
    """

    def __init__(self, schema: Schema, of_training: bool = False) -> None:
        self._schema, self._of_training, self._rows = schema, of_training, 0
        #: By column and what is the matter, how many values and the first.
        self._found: dict[tuple[str, str], tuple[int, str]] = {}

    def add(self, chunk: Chunk, encoded: Encoded) -> None:
        schema = self._schema
        self._rows += rows_in(chunk)
        # Most columns have no surprise, and a single row cannot afford a close look at each.
        for number in np.flatnonzero(np.isnan(encoded["positions"]).any(0)).tolist():
            curve = schema.curves[number]
            assert isinstance(curve, Curve)
            self._add_unreadable(chunk, curve.column, curve.numbers(chunk), curve.part == "time")
        is_unknown = schema.is_unknown(encoded)
        has_unknown = np.any(is_unknown, axis=0).tolist()
        for number, view in enumerate(schema.views):
            if isinstance(view, Number):
                self._add_unreadable(chunk, view.column, chunk[view.column].numbers, False)
            elif view.slots:
                self._add_lists(chunk, view)
            elif has_unknown[number] and not self._of_training:
                assert isinstance(view, Category)
                self._add_unknown(chunk[view.column], view, is_unknown[:, number])

    def notes(self) -> list[str]:
        return [text for _, text in self.notes_by_subject()]

    def notes_by_subject(self) -> Iterator[tuple[tuple[str, str], str]]:
        """Each with its column and what is the matter, which stay the same for other rows."""
        for (column, what), (count, example) in self._found.items():
            level = "Warning: " if what == _READ_AS_NUMBERS else ""
            some = describe_some(count, self._rows, example)
            yield (column, what), f"{level}{column!r}: {some} {what}."

    def _add_unreadable(
        self, chunk: Chunk, column: str, numbers: NDArray[np.float64], is_time: bool
    ) -> None:
        what = f"are not {'times' if is_time else 'numbers'}, and count as missing"
        self._count(column, what, chunk[column], np.isnan(numbers) & chunk[column].is_present)

    def _add_lists(self, chunk: Chunk, view: Category | Declared) -> None:
        column, lost = view.columns[0], "the rest" if view.as_written else "their first ones"
        cells, what = chunk[column], f"have over {view.slots} items, and lose {lost}"
        if isinstance(view, Category):
            self._count(column, what, cells, items_of(cells, view.as_written)[1] > view.slots)
        elif view.declaration.max_length is None:
            is_cut = view.bags(chunk).lengths > view.slots
            if is_cut.any():
                self._count(column, what, Cells.listed(cells.by_row().fill_null("")), is_cut)

    def _add_unknown(self, cells: Cells, view: Category, is_unknown: NDArray[np.bool_]) -> None:
        if view.part:
            return
        is_new = np.zeros(len(cells.values), bool)
        is_new[cells.codes] = is_unknown
        is_new &= cells.is_present
        is_changed = view.were_read_as_numbers(cells, is_new)
        self._count(view.column, _READ_AS_NUMBERS, cells, is_changed)
        self._count(view.column, _NEW, cells, is_new & ~is_changed)

    def _count(self, column: str, what: str, cells: Cells, is_odd: NDArray[np.bool_]) -> None:
        if is_odd.any() and (count := cells.count(is_odd)):
            before, example = self._found.get((column, what), (0, cells.first(is_odd)[1]))
            self._found[column, what] = before + count, example
