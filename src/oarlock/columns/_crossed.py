"""Feature crosses, hashed exactly as TensorFlow's `crossed_column` hashes them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import Bags, positions, starts_of
from oarlock._base.checks import check_integer
from oarlock.columns import arrow
from oarlock.columns._categorical import Hashed, Identity, Vocabulary
from oarlock.columns._numeric import Bucketized
from oarlock.columns.base import Column

#: A cross of bags grows as the product of their lengths, so a few long lists could fill the memory.
MAX_IDS_PER_ROW = 100_000

_MULTIPLIER = np.uint64(0xC6A4A7935BD1E995)


class Crossed(Column):
    """Gives a hashed id to each combination of the values of several columns.

    A row gets one id for every way to take one value from each key, and none if any key has no
    value there.

    Args:
        keys: Two or more, whose order affects the ids. Each is the name of a column of text or
            integers, or a `Vocabulary`, `Identity`, `Bucketized` or `Crossed`.
        buckets: The number of ids, and so of rows in the embedding table.
        hash_key: The seed of the hash. The default is TensorFlow's.

    Attributes:
        key: The names of the crossed columns, sorted and joined by "_X_".

    Raises:
        TypeError: If a key is of none of those kinds.
        ValueError: If there are fewer than two keys, or one is a `Hashed`.

    Example:
        >>> import oarlock as ol
        >>> cross = ol.columns.Crossed(["shop", "tags"], buckets=1000)
        >>> bags = cross.encode({"shop": ["north", "south"], "tags": [["new", "sale"], []]})
        >>> cross.key, bags.lengths.tolist()
        ('shop_X_tags', [2, 0])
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
            if isinstance(key, Crossed):
                self._keys += key._keys
            elif isinstance(key, str | Vocabulary | Identity | Bucketized):
                self._keys.append(key)
            else:
                raise TypeError(f"{key!r} cannot be crossed. Give a name or a column of ids.")
        self._hash_key = check_integer("hash_key", hash_key, 0, 2**64 - 1)
        names = sorted(key if isinstance(key, str) else key.key for key in self._keys)
        super().__init__("_X_".join(names), buckets)

    def encode(self, table: arrow.TableLike) -> Bags:
        """Hashes each combination of the keys' values.

        Args:
            table: An Arrow, pandas or Polars table, or a dict of columns.

        Returns:
            A bag of int64 ids for each row, in which the last key varies fastest.

        Raises:
            ValueError: If a column is absent or its values do not suit its key, or a row would have
                more than 100,000 ids.
        """
        factors = [_integers_to_hash(table, key) for key in self._keys]
        # In float64, so that the product cannot overflow before it is checked.
        sizes = np.prod([factor.lengths for factor in factors], 0, np.float64)
        if sizes.max(initial=0) > MAX_IDS_PER_ROW:
            raise ValueError(
                f"The cross {self.key!r} has {sizes.max():,.0f} ids in row {sizes.argmax()}, over "
                f"the limit of {MAX_IDS_PER_ROW:,}. Shorten its lists."
            )
        # `rows` and `hashes` have an entry for each combination of the keys so far. Every further
        # key repeats an entry once for each of its values in that row.
        rows = np.flatnonzero(sizes)
        hashes = np.full(len(rows), self._hash_key, np.uint64)
        for factor in factors:
            lengths = factor.lengths[rows]
            values = factor.values[positions(starts_of(factor.lengths)[rows], lengths)]
            hashes = _combine_hashes(np.repeat(hashes, lengths), values.astype(np.uint64))
            rows = np.repeat(rows, lengths)
        return Bags((hashes % np.uint64(self.buckets)).astype(np.int64), sizes.astype(np.int64))


def _integers_to_hash(table: arrow.TableLike, key: str | Column) -> Bags:
    """Returns what a key puts into the hash: a column's ids, a text's fingerprint or an integer."""
    if not isinstance(key, str):
        return key.encode(table)
    values, lengths = arrow.flatten_without_nulls(table, key)
    if arrow.is_text(values):
        return Bags(arrow.fingerprints(arrow.as_bytes(key, values)), lengths)
    return Bags(arrow.as_integers(key, values).to_numpy(), lengths)


def _combine_hashes(a: NDArray[np.uint64], b: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Mixes two 64-bit hashes into one, with the results of TensorFlow's FingerprintCat64."""

    def shift_mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
        return x ^ (x >> np.uint64(47))

    mixed = (a ^ _MULTIPLIER ^ shift_mix(b * _MULTIPLIER) * _MULTIPLIER) * _MULTIPLIER
    return shift_mix(shift_mix(mixed) * _MULTIPLIER)
