import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from oarlock.data.in_memory import as_chunk


def read(**rows):
    chunk = as_chunk(rows, list(rows), list_columns=["tags"])
    return {name: cells.by_row().to_pylist() for name, cells in chunk.items()}


@pytest.mark.parametrize("column", [list, np.array, pd.Series, pa.array])
def test_a_single_value_counts_for_every_row(column):
    expected = {"user": ["7"] * 3, "age": [None] * 3, "item": ["a", "b", "c"]}
    assert read(user=np.float32(7), age=None, item=column(["a", "b", "c"])) == expected


def test_no_candidates_give_no_rows():
    assert read(user="u", item=[]) == {"user": [], "item": []}


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (["x", "y", "z"], ["x|y|z", "x|y|z"]),
        ([], [None, None]),
        ("x|y", ["x|y", "x|y"]),
        ([["x", "y"]], ["x|y", "x|y"]),
        ([["x"], ["y"]], ["x", "y"]),
        (pa.array([["x"], ["y"]]), ["x", "y"]),
        (["x|y", "z"], ["x|y", "z"]),
    ],
)
def test_a_list_beside_single_values(tags, expected):
    assert read(user="u", item=["a", "b"], tags=tags)["tags"] == expected


def test_a_list_that_could_be_read_both_ways_is_refused():
    with pytest.raises(ValueError, match=r"'tags' has as many items as there are rows"):
        read(user="u", item=["a", "b"], tags=["x", "y"])


def test_a_column_of_one_row_is_not_repeated():
    with pytest.raises(ValueError, match=r"differ in length: {'user': 1, 'item': 2}"):
        read(user=["u"], item=["a", "b"], age=3)
