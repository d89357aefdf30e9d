"""The head for a label with two classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np
import optax
from numpy.typing import NDArray

from oarlock.data.cells import Cells, Floats
from oarlock.models.activations import sigmoid
from oarlock.models.heads._classification import ClassificationHead
from oarlock.models.heads._head import ClassScores, ClassValue
from oarlock.models.metrics import BinaryMetrics, Metrics

_SYNONYMS = dict.fromkeys(["true", "t", "yes", "y"], "1")
_SYNONYMS |= dict.fromkeys(["false", "f", "no", "n"], "0")


def normalize_class(text: str) -> str:
    """Folds the letter case, and spells words such as "yes" and "false" as 1 and 0."""
    folded = text.casefold()
    return _SYNONYMS.get(folded, folded.removeprefix("+"))


@dataclass(frozen=True)
class BinaryHead(ClassificationHead):
    """The one output is the logit of the positive class, and a prediction is its probability.

    Attributes:
        negative: The text of the negative class, after `normalize_class`.
        positive: That of the positive class.
        classes: The two in the data's own spelling and type. Format version 2 has none.
    """

    column: str
    negative: str
    positive: str
    classes: list[ClassValue] | None = None
    task: Literal["binary"] = "binary"

    headline_metrics = "auc", "log_loss"
    calibration_titles = "Predicted probability", "Share of positives"

    @property
    def class_values(self) -> list[ClassValue]:
        return [self.negative, self.positive] if self.classes is None else list(self.classes)

    def describe(self, constant: Sequence[float]) -> str:
        return f"{self.column!r} = {self.positive} ({constant[1]:.1%} of rows)"

    def encode(self, cells: Cells) -> NDArray[np.float32]:
        numbers = {self.negative: 0, self.positive: 1}
        if numbers.keys() == {"0", "1"}:
            numbers["-1"] = numbers["0"]
        return self._encode_classes(cells, numbers, normalize_class)

    @staticmethod
    def loss(outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.losses.sigmoid_binary_cross_entropy(outputs[..., 0], labels)

    @staticmethod
    def loss_curvature(outputs: jax.Array) -> jax.Array:
        probabilities = jax.nn.sigmoid(outputs)
        return probabilities * (1 - probabilities)

    def initial_bias(self, constant: Sequence[float], num_rows: int) -> float:
        negative, positive = self._log_shares(constant, num_rows)
        return positive - negative

    def predict(self, outputs: Floats) -> Floats:
        return sigmoid(outputs[:, 0])

    def class_logits(self, outputs: Floats) -> Floats:
        return np.hstack([np.zeros_like(outputs), outputs])

    def new_metrics(self) -> Metrics:
        return BinaryMetrics()

    def metric_inputs(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        return outputs[:, 0], labels

    def constant_metrics(self, means: Floats, constant: Sequence[float]) -> dict[str, float]:
        squared_error = means[1] * constant[0] ** 2 + means[0] * constant[1] ** 2
        shared = super().constant_metrics(means, constant)
        return {"auc": 0.5, **shared, "rmse": float(squared_error) ** 0.5}

    def calibration_pairs(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        return self.predict(outputs), labels

    def one_against_rest(
        self, outputs: Floats, labels: Floats, weights: Floats
    ) -> list[ClassScores]:
        return [ClassScores(self.positive, labels == 1, outputs[:, 0])]
