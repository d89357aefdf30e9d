"""Exact metrics over any number of rows, in float64 and in bounded memory."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock.models.activations import sigmoid
from oarlock.models.auc import StreamingAuc


class Metrics(Protocol):
    """Accumulates an evaluation's batches, and then gives its figures by name."""

    def update(self, *args: Any, **keywords: Any) -> None:
        """Takes the loss function's outputs for the real rows of one batch, as NumPy arrays."""

    def result(self) -> dict[str, float | None]:
        """Returns the figures for all rows so far. None stands for one that is not defined."""


class RegressionMetrics:
    """Measures predictions of a quantity. Pass the class itself as a trainer's `metrics`.

    Example:
        >>> import oarlock as ol
        >>> metrics = ol.training.RegressionMetrics()
        >>> metrics.update(predictions=[2.0, 4.0], labels=[1.0, 3.0])
        >>> metrics.result()
        {'calibration': 1.5, 'rmse': 1.0}
    """

    def __init__(self) -> None:
        self._means = _WeightedMeans(3)

    def update(
        self, predictions: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        """Adds some rows.

        Args:
            predictions: Of shape [rows]. Axes of length 1 are ignored in all three arguments.
            labels: The true values, of the same shape.
            weights: How much each row counts, of the same shape. The default is 1 for each.

        Raises:
            ValueError: If the shapes differ.
        """
        predictions, labels, weights = _as_vectors(predictions, labels, weights)
        self._means.add(weights, np.square(predictions - labels), predictions, labels)

    def result(self) -> dict[str, float | None]:
        """Computes the figures for all rows so far.

        Returns:
            `rmse`, and `calibration`: the mean prediction over the mean label, or None if the
            mean label is 0.

        Raises:
            ValueError: If no row has any weight.
        """
        squared_error, prediction, label = self._means.result()
        return {"calibration": prediction / label if label else None, "rmse": squared_error**0.5}


class BinaryMetrics:
    """Measures the logits of two classes. Pass the class itself as a trainer's `metrics`.

    Example:
        >>> import oarlock as ol
        >>> metrics = ol.training.BinaryMetrics()
        >>> metrics.update(logits=[2.0, 0.5, -1.0, -3.0], labels=[1, 0, 1, 0])
        >>> figures = metrics.result()
        >>> figures["auc"], figures["accuracy"], round(figures["log_loss"], 3)
        (0.75, 0.5, 0.616)
    """

    def __init__(self) -> None:
        self._probability_metrics = RegressionMetrics()
        self._auc = StreamingAuc()
        self._means = _WeightedMeans(2)

    def update(
        self, logits: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        """Adds some rows.

        Args:
            logits: The log-odds of the positive class, of shape [rows]. Axes of length 1 are
                ignored in all three arguments.
            labels: 0 or 1, of the same shape.
            weights: How much each row counts, of the same shape. The default is 1 for each.

        Raises:
            ValueError: If the shapes differ, or if a label is neither 0 nor 1.
        """
        logits, labels, weights = _as_vectors(logits, labels, weights)
        invalid = labels[(labels != 0) & (labels != 1)]
        if len(invalid):
            raise ValueError(f"BinaryMetrics needs labels of 0 and 1, got {invalid[0]:g}.")
        is_positive = labels == 1
        self._probability_metrics.update(sigmoid(logits), labels, weights)
        self._auc.add(is_positive, logits, weights)
        losses = np.logaddexp(0, np.where(is_positive, -logits, logits))
        self._means.add(weights, losses, (logits > 0) == is_positive)

    def result(self) -> dict[str, float | None]:
        """Computes the figures. Call it once, after the last `update`.

        Returns:
            `auc`, which is exact, or None if the rows have only one class; `log_loss` in nats;
            `accuracy` at a probability of one half; and the `calibration` and `rmse` of the
            probabilities, as `RegressionMetrics` has them.

        Raises:
            ValueError: If no row has any weight.
        """
        log_loss, accuracy = self._means.result()
        figures = {"auc": self._auc.result().auc, "log_loss": log_loss, "accuracy": accuracy}
        return figures | self._probability_metrics.result()


class ClassMetrics:
    """Gives the `log_loss` and the `accuracy` of a prediction among several classes."""

    def __init__(self) -> None:
        self._means = _WeightedMeans(2)

    def update(
        self, logits: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        """Adds logits of shape [rows, classes], with the number of each row's class."""
        logits = np.asarray(logits, np.float64)
        likeliest, labels, weights = _as_vectors(logits.argmax(1), labels, weights)
        true_logits = logits[np.arange(len(logits)), labels.astype(int)]
        self._means.add(weights, np.logaddexp.reduce(logits, 1) - true_logits, likeliest == labels)

    def result(self) -> dict[str, float | None]:
        log_loss, accuracy = self._means.result()
        return {"log_loss": log_loss, "accuracy": accuracy}


class _WeightedMeans:
    """Keeps the running means of a fixed number of quantities."""

    def __init__(self, count: int) -> None:
        self._weight = 0.0
        self._sums = np.zeros(count)

    def add(
        self, weights: NDArray[np.float64], *quantities: NDArray[np.float64 | np.bool_]
    ) -> None:
        self._weight += weights.sum()
        self._sums += [(weights * quantity).sum() for quantity in quantities]

    def result(self) -> list[float]:
        if not self._weight:
            raise ValueError("The rows to evaluate have no weight.")
        return (self._sums / self._weight).tolist()


def _as_vectors(
    predictions: ArrayLike, labels: ArrayLike, weights: ArrayLike | None
) -> list[NDArray[np.float64]]:
    """Flattens the three, after checking that none would be broadcast against the others."""
    predictions = np.asarray(predictions, np.float64)
    labels = np.asarray(labels, np.float64)
    weights = np.ones_like(labels) if weights is None else np.asarray(weights, np.float64)
    for name, values in ("predictions", predictions), ("weights", weights):
        if values.squeeze().shape != labels.squeeze().shape:
            raise ValueError(
                f"The {name} have shape {values.shape}, but the labels have {labels.shape}."
            )
    return [predictions.ravel(), labels.ravel(), weights.ravel()]
