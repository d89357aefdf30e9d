"""Columns whose values are ids, by hash, by vocabulary, or as they are."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock._base.bags import Bags, filtered
from oarlock._base.checks import check_integer
from oarlock.columns import arrow
from oarlock.columns.base import Column, read_lines

__all__ = ["Column", "Hashed", "Identity", "ValueColumn", "Vocabulary", "read_lines"]


class ValueColumn(Column):
    def encode(self, table: Any) -> Bags:
        """A bag of int64 ids for each row of an Arrow, pandas or Polars table, or of a dict."""
        values, lengths = arrow.flat(table, self.key)
        return self._bags(values, lengths, None)

    def _bags(self, values: pa.Array, lengths: Any, weights: Any) -> Bags:
        is_valid = pc.is_valid(values).to_numpy(zero_copy_only=False)
        bags = filtered(Bags(is_valid, lengths, weights), is_valid)
        ids, is_kept = self._ids(values.drop_null(), bags.lengths)
        bags = Bags(ids.astype(np.int64), bags.lengths, bags.weights)
        return bags if is_kept is None else filtered(bags, is_kept)

    def _ids(self, values: pa.Array, lengths: Any) -> tuple[Any, Any]:
        """An id for each value, and which of them stay in their bags, or None for all."""
        raise NotImplementedError


class Hashed(ValueColumn):
    """The FarmHash fingerprint of a text, or of an integer's decimal digits, modulo `buckets`."""

    def __init__(self, key: str, buckets: int) -> None:
        super().__init__(key, buckets)

    def _ids(self, values: pa.Array, lengths: Any) -> tuple[Any, Any]:
        hashes = arrow.fingerprints(arrow.as_bytes(self.key, values))
        return hashes % np.uint64(self.buckets), None


class Vocabulary(ValueColumn):
    """A value's position in `values`.

    Any other value is hashed into `oov_buckets` ids after those, or gets the id `default`. With
    neither, it leaves its bag.
    """

    def __init__(
        self,
        key: str,
        values: Iterable[str | bytes | int],
        oov_buckets: int = 0,
        default: int | None = None,
    ) -> None:
        if isinstance(values, str | bytes | os.PathLike):
            raise TypeError(f"{key!r}: values must be a list. For a file use Vocabulary.from_file.")
        listed = values.to_pylist() if hasattr(values, "to_pylist") else values
        self._values = pa.array([_bytes(key, value) for value in listed], pa.large_binary())
        if not len(self._values):
            raise ValueError(f"The vocabulary of {key!r} is empty.")
        counts = pc.value_counts(self._values)
        if len(counts) < len(self._values):
            twice = counts[int(np.argmax(counts.field("counts")))]["values"].as_py()
            raise ValueError(
                f"The vocabulary of {key!r} has {twice.decode(errors='replace')!r} more than once."
            )
        self._oov_buckets = check_integer(f"{key!r}: oov_buckets", oov_buckets, 0)
        if default is not None and oov_buckets:
            raise ValueError(f"{key!r}: give oov_buckets or a default, not both.")
        super().__init__(key, len(self._values) + self._oov_buckets)
        self._default = _checked_default(self, default)

    @classmethod
    def from_file(
        cls,
        key: str,
        path: str | os.PathLike[str],
        oov_buckets: int = 0,
        default: int | None = None,
    ) -> Self:
        """From a UTF-8 file with a value on each line."""
        return cls(key, read_lines(Path(path)), oov_buckets, default)

    def _ids(self, values: pa.Array, lengths: Any) -> tuple[Any, Any]:
        text = arrow.as_bytes(self.key, values)
        ids = pc.index_in(text, self._values).fill_null(-1).to_numpy().astype(np.int64)
        is_unknown = ids < 0
        if self._oov_buckets:
            hashes = arrow.fingerprints(text.filter(is_unknown)) % np.uint64(self._oov_buckets)
            ids[is_unknown] = len(self._values) + hashes.astype(np.int64)
        elif self._default is not None:
            ids[is_unknown] = self._default
        return ids, ids >= 0


class Identity(ValueColumn):
    """The integer itself. One outside `range(buckets)` becomes `default`, if there is one.

    Otherwise it stays, and the feature's `on_invalid` decides.
    """

    def __init__(self, key: str, buckets: int, default: int | None = None) -> None:
        super().__init__(key, buckets)
        self._default = _checked_default(self, default)

    def _ids(self, values: pa.Array, lengths: Any) -> tuple[Any, Any]:
        # The largest unsigned ones turn negative, and so are still outside.
        ids = arrow.integers(self.key, values).to_numpy().astype(np.int64)
        if self._default is not None:
            ids[(ids < 0) | (ids >= self.buckets)] = self._default
        return ids, None


def _bytes(key: str, value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, bool) or not isinstance(value, str | int | np.integer):
        raise TypeError(f"The vocabulary of {key!r} must hold text or integers, got {value!r}.")
    return str(value).encode()


def _checked_default(column: Column, default: int | None) -> int | None:
    if default is None:
        return None
    return check_integer(f"{column.key!r}: default", default, 0, column.buckets - 1)
