"""Exact metrics over any number of rows, in float64 and in bounded memory."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from oarlock.models._heads import probabilities
from oarlock.models.auc import Auc


class Metrics(Protocol):
    """Gets the loss function's outputs for the real rows of each batch, as NumPy arrays."""

    def update(self, *args: Any, **keywords: Any) -> None: ...

    def result(self) -> dict[str, float | None]: ...


class _Means:
    def __init__(self, count: int) -> None:
        self._weight, self._sums = 0.0, np.zeros(count)

    def add(self, weights: NDArray[np.float64], *values: Any) -> None:
        self._weight += weights.sum()
        self._sums += [(weights * own).sum() for own in values]

    def result(self) -> list[float]:
        if not self._weight:
            raise ValueError("The rows to evaluate have no weight.")
        return (self._sums / self._weight).tolist()


class RegressionMetrics:
    """`rmse`, and `calibration`: the mean prediction over the mean label, or None if that is 0."""

    def __init__(self) -> None:
        self._means = _Means(3)

    def update(self, predictions: Any, labels: Any, weights: Any = None) -> None:
        predictions, labels, weights = _paired(predictions, labels, weights)
        self._means.add(weights, np.square(predictions - labels), predictions, labels)

    def result(self) -> dict[str, float | None]:
        square, predicted, labelled = self._means.result()
        return {"calibration": predicted / labelled if labelled else None, "rmse": square**0.5}


class BinaryMetrics:
    """`auc` (None for one class), `log_loss`, `accuracy`, `calibration` and `rmse`."""

    def __init__(self) -> None:
        self._of_probabilities, self._auc, self._means = RegressionMetrics(), Auc(), _Means(2)

    def update(self, logits: Any, labels: Any, weights: Any = None) -> None:
        logits, labels, weights = _paired(logits, labels, weights)
        if len(others := labels[(labels != 0) & (labels != 1)]):
            raise ValueError(f"BinaryMetrics needs labels of 0 and 1, got {others[0]:g}.")
        is_positive = labels == 1
        self._of_probabilities.update(probabilities(logits), labels, weights)
        self._auc.add(is_positive, logits, weights)
        losses = np.logaddexp(0, np.where(is_positive, -logits, logits))
        self._means.add(weights, losses, (logits > 0) == is_positive)

    def result(self) -> dict[str, float | None]:
        own = dict(zip(("log_loss", "accuracy"), self._means.result(), strict=True))
        return {"auc": self._auc.result()[0], **own, **self._of_probabilities.result()}


class ClassMetrics:
    """`log_loss` and `accuracy`, from logits of shape [rows, classes] and numbers of classes."""

    def __init__(self) -> None:
        self._means = _Means(2)

    def update(self, logits: Any, labels: Any, weights: Any = None) -> None:
        logits = np.asarray(logits, np.float64)
        chosen, labels, weights = _paired(logits.argmax(1), labels, weights)
        losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), labels.astype(int)]
        self._means.add(weights, losses, chosen == labels)

    def result(self) -> dict[str, float | None]:
        return dict(zip(("log_loss", "accuracy"), self._means.result(), strict=True))


def _paired(predictions: Any, labels: Any, weights: Any) -> list[NDArray[np.float64]]:
    a, b = (np.asarray(x, np.float64) for x in (predictions, labels))
    c = np.ones_like(b) if weights is None else np.asarray(weights, np.float64)
    for what, own in (("predictions", a), ("weights", c)):
        if own.squeeze().shape != b.squeeze().shape:
            raise ValueError(f"The {what} have shape {own.shape}, but the labels have {b.shape}.")
    return [a.ravel(), b.ravel(), c.ravel()]
