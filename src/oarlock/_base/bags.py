"""Lists of ids of any length, stored as one flat array and the length of each list."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._base.types import HostArray


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Bags:
    """One list of ids for each example: the first `lengths[0]` of `values`, then the next ones.

    A lookup pools each list into one vector, so the vectors have the shape of `lengths` and then
    the table's `dim`. The fields may be arrays or lists. `Embedding.prepare` checks that they
    agree, and raises a ValueError if they do not.

    Attributes:
        values: The integer ids of all lists in a row, with shape [total].
        lengths: The length of each list, with shape [batch] or more axes. It sums to `total`.
        weights: A factor for each id, with shape [total], or None for all ones.

    Example:
        The lists [3, 7], [] and [1]:

        >>> import oarlock as ol
        >>> bags = ol.Bags(values=[3, 7, 1], lengths=[2, 0, 1])
        >>> sum(bags.lengths) == len(bags.values)
        True
    """

    values: Any
    lengths: Any
    weights: Any = None


def positions(starts: HostArray, lengths: HostArray) -> NDArray[np.intp]:
    """The ranges with these starts and lengths, one after the other."""
    total = int(np.sum(lengths))
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(total)


def starts_of(lengths: HostArray) -> NDArray[np.intp]:
    """For each bag, the position of its first value."""
    return np.cumsum(lengths, dtype=np.intp) - lengths


def owners(lengths: HostArray) -> NDArray[np.intp]:
    """For each value, the number of its bag."""
    return np.repeat(np.arange(len(lengths)), lengths)


def places(lengths: HostArray) -> NDArray[np.intp]:
    """For each value, its position within its bag."""
    return positions(np.zeros_like(lengths), lengths)


def filtered(bags: Bags, keep: NDArray[np.bool_]) -> Bags:
    """The same bags with only the values where `keep` is true."""
    if keep.all():
        return bags
    lengths = np.bincount(owners(bags.lengths)[keep], minlength=len(bags.lengths))
    weights = None if bags.weights is None else bags.weights[keep]
    return Bags(bags.values[keep], lengths, weights)
