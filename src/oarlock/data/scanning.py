"""Reads several sources as one stream of chunks, and checks the labels and weights in it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oarlock._base import notices
from oarlock.data.cells import Cells, Chunk, Mask, count_rows, select_rows
from oarlock.data.sources import Source

_MAX_WEIGHT = 1e30


class _LocatedChunk(NamedTuple):
    """A chunk with its place in its source, for error messages."""

    chunk: Chunk
    source: Source
    first_row: int

    def row_number(self, is_bad: Mask) -> int:
        """Returns the number in the source, from 1, of the first of these rows."""
        return self.first_row + int(is_bad.argmax()) + 1


def read_chunks(
    sources: Sequence[Source], columns: Sequence[str], verbatim: Sequence[str] = ()
) -> Iterator[Chunk]:
    """Yields the `Source.chunks` of each source in turn.

    Raises:
        ValueError: If no source has a row.
    """
    return (located.chunk for located in _located_chunks(sources, columns, verbatim))


def read_labelled_chunks(
    sources: Sequence[Source],
    columns: Sequence[str],
    label: str,
    weight: str | None,
    keep_zero_weights: bool = False,
) -> Iterator[Chunk]:
    """Yields the rows that can be trained or evaluated on.

    The empty rows that spreadsheets leave behind are skipped, and the user is told of them.

    Args:
        sources: The tables to read.
        columns: The columns to read besides the label and the weight.
        label: The column that every row must fill.
        weight: The column of the rows' weights, if there is one.
        keep_zero_weights: By default, rows of weight 0 are left out so that they change nothing.

    Raises:
        ValueError: If a label is missing, a weight is no number from 0 up, or no row is left.
    """
    names = list(dict.fromkeys([label, *columns, *([weight] if weight else [])]))
    empty_rows = dict.fromkeys(sources, 0)
    has_rows = False
    has_zero_weights = False
    for located in _located_chunks(sources, names):
        chunk = located.chunk
        is_weightless = np.zeros(count_rows(chunk), bool)
        if weight and not keep_zero_weights:
            is_weightless = (chunk[weight].numbers == 0)[chunk[weight].codes]
        has_zero_weights |= bool(is_weightless.any())

        has_label = _is_filled(chunk[label])
        is_unlabelled = ~has_label & ~is_weightless
        is_used = has_label & ~is_weightless
        if is_unlabelled.any():
            _check_rows_are_empty(located, label, is_unlabelled)
        if weight:
            _check_weights(located, weight, is_used)
        empty_rows[located.source] += int(is_unlabelled.sum())
        if is_used.any():
            has_rows = True
            yield chunk if is_used.all() else select_rows(chunk, is_used)

    if not has_rows and has_zero_weights:
        raise ValueError(f"The weight {weight!r} is 0 in every row.")
    if not has_rows:
        raise ValueError(f"{sources[0].name} is empty: it has no rows with values.")
    for source, count in empty_rows.items():
        if count:
            notices.inform(f"{source.name}: skipped {count:,} empty rows.")


def _located_chunks(
    sources: Sequence[Source], columns: Sequence[str], verbatim: Sequence[str] = ()
) -> Iterator[_LocatedChunk]:
    has_rows = False
    for source in sources:
        first_row = 0
        for chunk in source.chunks(columns, verbatim):
            yield _LocatedChunk(chunk, source, first_row)
            first_row += count_rows(chunk)
            has_rows = True
    if not has_rows:
        raise ValueError(f"{sources[0].name} is empty: it has a header but no rows.")


def _is_filled(cells: Cells) -> Mask:
    return cells.is_present[cells.codes]


def _check_rows_are_empty(located: _LocatedChunk, label: str, is_unlabelled: Mask) -> None:
    has_values = np.any([_is_filled(cells) for cells in located.chunk.values()], axis=0)
    is_bad = has_values & is_unlabelled
    if is_bad.any():
        raise ValueError(
            f"{located.source.name}: the label {label!r} is missing, first in data row "
            f"{located.row_number(is_bad)}. Fill it in or remove such rows."
        )


def _check_weights(located: _LocatedChunk, name: str, is_used: Mask) -> None:
    cells = located.chunk[name]
    is_valid = (cells.numbers >= 0) & (cells.numbers < _MAX_WEIGHT)
    is_bad = is_used & ~is_valid[cells.codes]
    if is_bad.any():
        value = cells.array[cells.codes[is_bad.argmax()]].as_py()
        shown = "missing" if value is None else repr(value[:40])
        raise ValueError(
            f"{located.source.name}: the weight {name!r} is {shown} in data row "
            f"{located.row_number(is_bad)}. It must be a number from 0 up."
        )
