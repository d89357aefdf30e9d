"""`oarlock.fit`. Compiling is slow, so each model is tried with one head and one kind of input."""

import json
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import oarlock as ol
from oarlock.models.auc import auc

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def draw(rows, seed):
    """Columns, and a score of which no sum of their own effects explains the second part."""
    rng = np.random.default_rng(seed)
    shop, item, price = rng.integers(0, 6, rows), rng.integers(0, 6, rows), rng.random(rows)
    score = 2 * price - 1 + np.where(shop % 2 == item % 2, 1, -1)
    return {"shop": shop, "item": [f"i{i}" for i in item], "price": price}, score, rng


def test_classes_from_polars_by_dlrm(tmp_path):
    def table(seed):
        columns, score, _ = draw(4000, seed)
        size = np.array(["small", "medium", "large"])[np.digitize(score, [-0.7, 0.7])]
        return pl.DataFrame(columns | {"size": size})

    model, test = ol.fit(table(0), "size", model="dlrm", crosses=False), table(1)
    assert model.classes == ["large", "medium", "small"]
    is_right, chances = model.predict(test) == test["size"].to_numpy(), model.probabilities(test)
    metrics = model.evaluate(test)
    assert metrics["accuracy"] == pytest.approx(is_right.mean())
    assert is_right.mean() > 0.9
    of_truth = chances[np.arange(4000), list(map(model.classes.index, test["size"]))]
    assert metrics["log_loss"] == pytest.approx(-np.log(of_truth).mean(), rel=1e-4)
    model.export(tmp_path / "model")
    np.testing.assert_array_equal(ol.serving.load(tmp_path / "model").probabilities(test), chances)
    with pytest.raises(ValueError, match="one label of two classes"):
        model.evaluate(test, group_by="shop")


def test_a_quantity_from_pandas_by_dcnv2():
    def table(seed):
        columns, score, rng = draw(4000, seed)
        return pd.DataFrame(columns | {"spent": 5000 + 100 * score + rng.normal(0, 30, 4000)})

    model, test = ol.fit(table(0), "spent", model="dcnv2", crosses=False), table(1)
    rmse = np.sqrt(np.square(model.predict(test) - test.spent).mean())
    assert model.evaluate(test)["rmse"] == pytest.approx(rmse, rel=1e-4)
    assert rmse < 1.15 * 30
    with pytest.raises(ValueError, match="no probabilities"):
        model.probabilities(test)


def test_downsampled_negatives_from_arrow_by_fm():
    def table(rows, seed, kept=1):
        columns, score, rng = draw(rows, seed)
        y = rng.random(rows) < 1 / (1 + np.exp(3 - score))
        return pa.table(columns | {"y": y}).filter(y | (rng.random(rows) < kept))

    model = ol.fit(table(40_000, 0, 0.1), "y", model="fm", crosses=False, negative_rate=0.1)
    test = table(40_000, 1)
    y, chances = test["y"].to_numpy(), model.predict(test)
    assert chances.mean() == pytest.approx(y.mean(), rel=0.08)
    assert auc(y, chances) > auc(y, draw(40_000, 1)[1]) - 0.01


def test_weights_lists_and_dates_by_a_linear_model():
    rng = np.random.default_rng(0)
    tags = [rng.choice(list("abcdef"), 2, replace=False).tolist() for _ in range(6000)]
    days = np.datetime64("2024-01-01") + rng.integers(0, 2000, 6000).astype("m8[D]")
    y = np.array(["a" in row for row in tags]) | ~np.is_busday(days)
    # Half of the rows say the opposite, and weigh next to nothing.
    is_false = rng.random(6000) < 0.5
    table = {"tags": tags, "day": days, "y": y ^ is_false, "w": np.where(is_false, 1, 1e4)}
    model = ol.fit(table, "y", model="linear", weight="w")
    rows = {"tags": ["a|b", "c|b", "c|b"], "day": ["2031-01-06", "2031-01-06", "2031-01-05"]}
    assert model.predict(rows).round().tolist() == [1, 0, 1]
    assert model.evaluate(table, weight="w")["auc"] > 0.99
    with pytest.warns(UserWarning, match="worse than a constant"):
        assert model.evaluate(table)["auc"] < 0.6


def test_every_declared_feature_trains_and_serves(tmp_path):
    (tmp_path / "items.txt").write_text("".join(f"i{i}\n" for i in range(6)))
    (tmp_path / "c.toml").write_text("""
    features = [
      {kind = "vocabulary", key = "item", file = "items.txt", table = "items"},
      {kind = "vocabulary", key = "seen", file = "items.txt", table = "items", max_length = 2},
      {kind = "hashed", key = "seen", buckets = 50, weights = "times"},
      {kind = "identity", key = "shop", buckets = 6},
      {kind = "bucketized", key = "price", boundaries = [0.5]},
      {kind = "crossed", keys = ["shop", "item"], buckets = 1000},
      {kind = "numeric", key = "times", width = 2},
    ]
    """)
    columns, score, rng = draw(5000, 0)
    seen, times = rng.integers(0, 6, (5000, 2)), rng.random((5000, 2))
    score += 2 * (seen[:, 1] == 0) + 2 * times[:, 0] - 1.3
    columns |= {"seen": [f"i{a}|i{b}" for a, b in seen], "times": times.tolist(), "y": score > 0}
    table = pa.table(columns)
    model = ol.fit(table[:4000], "y", config=tmp_path / "c.toml")
    assert list(model.schema.table_sizes.values()) == [6, 50, 6, 2, 1000]
    model.export(tmp_path / "model")
    (tmp_path / "items.txt").unlink()
    served = ol.serving.load(tmp_path / "model")
    assert auc(score[4000:] > 0, served.predict(table[4000:])) > 0.97
    assert served.predict(table[:1].to_pylist()[0]) == pytest.approx(model.predict(table[:1]))
    assert served.predict(table[:2].to_pydict()) == pytest.approx(model.predict(table[:2]))


def test_a_mistake_names_the_way_out():
    table = {"y": [0, 1] * 5, "x": list("aabbccddee")}
    for settings, message in [
        ({"modle": "fm"}, "Did you mean 'model'"),
        ({"model": "xgboost"}, "'linear', 'fm', 'deepfm', 'dlrm' or 'dcnv2'"),
        ({"weight": "x"}, "the weight 'x' is 'a' in data row 1"),
        ({"split": "latest"}, "with split_by="),
        ({"split_by": "x", "split": "latest"}, "cannot be ordered by 'x'"),
        ({"split_by": "x", "validation": table}, "not both"),
        ({"task": "regression", "negative_rate": 0.5}, "is for two classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            ol.fit(table, "y", **settings)


@pytest.mark.parametrize(
    ("keywords", "flags", "in_python", "in_command"),
    [
        (
            {"split": "groups"},
            ["--split=groups"],
            "split='groups' needs a column. Name it with split_by=.",
            "--split groups needs a column. Name it with --split-by.",
        ),
        ({"task": "ranking"}, ["--task=ranking"], "task is 'ranking'.", "--task is 'ranking'."),
    ],
)
def test_an_error_names_the_keyword_or_the_flag(
    oarlock, tmp_path, keywords, flags, in_python, in_command
):
    path = tmp_path / "rows.csv"
    path.write_text("shop,sold\n" + "a,1\nb,0\n" * 50)
    output = oarlock("train", path, "--label=sold", "--out", tmp_path / "run", *flags, status=2)
    assert output.err.startswith(f"Error: {in_command}")
    with pytest.raises(ValueError) as raised:
        ol.fit(path, "sold", **keywords)
    assert str(raised.value).startswith(in_python)


def test_the_logged_training_loss_counts_the_members_that_hold_a_row_out(tmp_path):
    # Nothing predicts a coin, so every member's loss is that of even odds.
    rng = np.random.default_rng(0)
    table = {"shop": rng.integers(0, 6, 2000), "heads": rng.random(2000) < 0.5}
    with warnings.catch_warnings(action="ignore"):
        ol.fit(table, "heads", model="linear", epochs=1, validation_fraction=0.25, out=tmp_path)
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    losses = [record["loss"] for record in records if record["split"] == "train"]
    assert losses and losses == pytest.approx([np.log(2)] * len(losses), abs=0.02)
