"""How much each field matters, and which combinations of fields do.

The label is fitted as a sum of random effects, one for each id of each field. The spread of a
field's effects is its prior in the real model: a column of noise is held near zero, however many
ids it has, while a telling one is left free. Crosses are added greedily while they explain more.
"""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.models.schema._crosses import Factor

_MOST_CROSSES, _MOST_FACTORS, _DEEPEST = 24, 20, 4
#: In nats. The best of some hundred useless crosses gains about 5.
_LEAST_GAIN = 8
#: Variances of effects.
_START, _WIDEST = 0.1, 9.0
_SWEEPS = 6

_Ids = NDArray[np.intp]


class _Term(NamedTuple):
    variance: float
    #: In log-likelihood, over leaving the field out.
    gain: float
    effects: NDArray[np.float64]


class Effects:
    """What each field adds to the target, and what a cross of some would add to that.

    Args:
        target: 0 or 1, or else a quantity about 0.
        weights: Of the rows, in any unit.
        periods: A small number for each row, if the rows are dated. A cross then counts only for
            what it tells of rows in other periods, as one day's weather tells nothing of the next.
    """

    def __init__(
        self,
        target: NDArray[Any],
        is_binary: bool,
        weights: NDArray[Any],
        periods: NDArray[Any] | None = None,
    ) -> None:
        self._target, self._is_binary = target.astype(np.float64), is_binary
        # Unequal weights are less evidence than as many equal ones, by Kish's factor.
        self._weights, self._periods = weights * weights.sum() / (weights @ weights), periods
        rate = np.clip(np.average(self._target, weights=weights), 1e-6, 1 - 1e-6)
        self._sums = np.full(len(target), np.log(rate / (1 - rate)) if is_binary else 0.0)
        self._ids: list[_Ids] = []
        self._terms: list[_Term] = []
        self._precision = 1.0
        self._linearize()

    def fit(self, fields: Sequence[NDArray[Any]]) -> None:
        for ids in fields:
            self._add(dense_ids(ids))
        for _ in range(_SWEEPS):
            self._sweep()

    def spreads(self) -> list[float]:
        """For a quantity, they are relative to the noise that the model's loss assumes."""
        noise = 1 if self._is_binary else 4 * self._precision
        return [float(np.sqrt(min(term.variance * noise, _WIDEST))) for term in self._terms]

    def cross(
        self, factors: dict[Factor, NDArray[Any]], fields: Sequence[int]
    ) -> list[list[Factor]]:
        """Adds crosses of the most telling `factors`. `fields` has each field's column."""
        alone = Effects(self._target, self._is_binary, self._weights)
        dense = {factor: dense_ids(ids) for factor, ids in factors.items()}
        ranked = sorted(dense, key=lambda factor: -alone._term(dense[factor]).gain)[:_MOST_FACTORS]
        chosen: list[list[Factor]] = []
        offered: set[tuple[Factor, ...]] = set()
        # By its gain when it was last weighed, which as a rule only falls.
        queue: list[tuple[float, tuple[Factor, ...]]] = []

        def ids_of(cross: Sequence[Factor]) -> _Ids:
            ids = dense[cross[0]]
            for factor in cross[1:]:
                ids = dense_ids(ids * (dense[factor].max() + 1) + dense[factor])
            return ids

        def offer(base: Sequence[Factor]) -> None:
            ids = ids_of(base)
            for factor in ranked:
                cross = tuple(sorted([*base, factor]))
                if cross not in offered and len({fields[f] for f, _ in cross}) == len(cross):
                    offered.add(cross)
                    gain = self._gain(dense_ids(ids * (dense[factor].max() + 1) + dense[factor]))
                    if gain > _LEAST_GAIN:
                        heapq.heappush(queue, (-gain, cross))

        for factor in ranked:
            offer([factor])
        while queue and len(chosen) < _MOST_CROSSES:
            cross = heapq.heappop(queue)[1]
            ids = ids_of(cross)
            gain = self._gain(ids)
            if gain > _LEAST_GAIN and queue and gain < -0.9 * queue[0][0]:
                heapq.heappush(queue, (-gain, cross))
            elif gain > _LEAST_GAIN:
                chosen.append(list(cross))
                self._add(ids)
                if len(cross) < _DEEPEST:
                    offer(cross)
        for _ in range(_SWEEPS // 2 if chosen else 0):
            self._sweep()
        return chosen

    def _add(self, ids: _Ids) -> None:
        self._ids.append(ids)
        self._terms.append(_Term(_START, 0, np.zeros(ids.max() + 1)))
        self._refit(len(self._ids) - 1)

    def _sweep(self) -> None:
        for number in range(len(self._ids)):
            self._refit(number)

    def _refit(self, number: int) -> None:
        ids, old = self._ids[number], self._terms[number]
        new = self._term(ids, self._slopes + self._curvatures * old.effects[ids], old.variance)
        # A full Newton step can overshoot where a class is rare.
        step = (
            (new.effects - old.effects).clip(-1.5, 1.5)
            if self._is_binary
            else new.effects - old.effects
        )
        self._terms[number] = new._replace(effects=old.effects + step)
        self._sums += step[ids]
        self._linearize()

    def _linearize(self) -> None:
        """Each row's slope and curvature of the log-likelihood."""
        if self._is_binary:
            chances = 1 / (1 + np.exp(-self._sums.clip(-15, 15)))
            slopes, curvatures = self._target - chances, chances * (1 - chances)
        else:
            errors = self._target - self._sums
            self._precision = 1 / max(np.average(np.square(errors), weights=self._weights), 0.04)
            slopes, curvatures = errors * self._precision, self._precision
        self._slopes, self._curvatures = slopes * self._weights, curvatures * self._weights
        self._squares = np.square(self._slopes), np.square(self._curvatures)

    def _term(self, ids: _Ids, slopes: Any = None, variance: float = _START) -> _Term:
        """Judged by pairs of rows with one id, so a row's own noise does not count as an effect."""
        squares = self._squares[0] if slopes is None else np.square(slopes)
        slope, square, curvature, square_curvature = (
            np.bincount(ids, own)
            for own in (
                self._slopes if slopes is None else slopes,
                squares,
                self._curvatures,
                self._squares[1],
            )
        )
        pairs = _Pairs.of(slope, square, curvature, square_curvature)
        variance = pairs.variance(variance)
        effects = variance * slope / (1 + variance * curvature)
        return _Term(variance, float(pairs.gains(variance, 1).sum()), effects)

    def _gain(self, ids: _Ids) -> float:
        """What a new field with these ids would add to the log-likelihood."""
        term = self._term(ids)
        if self._periods is None:
            return term.gain
        count = int(self._periods.max()) + 1
        places, size = ids * count + self._periods, (ids.max() + 1) * count
        slopes, curvatures = (
            np.bincount(places, own, size).reshape(-1, count)
            for own in (self._slopes, self._curvatures)
        )
        pairs = _Pairs.of(*(x.sum(1) for x in (slopes, slopes**2, curvatures, curvatures**2)))
        agreed = pairs.gains(pairs.variance(_START), pairs.possible / pairs.mass**2).sum()
        # Periods that differ widely also agree by luck, so the effects have to predict them too.
        other_slopes, other_curvatures = (x.sum(1, keepdims=True) - x for x in (slopes, curvatures))
        effects = term.variance * other_slopes / (1 + term.variance * other_curvatures)
        predicted = (effects * slopes - effects**2 * curvatures / 2).sum()
        return float(min(agreed, predicted))


class _Pairs(NamedTuple):
    """For each id, sums over all pairs of its parts, which are its rows or its periods."""

    #: Of the products of their slopes.
    agreement: NDArray[np.float64]
    #: What that would be if effects had a variance of 1.
    possible: NDArray[np.float64]
    #: The id's whole curvature.
    mass: NDArray[np.float64]

    @staticmethod
    def of(slope: Any, square_slope: Any, curvature: Any, square_curvature: Any) -> "_Pairs":
        """From each id's sums over its parts. Ids with a single part are left out."""
        possible = curvature**2 - square_curvature
        has_pairs = possible > 1e-9 * square_curvature
        return _Pairs(
            (slope**2 - square_slope)[has_pairs], possible[has_pairs], curvature[has_pairs]
        )

    def variance(self, start: float) -> float:
        variance = start
        for _ in range(3):
            trust = 1 / (1 + variance * self.mass) ** 2
            estimate = trust @ self.agreement / (trust @ self.possible + 1e-9)
            variance = float(np.clip(estimate, 1e-5, _WIDEST))
        return variance

    def gains(self, variance: float, shares: Any) -> NDArray[np.float64]:
        """Of each id, in log-likelihood. `shares` says how much of its evidence is in the pairs."""
        fitted = variance * (self.agreement + shares * self.mass) / (1 + variance * self.mass)
        return (fitted - shares * np.log1p(variance * self.mass)) / 2


def dense_ids(ids: NDArray[Any]) -> _Ids:
    """Small enough to count with `bincount`."""
    if ids.max() > len(ids):
        ids = pa.array(ids).dictionary_encode().indices.to_numpy()
    return ids.astype(np.intp, copy=False)
