"""Assigns each row a *fold*, which says whether it is trained on or validated on.

A fold is `TRAIN_ONLY`, `VALIDATE_ONLY`, or the number of the one member of an ensemble that holds
the row out. With the last kind, the ensemble learns from every row, and each member is still
validated on rows that it never saw.
"""

from collections.abc import Iterable
from typing import TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._base.types import HostArray
from oarlock.columns.arrow import fingerprints
from oarlock.data.cells import Cells, Floats, Integers

Folds: TypeAlias = NDArray[np.int8]

TRAIN_ONLY = -1
VALIDATE_ONLY = -2
_GOLDEN_RATIO = (5**0.5 - 1) / 2

_Array = TypeVar("_Array", HostArray, jax.Array)


def stratified(strata: Iterable[Integers], fraction: float, members: int, seed: int) -> Folds:
    """Holds out rows at random, and the same share of each stratum.

    A stratum with two rows or more gives at least one to each side.

    Args:
        strata: Each row's class, a chunk at a time. How the rows are chunked changes nothing.
        fraction: The share of the rows that each member holds out.
        members: The size of the ensemble.
        seed: Seeds the choice.
    """
    start = _rng(seed).random()
    seen: dict[int, int] = {}
    folds = []
    for chunk in strata:
        rank_in_stratum = np.empty(len(chunk), np.int64)
        for stratum in np.unique(chunk).tolist():
            is_in_stratum = chunk == stratum
            before = seen.get(stratum, 0)
            seen[stratum] = before + int(is_in_stratum.sum())
            rank_in_stratum[is_in_stratum] = np.arange(before, seen[stratum])
        # Steps of the golden ratio spread evenly over any stretch of rows, and have no period.
        draws = start + rank_in_stratum * _GOLDEN_RATIO
        draws -= np.floor(draws)
        draws[rank_in_stratum == 0] = 1
        draws[rank_in_stratum == 1] = 0
        folds.append(_folds_of_draws(draws, fraction, members))
    return np.concatenate(folds)


def by_groups(column: Iterable[Cells], fraction: float, members: int, seed: int) -> Folds:
    """Holds out all rows of some values of a column. Rows without a value are trained on."""
    multiplier = _rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
    folds = []
    for cells in column:
        hashes = fingerprints(cells.array.fill_null("")) * multiplier / 2.0**64
        draws = np.where(cells.is_present, hashes, 1)
        folds.append(_folds_of_draws(draws, fraction, members)[cells.codes])
    return np.concatenate(folds)


def independent(rows: int, fraction: float, members: int, seed: int) -> Folds:
    """Draws each row's fold on its own, but for one row on each side.

    This is for copies of rows. An even spread would give each side just what the other has.
    """
    draws = _rng(seed).random(rows, np.float32)
    draws[:2] = [1, 0][:rows]
    return _folds_of_draws(draws, fraction, members)


def out_of_fold_mean(outputs: _Array, folds: _Array) -> _Array:
    """Averages [rows, members, outputs] over the members that have not trained on each row."""
    is_held_by_member = folds[:, None] == np.arange(outputs.shape[1])[None]
    is_unseen = is_held_by_member | (folds[:, None] == VALIDATE_ONLY)
    return (outputs * is_unseen[..., None]).sum(1) / is_unseen.sum(1)[:, None]


def _rng(seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, 2])


def _folds_of_draws(draws: Floats, fraction: float, members: int) -> Folds:
    """Turns numbers from 0 to 1 into folds. A 0 is always held out, and a 1 never."""
    member = draws // fraction
    is_held_out = (member < members) & (draws < 1)
    held_out_fold = member if members > 1 else VALIDATE_ONLY
    return np.where(is_held_out, held_out_fold, TRAIN_ONLY).astype(np.int8)
