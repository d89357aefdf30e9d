"""Reads several sources as one stream of chunks, and checks the labels and weights in it."""

import collections
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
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


class Origin(NamedTuple):
    """Some neighbouring rows of one source."""

    source: Source
    first_row: int
    rows: int


class Stretch(NamedTuple):
    """Neighbouring rows of one or more sources, and where they are from."""

    table: pa.Table
    origins: Sequence[Origin]

    @staticmethod
    def of(source: Source, first_row: int, table: pa.Table) -> "Stretch":
        return Stretch(table, [Origin(source, first_row, len(table))])

    @property
    def has_lists(self) -> bool:
        return self.origins[0].source.has_lists


class Scanned(NamedTuple):
    """A stretch as the text that a ready model reads."""

    chunk: Chunk
    origins: Sequence[Origin]


def locate(origins: Sequence[Origin], position: int) -> tuple[Source, int]:
    """Returns the source of a stretch's row, and the row's number there from 1."""
    for source, first_row, rows in origins:
        if position < rows:
            return source, first_row + position + 1
        position -= rows
    raise IndexError(position)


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
    for scanned in _some(_scan(sources, columns, notations, verbatim), sources):
        yield scanned.chunk


def _scan(
    sources: Sequence[Source],
    columns: Sequence[str],
    notations: Notations,
    verbatim: Sequence[str] = (),
) -> Iterator[Scanned]:
    def of_each_source() -> Iterator[Stretch]:
        for source in sources:
            first_row = 0
            for table in source.tables(columns, verbatim):
                yield Stretch.of(source, first_row, table)
                first_row += len(table)

    return spell_all(join_small(of_each_source()), columns, notations)


def read_labelled_chunks(
    sources: Sequence[Source],
    columns: Sequence[str],
    notations: Notations,
    labels: Sequence[str],
    weight: str | None,
    keep_zero_weights: bool = False,
    scan: Callable[[Sequence[Source], Sequence[str], Notations], Iterator[Scanned]] = _scan,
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
        scan: Yields some columns of all rows. By default, this process parses them alone.

    Raises:
        ValueError: If a label is missing, a weight is no number from 0 up, or no row is left.
    """
    names = list(dict.fromkeys([*labels, *columns, *([weight] if weight else [])]))
    empty_rows = collections.Counter[Source]()
    has_rows = False
    has_zero_weights = False
    for chunk, origins in _some(scan(sources, names, notations), sources):
        is_weightless = np.zeros(count_rows(chunk), bool)
        if weight and not keep_zero_weights:
            is_weightless = (chunk[weight].numbers == 0)[chunk[weight].codes]
        has_zero_weights |= bool(is_weightless.any())

        has_label = np.any([chunk[label].filled_rows() for label in labels], axis=0)
        is_unlabelled = ~has_label & ~is_weightless
        is_used = has_label & ~is_weightless
        if is_unlabelled.any():
            if len(labels) == 1:
                _check_rows_are_empty(origins, chunk, labels[0], is_unlabelled)
            start = 0
            for source, _, rows in origins:
                empty_rows[source] += int(is_unlabelled[start : start + rows].sum())
                start += rows
        if weight:
            _check_weights(origins, chunk[weight], weight, is_used)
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


def spell_all(
    stretches: Generator[Stretch, None, None], columns: Sequence[str], notations: Notations
) -> Iterator[Scanned]:
    """Turns each stretch into text, which for `columns` is canonical, while the next is parsed."""
    for stretch in read_ahead(stretches):
        yield Scanned(_spell(stretch, columns, notations), stretch.origins)


def _some(all_scanned: Iterable[Scanned], sources: Sequence[Source]) -> Iterator[Scanned]:
    """Yields the same, and refuses sources without any row."""
    has_rows = False
    for scanned in all_scanned:
        has_rows = True
        yield scanned
    if not has_rows:
        raise ValueError(f"{sources[0].name} is empty: it has a header but no rows.")


def _spell(stretch: Stretch, columns: Sequence[str], notations: Notations) -> Chunk:
    def spell(name: str) -> Cells:
        cells = as_cells(stretch.table[name])
        sizes = pc.binary_length(cells.array)
        if (pc.max(sizes).as_py() or 0) > MAX_BYTES:
            is_huge = (np.asarray(sizes) > MAX_BYTES)[cells.codes]
            source, row = locate(stretch.origins, int(is_huge.argmax()))
            raise ColumnError(
                f"{source.name}: column {name!r} has a cell of over {MAX_BYTES:,} bytes, which is "
                f"the limit, in data row {row:,}."
            )
        if name not in columns:
            return cells
        return Cells(notations.get(name, STANDARD).read(cells.array), cells.codes)

    names = stretch.table.column_names
    return dict(zip(names, in_parallel(spell, names), strict=True))


def _check_rows_are_empty(
    origins: Sequence[Origin], chunk: Chunk, label: str, is_unlabelled: Mask
) -> None:
    has_values = np.any(
        [(cells.is_present & ~cells.matches(f"^{NA}$"))[cells.codes] for cells in chunk.values()],
        axis=0,
    )
    is_bad = has_values & is_unlabelled
    if is_bad.any():
        source, row = locate(origins, int(is_bad.argmax()))
        raise ValueError(
            f"{source.name}: the label {label!r} is missing, first in data row {row}. Fill it in "
            "or remove such rows."
        )


def _check_weights(origins: Sequence[Origin], cells: Cells, name: str, is_used: Mask) -> None:
    is_valid = (cells.numbers >= 0) & (cells.numbers < _MAX_WEIGHT)
    is_bad = is_used & ~is_valid[cells.codes]
    if is_bad.any():
        value = cells.array[cells.codes[is_bad.argmax()]].as_py()
        shown = "missing" if value is None else repr(value[:40])
        source, row = locate(origins, int(is_bad.argmax()))
        raise ValueError(
            f"{source.name}: the weight {name!r} is {shown} in data row {row}. It must be a "
            "number from 0 up."
        )
