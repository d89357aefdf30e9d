"""Exact metrics of a binary model, in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def probabilities(logits: NDArray[Any]) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def auc(labels: NDArray[np.bool_], scores: NDArray[Any]) -> float:
    """The chance that a positive row outscores a negative one, with a tie counting half."""
    positives, negatives = np.sort(scores[labels]), np.sort(scores[~labels])
    below, up_to = (np.searchsorted(negatives, positives, side) for side in ("left", "right"))
    return int(below.sum() + up_to.sum()) / (2 * len(positives) * len(negatives))


def summarize(labels: NDArray[np.bool_], logits: NDArray[Any]) -> dict[str, float]:
    margins = np.where(labels, logits, -logits).astype(np.float64)
    return {
        "rows": len(labels),
        "auc": auc(labels, probabilities(logits)),
        "log_loss": float(np.logaddexp(0, -margins).mean()),
        "accuracy": float(((logits > 0) == labels).mean()),
    }
