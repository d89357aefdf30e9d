"""Searches greedily for the feature crosses that explain what the features alone do not."""

import heapq
from collections.abc import Mapping, Sequence

from oarlock.data.cells import Integers
from oarlock.data.threads import in_parallel
from oarlock.fitting.ingest._effects import SWEEPS, DenseIds, RandomEffects, dense_ids
from oarlock.models.schema import Factor

_MAX_CROSSES = 24
_MAX_FACTORS_PER_CROSS = 4
#: Only so many factors are combined: those that tell most alone.
_MAX_CANDIDATE_FACTORS = 20
#: A cross must gain this many nats. The best of some hundred useless crosses gains about 5.
_MIN_GAIN = 8
#: A cross is taken if its gain is at least this share of the next one's last known gain.
_NEAR_BEST = 0.9


def find_crosses(
    fit: RandomEffects, factors: Mapping[Factor, Integers], feature_names: Sequence[str]
) -> list[list[Factor]]:
    """Adds crosses to `fit` while they gain enough, and returns them in that order.

    Args:
        fit: Has been fitted with all features.
        factors: What may be crossed, with each row's level.
        feature_names: For each feature. Two of one name say the same, and are not crossed.
    """
    return _Search(fit, factors, feature_names).run()


class _Search:
    """A lazy greedy search. Gains as a rule only fall, so few have to be measured again."""

    def __init__(
        self, fit: RandomEffects, factors: Mapping[Factor, Integers], feature_names: Sequence[str]
    ) -> None:
        self._fit = fit
        self._feature_names = feature_names
        self._ids = {factor: dense_ids(levels) for factor, levels in factors.items()}
        alone = fit.without_features()
        ranked = sorted(self._ids, key=lambda factor: -alone.gain(self._ids[factor]))
        self._candidates = ranked[:_MAX_CANDIDATE_FACTORS]
        self._measured: set[tuple[Factor, ...]] = set()
        #: A heap of crosses, by the negative of the gain that each had when it was last measured.
        self._queue: list[tuple[float, tuple[Factor, ...]]] = []

    def run(self) -> list[list[Factor]]:
        for factor in self._candidates:
            self._offer_extensions([factor])
        chosen: list[list[Factor]] = []
        while self._queue and len(chosen) < _MAX_CROSSES:
            _, cross = heapq.heappop(self._queue)
            ids = self._ids_of(cross)
            gain = self._fit.gain(ids)
            if not gain > _MIN_GAIN:
                continue
            if self._queue and gain < _NEAR_BEST * -self._queue[0][0]:
                heapq.heappush(self._queue, (-gain, cross))
                continue
            chosen.append(list(cross))
            self._fit.add(ids)
            if len(cross) < _MAX_FACTORS_PER_CROSS:
                self._offer_extensions(cross)
        if chosen:
            self._fit.sweep(SWEEPS // 2)
        return chosen

    def _offer_extensions(self, base: Sequence[Factor]) -> None:
        """Queues each cross of `base` with one more factor, if it gains enough."""
        base_ids = self._ids_of(base)
        crosses = {}
        for factor in self._candidates:
            cross = tuple(sorted([*base, factor]))
            names = {self._feature_names[part.feature] for part in cross}
            if cross not in self._measured and len(names) == len(cross):
                self._measured.add(cross)
                crosses[factor] = cross
        gains = in_parallel(lambda factor: self._fit.gain(self._combine(base_ids, factor)), crosses)
        for cross, gain in zip(crosses.values(), gains, strict=True):
            if gain > _MIN_GAIN:
                heapq.heappush(self._queue, (-gain, cross))

    def _ids_of(self, cross: Sequence[Factor]) -> DenseIds:
        ids = self._ids[cross[0]]
        for factor in cross[1:]:
            ids = self._combine(ids, factor)
        return ids

    def _combine(self, ids: DenseIds, factor: Factor) -> DenseIds:
        factor_ids = self._ids[factor]
        return dense_ids(ids * (factor_ids.max() + 1) + factor_ids)
