"""Which rows a run is judged on, what it learns from, and what its figures stand beside."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import oarlock as ol
from oarlock.data.sources import open_sources
from oarlock.fitting import ingest
from oarlock.fitting._preparation import prepare_job, read_hints
from oarlock.fitting.config import Config
from oarlock.fitting.ingest.splits import TRAIN_ONLY
from tests.cli.clicks import dated_clicks


def first_schema(table, **settings):
    config = Config.of(None, (), False, label="y", **settings)
    with (
        open_sources(table, read_hints(config)) as sources,
        prepare_job(sources, [], config) as job,
    ):
        return job.first.schema


def crossed_table(rows=6000):
    rng = np.random.default_rng(0)
    site, ad = rng.integers(0, 10, (2, rows))
    logits = rng.normal(0, 1, (10, 10))[site, ad]
    return {
        "site": [f"s{n}" for n in site],
        "ad": [f"a{n}" for n in ad],
        "price": rng.random(rows).round(3),
        "user": [f"u{n}" for n in rng.integers(0, 300, rows)],
        "day": np.datetime64("2024-01-01") + rng.integers(0, 20, rows).astype("m8[D]"),
        "y": (logits > rng.logistic(size=rows)) * 1,
    }


def test_the_latest_rows_are_held_out_and_then_learned(oarlock, tmp_path):
    earlier, latest = dated_clicks(9000, range(9)), dated_clicks(1000, [9]).to_pydict()
    # An item that everyone clicks appears on the last day.
    latest["item"][:200], latest["clicked"][:200] = ["hit"] * 200, [True] * 200
    table = pa.concat_tables([pa.table(latest), earlier])
    pyarrow.csv.write_csv(table, tmp_path / "t.csv")
    flags = "--label=clicked", "--out", tmp_path / "run", "--json"
    output = oarlock("train", tmp_path / "t.csv", *flags)
    result = json.loads(output.out)
    assert "1,000 that are the latest by 'day'" in output.err and "--split random" in output.err
    assert (result["rows"], result["held_out"], result["split_by"]) == (1000, "latest", "day")

    rate = np.mean(earlier["clicked"])
    constant = -np.log(np.where(latest["clicked"], rate, 1 - rate)).mean()
    assert result["constant_log_loss"] == pytest.approx(constant, rel=1e-5)
    assert result["log_loss"] < constant

    oarlock("export", tmp_path / "run", "--out", tmp_path / "export")
    rows = dated_clicks(100, [10]).to_pydict() | {"item": ["hit"] * 100}
    assert ol.serving.load(tmp_path / "export").predict(rows).mean() > 0.85


@pytest.mark.parametrize(
    "settings",
    [{}, {"split": "random", "task": "regression"}, {"split_by": "user"}],
    ids=["latest", "random", "groups"],
)
def test_nothing_is_fitted_on_the_labels_of_the_rows_that_judge(monkeypatch, settings):
    table, folds, read_dataset = crossed_table(), [], ingest.read_dataset

    def recorded(*arguments):
        rows = read_dataset(*arguments)
        folds.append(rows.holdout.folds)
        return rows

    monkeypatch.setattr(ingest, "read_dataset", recorded)
    schema = first_schema(table, **settings)
    is_judging = folds[0] != TRAIN_ONLY
    assert schema.crosses and 0.05 < is_judging.mean() < 0.3
    flipped = table | {"y": np.where(is_judging, 1 - table["y"], table["y"])}
    assert first_schema(flipped, **settings) == schema
    np.testing.assert_array_equal(*folds)


def test_a_cross_that_holds_for_one_day_only_is_not_taken():
    table, rng = crossed_table(20_000), np.random.default_rng(1)
    site, day = (np.unique(table[name], return_inverse=True)[1] for name in ("site", "day"))
    table["y"] = rng.normal(0, 1, (10, 20))[site, day] > rng.logistic(size=20_000)
    assert first_schema(table, split="random").crosses
    assert not first_schema(table).crosses


@pytest.mark.parametrize(
    ("name", "values", "taken"),
    [
        ("timestamp", 891_424_800 + 60 * np.arange(2000), True),
        ("eventTime", 1_700_000_000_000 + 60_000 * np.arange(2000), True),
        ("dt", 20240101 + np.arange(2000) % 20, True),
        ("seen", np.datetime64("2024-01-01") + (np.arange(2000) % 20).astype("m8[D]"), True),
        (
            "signup_date",
            np.datetime64("2024-01-01") + (np.arange(2000) % 20).astype("m8[D]"),
            False,
        ),
        ("hour", np.arange(2000) % 24, False),
        ("account", 891_424_800 + np.arange(2000) % 50, False),
    ],
)
def test_which_columns_date_the_rows(name, values, taken):
    table = {name: values, "ad": ["a", "b"] * 1000, "y": np.arange(2000) % 7 == 0}
    config = Config.of(None, (), False, label="y", crosses=False)
    with (
        open_sources(table, read_hints(config)) as sources,
        prepare_job(sources, [], config) as job,
    ):
        assert job.first.config.split_by == (name if taken else None)


def test_a_model_that_is_worse_than_a_constant_is_called_so(oarlock, tmp_path):
    table = pa.table(crossed_table(2000))
    pyarrow.csv.write_csv(table, tmp_path / "t.csv")
    flipped = table.to_pydict() | {"y": 1 - table["y"].to_numpy()}
    pyarrow.csv.write_csv(pa.table(flipped), tmp_path / "held.csv")
    flags = (
        "--label=y",
        "--model=linear",
        "--eval",
        tmp_path / "held.csv",
        "--out",
        tmp_path / "run",
    )
    said = oarlock("train", tmp_path / "t.csv", *flags).out
    assert "Warning: the model is worse than a constant" in said and "for a constant" in said
    assert "worse than a constant" in (tmp_path / "run/report.html").read_text()
    output = oarlock("evaluate", tmp_path / "run", tmp_path / "held.csv", "--json")
    result = json.loads(output.out)
    assert result["log_loss"] > result["constant_log_loss"] == pytest.approx(0.693, abs=0.01)
    assert "worse than a constant" in output.err


def test_a_summed_log_gives_about_the_model_of_the_full_log():
    rng = np.random.default_rng(0)
    logits = -1.3 + rng.normal(0, 0.8, (40, 1)) + rng.normal(0, 0.6, (1, 15))
    ad, site = rng.integers(0, 40, 60_000), rng.integers(0, 15, 60_000)
    log = {"ad": [f"a{n}" for n in ad], "site": [f"s{n}" for n in site]}
    log = pa.table(log | {"y": logits[ad, site] > rng.logistic(size=60_000)})
    summed = log.group_by(["ad", "site", "y"], use_threads=False).aggregate([([], "count_all")])
    pairs = [{"ad": f"a{a}", "site": f"s{s}"} for a in range(40) for s in range(15)]
    from_full = ol.fit(log, "y", model="linear").predict(pairs)
    from_summed = ol.fit(summed, "y", weight="count_all", model="linear").predict(pairs)
    rates = 1 / (1 + np.exp(-logits.ravel()))
    assert np.abs(from_summed - rates).mean() < 1.2 * np.abs(from_full - rates).mean()
    assert np.corrcoef(from_summed, from_full)[0, 1] > 0.99


def test_rows_of_weight_0_change_nothing():
    table = crossed_table(3000) | {"w": np.random.default_rng(0).uniform(0.5, 2, 3000)}
    junk = {"site": "s1", "ad": "other", "price": 1e6, "user": "bot", "y": 1, "w": 0.0}
    rows = pa.table(table).to_pylist()
    junk["day"] = np.datetime64("2030-01-01").item()
    mixed = pa.Table.from_pylist([x for row in rows for x in (junk, row)])
    plain, padded = (ol.fit(data, "y", weight="w", model="linear") for data in (table, mixed))
    assert plain.schema == padded.schema and plain.validation == padded.validation
    np.testing.assert_array_equal(plain.predict(rows), padded.predict(rows))
