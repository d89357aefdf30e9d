"""Feature crosses: combinations of features, each with a learned effect of its own."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data.cells import Integers, Mask
from oarlock.models.schema._categorical import UNKNOWN_ID

# Stored keys were hashed with these two, so they belong to the format and cannot change.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
#: Keys are stored as text, so they have only the 40 bits that it takes to keep them apart.
_KEY_SHIFT = np.uint64(64 - 40)
#: If effects have this standard deviation, even a combination's single row tells something.
_LARGE_EFFECT = 0.25
#: The smallest count of each range of counts that has an id. They belong to the format.
_COUNT_STEPS = 0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024


class Factor(NamedTuple):
    """One of the features in a cross."""

    #: The feature's number in its schema.
    feature: int
    #: How many of its neighbouring levels count as one.
    coarseness: int


@dataclass(frozen=True)
class Cross:
    """Gives an id to each combination that occurred often enough, and `UNKNOWN_ID` to all others.

    The methods take the `levels` of all features, as `Schema.discretize` gives them.

    Attributes:
        factors: The features that it combines.
        keys: The hashes of the combinations that have the ids from 1 on.
    """

    factors: list[Factor]
    keys: list[int]

    @staticmethod
    def fit(factors: Sequence[Factor], levels: Sequence[Integers], prior_std: float) -> "Cross":
        """Collects the combinations of some rows. `prior_std` is the size of their effects."""
        keys, counts = np.unique(Cross(list(factors), []).hash(levels), return_counts=True)
        min_count = 1 if prior_std >= _LARGE_EFFECT else 2
        return Cross(list(factors), keys[counts >= min_count].tolist())

    @property
    def num_ids(self) -> int:
        return 1 + len(self.keys)

    def encode(self, levels: Sequence[Integers], is_counted: Mask | bool = False) -> Integers:
        return self.ids_of(self.hash(levels))

    def hash(self, levels: Sequence[Integers]) -> NDArray[np.uint64]:
        """Returns the key of each row's combination."""
        keys = np.ones(1, np.uint64)
        for feature, coarseness in self.factors:
            keys = (keys + (levels[feature] // coarseness).astype(np.uint64)) * _MULTIPLIER
        return keys >> _KEY_SHIFT

    def ids_of(self, keys: NDArray[np.uint64]) -> NDArray[np.intp]:
        sorted_keys, ids = self._sorted_keys_and_ids
        positions = np.searchsorted(sorted_keys, keys)
        return np.where(sorted_keys[positions] == keys, ids[positions], UNKNOWN_ID)

    @functools.cached_property
    def _sorted_keys_and_ids(self) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
        # A last key above all others keeps every search within the array.
        keys = np.array([*self.keys, 2**64 - 1], np.uint64)
        order = np.argsort(keys)
        return keys[order], order + 1


@dataclass(frozen=True)
class CountedCross:
    """Gives an id to how often a combination has occurred. A new one has `UNKNOWN_ID`.

    Where most combinations are too rare to learn an effect for, it may still tell much whether one
    is usual. That needs no label.

    Attributes:
        counted: The combinations.
        counts: How many rows of the training data have had each.
    """

    counted: Cross
    counts: list[int]

    @staticmethod
    def fit(factors: Sequence[Factor], levels: Sequence[Integers]) -> "CountedCross":
        keys, counts = np.unique(Cross(list(factors), []).hash(levels), return_counts=True)
        return CountedCross(Cross(list(factors), keys.tolist()), counts.tolist())

    @property
    def factors(self) -> list[Factor]:
        return self.counted.factors

    @property
    def num_ids(self) -> int:
        return len(_COUNT_STEPS)

    def encode(self, levels: Sequence[Integers], is_counted: Mask | bool = False) -> Integers:
        """A row that `is_counted` is taken out of its count, as a new row is not in it."""
        return count_ids(self._count_by_id[self.counted.encode(levels)] - is_counted)

    @functools.cached_property
    def _count_by_id(self) -> NDArray[np.int64]:
        return np.array([0, *self.counts])


def count_ids(counts: Integers) -> Integers:
    """Returns the range of counts that each is in."""
    return np.searchsorted(_COUNT_STEPS[1:], counts, "right")
