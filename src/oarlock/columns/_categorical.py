"""Columns of categories, whose values become ids by a hash, by a vocabulary, or as they are."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock._base.checks import check_integer
from oarlock.columns import arrow
from oarlock.columns.base import Column, ValueColumn, read_lines


class Hashed(ValueColumn):
    """Hashes each value into one of `buckets` ids, so that no vocabulary is needed.

    The id is the FarmHash fingerprint of a text, or of an integer's decimal digits, modulo
    `buckets`. Different values may share an id.

    Args:
        key: The name of the table's column to read. It holds text or integers.
        buckets: The number of ids, and so of rows in the embedding table.

    Raises:
        TypeError: If `key` is not a string, or `buckets` is not an integer.
        ValueError: If `buckets` is below 1.

    Example:
        >>> import oarlock as ol
        >>> user = ol.columns.Hashed("user", buckets=1000)
        >>> user.encode({"user": [7, 8, 7]}).values.tolist()
        [88, 627, 88]
    """

    def _ids(self, values: pa.Array, lengths: NDArray[np.int64]) -> NDArray[np.uint64]:
        return arrow.fingerprints(arrow.as_bytes(self.key, values)) % np.uint64(self.buckets)


class Vocabulary(ValueColumn):
    """Gives each value its position in a list.

    A value that is not in the list is hashed into `oov_buckets` further ids, or gets the id
    `default`. With neither, it leaves its bag. An integer and its decimal text are the same value.

    Args:
        key: The name of the table's column to read. It holds text or integers.
        values: The known values, each once. The first gets the id 0.
        oov_buckets: How many ids follow those, for values that are out of the vocabulary.
        default: The id of all such values, which must be that of a known value.

    Attributes:
        buckets: `len(values) + oov_buckets`, which is the number of rows that its table needs.

    Raises:
        TypeError: If `values` is a path, or holds anything but text and integers.
        ValueError: If `values` is empty or has a value twice, if both `oov_buckets` and `default`
            are given, or if either is out of range.

    Example:
        >>> import oarlock as ol
        >>> size = ol.columns.Vocabulary("size", ["S", "M", "L"], oov_buckets=1)
        >>> size.encode({"size": ["L", "XXL", "S"]}).values.tolist()
        [2, 3, 0]
    """

    _drops_negative_ids = True

    def __init__(
        self,
        key: str,
        values: Iterable[str | bytes | int],
        oov_buckets: int = 0,
        default: int | None = None,
    ) -> None:
        self._values = _checked_vocabulary(key, values)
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
        """Reads the vocabulary from a file.

        Args:
            key: The name of the table's column to read.
            path: A UTF-8 file with one value on each line. The first line gets the id 0.
            oov_buckets: How many further ids there are for values that are not in the file.
            default: The id of all such values, which must be that of a line.

        Returns:
            The column.

        Raises:
            OSError: If the file cannot be read.
            ValueError: If it is not UTF-8, or has an empty line or a value twice.
        """
        return cls(key, read_lines(Path(path)), oov_buckets, default)

    def _ids(self, values: pa.Array, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        text = arrow.as_bytes(self.key, values)
        ids = pc.index_in(text, self._values).fill_null(-1).to_numpy().astype(np.int64)
        is_unknown = ids < 0
        if self._oov_buckets:
            hashes = arrow.fingerprints(text.filter(is_unknown)) % np.uint64(self._oov_buckets)
            ids[is_unknown] = len(self._values) + hashes.astype(np.int64)
        elif self._default is not None:
            ids[is_unknown] = self._default
        return ids


class Identity(ValueColumn):
    """Takes integers that are ids already.

    Args:
        key: The name of the table's column to read. It holds integers.
        buckets: The number of ids, and so of rows in the embedding table.
        default: The id that replaces a value outside `range(buckets)`. With None such a value is
            kept, and the `on_invalid` of the `Feature` that looks it up decides.

    Raises:
        TypeError: If `key` is not a string, or `buckets` or `default` is not an integer.
        ValueError: If `buckets` is below 1, or `default` is outside `range(buckets)`.

    Example:
        >>> import oarlock as ol
        >>> hour = ol.columns.Identity("hour", buckets=24, default=0)
        >>> hour.encode({"hour": [9, 23, 99]}).values.tolist()
        [9, 23, 0]
    """

    def __init__(self, key: str, buckets: int, default: int | None = None) -> None:
        super().__init__(key, buckets)
        self._default = _checked_default(self, default)

    def _ids(self, values: pa.Array, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        # The largest unsigned integers turn negative here, and so are still out of range.
        ids = arrow.as_integers(self.key, values).to_numpy().astype(np.int64)
        if self._default is not None:
            ids[(ids < 0) | (ids >= self.buckets)] = self._default
        return ids


def _checked_vocabulary(key: str, values: Iterable[str | bytes | int]) -> pa.Array:
    """Returns a vocabulary as an array of distinct byte strings."""
    if isinstance(values, str | bytes | os.PathLike):
        raise TypeError(f"{key!r}: values must be a list. For a file use Vocabulary.from_file.")
    # Iterating over an Arrow array would give Arrow's scalars.
    entries = values.to_pylist() if hasattr(values, "to_pylist") else values
    vocabulary = pa.array([_entry_as_bytes(key, entry) for entry in entries], pa.large_binary())
    if not len(vocabulary):
        raise ValueError(f"The vocabulary of {key!r} is empty.")
    counts = pc.value_counts(vocabulary)
    if len(counts) < len(vocabulary):
        repeated = counts[int(np.argmax(counts.field("counts")))]["values"].as_py()
        raise ValueError(
            f"The vocabulary of {key!r} has {repeated.decode(errors='replace')!r} more than once."
        )
    return vocabulary


def _entry_as_bytes(key: str, entry: object) -> bytes:
    if isinstance(entry, bytes):
        return entry
    if isinstance(entry, bool) or not isinstance(entry, str | int | np.integer):
        raise TypeError(f"The vocabulary of {key!r} must hold text or integers, got {entry!r}.")
    return str(entry).encode()


def _checked_default(column: Column, default: int | None) -> int | None:
    if default is None:
        return None
    return check_integer(f"{column.key!r}: default", default, 0, column.buckets - 1)
