"""Counts the values that a model cannot make full use of, so that the user hears of each kind."""

from typing import NamedTuple

import numpy as np

from oarlock._base import notices
from oarlock.data.cells import Cells, Chunk, Mask, count_rows, describe_share
from oarlock.data.lists import items_of
from oarlock.models.schema._categorical import CategoricalFeature
from oarlock.models.schema._numeric import NumericFeature
from oarlock.models.schema._schema import POSITIONS, Encoded, IdFeature, Schema
from oarlock.models.schema._side_tables import NO_ROW

_NEW = "are new or rare"
_READ_AS_NUMBERS = (
    "are ids that were read as numbers, which changed them, and count as new. Read the column as "
    "text, as with dtype=str in pandas"
)


class _Tally(NamedTuple):
    rows: int
    example: str


class ValueAudit:
    """Looks for unreadable numbers, unknown values, ids without a match and lists that are cut.

    Args:
        schema: The schema that encodes the rows.
        is_training: Whether it was fitted to these rows. Rare values are then to be expected.
    """

    def __init__(self, schema: Schema, is_training: bool = False) -> None:
        self._schema = schema
        self._is_training = is_training
        self._rows = 0
        #: By column and problem. A problem is the end of a sentence about some values.
        self._tallies: dict[tuple[str, str], _Tally] = {}

    def add(self, chunk: Chunk, encoded: Encoded) -> None:
        """Counts the problems in some rows, given what the schema has encoded them as."""
        schema = self._schema
        self._rows += count_rows(chunk)
        for join in schema.joins:
            keys = chunk[join.table.key]
            problem = f"have no row in {join.table.name}, whose columns count as missing"
            is_unmatched = join.rows_of(keys) == NO_ROW
            if is_unmatched.any():
                self._count(join.table.key, problem, keys, is_unmatched & keys.is_present)
        # A single row cannot afford a close look at each column, so the encoding picks them.
        for number in np.flatnonzero(np.isnan(encoded[POSITIONS]).any(0)).tolist():
            numeric = schema.numeric[number]
            assert isinstance(numeric, NumericFeature)
            self._add_unreadable(chunk, numeric)
        is_unknown = schema.is_unknown(encoded)
        has_unknown = np.any(is_unknown, axis=0).tolist()
        for number, feature in enumerate(schema.categorical):
            if feature.max_items:
                self._add_long_lists(chunk, feature)
            elif has_unknown[number] and not self._is_training:
                assert isinstance(feature, CategoricalFeature)
                self._add_unknown(chunk[feature.column], feature, is_unknown[:, number])

    def report(self, reported: set[tuple[str, str]] | None = None) -> None:
        """Tells the user of each problem.

        Args:
            reported: The columns and problems that the user has heard of already. They are left
                out, and the others are added to the set.
        """
        if reported is None:
            reported = set()
        for (column, problem), tally in self._tallies.items():
            if (column, problem) not in reported:
                reported.add((column, problem))
                tell = notices.warn if problem == _READ_AS_NUMBERS else notices.inform
                share = describe_share(tally.rows, self._rows, tally.example)
                tell(f"{column!r}: {share} {problem}.")

    def _add_unreadable(self, chunk: Chunk, feature: NumericFeature) -> None:
        cells = chunk[feature.column]
        expected = "times" if feature.part == "time" else "numbers"
        is_unreadable = np.isnan(feature.numbers(chunk)) & cells.is_present
        problem = f"are not {expected}, and count as missing"
        self._count(feature.column, problem, cells, is_unreadable)

    def _add_long_lists(self, chunk: Chunk, feature: IdFeature) -> None:
        column = feature.columns[0]
        cells = chunk[column]
        lost = "the rest" if feature.as_written else "their first ones"
        problem = f"have over {feature.max_items} items, and lose {lost}"
        if isinstance(feature, CategoricalFeature):
            is_cut = items_of(cells, feature.as_written).lengths > feature.max_items
            self._count(column, problem, cells, is_cut)
        elif not feature.is_sequence:
            # A cross reads several columns, so its lengths are by row and not by value.
            is_cut = feature.bags(chunk).lengths > feature.max_items
            if is_cut.any():
                self._count(column, problem, Cells.from_list(cells.by_row().fill_null("")), is_cut)

    def _add_unknown(self, cells: Cells, feature: CategoricalFeature, is_unknown: Mask) -> None:
        # Every later day is new, which is not worth a word.
        if feature.part:
            return
        is_new = np.zeros(len(cells.values), bool)
        is_new[cells.codes] = is_unknown
        is_new &= cells.is_present
        is_changed = feature.were_read_as_numbers(cells, is_new)
        self._count(feature.column, _READ_AS_NUMBERS, cells, is_changed)
        self._count(feature.column, _NEW, cells, is_new & ~is_changed)

    def _count(self, column: str, problem: str, cells: Cells, has_problem: Mask) -> None:
        """Adds the rows that have one of the values with the problem."""
        rows = cells.count(has_problem) if has_problem.any() else 0
        if rows:
            before = self._tallies.get((column, problem), _Tally(0, cells.example(has_problem)))
            self._tallies[column, problem] = _Tally(before.rows + rows, before.example)
