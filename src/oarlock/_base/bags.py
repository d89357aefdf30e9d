"""Variable-length lists of ids."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Bags:
    """One list of ids per example: the first `lengths[0]` of `values`, then the next, and so on.

    `weights`, if given, has one number per value. The vectors have the shape of `lengths`, plus
    the table's `dim`.
    """

    values: Any
    lengths: Any
    weights: Any = None


def positions(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[np.intp]:
    """The ranges with these starts and lengths, one after the other."""
    ends = np.cumsum(lengths, dtype=np.intp)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(ends[-1] if len(ends) else 0)


def starts_of(lengths: NDArray[Any]) -> NDArray[np.intp]:
    return np.cumsum(lengths, dtype=np.intp) - lengths


def owners(lengths: NDArray[Any]) -> NDArray[np.intp]:
    """For each value, the number of its bag."""
    return np.repeat(np.arange(len(lengths)), lengths)


def places(lengths: NDArray[Any]) -> NDArray[np.intp]:
    """For each value, its place in its bag."""
    return positions(np.zeros_like(lengths), lengths)


def filtered(bags: Bags, keep: NDArray[np.bool_]) -> Bags:
    if keep.all():
        return bags
    lengths = np.bincount(owners(bags.lengths)[keep], minlength=len(bags.lengths))
    return Bags(bags.values[keep], lengths, None if bags.weights is None else bags.weights[keep])
