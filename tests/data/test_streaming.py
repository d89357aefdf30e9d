import contextlib

import numpy as np
import pytest

from oarlock.data import _piles
from oarlock.data._piles import Batches, Piles
from oarlock.data._shelf import Shelf
from oarlock.fitting.ingest import _split
from oarlock.fitting.ingest._split import HELD, TRAINED
from tests.data.tables import cells

ROWS = 5003


def epoch(rows_at_a_time, seed, size=100, positions=None):
    """The batches of the numbers up to ROWS, which come sorted."""
    with contextlib.closing(Shelf()) as shelf:
        piles = Piles(shelf, ROWS, seed[0] if seed else None)
        for start in range(0, ROWS, rows_at_a_time):
            rows = np.arange(start, min(start + rows_at_a_time, ROWS))
            piles.add({"row": rows, "none": np.zeros((len(rows), 0))}, np.ones(len(rows), bool))
        assert len(piles.sizes) == 10 and piles.sizes.max() < 600
        batches = Batches(piles, size, lambda records, _: records["row"].tolist(), seed)
        return [batches[i] for i in positions or range(len(batches))]


def test_piles_mix_a_sorted_file_however_it_was_read(monkeypatch):
    monkeypatch.setattr(_piles, "PILE_BYTES", 4096)
    batches = epoch(700, (1, 0))
    assert sorted(np.concatenate(batches)) == list(range(ROWS))
    assert set(map(len, batches)) == {98, 99}
    # A uniform draw of 98 has a mean within 4 of its deviations of the middle.
    assert max(abs(np.mean(batch) / ROWS - 0.5) for batch in batches) < 4 / (12 * 98) ** 0.5
    assert epoch(33, (1, 0)) == batches
    assert epoch(700, (1, 0), positions=[40, 7]) == [batches[40], batches[7]]
    assert epoch(700, (1, 1))[0] != batches[0] != epoch(700, (2, 0))[0]
    assert np.concatenate(epoch(700, (), size=2000)).tolist() == list(range(ROWS))


def test_a_random_split_gives_each_class_its_share():
    labels = (np.arange(1000) < 3) * 1
    folds = _split.at_random([labels], 0.1, 1, seed=0)
    assert (folds[:3] == HELD).sum() in (1, 2) and abs((folds[3:] == HELD).sum() - 100) <= 2
    members = _split.at_random(np.array_split(labels, 7), 0.1, 4, seed=0)
    np.testing.assert_array_equal(members == 0, folds == HELD)
    np.testing.assert_allclose(np.bincount(members + 1), [600, 100, 100, 100, 100], atol=3)
    assert (_split.at_random([labels], 0.1, 1, seed=1) != folds).any()


def test_groups_stay_whole():
    users = np.random.default_rng(0).integers(0, 1000, 5000)
    column = cells([*users, None])
    folds = _split.by_groups([column[:99], column[99:]], 0.1, 1, seed=0)
    assert folds[-1] == TRAINED and 0.06 < (folds == HELD).mean() < 0.14
    assert not set(users[folds[:-1] == HELD]) & set(users[folds[:-1] == TRAINED])


@pytest.mark.parametrize("spelled", ["2024-01-{:02}", "{}"])
def test_the_latest_rows_are_held_out_a_whole_day_at_a_time(spelled):
    days = np.random.default_rng(0).permutation(np.arange(2000) % 20 + 1)
    column = cells(map(spelled.format, days))
    assert _split.split_for("day", column) == "latest"
    timeline = _split.Timeline("day", column)
    np.testing.assert_array_equal(timeline.folds([column], timeline.cut(0.1)) == HELD, days > 18)


def test_what_cannot_be_ordered_is_groups():
    assert _split.split_for("user_id", cells([1, 2])) == "groups"
    assert _split.split_for("candidate", cells([1, 2])) == "groups"
    assert _split.split_for("week", cells(["w1", "w2"])) == "groups"
    with pytest.raises(ValueError, match="'w1' is no number"):
        _split.Timeline("week", cells(["w1"]))
