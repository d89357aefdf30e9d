"""The metrics that suit a label, beside those of a constant and of the previous model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.fitting.ingest._split import HELD
from oarlock.models.metrics import BinaryMetrics, ClassMetrics, RegressionMetrics
from oarlock.models.schema._labels import Binary, Label, Quantity

_METRICS = {"binary": BinaryMetrics, "multiclass": ClassMetrics, "regression": RegressionMetrics}
#: What the names of the other predictors' metrics start with.
CONSTANT, PREVIOUS = "constant_", "previous_"
#: The mean by which a row's loss is below the previous model's, and that mean's standard error.
GAIN, GAIN_ERROR = "loss_gain", "loss_gain_error"
#: A model with a higher AUC, whose rate is further off in logs, has lost by its level alone.
_USEFUL_AUC, _MOVED_RATE = 0.55, 0.15


class LabelTotals:
    """Weighted sums of encoded labels, which are all that a constant's figures depend on."""

    def __init__(self, label: Label) -> None:
        self._label, self.weight = label, 0.0
        #: The weight of each class; or the sums of a quantity and of its square.
        self.sums = np.zeros(max(2, label.outputs))

    def add(self, labels: NDArray[Any], weights: NDArray[Any]) -> None:
        labels, weights = labels.astype(np.float64), weights.astype(np.float64)
        self.weight += float(weights.sum())
        if isinstance(self._label, Quantity):
            self.sums += [weights @ labels, weights @ np.square(labels)]
        else:
            self.sums += np.bincount(labels.astype(int), weights, len(self.sums))

    def best_constant(self) -> list[float]:
        """As `Schema.constant` has it."""
        means = [float(f"{own:.6g}") for own in self.sums / self.weight]
        return means[:1] if isinstance(self._label, Quantity) else means

    def metrics_of(self, constant: Sequence[float]) -> dict[str, float]:
        means = self.sums / self.weight
        if isinstance(self._label, Quantity):
            square = means[1] - 2 * constant[0] * means[0] + constant[0] ** 2
            return {"rmse": self._label.unit * float(max(square, 0)) ** 0.5}
        # A class that the training rows lack is taken for very rare, so that the loss is finite.
        log_loss = float(-means @ np.log(np.maximum(constant, 1e-6)))
        metrics = {"log_loss": log_loss, "accuracy": float(means[np.argmax(constant)])}
        if not isinstance(self._label, Binary):
            return metrics
        square = means[1] * constant[0] ** 2 + means[0] * constant[1] ** 2
        return {"auc": 0.5, **metrics, "rmse": float(square) ** 0.5}


class Measures:
    """Takes a model's outputs and encoded labels.

    Args:
        constant: As `Schema.constant`. None stands for the best constant for the measured rows.
    """

    def __init__(self, label: Label, constant: Sequence[float] | None = None) -> None:
        self._label, self._constant, self._totals = label, constant, LabelTotals(label)
        self._own: Any = _METRICS[label.task]()
        self._previous: Any = None
        #: Of weight x gain, and of the squared weight x 1, x gain and x the squared gain.
        self._gain_sums = np.zeros(4)

    def update(
        self, outputs: Any, labels: Any, weights: Any, previous: Any = None, gains: Any = None
    ) -> None:
        """With the `previous` model's outputs come the `gains` in each row's loss over them."""
        self._totals.add(labels, weights)
        self._update(self._own, outputs, labels, weights)
        if previous is not None:
            self._previous = self._previous or _METRICS[self._label.task]()
            self._update(self._previous, previous, labels, weights)
            weights, gains = weights.astype(np.float64), gains.astype(np.float64)
            squares = np.square(weights)
            self._gain_sums += [weights @ gains, squares.sum(), squares @ gains, squares @ gains**2]

    def result(self) -> dict[str, float | None]:
        metrics = self._own.result()
        constant = self._totals.metrics_of(self._constant or self._totals.best_constant())
        metrics |= {CONSTANT + name: value for name, value in constant.items()}
        if self._previous is None:
            return metrics
        metrics |= {PREVIOUS + name: value for name, value in self._previous.result().items()}
        total, squares, linear, quadratic = self._gain_sums
        gain = total / self._totals.weight
        spread = max(quadratic - 2 * gain * linear + gain**2 * squares, 0) ** 0.5
        return metrics | {GAIN: gain, GAIN_ERROR: spread / self._totals.weight}

    def _update(self, metrics: Any, outputs: Any, labels: Any, weights: Any) -> None:
        if isinstance(self._label, Quantity):
            outputs, labels = self._label.decode(outputs[:, 0]), self._label.decode(labels)
        elif isinstance(self._label, Binary):
            outputs = outputs[:, 0]
        metrics.update(outputs, labels, weights)


def judged_by(label: Label) -> str:
    return "rmse" if isinstance(label, Quantity) else "log_loss"


def mean_of_judges(outputs: Any, folds: Any) -> Any:
    """The mean output of the members that hold each row out, from [rows, members, outputs]."""
    is_judge = (folds[:, None] == np.arange(outputs.shape[1])[None]) | (folds[:, None] == HELD)
    return (outputs * is_judge[..., None]).sum(1) / is_judge.sum(1)[:, None]


def against_constant(metrics: dict[str, Any]) -> str | None:
    """A warning, if the model that has these metrics does worse than the constant."""
    name, title = ("log_loss", "log-loss") if "log_loss" in metrics else ("rmse", "RMSE")
    own, constant = metrics.get(name), metrics.get(CONSTANT + name)
    if own is None or constant is None or own <= constant:
        return None
    warning = (
        f"Warning: the model is worse than a constant on these rows: its {title} is {own:#.4g}, "
        f"and a constant's {constant:#.4g}."
    )
    auc, calibration = metrics.get("auc") or 0, metrics.get("calibration") or 1
    if auc > _USEFUL_AUC and abs(math.log(calibration)) > _MOVED_RATE:
        warning += (
            f" It ranks them better, but their rate of positives is {1 / calibration:.2f} times "
            "what it expects."
        )
    return warning


def with_negatives_scaled(shares: list[float] | None, factor: float) -> list[float] | None:
    """The shares of two classes if there were `factor` times as many negative rows."""
    if shares is None or factor == 1:
        return shares
    negative, positive = factor * shares[0], shares[1]
    return [negative / (negative + positive), positive / (negative + positive)]
