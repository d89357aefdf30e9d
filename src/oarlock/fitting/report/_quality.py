"""Computes ROC curves and calibration, in few enough points to store.

The functions take a model's outputs, the encoded labels and the weights of some rows.
"""

import numpy as np

from oarlock.data.cells import Floats, Mask
from oarlock.fitting.report._findings import CalibrationBin, Roc
from oarlock.models.auc import auc
from oarlock.models.heads import Head

_MAX_ROC_POINTS = 200
_MAX_BINS = 20
_ROWS_PER_BIN = 100


def roc_curves(head: Head, outputs: Floats, labels: Floats, weights: Floats) -> list[Roc]:
    """Returns a curve for the positive class, or for each of the commonest of several."""
    curves = []
    for name, has_class, scores in head.one_against_rest(outputs, labels, weights):
        area = auc(has_class, scores, weights)
        if area is not None:
            share = float(np.average(has_class, weights=weights))
            curves.append(Roc(name, share, area, _roc_points(has_class, scores, weights)))
    return curves


def calibration(
    head: Head, outputs: Floats, labels: Floats, weights: Floats
) -> list[CalibrationBin]:
    """Sorts the rows by their prediction into bins of about equal size."""
    predicted, actual = head.calibration_pairs(outputs, labels)
    count = min(_MAX_BINS, max(2, len(labels) // _ROWS_PER_BIN))
    # Binning by value keeps the order of the rows from setting equal predictions apart.
    bins = np.searchsorted(np.quantile(predicted, np.arange(1, count) / count), predicted)
    totals = np.bincount(bins, weights)
    predicted_sums = np.bincount(bins, weights * predicted)
    actual_sums = np.bincount(bins, weights * actual)
    rows = np.bincount(bins)
    return [
        CalibrationBin(predicted_sums[n] / totals[n], actual_sums[n] / totals[n], int(rows[n]))
        for n in np.flatnonzero(totals)
    ]


def _roc_points(has_class: Mask, scores: Floats, weights: Floats) -> list[tuple[float, float]]:
    ranks = np.unique(-scores, return_inverse=True)[1]

    def cumulative_share(is_counted: Mask) -> Floats:
        totals = np.bincount(ranks, weights * is_counted)
        return np.append(np.float64(0), totals.cumsum() / totals.sum())

    x = cumulative_share(~has_class)
    y = cumulative_share(has_class)
    # The points are evenly spread along the curve, with both ends of any long straight piece.
    ends = np.searchsorted(x + y, np.linspace(0, 2, _MAX_ROC_POINTS // 2)).clip(1, len(x) - 1)
    kept = np.union1d(ends - 1, ends)
    return list(zip(x[kept].round(4).tolist(), y[kept].round(4).tolist(), strict=True))
