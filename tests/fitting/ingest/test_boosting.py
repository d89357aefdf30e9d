import numpy as np
import pytest

import oarlock as ol
from oarlock.fitting.ingest._boosting import find_trees
from oarlock.fitting.ingest._effects import RandomEffects
from oarlock.models.schema import MAX_SPLIT_LEVELS, Split, Tree
from oarlock.models.schema._trees import Forest
from tests.fitting.ingest.jobs import job_for


def customers(rows, seed=0, has_rule=True):
    """They leave if three of their numbers and their plan all meet a condition."""
    rng = np.random.default_rng(seed)
    columns = {name: rng.random(rows) for name in ("calls", "minutes", "price", "noise")}
    columns["plan"] = rng.choice(list("abcdef"), rows)
    meets_rule = (columns["calls"] > 0.3) & (columns["minutes"] < 0.7) & (columns["price"] > 0.45)
    meets_rule &= np.isin(columns["plan"], list("adef"))
    logits = 7 * meets_rule - 3.5 if has_rule else 4 * columns["calls"] - 2
    return columns | {"leaves": logits > rng.logistic(size=rows)}


def test_a_forest_gives_the_leaves_of_its_trees_one_by_one():
    rng = np.random.default_rng(0)
    # An id that a retrain has added may be far above any that a split names.
    levels = list(rng.choice([*range(10), MAX_SPLIT_LEVELS, 2**32 + 3], (4, 200)))
    trees = [
        Tree([Split(rng.integers(1, 4), rng.permutation(10)[:4].tolist()) for _ in range(5)])
        for _ in range(7)
    ]
    expected = [
        1 + sum(2**n * np.isin(levels[feature], chosen) for n, (feature, chosen) in enumerate(x))
        for x in (tree.splits for tree in trees)
    ]
    np.testing.assert_array_equal(Forest(trees).encode(levels).T, expected)
    np.testing.assert_array_equal([tree.encode(levels) for tree in trees], expected)


@pytest.mark.parametrize(
    ("has_rule", "settings"), [(False, {}), (True, {"crosses": False})], ids=["additive", "off"]
)
def test_no_trees_are_grown(has_rule, settings):
    with job_for(customers(3000, has_rule=has_rule), "leaves", **settings) as job:
        assert not job.first.schema.trees


def test_trees_do_not_split_on_what_is_new_in_later_rows():
    table = customers(3000)
    table["day"] = np.datetime64("2024-01-01") + (np.arange(3000) // 100).astype("m8[D]")
    table["offer"] = [f"offer{n}" for n in np.arange(3000) // 300]
    # It would pay to split on the offer, were its values to return.
    table["leaves"] &= np.arange(3000) // 300 % 3 != 1
    with job_for(table, "leaves") as job:
        schema = job.first.schema
        used = {schema.name_of(x.feature) for tree in schema.trees for x in tree.splits}
    assert {"calls", "minutes", "price", "plan"} <= used
    assert not used & {"offer", "day", "the day of day"}


def test_a_number_between_known_ones_and_a_new_category_take_a_sensible_side():
    rng = np.random.default_rng(0)
    size, plan = rng.choice([0, 4, 20, 30], 2000), rng.choice([1, 2, 3, 4], 2000)
    fit = RandomEffects((size > 4) & (plan > 1), is_binary=True, weights=np.ones(2000))
    first, *_ = find_trees([fit], {0: size}, {1: plan}, periods=None, max_trees=4)
    tree = Tree(first.splits[:2])
    leaves = tree.encode([np.array([0, 2, 20, 25, 20, 20]), np.array([4, 4, 4, 4, 9, 1])]).tolist()
    small, large, on_first_plan = leaves[0], leaves[2], leaves[5]
    assert leaves == [small, small, large, large, large, on_first_plan]
    assert len(set(leaves)) == 3


def test_a_rule_is_learned_and_lasts_through_a_retrain_and_an_export(tmp_path):
    test = customers(4000, seed=1)
    first = ol.fit(customers(3000), "leaves", model="linear", out=tmp_path / "first")
    second = ol.fit(customers(1000, seed=2), init_from=tmp_path / "first")
    assert second.schema.trees == first.schema.trees != []
    # The true probabilities have a loss of 0.133, and a sum of single effects reaches 0.217.
    assert second.evaluate(test)["log_loss"] < first.evaluate(test)["log_loss"] < 0.17
    second.export(tmp_path / "model")
    np.testing.assert_array_equal(ol.load(tmp_path / "model").predict(test), second.predict(test))
