"""Fits a label as a sum of random effects, to learn how much each feature matters.

Each level of each feature gets an effect, and each feature a variance of its effects. That variance
becomes the feature's prior in the real model: a column of noise is held near zero however many ids
it has, while a telling one is left free.

The fit takes Newton steps on one feature at a time. A variance is estimated from pairs of rows
with the same level, so that a row's own noise does not count as an effect.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.types import HostArray
from oarlock.data.cells import Floats, Integers, Mask

#: Levels that have been renumbered by `dense_ids`.
DenseIds: TypeAlias = NDArray[np.intp]

_INITIAL_VARIANCE = 0.1
_MIN_VARIANCE = 1e-5
_MAX_VARIANCE = 9.0
#: A full Newton step on a logit can overshoot where a class is rare.
_MAX_LOGIT_STEP = 1.5
_MIN_NOISE_VARIANCE = 0.04
#: The variance of the noise that the regression head's loss assumes.
_ASSUMED_NOISE_VARIANCE = 4
#: What is added to a model must gain this many standard errors on held-out rows.
_MIN_STANDARD_ERRORS = 2
SWEEPS = 6


def dense_ids(levels: Integers) -> DenseIds:
    """Renumbers levels, if need be, so that they are small enough to count with `bincount`."""
    if levels.max() > len(levels):
        levels = pa.array(levels).dictionary_encode().indices.to_numpy()
    return levels.astype(np.intp, copy=False)


def effective_weights(weights: Floats) -> Floats:
    """Rescales weights to sum to Kish's effective sample size, as unequal ones tell less."""
    return weights * weights.sum() / _dot(weights, weights)


def is_significant(gains: Floats) -> bool:
    """Returns whether held-out rows' gains in log-likelihood add up to more than luck would."""
    return bool(gains.sum() > _MIN_STANDARD_ERRORS * gains.std() * np.sqrt(len(gains)))


def _dot(first: Floats, second: Floats) -> float:
    """Avoids BLAS, whose threads spin between calls and cost more than the whole fit."""
    return float(np.einsum("i,i", first, second))


class _Term(NamedTuple):
    """One feature's part of the fit."""

    variance: float
    #: What it adds to the log-likelihood, in nats.
    gain: float
    effects: Floats


class RandomEffects:
    """The fit of one target.

    Args:
        target: For each row, 0 or 1 if `is_binary`, and otherwise a quantity with a mean near 0.
        is_binary: Whether effects add up to a logit, and not to the target itself.
        weights: The rows' weights, in any unit.
        periods: If the rows are dated, a small number for each row's stretch of time. A feature's
            `gain` then counts only what it tells of rows in other periods, as one day's weather
            tells nothing of the next.

    Attributes:
        slopes: Each row's derivative of the log-likelihood by its prediction, times its weight.
        curvatures: The negative of the second derivative, likewise.
    """

    def __init__(
        self,
        target: Floats | Mask,
        is_binary: bool,
        weights: Floats,
        periods: Integers | None = None,
    ) -> None:
        self._target = target.astype(np.float64)
        self._is_binary = is_binary
        self._weights = effective_weights(weights)
        self._periods = periods
        rate = np.clip(np.average(self._target, weights=weights), 1e-6, 1 - 1e-6)
        self._predictions = np.full(len(target), np.log(rate / (1 - rate)) if is_binary else 0.0)
        self._noise_precision = 1.0
        self._ids: list[DenseIds] = []
        self._terms: list[_Term] = []
        self._linearize()

    def without_features(self, is_fitted: Mask | bool = True) -> "RandomEffects":
        """Returns a fit of the same target, to some of the rows, with no features or periods."""
        return RandomEffects(self._target, self._is_binary, self._weights * is_fitted)

    def terms(self) -> list[tuple[DenseIds, float]]:
        """Returns each feature's ids, with the variance of its effects."""
        return [(ids, term.variance) for ids, term in zip(self._ids, self._terms, strict=True)]

    def fit_with_variances(self, terms: Iterable[tuple[DenseIds, float]], sweeps: int) -> None:
        """Fits effects whose variances are given. The fit must have had no features."""
        given = [(ids, variance, np.zeros(ids.max() + 1)) for ids, variance in terms]
        for _ in range(sweeps):
            for ids, variance, effects in given:
                slope = np.bincount(ids, self.slopes) - effects / variance
                step = slope / (np.bincount(ids, self.curvatures) + 1 / variance)
                effects += self.take_step(ids, step)

    def losses(self, like: "RandomEffects") -> Floats:
        """Returns each row's loss in nats, fitted or not, with the weights and noise of `like`."""
        if self._is_binary:
            losses = np.logaddexp(0, self._predictions) - self._target * self._predictions
        else:
            losses = np.square(self._target - self._predictions) * like._noise_precision / 2
        return losses * like._weights

    @property
    def unit_variance(self) -> float:
        """The variance of effects for which `standard_deviations` gives 1."""
        return 1 if self._is_binary else 1 / (_ASSUMED_NOISE_VARIANCE * self._noise_precision)

    def fit(self, features: Iterable[Integers]) -> None:
        """Adds features, each given as a level for each row, and fits them together."""
        for levels in features:
            self.add(dense_ids(levels))
        self.sweep(SWEEPS)

    def add(self, ids: DenseIds) -> None:
        """Adds a feature, and takes a first step on it."""
        self._ids.append(ids)
        self._terms.append(_Term(_INITIAL_VARIANCE, 0, np.zeros(ids.max() + 1)))
        self._refit(len(self._ids) - 1)

    def sweep(self, times: int) -> None:
        """Takes a step on each feature in turn, so many times over."""
        for _ in range(times):
            for number in range(len(self._ids)):
                self._refit(number)

    def standard_deviations(self) -> list[float]:
        """Returns that of each feature's effects. For a quantity it is relative to the noise."""
        factor = 1 / self.unit_variance
        return [float(np.sqrt(min(term.variance * factor, _MAX_VARIANCE))) for term in self._terms]

    def gain(self, ids: DenseIds) -> float:
        """Returns what a new feature with these ids would add to the log-likelihood, in nats."""
        term = self._estimate(ids, self.slopes, _INITIAL_VARIANCE)
        if self._periods is None:
            return term.gain
        # From here on, an id's parts are its periods, and not its rows.
        num_periods = int(self._periods.max()) + 1
        cells = ids * num_periods + self._periods
        num_cells = (ids.max() + 1) * num_periods
        slopes = np.bincount(cells, self.slopes, num_cells).reshape(-1, num_periods)
        curvatures = np.bincount(cells, self.curvatures, num_cells).reshape(-1, num_periods)
        pairs = _PairSums.from_sums(
            slopes.sum(1), (slopes**2).sum(1), curvatures.sum(1), (curvatures**2).sum(1)
        )
        paired_share = pairs.expected / pairs.curvature**2
        agreed = pairs.gains(pairs.variance(_INITIAL_VARIANCE), paired_share).sum()

        # Periods that differ widely also agree by luck, so the effects have to predict them too.
        other_slopes = slopes.sum(1, keepdims=True) - slopes
        other_curvatures = curvatures.sum(1, keepdims=True) - curvatures
        effects = term.variance * other_slopes / (1 + term.variance * other_curvatures)
        predicted = (effects * slopes - effects**2 * curvatures / 2).sum()
        return float(min(agreed, predicted))

    def _refit(self, number: int) -> None:
        ids = self._ids[number]
        old = self._terms[number]
        slopes_without_it = self.slopes + self.curvatures * old.effects.take(ids)
        new = self._estimate(ids, slopes_without_it, old.variance)
        step = self.take_step(ids, new.effects - old.effects)
        self._terms[number] = new._replace(effects=old.effects + step)

    def take_step(self, ids: DenseIds, step: Floats) -> Floats:
        """Changes a feature's effects by a step, or by as much of it as is safe and is returned."""
        if self._is_binary:
            step = step.clip(-_MAX_LOGIT_STEP, _MAX_LOGIT_STEP)
        self._predictions += step.take(ids)
        self._linearize()
        return step

    def _linearize(self) -> None:
        """Computes each row's slope and curvature of the log-likelihood, by its prediction."""
        if self._is_binary:
            # NumPy's exp is several times as fast in float32.
            odds_against = np.exp(-self._predictions.clip(-15, 15), dtype=np.float32)
            probabilities = 1 / np.add(1, odds_against, dtype=np.float64)
            self.slopes = (self._target - probabilities) * self._weights
            self.curvatures = probabilities * (1 - probabilities) * self._weights
        else:
            errors = self._target - self._predictions
            noise_variance = np.average(np.square(errors), weights=self._weights)
            self._noise_precision = 1 / max(noise_variance, _MIN_NOISE_VARIANCE)
            self.slopes = errors * self._noise_precision * self._weights
            self.curvatures = self._noise_precision * self._weights
        self._squared_curvatures = np.square(self.curvatures)

    def _estimate(self, ids: DenseIds, slopes: Floats, variance: float) -> _Term:
        """Estimates a feature's variance, starting from the given one, and then its effects."""
        slope = np.bincount(ids, slopes)
        curvature = np.bincount(ids, self.curvatures)
        pairs = _PairSums.from_sums(
            slope,
            np.bincount(ids, np.square(slopes)),
            curvature,
            np.bincount(ids, self._squared_curvatures),
        )
        variance = pairs.variance(variance)
        effects = variance * slope / (1 + variance * curvature)
        return _Term(variance, float(pairs.gains(variance, 1).sum()), effects)


class _PairSums(NamedTuple):
    """For each id, sums over all pairs of its parts, which are its rows or its periods."""

    #: The sum of the products of their slopes.
    agreement: Floats
    #: What that sum is expected to be if effects have a variance of 1.
    expected: Floats
    #: The id's whole curvature.
    curvature: Floats

    @staticmethod
    def from_sums(
        slope: HostArray,
        squared_slope: HostArray,
        curvature: HostArray,
        squared_curvature: HostArray,
    ) -> "_PairSums":
        """Takes each id's sums over its parts. Ids with a single part are left out."""
        expected = curvature**2 - squared_curvature
        has_pairs = expected > 1e-9 * squared_curvature
        agreement = slope**2 - squared_slope
        return _PairSums(agreement[has_pairs], expected[has_pairs], curvature[has_pairs])

    def variance(self, start: float) -> float:
        """Estimates the effects' variance by reweighted least squares."""
        variance = start
        for _ in range(3):
            trust = 1 / (1 + variance * self.curvature) ** 2
            estimate = _dot(trust, self.agreement) / (_dot(trust, self.expected) + 1e-9)
            variance = float(np.clip(estimate, _MIN_VARIANCE, _MAX_VARIANCE))
        return variance

    def gains(self, variance: float, paired_share: Floats | float) -> Floats:
        """Returns each id's gain in log-likelihood, given its evidence's share in the pairs."""
        explained = variance * (self.agreement + paired_share * self.curvature)
        explained /= 1 + variance * self.curvature
        return (explained - paired_share * np.log1p(variance * self.curvature)) / 2
