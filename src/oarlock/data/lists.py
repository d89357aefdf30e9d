"""Reads cells that hold several items: as a set, or as a history whose last items are newest."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock._base.bags import Bags, owners, positions
from oarlock.data.cells import INNER_SEPARATOR, SEPARATOR, TEXT, Cells, ListItems
from oarlock.data.spelling import canonical


def items_of(cells: Cells, as_written: bool = False) -> ListItems:
    """Splits each of the cells' values into items.

    Each item is spelled as it would be alone in a cell, and one that then counts as missing, such
    as "NA", is dropped. With `as_written`, items stay as they are.
    """
    if as_written:
        return unescaped(cells).items
    items, lengths = canonical_items(cells)
    items = unescaped(items)
    is_kept = items.filled_rows()
    if is_kept.all():
        return ListItems(items, lengths)
    kept_lengths = np.bincount(owners(lengths)[is_kept], minlength=len(lengths))
    return ListItems(Cells.from_arrow(items[is_kept].by_row()), kept_lengths)


def canonical_items(cells: Cells) -> ListItems:
    """Splits each value into canonically spelled items. A missing item keeps its position."""
    items, lengths = cells.items
    return ListItems(Cells(canonical(items.array), items.codes), lengths)


def as_set(cells: Cells) -> Cells:
    """Sorts the items of each list, so that lists with the same items have the same text."""
    items, lengths = items_of(cells)
    ranks = np.asarray(pc.rank(items.array, tiebreaker="dense"))
    order = np.lexsort((ranks[items.codes], owners(lengths)))
    text = pc.replace_substring(items.array, SEPARATOR, INNER_SEPARATOR).take(items.codes[order])
    lists = pa.LargeListArray.from_arrays(np.append(np.int64(0), lengths).cumsum(), text)
    joined = pc.binary_join(lists, pa.scalar(SEPARATOR, TEXT))
    return Cells(pc.if_else(pa.array(lengths > 0), joined, None), cells.codes)


def unescaped(cells: Cells) -> Cells:
    """Restores the separators within items to the character that the user wrote."""
    if isinstance(cells.values, list):
        if INNER_SEPARATOR not in "".join(filter(None, cells.values)):
            return cells
        values = [
            None if value is None else value.replace(INNER_SEPARATOR, SEPARATOR)
            for value in cells.values
        ]
        return Cells(values, cells.codes)
    return Cells(pc.replace_substring(cells.array, INNER_SEPARATOR, SEPARATOR), cells.codes)


def newest(bags: Bags, limit: int) -> Bags:
    """Keeps the last `limit` items of each bag."""
    lengths = np.minimum(bags.lengths, limit)
    kept = positions(np.cumsum(bags.lengths) - lengths, lengths)
    return Bags(bags.values[kept], lengths, None if bags.weights is None else bags.weights[kept])
