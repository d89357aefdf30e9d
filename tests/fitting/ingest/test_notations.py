"""Numbers, times and lists as people type them give the clean column."""

import contextlib

import numpy as np
import pyarrow as pa
import pytest

from oarlock.data.cells import TEXT, Cells
from oarlock.data.column_store import ColumnStore
from oarlock.data.notations import STANDARD, UNDECIDED
from oarlock.data.scratch import ScratchFile
from oarlock.fitting.ingest._notations import settle_notations


def settled(values, categories=(), label="y"):
    """The column as it is trained on, after checking that new rows are read in the same way."""
    written = pa.array(values, TEXT)
    with contextlib.closing(ScratchFile()) as file:
        store = ColumnStore([{"x": Cells(UNDECIDED.read(written), np.arange(len(values)))}], file)
        notation = settle_notations(store, ["x"], categories, [label], seed=0).get("x", STANDARD)
        trained = next(store.column("x")).by_row().to_pylist()
    assert notation.read(written).to_pylist() == list(map(notation.read_value, values)) == trained
    return trained


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (["762", "1,076", "NA"], ["762", "1076", None]),
        (["1,076.50", "12,34,567", "0.25"], ["1076.5", "1234567", "0.25"]),
        (["$12", "$1,200.10", "-$3", "($4.50)", "$-1"], ["12", "1200.1", "-3", "-4.5", "-1"]),
        (["12 €", "1.076,5 €", "1\u00a0200 €"], ["12", "1076.5", "1200"]),
        (["2,5", "1,076", "3"], ["2.5", "1.076", "3"]),
        (["1'076", "\u221212"], ["1076", "-12"]),
        (["40%", "7.5 %", "100%"], ["0.4", "0.075", "1"]),
        (["31/05/2024", "1/2/2024"], ["2024-05-31", "2024-02-01"]),
        (["5/31/24 11:21 PM", "1/2/99 12:05 AM"], ["2024-05-31 23:21:00", "1999-01-02 00:05:00"]),
        (["01.02.2024", "02.01.2024 08:30:15"], ["2024-02-01", "2024-01-02 08:30:15"]),
        (["01-Feb-24", "1 March 2024", "Sept 3, 2024"], ["2024-02-01", "2024-03-01", "2024-09-03"]),
        (["2024/5/3", "2024-05-31 1:05 PM"], ["2024-05-03", "2024-05-31 13:05:00"]),
        (["11:21 AM", "12:00 am", "1:30 PM", "13:30:30"], ["681", "0", "810", "810.5"]),
        (["['a', 'b']", "['c' \"d's\"]", "[]", "[1, 2.0]"], ["a|b", "c|d's", None, "1|2"]),
        (['["\\u00e9","a, b"]', "[None, 'x']"], ["é|a, b", "x"]),
        (["1", "\\N", "2"], ["1", None, "2"]),
        (["DE", " NA", "FR", "n/a", ""], ["DE", "NA", "FR", None, None]),
        (["red", "NA", "blue"], ["red", None, "blue"]),
    ],
    ids=lambda values: values[0],
)
def test_a_column_that_is_unambiguous_as_a_whole_is_the_clean_one(typed, clean):
    assert settled(typed) == clean


def test_beside_decimal_commas_a_point_may_separate_thousands():
    def settle(views):
        columns = {"price": ["3,25", "100,5"], "views": views}
        chunk = {name: Cells.from_arrow(pa.array(x, TEXT)) for name, x in columns.items()}
        with contextlib.closing(ScratchFile()) as file:
            return settle_notations(ColumnStore([chunk], file), list(columns), [], [], seed=0)

    assert list(settle(["9.5", "1.048"])) == ["price"]
    with pytest.raises(ValueError, match=r"1\.048 in column 'views' is ambiguous"):
        settle(["917", "1.048"])


@pytest.mark.parametrize(
    "values",
    [
        ["01/02/2024", "02/01/2024"],
        ["31/05/2024", "05/31/2024"],
        ["1,076", "2,500"],
        ["1.076", "2,5"],
        ["$12", "12 €"],
        ["10.11.12", "1.2.13"],
        ["192.168.100.200", "10.0.0.1"],
        ["1,2,3", "4,5"],
        ["2024-05-31T01:02:03.5", "2024-05-31"],
        ["[deleted]", "[removed]", "alice", "bob"],
        ["007", "1e3"],
    ],
    ids=lambda values: values[0],
)
def test_any_other_column_stays_as_it_is(values):
    assert settled(values) == values


def test_categories_and_classes_keep_their_names():
    shares = [f"{n}%" for n in range(1, 30)]
    assert settled(shares, categories=["x"]) == shares
    assert settled(shares[:3], label="x") == shares[:3]
    assert settled(shares, label="x")[:2] == ["0.01", "0.02"]
