"""Turns queries into lists of items, leaving out for each query the items that it has had."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import Bags, owners
from oarlock._base.batches import take
from oarlock._base.types import HostArray
from oarlock.data.cells import Floats, Integers
from oarlock.embedding import top_k
from oarlock.runtime.batching import by_chunks

#: Fills a list for which too few items are left.
NO_ITEM = -1
#: About so many scores are selected at a time.
MAX_SCORES = 2**22
#: The numbers of queries that `by_chunks` pads to. A program is compiled for each.
CHUNK_SIZES = (1, 8, 64, 512)
#: The lengths of list that a search is compiled for. Longer lists are selected on the host.
_COMPILED_LENGTHS = (32, 128, 512)


class Lists(NamedTuple):
    """[queries, k] scores and item numbers, the best first."""

    scores: NDArray[np.float32]
    items: NDArray[np.int32]


class Catalogue:
    """The items that may be recommended.

    Args:
        vectors: [items, dim + 1], of which the last column is a bias.
        counts: How many users have had each item.
        allowed: The numbers of some distinct items, or None for all.
    """

    def __init__(self, vectors: Floats, counts: Integers, allowed: Integers | None = None) -> None:
        self._vectors = vectors
        self._counts = counts
        self._items = np.arange(len(counts)) if allowed is None else allowed

    def __len__(self) -> int:
        return len(self._items)

    def best(self, queries: Floats, left_out: Bags, k: int) -> Lists:
        """Lists the items with the highest dot products."""
        table, items = self._searched

        def search(rows: Integers, size: int) -> tuple[HostArray, HostArray]:
            size = min(size, len(table))
            if size > _COMPILED_LENGTHS[-1]:
                scores, found = _top_k_on_host(np.asarray(table), queries[rows], size)
            else:
                scores, found = by_chunks(
                    lambda chunk: top_k(table, queries[rows[chunk]], size),
                    len(rows),
                    # A large job pads its short chunks further, and so compiles fewer programs.
                    smallest=CHUNK_SIZES[-2] if len(queries) >= CHUNK_SIZES[-1] else 1,
                    max_rows=CHUNK_SIZES[-1],
                )
            return scores, items[found]

        return _without(search, left_out, k)

    def warm_up(self, queries: Floats) -> None:
        """Compiles every search that `best` can run for so many queries."""
        nothing = Bags(np.zeros(0, np.int32), np.zeros(len(queries), int))
        for length in _COMPILED_LENGTHS:
            self.best(queries, nothing, length)

    def most_popular(self, left_out: Bags, k: int) -> Lists:
        """Lists the items that most users have had. Their score is that number of users."""

        def search(rows: Integers, size: int) -> tuple[HostArray, HostArray]:
            items = np.tile(self._by_popularity[:size], (len(rows), 1))
            return self._counts[items], items

        return _without(search, left_out, k)

    @functools.cached_property
    def _by_popularity(self) -> Integers:
        return self._items[np.argsort(-self._counts[self._items], kind="stable")]

    @functools.cached_property
    def _searched(self) -> tuple[jax.Array, Integers]:
        """The rows to search, and each one's item. A last item is for the places without a row."""
        table, items = self._vectors, self._items
        if len(items) < len(table):
            # Few sizes are compiled, as each choice of items is padded with rows that never win.
            padding = np.zeros(((1 << len(items).bit_length()) - len(items), table.shape[1]))
            padding[:, -1] = -np.inf
            table = np.concatenate([table[items], padding], dtype=np.float32)
        return jax.device_put(table), np.append(items, np.int64(NO_ITEM))


def _top_k_on_host(table: Floats, queries: Floats, k: int) -> tuple[Floats, Integers]:
    """Does what `top_k` does, for any `k` up to the table's rows and without compiling."""
    scores, ids = [], []
    step = max(1, MAX_SCORES // len(table))
    for block in np.split(queries, range(step, len(queries), step)):
        # The rows that pad a table have an infinite bias, at which some BLAS kernels raise a flag.
        with np.errstate(invalid="ignore"):
            all_scores = block @ table.T
        best = np.sort(np.argpartition(-all_scores, k - 1)[:, :k])
        order = np.argsort(-np.take_along_axis(all_scores, best, 1), kind="stable")
        ids.append(np.take_along_axis(best, order, 1))
        scores.append(np.take_along_axis(all_scores, ids[-1], 1))
    found = np.concatenate(scores)
    return found, np.where(found == -np.inf, NO_ITEM, np.concatenate(ids))


def _without(
    search: Callable[[Integers, int], tuple[HostArray, HostArray]], left_out: Bags, k: int
) -> Lists:
    """Searches for as many more items as each query leaves out, and drops those."""
    shape = (len(left_out.lengths), k)
    lists = Lists(np.full(shape, np.nan, np.float32), np.full(shape, NO_ITEM, np.int32))
    # Queries that need lists of about the same length are searched together.
    choices = np.array([*_COMPILED_LENGTHS, *(2**power for power in range(10, 35))])
    sizes = choices[np.searchsorted(choices, left_out.lengths + k)]
    for size in np.unique(sizes).tolist():
        alike = np.flatnonzero(sizes == size)
        step = max(1, MAX_SCORES // size)
        for rows in np.split(alike, range(step, len(alike), step)):
            scores, items = search(rows, size)
            bags = take(left_out, rows)
            pairs = (np.arange(len(rows))[:, None] << 32) + items
            is_kept = ~np.isin(pairs, (owners(bags.lengths) << 32) + bags.values)
            is_kept &= items != NO_ITEM
            ranks = is_kept.cumsum(1) - 1
            where = np.nonzero(is_kept & (ranks < k))
            lists.scores[rows[where[0]], ranks[where]] = scores[where]
            lists.items[rows[where[0]], ranks[where]] = items[where]
    return lists
