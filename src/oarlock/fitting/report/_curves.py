"""ROC and calibration, in few enough points to store."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.fitting.report._findings import Bin, Roc
from oarlock.models._heads import class_probabilities, probabilities
from oarlock.models.auc import auc
from oarlock.models.schema._labels import Binary, Classes, Label

_POINTS, _CLASSES = 200, 8
_MOST_BINS, _ROWS_IN_A_BIN = 20, 100


def rocs(label: Label, outputs: Any, labels: Any, weights: Any) -> list[Roc]:
    """For the positive class, or for the commonest of several."""
    if isinstance(label, Binary):
        each = [(label.positive, labels == 1, outputs[:, 0])]
    elif isinstance(label, Classes):
        chances, totals = class_probabilities(outputs), np.bincount(labels.astype(int), weights)
        commonest = np.argsort(-totals, kind="stable")[:_CLASSES]
        each = [(label.names[n], labels == n, chances[:, n]) for n in commonest]
    else:
        return []
    return [
        Roc(name, np.average(is_own, weights=weights), area, _roc(is_own, scores, weights))
        for name, is_own, scores in each
        if (area := auc(is_own, scores, weights)) is not None
    ]


def calibration(label: Label, outputs: Any, labels: Any, weights: Any) -> list[Bin]:
    """Means in bins of about equal size. Of several classes, it is for the likeliest."""
    if isinstance(label, Binary):
        predicted, actual = probabilities(outputs[:, 0]), labels
    elif isinstance(label, Classes):
        predicted, actual = class_probabilities(outputs).max(1), outputs.argmax(1) == labels
    else:
        predicted, actual = label.decode(outputs[:, 0]), label.decode(labels)
    count = min(_MOST_BINS, max(2, len(labels) // _ROWS_IN_A_BIN))
    # By value, so that the order of the rows cannot set equal predictions apart.
    bins = np.searchsorted(np.quantile(predicted, np.arange(1, count) / count), predicted)
    totals, *sums = (np.bincount(bins, weights * own) for own in (1, predicted, actual))
    return [
        Bin(sums[0][n] / totals[n], sums[1][n] / totals[n], int((bins == n).sum()))
        for n in np.flatnonzero(totals)
    ]


def _roc(is_own: NDArray[np.bool_], scores: Any, weights: Any) -> list[tuple[float, float]]:
    ranks = np.unique(-scores, return_inverse=True)[1]
    counts = (np.bincount(ranks, weights * own) for own in (~is_own, is_own))
    x, y = (np.append(0, own.cumsum() / own.sum()) for own in counts)
    # Evenly along the curve, and with both ends of any long straight piece.
    ends = np.searchsorted(x + y, np.linspace(0, 2, _POINTS // 2)).clip(1, len(x) - 1)
    kept = np.union1d(ends - 1, ends)
    return list(zip(x[kept].round(4).tolist(), y[kept].round(4).tolist(), strict=True))
