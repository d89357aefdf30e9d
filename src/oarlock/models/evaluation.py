"""Measures a ready model beside the predictors that it has to beat.

Those are a constant, and in a retrain the previous model. Their figures have the model's names
with a prefix, as in "constant_log_loss".
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from oarlock.data.cells import Floats
from oarlock.data.weights import round_sum
from oarlock.models.heads import JOINT_LOSS, Head, JointHead, ModelHead, metric_name
from oarlock.models.metrics import Metrics

CONSTANT_PREFIX = "constant_"
PREVIOUS_PREFIX = "previous_"
#: The mean by which a row's loss is below the previous model's, and that mean's standard error.
GAIN = "loss_gain"
GAIN_ERROR = "loss_gain_error"
#: How sentences name the metrics that models are compared by.
CRITERION_TITLES = {"log_loss": "log-loss", "rmse": "RMSE", JOINT_LOSS: "joint loss"}

#: A model with a higher AUC than this ranks rows usefully.
_USEFUL_AUC = 0.55
#: If the log of its calibration is further than this from 0, the rate of positives has moved.
_MOVED_RATE = 0.15

_Value = TypeVar("_Value")


class LabelTotals:
    """Sums encoded labels, which is all that a constant and its figures depend on.

    Attributes:
        weight: The total weight of the rows.
        sums: The total of `Head.label_sums`.
    """

    def __init__(self, head: ModelHead) -> None:
        self._head = head
        self.weight = 0.0
        self.sums = head.label_sums(np.zeros(0), np.zeros(0)).astype(np.float64)

    def add(self, labels: Floats, weights: Floats) -> None:
        weights = weights.astype(np.float64)
        self.weight += float(weights.sum())
        self.sums += self._head.label_sums(labels.astype(np.float64), weights)

    def best_constant(self) -> list[float]:
        """Returns the constant that fits these rows best, in the form of `Schema.constant`."""
        return [round_sum(value) for value in self._head.best_constant(self.sums / self.weight)]

    def merged_with(self, constant: Sequence[float], weight: float) -> list[float]:
        """Returns the constant for these rows together with earlier ones, which had `constant`."""
        merged = self._head.merged_constant(constant, weight, self.sums, self.weight)
        return [round_sum(value) for value in merged]

    def metrics_of(self, constant: Sequence[float]) -> dict[str, float]:
        """Returns the figures that a constant gets on these rows."""
        return self._head.constant_metrics(self.sums / self.weight, constant)


class Evaluator:
    """The `Metrics` of a ready model. It takes the model's outputs and encoded labels.

    Args:
        head: The model's head.
        constant: The constant to compare with, as `Schema.constant` has it. With None, it is the
            best constant for the measured rows.
    """

    def __init__(self, head: ModelHead, constant: Sequence[float] | None = None) -> None:
        self._head = head
        self._constant = constant
        self._totals = LabelTotals(head)
        self._metrics = head.new_metrics()
        self._previous_metrics: Metrics | None = None
        self._gain = _MeanWithError()

    def update(
        self,
        outputs: Floats,
        labels: Floats,
        weights: Floats,
        previous_outputs: Floats | None = None,
        gains: Floats | None = None,
    ) -> None:
        """Adds some rows. `gains` says how far each row's loss is below the previous model's."""
        self._totals.add(labels, weights)
        self._metrics.update(*self._head.metric_inputs(outputs, labels), weights)
        if previous_outputs is not None and gains is not None:
            if self._previous_metrics is None:
                self._previous_metrics = self._head.new_metrics()
            self._previous_metrics.update(
                *self._head.metric_inputs(previous_outputs, labels), weights
            )
            self._gain.add(gains, weights)

    def result(self) -> dict[str, float | None]:
        figures = self._metrics.result()
        constant = self._constant or self._totals.best_constant()
        figures |= _prefixed(CONSTANT_PREFIX, self._totals.metrics_of(constant))
        if self._previous_metrics is not None:
            figures |= _prefixed(PREVIOUS_PREFIX, self._previous_metrics.result())
            figures[GAIN], figures[GAIN_ERROR] = self._gain.result()
        return figures


def figures_of_label(figures: Mapping[str, _Value], label: str) -> dict[str, _Value]:
    """Returns one label's figures among those of several, under the names that it has alone."""
    ending = metric_name("", label)
    names = (name for name in figures if name[name.find("/") :] == ending)
    return {name.removesuffix(ending): figures[name] for name in names}


def worse_than_constant(head: ModelHead, figures: Mapping[str, float | None]) -> list[str]:
    """Returns a warning for each label that the model does worse on than the constant."""
    warnings = []
    for part in head.parts:
        if isinstance(head, JointHead):
            subject = f"for {part.column!r}, the model"
            warnings.append(_compare(subject, part, figures_of_label(figures, part.column)))
        else:
            warnings.append(_compare("the model", part, figures))
    return [warning for warning in warnings if warning is not None]


def _compare(subject: str, head: Head, figures: Mapping[str, float | None]) -> str | None:
    of_model = figures.get(head.criterion)
    of_constant = figures.get(CONSTANT_PREFIX + head.criterion)
    if of_model is None or of_constant is None or of_model <= of_constant:
        return None
    warning = (
        f"{subject} is worse than a constant on these rows: its {CRITERION_TITLES[head.criterion]} "
        f"is {of_model:#.4g}, and a constant's {of_constant:#.4g}."
    )
    auc = figures.get("auc")
    calibration = figures.get("calibration")
    if auc and calibration and auc > _USEFUL_AUC and abs(math.log(calibration)) > _MOVED_RATE:
        warning += (
            f" It ranks them better, but their rate of positives is {1 / calibration:.2f} times "
            "what it expects."
        )
    return warning


def with_negatives_scaled(shares: list[float] | None, factor: float) -> list[float] | None:
    """Returns the shares of two classes if there were `factor` times as many negative rows."""
    if shares is None or factor == 1:
        return shares
    negative = factor * shares[0]
    positive = shares[1]
    return [negative / (negative + positive), positive / (negative + positive)]


def _prefixed(prefix: str, figures: Mapping[str, float | None]) -> dict[str, float | None]:
    return {prefix + name: value for name, value in figures.items()}


class _MeanWithError:
    """Keeps a running weighted mean, and the sums that give its standard error."""

    def __init__(self) -> None:
        self._weight = 0.0
        self._total = 0.0
        #: The sums of the squared weight times 1, times the value, and times the squared value.
        self._moments = np.zeros(3)

    def add(self, values: Floats, weights: Floats) -> None:
        values = values.astype(np.float64)
        weights = weights.astype(np.float64)
        squares = np.square(weights)
        self._weight += float(weights.sum())
        self._total += float(weights @ values)
        self._moments += [squares.sum(), squares @ values, squares @ values**2]

    def result(self) -> tuple[float, float]:
        """Returns the mean and its standard error."""
        mean = self._total / self._weight
        zeroth, first, second = self._moments
        return mean, max(second - 2 * mean * first + mean**2 * zeroth, 0) ** 0.5 / self._weight
