import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock.training import BinaryMetrics, RegressionMetrics, _metrics


def by_pairs(labels, scores):
    return np.mean((np.sign(scores[labels][:, None] - scores[~labels]) + 1) / 2)


def measured(kind, *columns, parts=1):
    metrics = kind()
    for part in zip(*(np.array_split(column, parts) for column in columns), strict=True):
        metrics.update(*part)
    return metrics.result()


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), max_size=40))
def test_auc_counts_every_pair(rows):
    labels, scores = map(np.array, zip((True, 2), (False, 3), *rows, strict=True))
    result = measured(BinaryMetrics, scores, labels, parts=2)
    assert result["auc"] == pytest.approx(by_pairs(labels, scores), abs=1e-15)


def test_auc_stays_exact_on_disk_and_cleans_up(monkeypatch, tmp_path):
    monkeypatch.setattr(_metrics, "_ROWS_IN_MEMORY", 100)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    rng = np.random.default_rng(0)
    labels, scores = rng.random(1010) < 0.3, rng.normal(size=1010).round(1)  # with 0.0 and -0.0
    metrics = BinaryMetrics()
    for rows in np.array_split(np.arange(1010), 31):
        metrics.update(scores[rows], labels[rows])
    assert list(tmp_path.iterdir())
    assert metrics.result()["auc"] == pytest.approx(by_pairs(labels, scores), abs=1e-15)
    assert not list(tmp_path.iterdir())


def test_confident_mistakes_cost_their_exact_loss():
    result = measured(BinaryMetrics, np.float32([[-200], [0], [-200]]), [1, 0, 0], parts=2)
    expected = {"auc": 0.25, "log_loss": (200 + np.log(2)) / 3, "accuracy": 2 / 3}
    assert result == pytest.approx(expected | {"calibration": 0.5, "rmse": (1.25 / 3) ** 0.5})


def test_regression_and_bad_input():
    result = measured(RegressionMetrics, [1, 2, 6], [1, 5, 2], parts=2)
    assert result == pytest.approx({"rmse": (25 / 3) ** 0.5, "calibration": 9 / 8})
    with pytest.raises(ValueError, match="labels of 0 and 1, got -1"):
        BinaryMetrics().update([0.5], [-1])
    with pytest.raises(ValueError, match=r"shape \(2, 2\), but the labels have \(2,\)"):
        RegressionMetrics().update(np.eye(2), [0, 1])
