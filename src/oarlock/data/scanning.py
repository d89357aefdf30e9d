"""Reads several sources as one stream of chunks, and checks the labels and weights in it."""

import collections
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock._base import notices
from oarlock.data.cells import Cells, Chunk, Mask, count_rows, select_rows
from oarlock.data.notations import NA, STANDARD, Notations
from oarlock.data.sources import MAX_BYTES, ColumnError, Source, chunk_rows
from oarlock.data.spelling import as_cells
from oarlock.data.threads import in_parallel, read_ahead

_MAX_WEIGHT = 1e30
#: Tables are no longer joined once they have this size together.
_STRETCH_BYTES = 2**25


class _Origin(NamedTuple):
    source: Source
    first_row: int
    rows: int


class Stretch(NamedTuple):
    """Neighbouring rows of one or more sources, and where they are from."""

    table: pa.Table
    origins: Sequence[_Origin]

    @staticmethod
    def of(source: Source, first_row: int, table: pa.Table) -> "Stretch":
        return Stretch(table, [_Origin(source, first_row, len(table))])

    @property
    def has_lists(self) -> bool:
        return self.origins[0].source.has_lists

    def locate(self, position: int) -> tuple[Source, int]:
        """Returns the source of one of the table's rows, and its number there from 1."""
        for source, first_row, rows in self.origins:
            if position < rows:
                return source, first_row + position + 1
            position -= rows
        raise IndexError(position)

    def locate_first(self, is_chosen: Mask) -> tuple[Source, int]:
        return self.locate(int(is_chosen.argmax()))


def join_small(stretches: Iterable[Stretch]) -> Generator[Stretch, None, None]:
    """Joins neighbours of the same types, since each costs many calls however few rows it has."""
    pending: list[Stretch] = []
    rows = size = 0

    def joined() -> Stretch:
        origins = [origin for part in pending for origin in part.origins]
        return Stretch(pa.concat_tables([part.table for part in pending]), origins)

    for stretch in stretches:
        table = stretch.table
        if pending and (
            rows + len(table) > chunk_rows(table.num_columns)
            or size > _STRETCH_BYTES
            or stretch.has_lists != pending[0].has_lists
            or table.schema != pending[0].table.schema
        ):
            yield joined()
            pending = []
            rows = size = 0
        pending.append(stretch)
        rows += len(table)
        size += table.get_total_buffer_size()
    if pending:
        yield joined()


def read_chunks(
    sources: Sequence[Source],
    columns: Sequence[str],
    notations: Notations,
    verbatim: Sequence[str] = (),
) -> Iterator[Chunk]:
    """Yields all rows in order, as the text that a ready model reads.

    Args:
        sources: The tables to read.
        columns: The columns to give in their canonical spelling.
        notations: Those of the columns that do not have the standard one.
        verbatim: The columns to give as they were written, each under its `verbatim_key`.

    Raises:
        ValueError: If no source has a row.
    """
    for stretch in _stretches(sources, columns, verbatim):
        yield _spell(stretch, columns, notations)


def read_labelled_chunks(
    sources: Sequence[Source],
    columns: Sequence[str],
    notations: Notations,
    labels: Sequence[str],
    weight: str | None,
    keep_zero_weights: bool = False,
) -> Iterator[Chunk]:
    """Yields the rows that can be trained or evaluated on.

    The empty rows that spreadsheets leave behind are skipped, and the user is told of them.

    Args:
        sources: The tables to read.
        columns: The columns to read besides the labels and the weight.
        notations: Those of the columns that do not have the standard one.
        labels: Every row must fill a single one. Of several, a row that has none is skipped.
        weight: The column of the rows' weights, if there is one.
        keep_zero_weights: By default, rows of weight 0 are left out so that they change nothing.

    Raises:
        ValueError: If a label is missing, a weight is no number from 0 up, or no row is left.
    """
    names = list(dict.fromkeys([*labels, *columns, *([weight] if weight else [])]))
    empty_rows = collections.Counter[Source]()
    has_rows = False
    has_zero_weights = False
    for stretch in _stretches(sources, names):
        chunk = _spell(stretch, names, notations)
        is_weightless = np.zeros(count_rows(chunk), bool)
        if weight and not keep_zero_weights:
            is_weightless = (chunk[weight].numbers == 0)[chunk[weight].codes]
        has_zero_weights |= bool(is_weightless.any())

        has_label = np.any([_is_filled(chunk[label]) for label in labels], axis=0)
        is_unlabelled = ~has_label & ~is_weightless
        is_used = has_label & ~is_weightless
        if is_unlabelled.any():
            if len(labels) == 1:
                _check_rows_are_empty(stretch, chunk, labels[0], is_unlabelled)
            start = 0
            for source, _, rows in stretch.origins:
                empty_rows[source] += int(is_unlabelled[start : start + rows].sum())
                start += rows
        if weight:
            _check_weights(stretch, chunk[weight], weight, is_used)
        if is_used.any():
            has_rows = True
            yield chunk if is_used.all() else select_rows(chunk, is_used)

    if not has_rows and has_zero_weights:
        raise ValueError(f"The weight {weight!r} is 0 in every row.")
    if not has_rows:
        raise ValueError(f"{sources[0].name} is empty: it has no rows with values.")
    what = "empty rows" if len(labels) == 1 else "rows that have none of the labels"
    for source, count in empty_rows.items():
        if count:
            notices.inform(f"{source.name}: skipped {count:,} {what}.")


def _stretches(
    sources: Sequence[Source], columns: Sequence[str], verbatim: Sequence[str] = ()
) -> Iterator[Stretch]:
    def of_each_source() -> Iterator[Stretch]:
        has_rows = False
        for source in sources:
            first_row = 0
            for table in source.tables(columns, verbatim):
                yield Stretch.of(source, first_row, table)
                first_row += len(table)
                has_rows = True
        if not has_rows:
            raise ValueError(f"{sources[0].name} is empty: it has a header but no rows.")

    return read_ahead(join_small(of_each_source()))


def _spell(stretch: Stretch, columns: Sequence[str], notations: Notations) -> Chunk:
    """Turns each column into text, which for `columns` is the canonical one."""

    def spell(name: str) -> Cells:
        cells = as_cells(stretch.table[name])
        sizes = pc.binary_length(cells.array)
        if (pc.max(sizes).as_py() or 0) > MAX_BYTES:
            source, row = stretch.locate_first((np.asarray(sizes) > MAX_BYTES)[cells.codes])
            raise ColumnError(
                f"{source.name}: column {name!r} has a cell of over {MAX_BYTES:,} bytes, which is "
                f"the limit, in data row {row:,}."
            )
        if name not in columns:
            return cells
        return Cells(notations.get(name, STANDARD).read(cells.array), cells.codes)

    names = stretch.table.column_names
    return dict(zip(names, in_parallel(spell, names), strict=True))


def _is_filled(cells: Cells) -> Mask:
    return cells.is_present[cells.codes]


def _check_rows_are_empty(stretch: Stretch, chunk: Chunk, label: str, is_unlabelled: Mask) -> None:
    has_values = np.any(
        [(cells.is_present & ~cells.matches(f"^{NA}$"))[cells.codes] for cells in chunk.values()],
        axis=0,
    )
    is_bad = has_values & is_unlabelled
    if is_bad.any():
        source, row = stretch.locate_first(is_bad)
        raise ValueError(
            f"{source.name}: the label {label!r} is missing, first in data row {row}. Fill it in "
            "or remove such rows."
        )


def _check_weights(stretch: Stretch, cells: Cells, name: str, is_used: Mask) -> None:
    is_valid = (cells.numbers >= 0) & (cells.numbers < _MAX_WEIGHT)
    is_bad = is_used & ~is_valid[cells.codes]
    if is_bad.any():
        value = cells.array[cells.codes[is_bad.argmax()]].as_py()
        shown = "missing" if value is None else repr(value[:40])
        source, row = stretch.locate_first(is_bad)
        raise ValueError(
            f"{source.name}: the weight {name!r} is {shown} in data row {row}. It must be a "
            "number from 0 up."
        )
