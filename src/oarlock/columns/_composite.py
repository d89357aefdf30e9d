"""Columns that are made of others."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import Bags, filtered, places, positions, starts_of
from oarlock._base.checks import check_integer
from oarlock.columns import arrow
from oarlock.columns._categorical import Column, Hashed, Identity, Vocabulary
from oarlock.columns._numeric import Bucketized

#: A cross of bags grows as the product of their lengths.
MAX_IDS_PER_ROW = 100_000
_MULTIPLIER = np.uint64(0xC6A4A7935BD1E995)


class Crossed(Column):
    """A hashed id for each combination of the keys' values. Their order matters.

    A key is a column's name, or a `Vocabulary`, `Identity`, `Bucketized` or `Crossed`.
    """

    def __init__(
        self, keys: Iterable[str | Column], buckets: int, *, hash_key: int = 0xDECAFCAFFE
    ) -> None:
        given = [keys] if isinstance(keys, str) else list(keys)
        if len(given) < 2:
            raise ValueError(f"A cross needs two or more keys, got {len(given)}.")
        self._keys: list[str | Column] = []
        for key in given:
            if isinstance(key, Hashed):
                raise ValueError(f"Cross the name {key.key!r} itself: a cross hashes anyway.")
            if not isinstance(key, str | Vocabulary | Identity | Bucketized | Crossed):
                raise TypeError(f"{key!r} cannot be crossed. Give a name or a column of ids.")
            self._keys += key._keys if isinstance(key, Crossed) else [key]
        self._hash_key = check_integer("hash_key", hash_key, 0, 2**64 - 1)
        names = sorted(key if isinstance(key, str) else key.key for key in self._keys)
        super().__init__("_X_".join(names), buckets)

    def encode(self, table: Any) -> Bags:
        parts = [_hashable(table, key) for key in self._keys]
        sizes = np.prod([part.lengths for part in parts], 0, np.float64)
        if sizes.max(initial=0) > MAX_IDS_PER_ROW:
            raise ValueError(
                f"The cross {self.key!r} has {sizes.max():,.0f} ids in row {sizes.argmax()}, over "
                f"the limit of {MAX_IDS_PER_ROW:,}. Shorten its lists."
            )
        rows = np.flatnonzero(sizes)
        hashes = np.full(len(rows), self._hash_key, np.uint64)
        for part in parts:
            lengths = part.lengths[rows]
            values = part.values[positions(starts_of(part.lengths)[rows], lengths)]
            hashes = _joined(np.repeat(hashes, lengths), values.astype(np.uint64))
            rows = np.repeat(rows, lengths)
        return Bags((hashes % np.uint64(self.buckets)).astype(np.int64), sizes.astype(np.int64))


class Weighted(Column):
    """`column`'s ids, each with its number from the column `weights`, which has the same layout."""

    def __init__(self, column: Column, weights: str) -> None:
        if not isinstance(column, Hashed | Vocabulary | Identity | Bucketized):
            raise TypeError(
                f"Only a column with one id for each value takes weights, got {column!r}."
            )
        arrow.check_key(weights)
        self._column, self._weights = column, weights
        super().__init__(column.key, column.buckets)

    def encode(self, table: Any) -> Bags:
        values, lengths = arrow.flat(table, self.key)
        weights, counts = arrow.flat(table, self._weights)
        if len(odd := np.flatnonzero(lengths != counts)):
            raise ValueError(
                f"Row {odd[0]} has {lengths[odd[0]]} values in {self.key!r}, but "
                f"{counts[odd[0]]} weights in {self._weights!r}."
            )
        return self._column._bags(values, lengths, arrow.floats(self._weights, weights))


class Sequence(Column):
    """The first `max_length` of `column`'s ids, for a `Feature` of that `max_sequence_length`."""

    def __init__(self, column: Column, max_length: int) -> None:
        if not isinstance(column, Column) or isinstance(column, Weighted):
            raise TypeError(f"A sequence needs a column of ids without weights, got {column!r}.")
        self._column = column
        self.max_length = check_integer(f"{column.key!r}: max_length", max_length, 1)
        super().__init__(column.key, column.buckets)

    def encode(self, table: Any) -> Bags:
        bags = self._column.encode(table)
        return filtered(bags, places(bags.lengths) < self.max_length)


class Shared:
    """Columns that look up one table, which is called `name` and has `buckets` rows."""

    def __init__(self, columns: Iterable[Column], name: str | None = None) -> None:
        given = list(columns)
        if not given or not all(isinstance(column, Column) for column in given):
            raise TypeError(f"Shared needs one or more columns of ids, got {given!r}.")
        self._columns = {column.key: column for column in given}
        if len(self._columns) < len(given):
            raise ValueError("Columns that share a table need different keys.")
        if len({column.buckets for column in given}) > 1:
            sizes = {column.key: column.buckets for column in given}
            raise ValueError(f"Columns that share a table need equal buckets, got {sizes}.")
        self.buckets = given[0].buckets
        self.name = name or "_".join([*sorted(self._columns), "shared_embedding"])

    def encode(self, table: Any) -> dict[str, Bags]:
        """By key, in the order given."""
        return {key: column.encode(table) for key, column in self._columns.items()}


def _hashable(table: Any, key: str | Column) -> Bags:
    """Text enters a cross as its fingerprint, and an integer as it is."""
    if not isinstance(key, str):
        return key.encode(table)
    values, lengths = arrow.present(table, key)
    if arrow.is_text(values):
        return Bags(arrow.fingerprints(arrow.as_bytes(key, values)), lengths)
    return Bags(arrow.integers(key, values).to_numpy(), lengths)


def _joined(a: NDArray[np.uint64], b: NDArray[np.uint64]) -> NDArray[np.uint64]:
    def shifted(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
        return x ^ (x >> np.uint64(47))

    mixed = (a ^ _MULTIPLIER ^ shifted(b * _MULTIPLIER) * _MULTIPLIER) * _MULTIPLIER
    return shifted(shifted(mixed) * _MULTIPLIER)
