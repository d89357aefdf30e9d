import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock.models import auc
from oarlock.models.metrics import ClassMetrics
from oarlock.training import BinaryMetrics, RegressionMetrics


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
    monkeypatch.setattr(auc, "_ROWS_IN_MEMORY", 100)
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


@pytest.mark.parametrize("kind", [BinaryMetrics, RegressionMetrics, ClassMetrics])
def test_a_weight_counts_as_that_many_copies(kind):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(50, 2) if kind is ClassMetrics else 50).round(1)
    labels, weights = rng.integers(0, 2, 50), rng.integers(0, 4, 50)
    copies = measured(kind, scores.repeat(weights, 0), labels.repeat(weights))
    assert measured(kind, scores, labels, weights, parts=3) == pytest.approx(copies)


def test_classes():
    result = measured(ClassMetrics, np.log([[1, 1, 2], [6, 1, 1]]), [2, 1])
    assert result == pytest.approx({"log_loss": np.log(2 * 8) / 2, "accuracy": 0.5})


def test_auc_by_group_weighs_the_groups_that_have_both_classes():
    rng = np.random.default_rng(0)
    labels, scores, groups = (
        rng.random(200) < 0.3,
        rng.normal(size=200).round(1),
        rng.integers(0, 40, 200),
    )
    mixed = [groups == g for g in range(40) if len(set(labels[groups == g])) == 2]
    aucs = [by_pairs(labels[in_group], scores[in_group]) for in_group in mixed]
    found = auc.StreamingAuc()
    found.add(labels, scores, np.ones(200), groups)
    assert found.result() == (pytest.approx(np.average(aucs, weights=np.sum(mixed, 1))), len(mixed))
    assert len(mixed) < 35
