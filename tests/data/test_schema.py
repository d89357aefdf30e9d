import numpy as np
import pyarrow as pa
import pytest

from oarlock.data._examples import hold_out
from oarlock.data._labels import Label
from oarlock.data._schema import infer
from oarlock.data._views import UNKNOWN, Category, Number


def text(values):
    return pa.chunked_array([[None if v is None else str(v) for v in values]], pa.string())


@pytest.mark.parametrize(
    ("values", "use", "detail"),
    [
        (["a", "b"] * 10, "category", "2 values"),
        ([3, 40, 500, None] * 5, "both", "5 missing"),
        ([0.5, 1.5] * 10, "number", "2 buckets"),
        (range(20), "number", "buckets"),
        ([*[0.5, 1.5] * 10, "oops"], "number", "1 of 21 values, such as 'oops', are not numbers"),
        (["762", "1,076"] * 10, "category", "such as '1,076', are text because"),
        ([f"${i}.50" for i in range(20)], "ignore", "such as '$0.50', are text because"),
        ([1, 2, 3, "low"] * 5, "category", "such as 'low', are not numbers"),
        ([10**19, 10**19 + 1] * 10, "category", "2 values"),
        (["1e500000", "2e500000"] * 10, "category", "2 values"),
        (["x"] + [None] * 19, "category", "19 missing"),
        ([f"row{i}" for i in range(20)], "ignore", "no value repeats"),
        (["x"] * 20, "ignore", "always the same"),
        ([None] * 20, "ignore", "always missing"),
    ],
)
def test_how_a_column_is_used(values, use, detail):
    table = pa.table({"c": text(values), "other": text(["p", "q"] * 20)[: len(values)]})
    decision = infer(table, Label("y", "0", "1"), {})[1][0]
    assert decision.use == use
    assert detail in decision.detail


def test_categories_keep_ids_apart_and_pool_the_rest():
    view = Category.fit("c", text([7, 2**32 + 7, "007", None] * 2 + ["once"]))
    ids = view.encode(text([7, 2**32 + 7, "007", None, "once", "new"])).tolist()
    assert sorted(ids[:4]) == [1, 2, 3, 4]
    assert ids[4:] == [UNKNOWN, UNKNOWN]
    assert view.rows == 5


def test_buckets_are_even_and_open_at_both_ends():
    view = Number.fit("c", text(range(1600)))
    assert set(np.bincount(view.encode(text(range(1600))))[1:]) <= {99, 100, 101}
    assert view.encode(text([-1e9, 1e9, None, "oops"])).tolist() == [1, 16, UNKNOWN, UNKNOWN]


@pytest.mark.parametrize("rare", [-5, 5])
def test_a_dominant_value_gets_its_own_bucket(rare):
    view = Number.fit("c", text([0] * 99 + [rare, None]))
    assert len({UNKNOWN, *view.encode(text([0, rare, None]))}) == 4


@pytest.mark.parametrize(
    "values",
    [
        [1, 0, 0],
        [1, -1, -1],
        ["+1", -1, -1],
        ["Yes", "no", "NO"],
        ["true", "false", "false"],
        [2, 1, 1],
        [10, 9, 9],
        ["spam", "ham", "Ham"],
    ],
    ids=str,
)
def test_labels_however_they_are_spelled(values):
    assert Label.infer("y", text(values), None).encode(text(values)).tolist() == [1, 0, 0]


def test_a_saved_label_reads_other_spellings_and_refuses_other_classes():
    label = Label.infer("y", text([1, 1, 0]), None)
    assert label.encode(text(["no", "yes"])).tolist() == [0, 1]
    with pytest.raises(ValueError, match="value '2'"):
        label.encode(text([1, 2]))
    assert Label.infer("y", text(["a", "a", "b"]), positive="a").positive == "a"
    assert Label.infer("y", text([1, -1]), positive="-1").encode(text([1, -1])).tolist() == [0, 1]


def test_validation_rows_have_both_classes():
    labels = np.arange(1000) < 3
    held = hold_out(labels, 0.1, seed=0)
    assert (held[labels].sum(), held[~labels].sum()) == (1, 100)
