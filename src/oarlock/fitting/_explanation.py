"""Divides predictions among columns by their Shapley values, from a model's predictions alone.

A *coalition* is a set of columns that have a row's own values, while the others have those of a
background row. A column's share is the mean of what it adds to the coalitions that lack it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.data.cells import Cells, Chunk, Floats, Integers, Mask, count_rows

#: The key of what is predicted for the background, to which the columns' shares are added.
BASELINE = "(baseline)"

#: Where there are too many coalitions to try all, columns join in this many random orders.
_ORDERS = 32
#: The limit on the cells of one call of the model.
_CELLS_AT_ONCE = 2**21


class _Plan(NamedTuple):
    """A column's share is the sum of `weights * (value[after] - value[before])` over the terms."""

    #: [coalitions, columns]. The first coalition is empty, and the last has every column.
    coalitions: Mask
    #: These three have the shape [terms, columns].
    before: Integers
    after: Integers
    weights: Floats


def explain(
    predict: Callable[[Chunk], Floats], chunks: Iterable[Chunk], backgrounds: Sequence[Chunk]
) -> dict[str, NDArray[np.float64]]:
    """Returns `BASELINE` and each column's shares, all in the shape of the predictions."""
    if not sum(map(count_rows, backgrounds)):
        raise ValueError("The background has no rows. Give a few typical ones, or leave it out.")
    background = {
        name: Cells.from_arrow(pa.concat_arrays([part[name].by_row() for part in backgrounds]))
        for name in backgrounds[0]
    }
    columns = len(background)
    plan = _all_coalitions(columns) if 2**columns <= _ORDERS * columns else _orders(columns)
    baseline = predict(background).mean(0, dtype=np.float64)
    parts = [np.zeros((0, columns, *baseline.shape))]
    step = max(1, _CELLS_AT_ONCE // plan.coalitions.size)
    for chunk in chunks:
        predictions = predict(chunk)
        for start in range(0, len(predictions), step):
            rows = slice(start, start + step)
            block = {name: chunk[name][rows].compacted() for name in background}
            values = _coalition_values(predict, block, background, plan.coalitions)
            # A prediction's last bits depend on the size of its batch, and the sum should not.
            values[:, 0], values[:, -1] = baseline, predictions[rows]
            gains = values[:, plan.after] - values[:, plan.before]
            parts.append(np.einsum("tc,rtc...->rc...", plan.weights, gains))
    shares = np.concatenate(parts).swapaxes(0, 1)
    by_column = dict(zip(background, shares, strict=True))
    return {BASELINE: np.full(shares.shape[1:], baseline), **by_column}


def _coalition_values(
    predict: Callable[[Chunk], Floats], block: Chunk, background: Chunk, coalitions: Mask
) -> NDArray[np.float64]:
    """Returns each row's mean prediction over the background, as [rows, coalitions, ...]."""
    rows = count_rows(block)
    total = np.zeros(())
    for other in range(count_rows(background)):
        mixed = {}
        for is_member, (name, own) in zip(coalitions.T, block.items(), strict=True):
            others = background[name]
            values = pa.concat_arrays([own.array, others.array.slice(others.codes[other], 1)])
            codes = np.where(is_member[None], own.codes[:, None], len(own.values))
            mixed[name] = Cells(values, codes.ravel())
        total = total + predict(mixed)
    return total.reshape(rows, len(coalitions), *total.shape[1:]) / count_rows(background)


def _all_coalitions(columns: int) -> _Plan:
    """Gives the exact values. Bit c of a coalition's number says whether it has column c."""
    bits = 1 << np.arange(columns)[None]
    coalitions = (np.arange(2**columns)[:, None] & bits) > 0
    before = np.column_stack([np.flatnonzero(~is_member) for is_member in coalitions.T])
    by_size = np.array([1 / (columns * math.comb(columns - 1, n)) for n in range(columns)])
    return _Plan(coalitions, before, before | bits, by_size[coalitions.sum(1)[before]])


def _orders(columns: int) -> _Plan:
    """Gives an estimate. With each order reversed too, it is exact for the effects of pairs.

    All rows get the same orders, so a row's shares do not depend on the rows beside it.
    """
    rng = np.random.default_rng(0)
    ranks = np.array([rng.permutation(columns) for _ in range(_ORDERS // 2)])
    ranks = np.concatenate([ranks, columns - 1 - ranks])
    joined = ranks[:, None, :] < np.arange(columns + 1)[None, :, None]
    # Sorting puts the empty coalition first, and the full one last.
    coalitions, numbers = np.unique(joined.reshape(-1, columns), axis=0, return_inverse=True)
    by_step = numbers.reshape(_ORDERS, columns + 1)
    before, after = (np.take_along_axis(by_step, step, 1) for step in (ranks, ranks + 1))
    return _Plan(coalitions, before, after, np.full(ranks.shape, 1 / _ORDERS))
