"""Combinations of fields that the data showed to matter, each with a learned effect of its own."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.models.schema._views import UNKNOWN

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
#: Keys are stored as text, so they are no longer than it takes to keep them apart.
_KEY_SHIFT = np.uint64(64 - 40)
#: Where effects are spread this far, even a combination's single row tells something.
_WIDE = 0.25

#: The number of a view, or of a curve counting on from the views; and how many of its steps merge.
Factor = tuple[int, int]


@dataclass(frozen=True)
class Cross:
    """A row for each combination that occurred often enough, and one for all others."""

    factors: list[Factor]
    #: Of the combinations that have a row, in the order of the rows.
    keys: list[int]

    @staticmethod
    def fit(factors: Sequence[Factor], fields: Sequence[Any], spread: float) -> "Cross":
        keys, counts = np.unique(_keys(factors, fields), return_counts=True)
        return Cross(list(factors), keys[counts >= (1 if spread >= _WIDE else 2)].tolist())

    @property
    def rows(self) -> int:
        return 1 + len(self.keys)

    def encode(self, fields: Sequence[Any]) -> NDArray[np.intp]:
        return self.rows_of(self.keys_of(fields))

    def keys_of(self, fields: Sequence[Any]) -> NDArray[np.uint64]:
        return _keys(self.factors, fields)

    def rows_of(self, keys: NDArray[np.uint64]) -> NDArray[np.intp]:
        rising, rows = self._sorted
        places = np.searchsorted(rising, keys)
        return np.where(rising[places] == keys, rows[places], UNKNOWN)

    @functools.cached_property
    def _sorted(self) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
        """The keys and their rows, and last a key above all others."""
        keys = np.array([*self.keys, 2**64 - 1], np.uint64)
        order = np.argsort(keys)
        return keys[order], order + 1


def _keys(factors: Sequence[Factor], fields: Sequence[Any]) -> NDArray[np.uint64]:
    keys: Any = np.uint64(1)
    for field, merged in factors:
        keys = (keys + (fields[field] // merged).astype(np.uint64)) * _MULTIPLIER
    return keys >> _KEY_SHIFT
