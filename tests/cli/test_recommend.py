"""The ready recommenders, through the command and through `fit`."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import oarlock as ol
from oarlock.cli import main
from oarlock.data.sources import ReadHints, open_sources
from oarlock.fitting.recommending import RecommenderFolder, _retraining
from oarlock.fitting.recommending._log import Log
from oarlock.models.retrieval.events import Columns
from oarlock.models.retrieval.ranking import Catalogue
from oarlock.serving.http._recommender import ServedRecommender
from oarlock.serving.http._servable import Query
from tests.serving.http.servers import serving

ITEMS = 60
FLAGS = ["--user", "who", "--item", "what", "--time", "when", "--epochs", "2"]


def walks(users=300):
    """Each user goes through four items in rising order. The rows are shuffled."""
    rng = np.random.default_rng(0)
    who, step = np.divmod(np.arange(4 * users), 4)
    what = (rng.integers(0, ITEMS, users)[who] + step) % ITEMS
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(step, "D")
    table = pd.DataFrame({"who": [f"u{n}" for n in who], "what": what, "when": when})
    return table.sample(frac=1, random_state=0)


def following(events):
    return events.sort_values("when").groupby("who").what.last().add(1).mod(ITEMS)


def next_day():
    return following(walks()).reset_index().assign(when="2024-02-01")


def read_log(events, earlier=None):
    columns = Columns("who", "what", "when")
    with open_sources(events, ReadHints(columns.names)) as sources:
        return Log.read(sources, columns, earlier)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    events = walks()
    odd = pd.DataFrame(
        {"who": ["once", None, "u1"], "what": ["5", "6", None], "when": "2024-01-01"}
    )
    pd.concat([events, events[:9], odd]).to_csv(folder / "events.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["train", str(folder / "events.csv"), *FLAGS, "--out", str(folder / "run")])
    return folder / "run"


@pytest.fixture(scope="module")
def model(run):
    return ol.load(run)


def test_every_user_gets_the_next_item_and_none_that_was_seen(oarlock, run, tmp_path):
    oarlock("recommend", run, "-k", 3, "--out", tmp_path / "top.csv")
    top = pd.read_csv(tmp_path / "top.csv")
    assert list(top) == ["who", "what", "rank", "score", "popular"]
    assert top["rank"].tolist() == [1, 2, 3] * 301 and not top.popular.any()
    assert top.merge(walks()).empty
    first = top[top["rank"] == 1].set_index("who").what.drop("once")
    assert (first.sort_index() == following(walks())).mean() > 0.95


def test_the_report_has_the_figures_and_the_counts(run, model):
    page = (run / "report.html").read_text()
    figures = model.validation
    counts = {"users": 301, "items": ITEMS, "events": 1201, "skipped_rows": 2, "repeats": 9}
    assert figures["data"] == counts | {"new_events": 1201}
    for title, text in ("NDCG@10", f"{figures['ndcg']:.4f}"), ("Users", "301"), ("Events", "1,201"):
        assert f"<dt>{title}</dt><dd>{text}</dd>" in page
    assert f"an NDCG of {figures['popular']['ndcg']:.4f}" in page


def test_evaluation_agrees_with_the_lists(oarlock, run, model, tmp_path):
    later = following(walks()).reset_index()
    later.loc[:99, "what"] = 999
    later.to_csv(tmp_path / "later.csv", index=False)
    output = oarlock("evaluate", run, tmp_path / "later.csv", "-k", 2, "--json")
    figures = json.loads(output.out)
    hits = pd.DataFrame(model.recommend(k=2)).merge(later)
    assert figures["users"] == 300 and "100 events have an unknown item" in output.err
    assert figures["recall"] == figures["hit_rate"] == pytest.approx(len(hits) / 300)
    assert figures["ndcg"] == pytest.approx((1 / np.log2(hits["rank"] + 1)).sum() / 300)
    assert figures["popular"]["recall"] < 0.1


def test_a_new_user_is_served_from_a_history_or_gets_the_popular_items(
    oarlock, run, model, tmp_path
):
    assert model.recommend(histories=[[7, "8", "new"]], k=1)["what"].tolist() == [9]
    (tmp_path / "users.csv").write_text("who\nann\nbob\n")
    (tmp_path / "history.csv").write_text("who,what,when\nann,8,2\nann,7,1\n")
    files = [tmp_path / "users.csv", "--history", tmp_path / "history.csv"]
    oarlock("recommend", run, *files, "-k", 1, "--out", tmp_path / "top.parquet")
    ann, bob = pd.read_parquet(tmp_path / "top.parquet").itertuples()
    assert (ann.what, ann.popular, bob.popular) == (9, False, True)
    assert bob.score == walks().what.value_counts().max()


def test_lists_end_with_the_catalogue_or_the_candidates(model):
    assert len(model.recommend(["u0"], k=10**6)["what"]) == ITEMS - 4
    seen = walks().query("who == 'u0'").what.tolist()
    candidates = [*seen, following(walks())["u0"]]
    assert model.recommend("u0", candidates=candidates)["what"].tolist() == candidates[-1:]
    assert set(model.recommend("u0", candidates=seen, include_seen=True)["what"]) == set(seen)
    assert len(model.recommend([])["what"]) == 0


def test_vectors_give_the_scores_and_the_similar_items(model):
    (users, queries), (items, vectors) = model.vectors("who"), model.vectors("what")
    top = model.recommend(users[:1], k=5, include_seen=True)
    assert top["what"].tolist() == items[np.argsort(-vectors @ queries[0])[:5]].tolist()
    closest = np.argsort(-vectors[:, :-1] @ vectors[0, :-1])[1:4]
    assert model.similar(items[:1], k=3)["similar"].tolist() == items[closest].tolist()


def test_an_export_recommends_as_its_run_does(oarlock, run, model, tmp_path):
    oarlock("export", run, "--out", tmp_path / "model", "--int8")
    np.testing.assert_array_equal(
        ol.load(tmp_path / "model").recommend(["u3"], 1)["what"], model.recommend(["u3"], 1)["what"]
    )


def test_lists_longer_than_any_compiled_search_are_exact():
    rng = np.random.default_rng(0)
    vectors = np.float32(rng.integers(-999, 999, (700, 3)))
    query, seen, allowed = np.float32([[1, 1e-3, 1]]), np.arange(50), np.arange(0, 600)
    lists = Catalogue(vectors, np.ones(700), allowed).best(
        query, ol.Bags(seen, np.array([50])), 560
    )
    expected = 50 + np.argsort(-vectors[50:600] @ query[0], kind="stable")
    assert lists.items[0].tolist() == [*expected, *[-1] * 10]


def test_a_server_compiles_nothing_once_it_has_warmed_up(model):
    served = ServedRecommender(model)
    served.warm_up()
    with jax.no_tracing():
        for rows, k, length in (1, 1, 0), (3, 50, 1), (9, 1000, 70), (70, 10, 40), (600, 10, 1):
            columns = {"who": ["u3"], "history": [list(range(length))], "k": [k]}
            outputs = served.predict([Query(rows, served._checked(columns, rows))])
            assert outputs["items"].shape == (rows, min(k, ITEMS))


@pytest.mark.wide
def test_the_server_answers_with_lists(run, model):
    path = "/v1/models/model:predict"
    with serving(run / "model") as server:
        rows = [{"who": "u3", "history": [], "k": 2}, {"who": "new", "history": [7, 8], "k": 2}]
        known, new = server.call(path, {"instances": rows}).body["predictions"]
        assert known["items"] == list(map(str, model.recommend(["u3"], 2)["what"]))
        assert (new["items"][0], new["popular"]) == ("9", False)
        outputs = server.call(path, {"inputs": {"who": "new", "history": [7, 8]}}).body["outputs"]
        assert np.shape(outputs["items"]) == (1, 10) and outputs["items"][0][0] == "9"
        tensor = {"name": "who", "datatype": "BYTES", "shape": [1], "data": ["new"]}
        outputs = server.call("/v2/models/model/infer", {"inputs": [tensor]}).body["outputs"]
        assert [x["shape"] for x in outputs] == [[1, 10], [1, 10], [1]]
        assert outputs[2]["data"] == [True]
        assert server.call(path, {"instances": [{"who": "u3", "k": 0}]}).status == 400


def test_a_finished_run_is_left_as_it_is_and_says_what_it_skipped(oarlock, run):
    data = run.parent / "events.csv"
    output = oarlock("train", data, *FLAGS, "--out", run, "--json")
    assert json.loads(output.out)["hit_rate"] > 0.9
    for remark in "1 rows that have no 'who'", "1 rows that have no 'what'", "9 events are repeats":
        assert remark in output.err
    assert "seed" in oarlock("train", data, *FLAGS, "--seed", 1, "--out", run, status=2).err
    assert "oarlock recommend" in oarlock("predict", run, data, "--out", "x.csv", status=2).err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"item": None}, "the column of users and the column of items"),
        ({"item": "waht"}, "no column 'waht'"),
        ({"label": "when"}, "no setting 'label'"),
        ({"time": "mood"}, "The time 'mood' has 'sad'"),
        ({}, "No user has two different events"),
    ],
)
def test_mistakes_are_named_and_leave_no_folder(changes, message, tmp_path):
    events = {"who": ["a", "b"], "what": [1, 2], "mood": ["sad", "glad"]}
    with pytest.raises(ValueError, match=message):
        ol.fit(events, **{"user": "who", "item": "what"} | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_nothing_of_a_held_out_time_or_later_is_trained_on():
    # Each item is named after its time, and each user's last two events are tied.
    events = {"what": ["3a", "1", "3b", "2"] * 10, "when": [3, 1, 3, 2] * 10}
    log = read_log(events | {"who": np.repeat(np.arange(10), 4)})
    training, _, users, relevant = log.split(is_ordered=True, seed=0)
    histories = np.split(log.items.values[training.values], training.lengths.cumsum())
    assert [histories[user].tolist() for user in users] == [["1", "2"]] * 5
    assert log.items.values[relevant.values].tolist() == ["3a", "3b"] * 5


@pytest.mark.wide
def test_two_towers_recommend_a_new_item_by_its_columns():
    rng = np.random.default_rng(0)
    who = np.repeat(np.arange(200), 6)
    events = {"who": who, "what": who % 5 + 5 * rng.integers(0, 12, len(who))}
    # The last five items have no event.
    items = {"what": np.arange(65), "genre": [f"g{n % 5}" for n in range(65)]}
    users = {"who": np.arange(200), "age": np.arange(200) / 2}
    model = ol.fit(events, user="who", item="what", join=[items, users], dim=16, epochs=2)
    assert model.validation["model"] == "towers"
    top = model.recommend(k=1, candidates=range(60, 65))
    assert (top["what"] % 5 == top["who"] % 5).mean() > 0.95


@pytest.mark.wide
def test_a_run_that_was_cut_off_ends_with_the_same_model(oarlock, run, model, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    for name in "model", "final", "checkpoints/32":
        shutil.rmtree(tmp_path / "run" / name)
    output = oarlock("train", run.parent / "events.csv", *FLAGS, "--out", tmp_path / "run")
    assert "Resuming from step 16" in output.out
    np.testing.assert_array_equal(
        ol.load(tmp_path / "run").vectors("item")[1], model.vectors("item")[1]
    )


@pytest.mark.wide
def test_a_retrain_learns_new_items_and_remembers_the_old(run):
    today = pd.DataFrame(
        {
            "who": np.repeat([f"u{n}" for n in range(220, 300)], 2),
            "what": [100, 101] * 80,
            "when": ["2024-02-01", "2024-02-02"] * 80,
        }
    )
    with pytest.warns(UserWarning, match="In 100% of the new events, 'what' is an id that no"):
        model = ol.fit(today, init_from=run, epochs=2)
    assert model.validation["kept"] == "new" and model.validation["previous"]["ndcg"] == 0
    assert model.recommend(histories=[[100], [7, 8]], k=1)["what"].tolist() == [101, 9]
    assert not model.recommend(["u0"])["popular"].any()
    with pytest.raises(ValueError, match="has all of these events already"):
        ol.fit(walks(), init_from=run)


def test_a_shuffled_day_is_named_and_changes_no_list_but_for_its_items(
    oarlock, run, model, tmp_path
):
    day = next_day()
    day["what"] = np.random.default_rng(0).permutation(day.what)
    day.loc[len(day)] = "newcomer", 5, "2024-02-01"
    day.to_csv(tmp_path / "day.csv", index=False)
    command = "train", tmp_path / "day.csv", "--init-from", run, "--epochs", 1
    output = oarlock(*command, "--out", tmp_path / "today")
    assert "Kept the previous model" in output.out
    for text in output.err, (tmp_path / "today/report.html").read_text():
        assert "as if they were shuffled" in text and "The previous model is kept" in text
    result = json.loads(oarlock(*command, "--out", tmp_path / "today", "--json").out)
    assert result["kept"] == "previous" and result["ndcg"] == result["previous"]["ndcg"]

    today = ol.load(tmp_path / "today")
    yesterdays = pd.DataFrame(model.recommend(k=4))[["who", "what"]]
    is_unseen = yesterdays.merge(day, how="left").when.isna()
    expected = yesterdays[is_unseen].groupby("who").head(3)
    users = expected.who.unique()
    assert today.recommend(users, 3)["what"].tolist() == list(expected.what)
    assert today.recommend("newcomer", 1)["popular"].all()

    parent = RecommenderFolder(tmp_path / "today").as_parent()
    assert len(parent.log.times) == 1201
    assert parent.weights.checkpoints.steps() == [32]


def test_kept_weights_pass_over_an_item_that_they_have_not_learned(run, model):
    day = {"who": ["u3"], "what": [999], "when": ["2024-02-01"]}
    log = read_log(day, RecommenderFolder(run).as_parent().log)
    today = _retraining.with_events(model, log, log.histories)
    np.testing.assert_array_equal(today.vectors("who")[1], model.vectors("who")[1])


def test_a_retrain_keeps_the_previous_weights_only_if_they_are_clearly_better(run, model):
    parent = RecommenderFolder(run).as_parent()
    log = read_log(next_day(), parent.log)
    split = log.split(is_ordered=True, seed=0)
    usual = parent.inheritance.usual
    same = _retraining.with_events(model, log, split.training)
    assert _retraining.check_new_ids(log, usual) == {"user": 0, "item": 0}
    verdict = _retraining.compare(model, same, log, split, usual)
    assert not verdict.keeps_previous and not verdict.looks_shuffled
    held_out = next_day()[lambda day: day.who.isin(log.users.values[split.users])]
    assert verdict.figures["ndcg"] == pytest.approx(model.evaluate(held_out)["ndcg"])

    ruined = dataclasses.replace(same, item_vectors=same.item_vectors[::-1].copy())
    with pytest.warns(UserWarning, match="kept, since it is better on the held-out events"):
        assert _retraining.compare(model, ruined, log, split, usual).keeps_previous


@pytest.mark.parametrize("column", ["who", "what"])
def test_renamed_ids_are_named(column):
    day = next_day()
    day[column] = "new-" + day[column].astype(str)
    log = read_log(day, read_log(walks()))
    with pytest.warns(UserWarning, match=f"In 100% of the new events, '{column}' is an id"):
        shares = _retraining.check_new_ids(log, _retraining.Usual())
    # In a log whose ids are new every day, that has become usual by the next retrain.
    _retraining.check_new_ids(log, _retraining.Usual(new_ids=shares))


@pytest.mark.wide
def test_a_user_with_a_million_events_does_not_drown_the_others_on_two_devices(oarlock, tmp_path):
    rng = np.random.default_rng(0)
    robot = pd.DataFrame(
        {
            "who": "robot",
            "what": rng.integers(0, 50, 10**6),
            "when": pd.date_range("2023-01-01", periods=10**6, freq="s"),
        }
    )
    pd.concat([walks(), robot]).to_parquet(tmp_path / "events.parquet")
    oarlock("train", tmp_path / "events.parquet", *FLAGS, "--devices", 2, "--out", tmp_path / "run")
    model = ol.load(tmp_path / "run")
    assert sorted(model.recommend(["robot"], k=20)["what"]) == list(range(50, 60))
    assert model.evaluate(following(walks()).reset_index(), k=3)["hit_rate"] > 0.9
