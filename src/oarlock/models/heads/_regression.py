"""The head for a label that is a quantity."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from oarlock.data.cells import Cells, Floats, Integers
from oarlock.models.heads._head import Head, ReadLabels
from oarlock.models.metrics import Metrics, RegressionMetrics

#: The loss is as curved as that of a logit at even odds, so that one set of rates serves both.
_CURVATURE = 0.25


@dataclass(frozen=True)
class RegressionHead(Head):
    """A label is encoded as `(value - mean) / unit`, and the one output predicts that.

    The unit is half of a standard deviation. An encoded label then varies about as much as logits
    do, and the settings that suit logits suit it too. A constant is the mean encoded label.
    """

    column: str
    mean: float
    unit: float
    task: Literal["regression"] = "regression"

    is_classification = False
    criterion = "rmse"
    headline_metrics = ("rmse",)
    calibration_titles = "Mean prediction", "Mean label"

    @classmethod
    def fit(cls, column: str, read_labels: ReadLabels, unit_if_constant: float = 0) -> Self:
        """Finds the mean and the unit.

        Raises:
            ValueError: If a label is no number, or the deviation is 0 or overflows.
        """

        def weighted_mean(function: Callable[[Floats], Floats]) -> float:
            totals = []
            total_weights = []
            for cells, weights in read_labels():
                totals.append(function(_parse(column, cells)) @ weights)
                total_weights.append(weights.sum())
            return math.fsum(totals) / math.fsum(total_weights)

        with np.errstate(over="ignore"):
            mean = weighted_mean(lambda values: values)
            deviation = weighted_mean(lambda values: (values - mean) ** 2) ** 0.5
        if deviation <= abs(mean) * 1e-14:
            deviation = 2 * unit_if_constant
        if not 0 < deviation < math.inf:
            raise ValueError(f"The label {column!r} has a deviation of {deviation}. Rescale it.")
        # Rounding hides the order of the sums, which depends on how the rows lie in files.
        digits = 4 - math.floor(math.log10(deviation))
        return cls(column, round(mean, digits), round(deviation / 2, digits))

    def refitted(self, read_labels: ReadLabels) -> Self:
        return self.fit(self.column, read_labels, unit_if_constant=self.unit)

    def describe(self, constant: Sequence[float]) -> str:
        return f"{self.column!r} as a quantity (mean {self.mean:g}); see --task"

    def encode(self, cells: Cells) -> NDArray[np.float32]:
        return ((_parse(self.column, cells) - self.mean) / self.unit).astype(np.float32)

    def decode(self, encoded: Floats) -> NDArray[np.float64]:
        return encoded.astype(np.float64) * self.unit + self.mean

    @staticmethod
    def loss(outputs: jax.Array, labels: jax.Array) -> jax.Array:
        predictions = outputs[..., 0]
        targets = jnp.broadcast_to(labels, predictions.shape)
        return optax.losses.squared_error(predictions, targets) * (_CURVATURE / 2)

    @staticmethod
    def loss_curvature(outputs: jax.Array) -> jax.Array:
        return jnp.full_like(outputs, _CURVATURE)

    def initial_bias(self, constant: Sequence[float], num_rows: int) -> float:
        # The labels are encoded about their mean.
        return 0.0

    def strata(self, labels: Floats) -> Integers:
        return np.zeros(len(labels), int)

    def predict(self, outputs: Floats) -> Floats:
        return self.decode(outputs[:, 0])

    def mean_loss(self, criterion: float) -> float:
        return (criterion / self.unit) ** 2 * _CURVATURE / 2

    def new_metrics(self) -> Metrics:
        return RegressionMetrics()

    def metric_inputs(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        return self.predict(outputs), self.decode(labels)

    def label_sums(self, labels: Floats, weights: Floats) -> Floats:
        return np.array([weights @ labels, weights @ np.square(labels)])

    def best_constant(self, means: Floats) -> Floats:
        return means[:1]

    def constant_metrics(self, means: Floats, constant: Sequence[float]) -> dict[str, float]:
        mean, mean_square = means
        squared_error = mean_square - 2 * constant[0] * mean + constant[0] ** 2
        return {"rmse": self.unit * float(max(squared_error, 0)) ** 0.5}

    def calibration_pairs(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        return self.metric_inputs(outputs, labels)


def _parse(column: str, cells: Cells) -> NDArray[np.float64]:
    is_word = np.isnan(cells.numbers)
    if cells.count(is_word):
        raise ValueError(
            f"The label {column!r} is a quantity, but has the value "
            f"{cells.example(is_word)[:40]!r}. Correct it."
        )
    return cells.numbers[cells.codes]
