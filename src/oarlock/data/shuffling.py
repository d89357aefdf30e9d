"""Shuffles more rows than fit in memory, and cuts them into batches.

Rows are written once, each to a random partition that is small enough for memory. An epoch takes
the partitions in a new order and shuffles each one. So even a sorted file is mixed throughout, and
memory does not grow with the data.
"""

import abc
import array
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.arithmetic import ceil_div
from oarlock.data.cells import Floats, Integers
from oarlock.data.scratch import Extent, ScratchFile

#: About how large a partition is.
PARTITION_BYTES = 2**25

#: Some rows in memory, in a form that has a length and can be sliced.
Rows = TypeVar("Rows", NDArray[np.void], pa.RecordBatch)
Batch = TypeVar("Batch")


def partitioning_rng(seed: int) -> np.random.Generator:
    """Returns the generator that assigns rows to partitions."""
    return np.random.default_rng([seed, 3])


class ShuffleStore(abc.ABC, Generic[Rows]):
    """Rows on disk, in partitions. A subclass says how its kind of rows is written and read.

    Attributes:
        rows: How many rows there are.
        partition_sizes: How many rows each partition has.
    """

    def __init__(self, file: ScratchFile) -> None:
        self._file = file
        #: For each partition, the start and the size of each piece in turn. A large data set has
        #: millions of pieces, which would take far more memory as tuples.
        self._pieces: list[array.array[int]] = []
        self.partition_sizes: list[int] = []
        self.rows = 0

    def read(self, partition: int) -> Rows:
        """Returns all rows of a partition, in the order in which they were added."""
        numbers = self._pieces[partition]
        return self._read_pieces(list(map(Extent, numbers[::2], numbers[1::2])))

    @abc.abstractmethod
    def take(self, rows: Rows, positions: Integers) -> Rows:
        """Returns the rows at these positions."""

    @abc.abstractmethod
    def concatenate(self, parts: Sequence[Rows]) -> Rows:
        """Returns a copy, so that a batch that is kept does not keep its partition in memory."""

    @abc.abstractmethod
    def _serialize(self, rows: Rows) -> pa.Buffer | memoryview:
        """Returns the bytes of one piece of a partition."""

    @abc.abstractmethod
    def _read_pieces(self, pieces: Sequence[Extent]) -> Rows:
        """Reads pieces from the file, and joins them."""

    def _add_partitions(self, count: int) -> None:
        self._pieces += [array.array("q") for _ in range(count)]
        self.partition_sizes += [0] * count

    def _append(self, pieces: Mapping[int, Rows]) -> None:
        """Adds rows to some partitions. One write serves all, as there may be thousands."""
        parts = list(map(self._serialize, pieces.values()))
        start = self._file.append(b"".join(parts)).start
        for (partition, rows), part in zip(pieces.items(), parts, strict=True):
            self._pieces[partition].extend([start, len(part)])
            self.partition_sizes[partition] += len(rows)
            self.rows += len(rows)
            start += len(part)

    def _distribute(self, rows: Rows, positions: Integers, fractions: Floats) -> None:
        """Adds each of `rows[positions]` to the partition that its fraction from 0 to 1 picks."""
        count = len(self.partition_sizes)
        # NumPy sorts narrow integers in linear time.
        partitions: Integers = (fractions * count).astype(np.min_scalar_type(count))
        by_partition = self.take(rows, positions[np.argsort(partitions, kind="stable")])
        bounds = enumerate(itertools.pairwise([0, *np.bincount(partitions).cumsum().tolist()]))
        self._append({n: by_partition[start:stop] for n, (start, stop) in bounds if stop > start})


class Boundaries(NamedTuple):
    """Divides an epoch's rows into batches of `size`, of which the first few have one more."""

    rows: int
    num_batches: int
    size: int
    num_longer: int = 0

    @staticmethod
    def even(rows: int, max_size: int) -> "Boundaries":
        """Sizes differ by one row at most, so no row weighs more for being in a short batch."""
        num_batches = ceil_div(rows, max_size)
        size, num_longer = divmod(rows, max(num_batches, 1))
        return Boundaries(rows, num_batches, size, num_longer)

    @staticmethod
    def fixed(rows: int, size: int, drop_remainder: bool) -> "Boundaries":
        """All batches but the last have the given size, so that a user's step compiles once."""
        return Boundaries(rows, rows // size if drop_remainder else ceil_div(rows, size), size)

    def start_of(self, position: int) -> int:
        return min(position * self.size + min(position, self.num_longer), self.rows)


class Batches(Sequence[Batch], Generic[Rows, Batch]):
    """One epoch of a store's rows, as a sequence of batches.

    Each batch follows from its position alone. So a resumed run starts at once, and the number of
    processes makes no difference.

    Args:
        store: The rows.
        boundaries: Where each batch starts and ends among the epoch's rows.
        finish: Makes a batch from its rows and its position in the epoch.
        seed: Seeds the shuffle. If it is empty, the rows keep the store's order.
    """

    def __init__(
        self,
        store: ShuffleStore[Rows],
        boundaries: Boundaries,
        finish: Callable[[Rows, int], Batch],
        seed: Sequence[int] = (),
    ) -> None:
        self._store: ShuffleStore[Rows] = store
        self._boundaries = boundaries
        self._finish: Callable[[Rows, int], Batch] = finish
        self._seed = seed
        sizes = np.array(store.partition_sizes, np.int64)
        self._partition_order = self._permutation(len(sizes), stream=0)
        self._partition_starts = np.append(np.int64(0), sizes[self._partition_order]).cumsum()
        self._cached: tuple[int, Rows] | None = None

    def __len__(self) -> int:
        return self._boundaries.num_batches

    def __repr__(self) -> str:
        # Grain resumes from a checkpoint only if its source's text is the same as before.
        return f"Batches({self._boundaries}, seed={tuple(self._seed)})"

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_cached": None}

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        start = self._boundaries.start_of(position)
        stop = self._boundaries.start_of(position + 1)
        parts: list[Rows] = []
        while start < stop:
            turn = int(np.searchsorted(self._partition_starts, start, "right")) - 1
            offset = self._partition_starts[turn]
            parts.append(self._partition(turn)[start - offset : stop - offset])
            start += len(parts[-1])
        return self._finish(self._store.concatenate(parts), position)

    def __iter__(self) -> Iterator[Batch]:
        # The inherited method would take an IndexError in `finish` for the end of the epoch.
        return (self[position] for position in range(len(self)))

    def _partition(self, turn: int) -> Rows:
        """Returns the shuffled rows of the partition that has this turn in the epoch."""
        # Another thread may replace the cached partition at any time, so it is read once.
        cached = self._cached
        if cached is not None and cached[0] == turn:
            return cached[1]
        rows = self._store.read(int(self._partition_order[turn]))
        if self._seed:
            # Gathering a batch at a time would miss the CPU's cache for every cell.
            rows = self._store.take(rows, self._permutation(len(rows), stream=turn + 1))
        self._cached = turn, rows
        return rows

    def _permutation(self, count: int, stream: int) -> NDArray[np.int64]:
        if not self._seed:
            return np.arange(count)
        return np.random.default_rng([*self._seed, 4, stream]).permutation(count)
