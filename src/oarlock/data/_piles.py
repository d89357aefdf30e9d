"""Encoded rows on disk, and batches of them in a seeded order.

Rows are dealt at random into piles that each fit in memory. An epoch takes the piles in a new order
and shuffles each, so even a sorted file is mixed throughout, and memory does not grow with it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from oarlock.data._shelf import Shelf
from oarlock.models.schema._schema import Encoded

PILE_BYTES = 2**25


class Piles:
    """`most` is a bound on the rows to come. Without a `seed` they keep their order."""

    def __init__(self, shelf: Shelf, most: int, seed: int | None) -> None:
        self._shelf, self._most, self.rows = shelf, most, 0
        self._rng = None if seed is None else np.random.default_rng([seed, 3])
        #: For each call of `add`, where its rows of each pile start, and where the last end.
        self._bounds: list[NDArray[np.int64]] = []

    def add(self, encoded: Encoded, is_chosen: NDArray[np.bool_]) -> None:
        self._type = np.dtype([(name, x.dtype, x.shape[1:]) for name, x in encoded.items()])
        count = -(-self._most * self._type.itemsize // PILE_BYTES)
        chosen = np.flatnonzero(is_chosen)
        if len(chosen) < len(is_chosen) / 4:
            # Picking rows field by field is slow, so it pays only for few.
            encoded = {name: values[chosen] for name, values in encoded.items()}
            is_chosen, chosen = is_chosen[chosen], np.arange(len(chosen))
        if self._rng is None:
            shares = (self.rows + np.arange(len(chosen))) / self._most
        else:
            shares = self._rng.random(len(chosen))
        piles = (shares * count).astype(np.min_scalar_type(count))
        records = np.empty(len(is_chosen), self._type)
        for name, values in encoded.items():
            records[name] = values
        start = self._shelf.put(
            self.take(records, chosen[np.argsort(piles, kind="stable")]).view("u1")
        )
        sizes = np.bincount(piles, minlength=count) * self._type.itemsize
        self._bounds.append(start + np.append(0, sizes).cumsum())
        self.rows += len(chosen)

    @functools.cached_property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self._bounds).sum(0) // self._type.itemsize

    def read(self, pile: int) -> NDArray[Any]:
        data, end = np.empty(self.sizes[pile] * self._type.itemsize, np.uint8), 0
        for own in self._bounds:
            start, end = end, end + own[pile + 1] - own[pile]
            self._shelf.get_into(own[pile], data[start:end])
        return data.view(self._type)

    def take(self, records: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
        return _plain(records).take(rows).view(self._type)

    def join(self, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate(list(map(_plain, parts))).view(self._type)


def _plain(records: NDArray[Any]) -> NDArray[Any]:
    """As bytes, which NumPy copies far faster than it does fields."""
    return records.view(f"V{records.itemsize}")


class Piled(Protocol):
    rows: int

    @property
    def sizes(self) -> NDArray[np.int64]: ...
    def read(self, pile: int) -> Any: ...
    def take(self, records: Any, rows: NDArray[Any]) -> Any: ...
    def join(self, parts: Sequence[Any]) -> Any: ...


class Batches(Sequence[Any]):
    """Equal in size to within a row, so that no row weighs more for being in a short one.

    With a `seed` they are shuffled. Each follows from its position alone, so a resumed run starts
    at once, and the process count makes no difference. `finish` gets the records and the position.
    """

    def __init__(
        self, piles: Piled, size: int, finish: Callable[[Any, int], Any], seed: Sequence[int] = ()
    ) -> None:
        self._piles, self._finish, self._seed = piles, finish, seed
        self._count = -(-piles.rows // size)
        self._order = self._shuffled(len(piles.sizes), 0)
        self._starts = np.append(0, piles.sizes[self._order]).cumsum()
        self._held: tuple[int, Any] = (-1, None)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: Any) -> Any:
        position = range(self._count)[position]
        if isinstance(position, range):
            return list(map(self.__getitem__, position))
        start, stop, parts = self._start(position), self._start(position + 1), []
        while start < stop:
            turn = int(np.searchsorted(self._starts, start, "right")) - 1
            # Another thread may replace what is held at any time.
            if (held := self._held)[0] != turn:
                records = self._piles.read(self._order[turn])
                if self._seed:
                    # All at once, since a batch at a time would miss the cache for every cell.
                    records = self._piles.take(records, self._shuffled(len(records), turn + 1))
                held = self._held = turn, records
            parts.append(held[1][start - self._starts[turn] : stop - self._starts[turn]])
            start += len(parts[-1])
        return self._finish(self._piles.join(parts), position)

    def __iter__(self) -> Iterator[Any]:
        # Python's own would take an IndexError in `finish` for the end.
        return (self[position] for position in range(self._count))

    def _start(self, position: int) -> int:
        size, longer = divmod(self._piles.rows, self._count)
        return position * size + min(position, longer)

    def _shuffled(self, count: int, number: int) -> NDArray[np.int64]:
        if not self._seed:
            return np.arange(count)
        return np.random.default_rng([*self._seed, 4, number]).permutation(count)
