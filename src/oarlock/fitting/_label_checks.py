"""Compares a retrain's labels with the previous model's predictions, to notice a broken day."""

import numpy as np

from oarlock.data.cells import Floats, Mask
from oarlock.fitting.ingest import effective_weights
from oarlock.models.activations import softmax
from oarlock.models.heads import Head

#: Fewer rows than this tell nothing.
_MIN_ROWS = 30
#: Labels follow a good model's predictions with a slope of 1, and shuffled ones with 0. They are
#: suspect below this slope, if that is also this many standard errors below 1.
_MIN_SLOPE = 0.3
_STANDARD_ERRORS = 3.5
#: A class is suspect if it is this many times rarer or commoner than predicted.
_MAX_CLASS_RATIO = 20
#: The slope is not measured with fewer rows than this outside the commonest class.
_MIN_MINORITY_ROWS = 10
#: A quantity is suspect if its mean error is this many of the training rows' standard deviations.
_MAX_ERROR = 5


def find_label_problem(head: Head, outputs: Floats, labels: Floats, weights: Floats) -> str | None:
    """Returns the end of a sentence about "the labels" if they look broken, and otherwise None.

    Args:
        head: The previous model's head.
        outputs: That model's outputs for some new rows.
        labels: Their encoded labels.
        weights: Their weights.
    """
    if len(labels) < _MIN_ROWS:
        return None
    check = _check_classes if head.is_classification else _check_quantity
    return check(head, outputs.astype(np.float64), labels, effective_weights(weights))


def _check_quantity(head: Head, outputs: Floats, labels: Floats, weights: Floats) -> str | None:
    # An encoded quantity has a standard deviation of 2.
    errors = np.abs(outputs[:, 0] - labels) / 2
    if np.average(errors, weights=weights) > _MAX_ERROR:
        return "are far from all that the model has seen, as if their unit had changed"
    return _check_slope(outputs, labels[:, None], weights)


def _check_classes(head: Head, outputs: Floats, labels: Floats, weights: Floats) -> str | None:
    logits = head.class_logits(outputs)
    one_hot = labels[:, None] == np.arange(logits.shape[1])
    counts = weights @ one_hot
    expected_counts = weights @ softmax(logits)
    for name, count, expected in zip(head.class_values, counts, expected_counts, strict=True):
        if max(count, expected) > _MAX_CLASS_RATIO * max(min(count, expected), 1):
            return (
                f"have the class {name!r} in {count:,.0f} rows, where {expected:,.0f} are expected"
            )
    if counts.sum() - counts.max() < _MIN_MINORITY_ROWS:
        return None
    # A day's rate of each class may well differ, so the predictions are first brought to it.
    for _ in range(10):
        logits = logits + np.log((counts + 1e-3) / (weights @ softmax(logits) + 1e-3))
    return _check_slope(softmax(logits), one_hot, weights)


def _check_slope(predicted: Floats, actual: Floats | Mask, weights: Floats) -> str | None:
    """Regresses what happened on what was predicted. Both have the shape [rows, outputs]."""
    x = predicted - np.average(predicted, 0, weights)
    y = actual - np.average(actual, 0, weights)
    variation = weights @ np.square(x).sum(1)
    if variation < 1e-9:
        return None
    slope = weights @ (x * y).sum(1) / variation
    standard_error = np.linalg.norm(weights * (x * (y - slope * x)).sum(1)) / variation
    margin = _STANDARD_ERRORS * standard_error
    if slope >= _MIN_SLOPE or 1 - slope <= margin:
        return None
    if slope < -_MIN_SLOPE and -slope > margin:
        return "run against the previous model's predictions, as if they had been reversed"
    return "do not follow the previous model's predictions, as if they had been shuffled"
