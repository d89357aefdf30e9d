"""One model of a click, of a price that only some rows have, and of a class."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from sklearn import metrics

import oarlock as ol
from oarlock.cli import main
from oarlock.serving.http._ready_model import ServedReadyModel
from oarlock.serving.http._servable import Query
from tests.cli.clicks import ITEM_PULLS, USER_PULLS

LABELS = ["clicked", "paid", "size"]


def orders(rows, seed):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(0, 20, rows), rng.integers(0, 9, rows)
    clicked = 2 * USER_PULLS[user] + ITEM_PULLS[item] > rng.logistic(size=rows)
    paid = 50 + 10 * ITEM_PULLS[item] + rng.normal(size=rows)
    columns = {
        "user": [f"u{n}" for n in user],
        "item": [f"i{n}" for n in item],
        "clicked": pa.array(clicked.astype(int), mask=rng.random(rows) < 0.1),
        "paid": pa.array(paid, mask=~clicked),
        "size": pa.array(np.array(list("SML"))[user % 3], mask=rng.random(rows) < 0.5),
    }
    return pa.table(columns)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    pyarrow.csv.write_csv(orders(3000, 0), folder / "train.csv")
    flags = [f"--label={label.upper()}" for label in LABELS]
    with pytest.raises(SystemExit, match="0"):
        main(["train", f"{folder}/train.csv", *flags, "--model=linear", f"--out={folder}/run"])
    return folder / "run"


def test_each_label_is_learned_and_measured_on_the_rows_that_have_it(run):
    model, table = ol.load(run), orders(1000, 1)
    predictions, figures = model.predict(table), model.evaluate(table)
    assert list(predictions) == model.labels == LABELS
    assert model.classes == {"clicked": [0, 1], "paid": [], "size": ["L", "M", "S"]}
    assert list(model.probabilities(table)) == ["clicked", "size"]

    def labelled(label):
        has_label = table[label].is_valid().to_numpy()
        assert figures[f"rows/{label}"] == has_label.sum() < len(table)
        return table[label].drop_null().to_numpy(), predictions[label][has_label]

    assert figures["auc/clicked"] == pytest.approx(metrics.roc_auc_score(*labelled("clicked")))
    rmse = metrics.root_mean_squared_error(*labelled("paid"))
    assert figures["rmse/paid"] == pytest.approx(rmse, rel=1e-5)
    assert figures["accuracy/size"] == metrics.accuracy_score(*labelled("size")) == 1
    assert figures["auc/clicked"] > 0.8
    # A missing price is no price of 0.
    assert rmse < 1.3 < 5 < figures["constant_rmse/paid"] < 10
    assert figures["joint_loss"] < figures["constant_joint_loss"]


def test_the_commands_and_the_server_name_each_label(oarlock, run, tmp_path):
    table = orders(50, 2)
    pyarrow.csv.write_csv(table, tmp_path / "rows.csv")
    oarlock("export", run, "--out", tmp_path / "export")
    oarlock("predict", tmp_path / "export", tmp_path / "rows.csv", "--out", tmp_path / "out.csv")
    written, model = pyarrow.csv.read_csv(tmp_path / "out.csv"), ol.load(run)
    expected = model.predict(table)
    assert written.column_names[:3] == [f"{label}_prediction" for label in LABELS]
    np.testing.assert_allclose(written["paid_prediction"], expected["paid"], rtol=1e-5)
    shown = oarlock("evaluate", run, tmp_path / "rows.csv").out
    assert "clicked:\n  AUC" in shown and "paid:\n  RMSE" in shown
    page = (run / "report.html").read_text()
    assert "Validation of paid" in page and "size: ROC" in page and "Left out" not in page

    shares = model.explain(table, label="paid")
    np.testing.assert_allclose(sum(shares.values()), expected["paid"])
    with pytest.raises(ValueError, match="label must be one of"):
        model.explain(table)
    served = ServedReadyModel(model)
    answer = served.predict([Query(50, table.select(["user", "item"]).to_pydict())])
    assert answer["size"].tolist() == expected["size"].tolist()


def test_a_retrain_keeps_a_label_that_the_day_lacks(oarlock, run, tmp_path):
    today = orders(600, 3)
    pyarrow.csv.write_csv(today.set_column(3, "paid", pa.nulls(600)), tmp_path / "today.csv")
    flags = "--init-from", run, "--out", tmp_path / "next", "--json"
    output = oarlock("train", tmp_path / "today.csv", *flags)
    result = json.loads(output.out)
    assert "rows that have none of the labels" in output.err
    assert result["previous_auc/clicked"] > 0.75 and "rmse/paid" not in result
    before, after = (ol.load(x).evaluate(orders(500, 4)) for x in (run, tmp_path / "next"))
    for name in "rmse/paid", "constant_rmse/paid":
        assert after[name] == pytest.approx(before[name], rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": ["clicked", "payed"]}, "Did you mean 'paid'"),
        ({"label": LABELS, "negative_rate": 0.1}, "for one label"),
        ({"label": LABELS, "task": {"user": "binary"}}, "is no label"),
        ({"label": LABELS, "task": {"size": "regression"}}, "'size' is a quantity"),
        ({"label": LABELS, "ignore": "paid"}, "is the label"),
        ({"label": ["clicked", "never"]}, "'never' is missing in every row"),
        ({"label": ["clicked"]}, "'clicked' is missing"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        ol.fit(orders(100, 0).append_column("never", pa.nulls(100)), **settings)
