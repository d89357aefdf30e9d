import numpy as np
import pytest

from oarlock.fitting.ingest import splits
from oarlock.fitting.ingest._timeline import Timeline, split_for
from oarlock.fitting.ingest.splits import TRAIN_ONLY, VALIDATE_ONLY
from tests.data.tables import cells


def test_a_random_split_gives_each_class_its_share():
    labels = (np.arange(1000) < 3) * 1
    folds = splits.stratified([labels], 0.1, 1, seed=0)
    assert (folds[:3] == VALIDATE_ONLY).sum() in (1, 2) and abs(
        (folds[3:] == VALIDATE_ONLY).sum() - 100
    ) <= 2
    members = splits.stratified(np.array_split(labels, 7), 0.1, 4, seed=0)
    np.testing.assert_array_equal(members == 0, folds == VALIDATE_ONLY)
    np.testing.assert_allclose(np.bincount(members + 1), [600, 100, 100, 100, 100], atol=3)
    assert (splits.stratified([labels], 0.1, 1, seed=1) != folds).any()


def test_groups_stay_whole():
    users = np.random.default_rng(0).integers(0, 1000, 5000)
    column = cells([*users, None])
    folds = splits.by_groups([column[:99], column[99:]], 0.1, 1, seed=0)
    assert folds[-1] == TRAIN_ONLY and 0.06 < (folds == VALIDATE_ONLY).mean() < 0.14
    assert not set(users[folds[:-1] == VALIDATE_ONLY]) & set(users[folds[:-1] == TRAIN_ONLY])


@pytest.mark.parametrize("spelled", ["2024-01-{:02}", "{}"])
def test_the_latest_rows_are_held_out_a_whole_day_at_a_time(spelled):
    days = np.random.default_rng(0).permutation(np.arange(2000) % 20 + 1)
    column = cells(map(spelled.format, days))
    assert split_for("day", column) == "latest"
    timeline = Timeline("day", column)
    np.testing.assert_array_equal(
        timeline.folds([column], timeline.cut(0.1)) == VALIDATE_ONLY, days > 18
    )


def test_what_cannot_be_ordered_is_groups():
    assert split_for("user_id", cells([1, 2])) == "groups"
    assert split_for("candidate", cells([1, 2])) == "groups"
    assert split_for("week", cells(["w1", "w2"])) == "groups"
    with pytest.raises(ValueError, match="'w1' is no number"):
        Timeline("week", cells(["w1"]))
