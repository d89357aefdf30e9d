"""Decision trees as crosses: each leaf is a combination of conditions, with a learned effect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oarlock.data.cells import Integers, Mask
from oarlock.models.schema._crosses import Factor

#: A split can name only the levels below this. A higher one meets no condition.
MAX_SPLIT_LEVELS = 128


class Split(NamedTuple):
    """A condition on a row: whether a feature has one of some levels."""

    #: The feature's number in its schema.
    feature: int
    levels: list[int]


@dataclass(frozen=True)
class Tree:
    """An oblivious tree, which asks every row the same questions. Each leaf has an id from 1 on.

    It has the methods of a `Cross`, and takes the same `levels`.
    """

    splits: list[Split]

    @property
    def factors(self) -> list[Factor]:
        features = dict.fromkeys(split.feature for split in self.splits)
        return [Factor(feature, 1) for feature in features]

    @property
    def num_ids(self) -> int:
        return 1 + 2 ** len(self.splits)

    def encode(self, levels: Sequence[Integers], is_counted: Mask | bool = False) -> Integers:
        return Forest([self]).encode(levels)[:, 0]


class Forest:
    """Encodes rows for many trees at once, so that a single row costs a few calls of NumPy."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self._features = sorted({split.feature for tree in trees for split in tree.splits})
        # A feature's level decides some of the bits of every tree's leaf, so a row's leaves are
        # the sum of one line of this array for each feature.
        self._bits = np.zeros((len(self._features), MAX_SPLIT_LEVELS + 1, len(trees)), np.uint8)
        for number, tree in enumerate(trees):
            for depth, split in enumerate(tree.splits):
                self._bits[self._features.index(split.feature), split.levels, number] += 1 << depth

    def encode(self, levels: Sequence[Integers]) -> Integers:
        """Returns the ids, of shape [rows, trees]."""
        ids = np.ones((len(levels[0]), self._bits.shape[2]), np.int32)
        for feature, bits in zip(self._features, self._bits, strict=True):
            ids += bits.take(levels[feature], axis=0, mode="clip")
        return ids
