"""Labelled rows from several sources."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from oarlock.data._cells import Cells, Chunk, rows_in
from oarlock.data.sources import Source


def rows_of(
    sources: Sequence[Source], columns: Sequence[str], as_written: Sequence[str] = ()
) -> Iterator[tuple[Source, int, Chunk]]:
    """Each chunk with its source, and the number of rows before it there."""
    is_empty = True
    for source in sources:
        before = 0
        for chunk in source.chunks(columns, as_written):
            yield source, before, chunk
            before, is_empty = before + rows_in(chunk), False
    if is_empty:
        raise ValueError(f"{sources[0].name} is empty: it has a header but no rows.")


def labelled(
    sources: Sequence[Source],
    columns: Sequence[str],
    label: str,
    weight: str | None,
    note: Callable[[str], None],
    keeps_weightless: bool = False,
) -> Iterator[Chunk]:
    """Checked chunks, less the rows of empty cells that spreadsheets leave behind.

    Rows of weight 0 are left out too, unless they are kept, so that they can change nothing.
    """
    names = list(dict.fromkeys([label, *columns, *([weight] if weight else [])]))
    skipped, is_empty, has_weightless = dict.fromkeys(sources, 0), True, False
    for source, before, chunk in rows_of(sources, names):
        is_dropped = np.zeros(rows_in(chunk), bool)
        if weight and not keeps_weightless:
            is_dropped = (chunk[weight].numbers == 0)[chunk[weight].codes]
        has_weightless |= bool(is_dropped.any())
        is_used = _is_present(chunk[label]) & ~is_dropped
        if not is_used.all():
            has_values = np.any([_is_present(cells) for cells in chunk.values()], 0)
            if (is_unlabelled := has_values & ~is_used & ~is_dropped).any():
                raise ValueError(
                    f"{source.name}: the label {label!r} is missing, first in data row "
                    f"{before + is_unlabelled.argmax() + 1}. Fill it in or remove such rows."
                )
        if weight:
            _check_weights(source, before, weight, chunk[weight], is_used)
        skipped[source] += int((~is_used & ~is_dropped).sum())
        if is_used.any():
            is_empty = False
            yield chunk if is_used.all() else {name: chunk[name][is_used] for name in names}
    if is_empty and has_weightless:
        raise ValueError(f"The weight {weight!r} is 0 in every row.")
    if is_empty:
        raise ValueError(f"{sources[0].name} is empty: it has no rows with values.")
    for source, count in skipped.items():
        if count:
            note(f"{source.name}: skipped {count:,} empty rows.")


def _is_present(cells: Cells) -> np.ndarray:
    return cells.is_present[cells.codes]


def _check_weights(
    source: Source, before: int, name: str, cells: Cells, is_used: np.ndarray
) -> None:
    is_fine = (cells.numbers >= 0) & (cells.numbers < 1e30)
    if (is_bad := is_used & ~is_fine[cells.codes]).any():
        value = cells.array[cells.codes[is_bad.argmax()]].as_py()
        shown = "missing" if value is None else repr(value[:40])
        raise ValueError(
            f"{source.name}: the weight {name!r} is {shown} in data row "
            f"{before + is_bad.argmax() + 1}. It must be a number from 0 up."
        )
