"""`--init-from`: a day's rows update yesterday's model."""

import dataclasses
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest

import oarlock as ol
from oarlock.fitting._prior import rescale
from oarlock.fitting.config import Config
from oarlock.fitting.run import Observer, train_run
from oarlock.fitting.run_folder import RunFolder
from oarlock.storage.exports import Rows
from tests.cli.clicks import ITEM_PULLS, USER_PULLS, dated_clicks, logits_of
from tests.training.models import hook, mesh_of


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    """The folder of a run on ten days of 400 users and 100 items, and its model."""
    folder = tmp_path_factory.mktemp("retraining") / "yesterday"
    return folder, ol.fit(dated_clicks(100_000, range(10)), "clicked", out=folder)


@pytest.fixture
def retrain(oarlock, yesterday, tmp_path):
    """Runs the command on a table, and gives its JSON and what it has said."""

    def call(table, *flags):
        pyarrow.csv.write_csv(table, tmp_path / "today.csv")
        flags = "--init-from", yesterday[0], "--out", tmp_path / "today", "--json", *flags
        output = oarlock("train", tmp_path / "today.csv", *flags)
        return json.loads(output.out), output.err

    return call


def effects(model, column, values):
    """The mean logit of each value, over the same later rows."""
    rows = dated_clicks(50, [11], seed=9).to_pydict()
    given = {name: cells * len(values) for name, cells in rows.items()}
    given[column] = np.repeat(values, 50)
    return logits_of(model.predict(given)).reshape(len(values), 50).mean(1)


def test_absent_ids_keep_their_effect_and_new_ones_learn_theirs(retrain, yesterday, tmp_path):
    result, said = retrain(dated_clicks(5000, [10], users=range(200), items=range(40, 130)))
    today = RunFolder(tmp_path / "today").model()
    absent = [f"u{user}" for user in range(200, 400)]
    before, after = (effects(model, "user", absent) for model in (yesterday[1], today))
    assert np.polyfit(before, after, 1)[0] > 0.9 and np.corrcoef(before, after)[0, 1] > 0.99

    assert "130 values (30 new)" in said
    learned = effects(today, "item", [f"i{item}" for item in range(100, 130)])
    assert np.corrcoef(learned, ITEM_PULLS[100:130])[0, 1] > 0.9
    assert 0.6 < np.polyfit(ITEM_PULLS[100:130], learned, 1)[0] < 1.2
    assert (result["kept"], result["warnings"], result["split_by"]) == ("new", [], "day")
    assert result["log_loss"] < result["constant_log_loss"]
    both = yesterday[1].validation["auc"], result["previous_auc"]
    assert (result["recent_runs"], result["recent_auc"]) == (2, pytest.approx(np.mean(both)))


def test_a_retrain_that_is_cut_off_in_each_stage_resumes_without_its_parent(yesterday, tmp_path):
    parent, table = shutil.copytree(yesterday[0], tmp_path / "parent"), dated_clicks(2000, [10, 11])
    expected = ol.fit(table, init_from=parent, out=tmp_path / "unbroken")

    def interrupt(trainer, record):
        if trainer.step >= 10:
            raise KeyboardInterrupt

    for stage in "started", "started_final":
        observer = Observer()
        setattr(observer, stage, lambda *_: [hook(after_loop=interrupt)])
        settings = Config.of(None, init_from=parent)
        with pytest.raises(KeyboardInterrupt):
            train_run(table, None, tmp_path / "run", settings, mesh_of(1), "5", observer)
        shutil.rmtree(parent, ignore_errors=True)
        # Until it has finished, the run stands for the model that it started from.
        with pytest.warns(UserWarning, match="has not finished, so its previous model is used"):
            unfinished = RunFolder(tmp_path / "run").model()
        np.testing.assert_array_equal(unfinished.predict(table), yesterday[1].predict(table))
    resumed = ol.fit(table, init_from=parent, out=tmp_path / "run")
    assert resumed.validation == expected.validation
    np.testing.assert_array_equal(resumed.predict(table), expected.predict(table))


def shuffled(table):
    return {"clicked": np.random.default_rng(0).permutation(table["clicked"])}


def renamed(table):
    return {
        name: [f"new-{value}" for value in table[name].to_pylist()] for name in ("user", "item")
    }


def emptied(table):
    return {"item": pa.nulls(len(table), pa.string())}


@pytest.mark.parametrize(
    ("broken", "warning"),
    [
        (shuffled, "as if they had been shuffled"),
        (renamed, "'user' has a value that the model has never seen in 100% of the rows"),
        (emptied, "'item' is empty or unreadable in 100% of the rows"),
    ],
)
def test_a_broken_day_is_named_and_does_no_harm(retrain, yesterday, tmp_path, broken, warning):
    table = dated_clicks(5000, [10])
    result, said = retrain(pa.table(table.to_pydict() | broken(table)))
    page = (tmp_path / "today/report.html").read_text().replace("&#x27;", "'")
    assert warning in said and warning in page and warning in " ".join(result["warnings"])

    later, today = dated_clicks(20_000, [11], seed=1), RunFolder(tmp_path / "today").model()
    before, after = (model.predict(later) for model in (yesterday[1], today))
    if broken is shuffled:
        assert result["kept"] == "previous" and "the previous model is kept" in said
        np.testing.assert_array_equal(after, before)
    else:
        chances = (np.where(later["clicked"], p, 1 - p) for p in (before, after))
        old_loss, new_loss = (-np.log(p).mean() for p in chances)
        assert new_loss < old_loss + 0.003


def test_the_previous_model_is_scored_on_the_same_rows_and_kept_if_better(
    retrain, yesterday, tmp_path
):
    later = dated_clicks(5000, [11], seed=1)
    pyarrow.csv.write_csv(later, tmp_path / "later.csv")
    # For one day, the users with even numbers always click.
    table = dated_clicks(5000, [10]).to_pydict()
    table["clicked"] = [
        clicked or user[-1] in "02468"
        for clicked, user in zip(table["clicked"], table["user"], strict=True)
    ]
    result, _ = retrain(pa.table(table), "--eval", tmp_path / "later.csv")
    expected = yesterday[1].evaluate(later)
    assert result["kept"] == "previous" and "it is better" in result["warnings"][-1]
    for name in "auc", "log_loss":
        assert result[name] == result[f"previous_{name}"] == pytest.approx(expected[name], rel=1e-5)


def test_the_commonest_values_have_the_rows_at_the_limit(tmp_path):
    def table(counts):
        ads = np.repeat(list(counts), list(counts.values()))
        return {"ad": ads, "y": np.random.default_rng(0).random(len(ads)) < 0.3}

    old = {"a": 300, "b": 300, "c": 300, "d": 4}
    ol.fit(table(old), "y", model="linear", max_values=5, out=tmp_path / "old")
    new = {"e": 3, "f": 200, "g": 2, "h": 100, "i": 3, "j": 2}
    with pytest.warns(UserWarning) as caught:
        model = ol.fit(table(new), init_from=tmp_path / "old")
    assert sorted(model.schema.categorical[0].values) == ["a", "b", "c", "f", "h"]
    limit = "limit of 5 values (max_values), so the commonest have the rows. 2 of 6 new values"
    assert any(limit in str(warning.message) for warning in caught)


def test_new_combinations_get_rows_and_choices_carry_over(tmp_path):
    likes = np.random.default_rng(0).choice([-2, 2], (60, 4))

    def table(rows, users, days):
        rng = np.random.default_rng(days[0])
        user, topic = rng.choice(users, rows), rng.integers(0, 4, rows)
        columns = {
            "user": [f"u{value}" for value in user],
            "topic": [f"t{value}" for value in topic],
        }
        # The name says nothing of time, so only the choice makes it the split.
        columns["batch"] = rng.choice(days, rows)
        return columns | {"y": likes[user, topic] > rng.logistic(size=rows)}

    choices = {"split_by": "batch", "split": "latest", "ignore": ["batch"], "batch_size": 100}
    model = ol.fit(
        table(8000, range(40), range(10)), "y", model="linear", out=tmp_path / "0", **choices
    )
    assert [len(cross.keys) for cross in model.schema.keyed_crosses] == [160]
    for day, days in (1, [10, 11]), (2, [12]):
        today, previous = table(4000, range(40 + 10 * day), days), str(tmp_path / str(day - 1))
        model = ol.fit(today, init_from=previous, out=tmp_path / str(day))
        assert [len(cross.keys) for cross in model.schema.keyed_crosses] == [160 + 40 * day]
        assert model.validation["split_by"] == "batch"
        # Rows of a single time cannot be cut.
        assert model.validation["held_out"] == ("latest" if len(days) > 1 else "random")
        assert RunFolder(tmp_path / str(day)).config().batch_size == 100
    assert model.evaluate(table(4000, range(40, 60), [13]))["auc"] > 0.85


# The first model has too few rows to beat a constant for sure.
@pytest.mark.filterwarnings("ignore:the model is worse than a constant")
def test_a_small_start_does_not_hold_a_large_day_back(tmp_path):
    def table(rows, days):
        clicks = dated_clicks(rows, days, users=range(100), items=range(20))
        return clicks.append_column("price", [np.random.default_rng(0).random(rows)])

    small, later = ol.fit(table(100, [0]), "clicked", out=tmp_path / "0"), table(10_000, [2])
    model = ol.fit(table(30_000, [1]), init_from=tmp_path / "0")
    users, items = (
        [int(value[1:]) for value in later[name].to_pylist()] for name in ("user", "item")
    )
    logits = (USER_PULLS[users] + ITEM_PULLS[items]) * np.where(later["clicked"], 1, -1)
    assert model.evaluate(later)["log_loss"] < np.logaddexp(0, -logits).mean() + 0.005

    # Wider priors change the weights' units, and no prediction.
    wider = dataclasses.replace(small.schema, prior_stds=[0.9] * len(small.schema.prior_stds))
    places = small.layout.places.items()
    tables = {name: small.tables[stack].values[rows] for name, (stack, rows) in places}
    network, tables = rescale(small.network, tables, small.architecture, wider)
    stacks = {name: Rows(values) for name, values in small.layout.stacked(tables).items()}
    same = dataclasses.replace(small, schema=wider, network=network, tables=stacks)
    np.testing.assert_allclose(same.predict(later), small.predict(later), atol=1e-6)


def test_settings_that_shape_the_weights_cannot_change(oarlock, yesterday, tmp_path):
    pyarrow.csv.write_csv(dated_clicks(100, [10]), tmp_path / "today.csv")
    (tmp_path / "wide.toml").write_text("dim = 32")
    flags = "--init-from", yesterday[0], "--config", tmp_path / "wide.toml", "--out", tmp_path / "r"
    assert "has dim = 8, not 32" in oarlock("train", tmp_path / "today.csv", *flags, status=2).err


@pytest.mark.wide
# A calm day can well be one on which any model loses to a constant.
@pytest.mark.filterwarnings("ignore:the model is worse than a constant")
def test_daily_flights_do_not_spoil_the_model_and_its_figure_is_for_later_rows(
    public_data, tmp_path
):
    flights = pyarrow.csv.read_csv(public_data / "flights.train.csv.gz")

    def between(first, last):
        first, last = (np.datetime64(f"2013-{day}").item() for day in (first, last))
        return flights.filter((pc.field("date") >= first) & (pc.field("date") <= last))

    later = between("06-06", "06-14")
    stale = ol.fit(between("03-01", "05-31"), "late", out=tmp_path / "0")
    for day in range(1, 6):
        today, previous = between(f"06-0{day}", f"06-0{day}"), str(tmp_path / str(day - 1))
        model = ol.fit(today, init_from=previous, out=tmp_path / str(day))
    before, after = stale.evaluate(later), model.evaluate(later)
    assert after["log_loss"] <= before["log_loss"]
    # The aim is no loss at all, and is missed: these five days cost up to 0.005 of AUC, in a fit
    # from scratch too. See docs/benchmarks.md.
    assert after["auc"] > before["auc"] - 0.005
    assert stale.validation["auc"] == pytest.approx(before["auc"], abs=0.04)


def test_a_file_that_an_earlier_run_has_learned_from_never_counts_twice(oarlock, tmp_path):
    logs = tmp_path / "logs"
    logs.mkdir()

    def train(day, *flags, status=0):
        out = tmp_path / f"run-{day}"
        return oarlock("train", logs, "--out", out, "--epochs=1", *flags, status=status)

    pyarrow.csv.write_csv(dated_clicks(2000, [0, 1]), logs / "first.csv")
    train(1, "--label=clicked", "--model=linear")
    refused = train(2, "--init-from", tmp_path / "run-1", status=2)
    assert "already learned from first.csv" in refused.err and "new rows" in refused.err

    pyarrow.csv.write_csv(dated_clicks(1000, [2, 3]), logs / "second.csv")
    said = train(2, "--init-from", tmp_path / "run-1").out
    assert "first.csv, whose rows would count twice. They are skipped." in said
    assert RunFolder(tmp_path / "run-2").inputs()["rows"] < 1000
    assert "Resuming" in train(2, "--init-from", tmp_path / "run-1").out
    refused = train(3, "--init-from", tmp_path / "run-2", status=2)
    assert "first.csv and 1 more of the files" in refused.err
