"""What a cell with several items means: a set, or a history whose last items are the newest."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock._base.bags import Bags, owners, positions
from oarlock.data._cells import INNER_SEPARATOR, SEPARATOR, TEXT, Cells
from oarlock.data._spelling import canonical


def items_of(cells: Cells, as_written: bool = False) -> tuple[Cells, NDArray[np.int64]]:
    """The items of each of the cells' values in turn, and how many each value has.

    An item is spelled as it would be in a cell of its own, unless it is taken `as_written`.
    """
    if as_written:
        return as_text(cells).items
    items, lengths = cells.items
    spelled = as_text(Cells(canonical(items.array), items.codes))
    is_kept = spelled.is_present[spelled.codes]
    if is_kept.all():
        return spelled, lengths
    return Cells.of(spelled[is_kept].by_row()), np.bincount(
        owners(lengths)[is_kept], minlength=len(lengths)
    )


def as_set(cells: Cells) -> Cells:
    """Each list as one text, which is the same in whatever order its items come."""
    items, lengths = items_of(cells)
    ranks = np.asarray(pc.rank(items.array, tiebreaker="dense"))
    order = np.lexsort((ranks[items.codes], owners(lengths)))
    text = pc.replace_substring(items.array, SEPARATOR, INNER_SEPARATOR).take(items.codes[order])
    lists = pa.LargeListArray.from_arrays(np.append(0, lengths).cumsum(), text)
    joined = pc.binary_join(lists, pa.scalar(SEPARATOR, TEXT))
    return Cells(pc.if_else(pa.array(lengths > 0), joined, None), cells.codes)


def as_text(cells: Cells) -> Cells:
    """With the separators within items spelled as the user wrote them."""
    if isinstance(cells.values, list):
        values = [value and value.replace(INNER_SEPARATOR, SEPARATOR) for value in cells.values]
        return Cells(values, cells.codes)
    return Cells(pc.replace_substring(cells.array, INNER_SEPARATOR, SEPARATOR), cells.codes)


def newest(bags: Bags, limit: int) -> Bags:
    """The last `limit` items of each bag."""
    lengths = np.minimum(bags.lengths, limit)
    kept = positions(np.cumsum(bags.lengths) - lengths, lengths)
    return Bags(bags.values[kept], lengths, None if bags.weights is None else bags.weights[kept])
