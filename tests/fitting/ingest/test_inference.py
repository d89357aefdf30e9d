import json

import numpy as np
import pytest

from oarlock.data import database
from oarlock.fitting.ingest._analysis import analyse, apply_analysis
from oarlock.fitting.ingest._counting import TrainingColumns
from oarlock.fitting.ingest._inference import infer_schema
from oarlock.models.heads import BinaryHead, RegressionHead
from oarlock.models.schema import (
    FORMAT_VERSION,
    UNKNOWN_ID,
    ValueAudit,
    schema_from_json,
    schema_to_json,
)
from tests.data.tables import cells

LABEL = BinaryHead("y", "0", "1")


def fitted(label=LABEL, use=None, max_values=10_000, **columns):
    sample = {name: cells(values) for name, values in columns.items()}
    rows = len(next(iter(sample.values())))
    weights = np.ones(rows)

    def read(name):
        for half in slice(rows // 2), slice(rows // 2, None):
            yield sample[name][half], weights[half]

    training = TrainingColumns(read, rows, sample, weights, database.shared(), 2, max_values)
    return *infer_schema(training, label, {name: use for name in sample if name != "y"}, []), sample


def feature_ids(schema, values):
    return schema.encode_features({"c": cells(values)}).ids


@pytest.mark.parametrize(
    ("values", "use", "detail"),
    [
        (["a", "b"] * 10, "category", "2 values"),
        ([3, 40, 500, None] * 5, "both", "25.0% missing"),
        ([0.5, 1.5] * 10, "number", "0.5 to 1.5"),
        (range(20), "number", "0 to 19"),
        (range(200), "ignore", "a row number"),
        ([*[0.5, 1.5] * 10, "oops"], "number", "0.5 to 1.5"),
        (["762", "1,076"] * 10, "category", "such as '1,076', are text, since"),
        ([f"${i}.50" for i in range(20)], "ignore", "such as '$0.50', are text, since"),
        ([1, 2, 3, "low"] * 5, "category", "such as 'low', are not numbers"),
        ([10**19, 10**19 + 1] * 10, "category", "2 values"),
        (["1e500000", "2e500000"] * 10, "category", "2 values"),
        (["x"] + [None] * 19, "category", "95.0% missing"),
        ([f"row{i}" for i in range(20)], "ignore", "no value repeats"),
        (["x"] * 20, "ignore", "always the same"),
        ([7] * 20, "ignore", "always the same"),
        ([None] * 20, "ignore", "always missing"),
        (["Action|Comedy", "Comedy", "Drama | Action", None] * 5, "list", "3 items"),
        ([f"2024-05-0{1 + i % 3} {i:02}:00" for i in range(20)], "time", "3 days, 3 weekdays"),
        (["1/2/2024", "2/1/2024"] * 10, "category", "Write them as 2024-05-31"),
        (["01-Feb-24", "1 March 2024"] * 10, "category", "Write them as 2024-05-31"),
        (["Feb 1, 2024", "March 12, 2024"] * 10, "category", "Write them as 2024-05-31"),
    ],
)
def test_how_a_column_is_used(values, use, detail):
    decision = fitted(c=values, other=(["p", "q"] * 100)[: len(values)])[1][0]
    assert decision.use == use
    assert detail in decision.detail


def test_a_stray_word_is_mentioned(capsys):
    schema, _, sample = fitted(c=[*[0.5, 1.5] * 10, "oops"])
    audit = ValueAudit(schema, is_training=True)
    audit.add(sample, schema.encode(sample))
    audit.report()
    assert capsys.readouterr().err == (
        "'c': 1 of 21 values, such as 'oops', are not numbers, and count as missing.\n"
    )


def test_categories_keep_ids_apart_and_pool_the_rest():
    schema = fitted(use="category", c=[7, 2**32 + 7, "007", None] * 2 + ["once"])[0]
    ids = feature_ids(schema, [7, 2**32 + 7, "007", None, "once", "new"])[0].tolist()
    assert sorted(ids[:4]) == [1, 2, 3, 4]
    assert ids[4:] == [UNKNOWN_ID, UNKNOWN_ID]
    assert schema.categorical[0].num_ids == 5


def test_too_many_values_are_hashed_and_that_is_said():
    values = [f"v{i}" for i in range(60)]
    schema, (decision,), _ = fitted(max_values=50, c=values * 2)
    assert decision.detail == "too many values, so hashed into 100 rows"
    ids = feature_ids(schema, values)[0]
    assert len(set(ids)) > 35 and ids.max() < schema.categorical[0].num_ids


def test_a_list_is_a_bag_of_its_items():
    schema = fitted(c=["a|b|c", "b", "c|a"] * 2)[0]
    ids, (weights,), _ = schema.encode_features({"c": cells(["c | new", None, "b|"])})
    assert ids[1].tolist() == [[UNKNOWN_ID, 3, 0], [0, 0, 0], [2, 0, 0]]
    np.testing.assert_allclose(weights, [[0.5**0.5, 0.5**0.5, 0], [0, 0, 0], [1, 0, 0]], rtol=1e-6)


@pytest.mark.parametrize("label", [LABEL, RegressionHead("y", 0, 1)], ids=["binary", "quantity"])
def test_planted_effects_and_the_one_real_cross_are_found(label):
    rng = np.random.default_rng(0)
    ids = {
        name: rng.integers(0, n, 30_000)
        for name, n in {"a": 300, "b": 20, "c": 20, "d": 5000}.items()
    }
    logits = rng.normal(0, 0.8, 300)[ids["a"]] + rng.normal(0, 0.5, (20, 20))[ids["b"], ids["c"]]
    y = (
        (logits > rng.logistic(size=30_000)) * 1
        if label == LABEL
        else logits + rng.normal(0, 2, 30_000)
    )
    schema, _, sample = fitted(label, "category", y=y, **ids)
    analysis = analyse(schema, sample, np.ones(30_000), with_crosses=True)
    schema = apply_analysis(schema, sample, analysis)
    assert [cross.factors for cross in schema.crosses] == [[(1, 1), (2, 1)]]
    assert schema.prior_stds[0] == pytest.approx(0.8, abs=0.1) and schema.prior_stds[3] < 0.15
    assert schema.prior_stds[-1] == pytest.approx(0.5, abs=0.08)
    assert not analysis.leaks
    crossed = schema.encode(sample)["crosses"][:, 0]
    assert len(set(crossed)) == len(set(zip(crossed, ids["b"], ids["c"], strict=True))) == 400
    stored = schema_from_json(json.loads(json.dumps(schema_to_json(schema))), FORMAT_VERSION)
    assert stored == schema
    np.testing.assert_equal(stored.encode(sample), schema.encode(sample))


def test_columns_that_give_the_label_away_are_named():
    rng = np.random.default_rng(0)
    y, noise = (rng.random(2000) < 0.02) * 1, rng.random(2000)
    leaks = {"revenue": y * noise, "status": np.where(y, "paid", "left")}
    leaks["pages"] = [f"p{i % 7}|{'thanks' if paid else f'q{i % 5}'}" for i, paid in enumerate(y)]
    leaks["paid_at"] = [
        f"2024-05-{1 + i % 9:02} {i % 24:02}:00" if paid else None for i, paid in enumerate(y)
    ]
    schema, _, sample = fitted(y=y, good=y + noise * 2, user=np.arange(2000) // 2, **leaks)
    analysis = analyse(schema, sample, np.ones(2000), with_crosses=False)
    assert sorted(analysis.leaks) == sorted(leaks)
