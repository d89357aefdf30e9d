"""The estimators in scikit-learn's own tools. Each fit takes a second or two, so few are made."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, ShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

import oarlock as ol

EXCEPTIONS = {
    # A fit holds out rows at random, sizes its batches and penalties by their number, and takes
    # stochastic steps. So repeating a row is close to weighing it, but not within 1e-7.
    "check_sample_weight_equivalence_on_dense_data",
    # scikit-learn skips this itself, unless SciPy's array API was turned on before its import.
    "check_array_api_input",
}


def shops(rows):
    """Text with gaps, and a column with the name that the label would get."""
    rng = np.random.default_rng(0)
    shop, price = rng.choice(["north", "south", None], rows), rng.uniform(1, 9, rows)
    is_sold = price + rng.logistic(size=rows) / 2 < np.where(shop == "north", 7, 3)
    return pd.DataFrame({"shop": shop, "Y": price}), is_sold


def test_a_search_over_a_pipeline_gives_a_classifier_that_pickles():
    X, is_sold = shops(2000)
    # Read from a file, these would be one class.
    y = np.where(is_sold, "A", "a")
    pipeline = make_pipeline(FunctionTransformer(), ol.Classifier(model="linear", crosses=False))
    grid = {"classifier__epochs": np.array([10]), "classifier__hidden": [(4, 4)]}
    split = ShuffleSplit(1, test_size=500, random_state=0)
    search = GridSearchCV(pipeline, grid, scoring="roc_auc", cv=split, error_score="raise")
    search.fit(X, y)
    assert search.best_score_ > 0.95
    assert search.classes_.tolist() == ["A", "a"]
    new = pd.DataFrame({"shop": ["north", "south"], "Y": [5, 5]})
    assert search.predict(new).tolist() == ["A", "a"]
    restored = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(restored.predict_proba(X), search.predict_proba(X))
    np.testing.assert_array_equal(
        restored.predict_proba(pl.from_pandas(X)), search.predict_proba(X)
    )
    assert search.best_estimator_[-1].model_.explain(new).keys() == {"(baseline)", "shop", "Y"}
    with pytest.raises(ValueError, match="same order"):
        search.predict(new[["Y", "shop"]])


def test_a_regressor_learns_from_weighted_arrays():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    truth = 100 + np.sin(2 * X[:, 0]) + X[:, 1]
    is_false = rng.random(2000) < 0.3
    y = np.where(is_false, 90, truth) + rng.normal(0, 0.3, 2000)
    regressor = ol.Regressor(model="linear", crosses=False).fit(X, y, np.where(is_false, 0, 0.5))
    assert r2_score(truth, regressor.predict(X)) > 0.9


@pytest.mark.wide
def test_a_class_without_weight_keeps_its_column():
    X, is_sold = shops(2000)
    y = np.where(np.arange(2000) < 50, 5, np.where(is_sold, 7, 3))
    classifier = ol.Classifier(model="linear").fit(X, y, sample_weight=y != 5)
    assert not classifier.predict_proba(X)[:, 1].any()
    assert classifier.score(X[50:], y[50:]) > 0.85
    shares = ol.Classifier(model="linear").fit(X, y).model_.explain(X[:3])
    np.testing.assert_allclose(sum(shares.values()).sum(1), np.ones(3))


@pytest.mark.wide
def test_the_default_model_cross_validates_in_other_processes():
    X, is_sold = shops(2000)
    X = np.column_stack([X["shop"] == "north", X["Y"]])
    pipeline = make_pipeline(StandardScaler(), ol.Classifier())
    assert cross_val_score(pipeline, X, is_sold, cv=2, n_jobs=2, error_score="raise").min() > 0.85


def checks():
    for estimator in ol.Classifier(model="linear"), ol.Regressor(model="linear"):
        for _, check in estimator_checks_generator(estimator):
            name = getattr(check.func, "func", check.func).__name__
            if name not in EXCEPTIONS:
                yield pytest.param(estimator, check, id=f"{type(estimator).__name__}-{name}")


@pytest.mark.wide
# The checks' tables are tiny or random, and `fit` says so.
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("estimator", "check"), list(checks()))
def test_scikit_learns_checks(estimator, check):
    check(estimator)
