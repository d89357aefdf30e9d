"""The ids that a categorical feature gives, and the padding of lists to a fixed length."""

from typing import NamedTuple

import numpy as np

from oarlock._base.bags import Bags, owners, places, positions, starts_of
from oarlock.data.cells import Floats, Integers

#: The limit on the length that a declared feature's lists are padded to.
MAX_ITEMS = 256


class FeatureIds(NamedTuple):
    #: Of shape [rows] for a single-valued feature, and [rows, max_items] for a list.
    ids: Integers
    #: For a list, the weight of each id, which is 0 for padding.
    weights: Floats | None = None


def pad(bags: Bags, max_items: int, normalize: bool = True) -> FeatureIds:
    """Keeps the first `max_items` ids of each bag, and pads shorter bags.

    With `normalize`, weights are divided by the square root of the bag's length, so that long bags
    do not outweigh short ones.
    """
    lengths = np.minimum(bags.lengths, max_items)
    source = positions(starts_of(bags.lengths), lengths)
    target = owners(lengths), places(lengths)
    ids = np.zeros((len(lengths), max_items), np.int32)
    weights = np.zeros(ids.shape, np.float32)
    ids[target] = bags.values[source]
    weights[target] = 1 if bags.weights is None else bags.weights[source]
    if normalize:
        weights /= np.sqrt(np.maximum(lengths, 1, dtype=np.float32))[:, None]
    return FeatureIds(ids, weights)
