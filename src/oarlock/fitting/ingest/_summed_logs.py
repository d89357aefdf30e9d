"""Recognises a log whose equal rows have been summed into one with a count, and expands it again.

A weight usually says how much a row matters, in any unit. A count says more: that the row happened
so many times, and is that much evidence. Once such rows are repeated, everything from the split to
the number of steps treats the log as it would the full one.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from oarlock.data.cells import Chunk, Integers, count_rows, select_rows
from oarlock.data.column_store import ColumnStore
from oarlock.data.weights import RowWeights

#: A summed log grows to about this many rows, or to twice its own if that is more.
_MAX_EXPANDED_ROWS = 500_000
_CHUNKS_EXAMINED = 16
#: In a full log, eight pairs of equal rows all differ in their labels once in 256 times or less.
_MIN_PAIRS = 8
#: In a summed log, equal rows share a label at most this often, relative to chance.
_MAX_AGREEMENT = 0.02


def is_summed(store: ColumnStore, labels: Sequence[str], columns: Sequence[str]) -> bool:
    """Returns whether rows that are equal in `columns` come once for each label, as from GROUP BY.

    In a full log, such rows have the same label at least as often as any two rows do.
    """
    pairs = agreeing = agreeing_by_chance = 0.0
    for _, chunk in itertools.islice(store.chunks([*labels, *columns]), _CHUNKS_EXAMINED):
        # A column that sets every row apart, such as a row number, would hide the equal rows.
        keys = [chunk[name].codes for name in columns if np.bincount(chunk[name].codes).max() > 1]
        groups = _group_rows(keys, count_rows(chunk))
        outcomes = _group_rows([chunk[label].codes for label in labels], len(groups))
        paired_labels = outcomes[np.bincount(groups)[groups] > 1]
        label_shares = np.bincount(paired_labels) / max(len(paired_labels), 1)
        chunk_pairs = _count_pairs(groups)
        pairs += chunk_pairs
        agreeing += _count_pairs(_group_rows([groups, outcomes], len(groups)))
        agreeing_by_chance += chunk_pairs * np.square(label_shares).sum()
    has_enough = agreeing_by_chance >= _MIN_PAIRS / 2 or pairs >= max(2, store.rows / 3)
    never_agree = agreeing <= _MAX_AGREEMENT * agreeing_by_chance
    return bool(has_enough and never_agree and agreeing_by_chance >= 1)


def weights_of_copies(store: ColumnStore, column: str) -> RowWeights:
    """Decides how often to repeat each row, given the column of counts."""
    total = 0.0
    smallest = np.inf
    common_divisor = 0
    are_whole = True
    for _, chunk in store.chunks([column]):
        counts = RowWeights(column).read(chunk)
        total += counts.sum()
        smallest = min(smallest, counts.min())
        are_whole = are_whole and bool((counts % 1 == 0).all() and counts.max() < 2**53)
        if are_whole:
            common_divisor = np.gcd.reduce(np.append(counts.astype(np.int64), common_divisor))
    # Counts that have been rescaled still tell what a single row weighs.
    one_row = float(common_divisor if are_whole else smallest)
    rows_per_copy = np.ceil(total / one_row / max(_MAX_EXPANDED_ROWS, store.rows))
    return RowWeights(column, count_per_copy=float(one_row * rows_per_copy))


def repeat_rows(store: ColumnStore, weights: RowWeights) -> Iterator[Chunk]:
    for _, chunk in store.chunks(store.columns):
        yield select_rows(chunk, np.repeat(np.arange(count_rows(chunk)), weights.copies(chunk)))


def _group_rows(keys: Sequence[Integers], rows: int) -> Integers:
    """Returns a number for each row, which is the same for rows that are equal in all keys."""
    groups = np.zeros(rows, np.int64)
    for codes in keys:
        groups = np.unique(groups * (int(codes.max()) + 1) + codes, return_inverse=True)[1]
    return groups


def _count_pairs(groups: Integers) -> float:
    sizes = np.bincount(groups)
    return float(sizes @ (sizes - 1) / 2)
