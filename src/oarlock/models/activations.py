"""Turns logits into probabilities on the host, in float64 and without overflow."""

import numpy as np
from numpy.typing import NDArray


def sigmoid(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def softmax(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    """Normalises over the last axis."""
    exact = logits.astype(np.float64)
    return np.exp(exact - np.logaddexp.reduce(exact, -1, keepdims=True))
