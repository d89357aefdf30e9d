"""`oarlock.load`, and what its model does besides predicting."""

import itertools
import pickle

import numpy as np
import pyarrow as pa
import pytest

import oarlock as ol
from oarlock.data.in_memory import as_chunk
from oarlock.fitting import _explanation
from tests.serving.test_custom import FIXTURE
from tests.serving.visits import COLUMNS, EXPORT, NAMES, ROWS, SCORES, STORED, assert_scores


@pytest.fixture(scope="module")
def model():
    return ol.load(EXPORT)


def test_a_run_and_an_export_load_as_what_fit_returns(model, tmp_path):
    assert_scores(model.predict(STORED / "rows-v2.csv"))
    np.testing.assert_allclose(ol.load(STORED / "run-v2").predict(ROWS), SCORES, atol=1e-3)
    with pytest.raises(ValueError, match="neither a run nor an export"):
        ol.load(tmp_path)
    with pytest.raises(ValueError, match=r"Use oarlock\.serving\.load"):
        ol.load(FIXTURE)


def test_a_loaded_model_can_be_pickled(model):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict(ROWS), model.predict(ROWS)
    )


@pytest.mark.parametrize("background", [None, ROWS[1:3]])
def test_shares_are_the_mean_gains_over_all_orders(model, background):
    others = background or [dict.fromkeys(NAMES)]
    subsets = [frozenset(x) for size in range(8) for x in itertools.combinations(NAMES, size)]
    mixed = [other | {n: ROWS[0][n] for n in subset} for subset in subsets for other in others]
    value = dict(zip(subsets, model.predict(mixed).reshape(len(subsets), -1).mean(1), strict=True))
    gains = {name: [] for name in NAMES}
    for order in itertools.permutations(NAMES):
        for n, name in enumerate(order):
            gains[name].append(value[frozenset(order[: n + 1])] - value[frozenset(order[:n])])
    expected = {"(baseline)": value[frozenset()]} | {name: np.mean(gains[name]) for name in NAMES}

    shares = model.explain(ROWS, background=background)
    assert {name: values[0] for name, values in shares.items()} == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(sum(shares.values()), model.predict(ROWS), rtol=1e-12)


def test_explain_takes_what_predict_takes(model):
    expected = model.explain(ROWS)
    for rows in COLUMNS, STORED / "rows-v2.csv", pa.table(COLUMNS).to_reader():
        assert_scores(list(model.explain(rows).values()), list(expected.values()))
    assert_scores(list(model.explain(ROWS[2]).values()), [x[2:3] for x in expected.values()])
    assert {values.shape for values in model.explain([]).values()} == {(0,)}
    with pytest.raises(ValueError, match="background has no rows"):
        model.explain(ROWS, background=[])


def test_many_columns_are_exact_for_pairs_in_each_of_several_outputs(monkeypatch):
    monkeypatch.setattr(_explanation, "_CELLS_AT_ONCE", 50_000)
    x = np.random.default_rng(0).integers(1, 9, (7, 20))
    names = [f"x{n}" for n in range(20)]

    def predict(chunk):
        x = np.column_stack([chunk[name].numbers[chunk[name].codes] for name in names])
        return np.column_stack([5 + x.sum(1), x[:, 3] * x[:, 11]])

    zeros = as_chunk(dict.fromkeys(names, 0), names)
    shares = _explanation.explain(
        predict, [as_chunk(dict(zip(names, x.T, strict=True)), names)], [zeros]
    )
    assert shares.pop("(baseline)").tolist() == [[5, 0]] * 7
    halves = np.isin(range(20), [3, 11])[:, None] * (x[:, 3] * x[:, 11] / 2)[None]
    np.testing.assert_allclose(list(shares.values()), np.stack([x.T, halves], -1))
