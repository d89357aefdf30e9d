import datetime as dt
from decimal import Decimal

import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.columns.arrow import is_list
from oarlock.data.cells import TEXT as TEXT_TYPE
from oarlock.data.in_memory import as_chunk
from oarlock.data.spelling import canonical, canonical_value
from tests.data.tables import read

ZONE = dt.timezone(dt.timedelta(hours=2))
TEXT = ["", " NA ", "Null", "TRUE", "e\u0301", "\u00a0a b\t", "12.00", "-0.0", "007", "1e3", "+.5"]
TEXT += ["1e999", "inf", "\u0663", "1_0", "12.0\n", "5\n", "nan"]
RNG = np.random.default_rng(0)
FLOATS = [
    0.1,
    12.0,
    -0.0,
    -np.nan,
    1e15,
    1e16,
    1e22,
    1e-4,
    1e-5,
    1.5e-7,
    np.nan,
    np.inf,
    16777216.0,
]
FLOATS += list(RNG.normal(size=200) * 10.0 ** RNG.integers(-20, 20, 200))
COLUMNS = [
    pa.array(TEXT),
    pa.array(FLOATS),
    pa.array(FLOATS, pa.float32()),
    pa.array([True, False, None]),
    pa.array([2**64 - 1, 0], pa.uint64()),
    pa.array([Decimal("12.00"), Decimal("-0.50"), Decimal("1000.25")]),
    pa.array([dt.date(2013, 1, 2)]),
    pa.array([dt.time(3, 4), dt.time(3, 4, 5, 250)]),
    pa.array([dt.datetime(2013, 1, 2), dt.datetime(2013, 1, 2, 3, 4, 50, 500_000)]),
    pa.array([dt.datetime(2013, 1, 2, 1, tzinfo=ZONE)]),
    pa.array(["a", None, "a"]).dictionary_encode(),
]


def test_serving_spells_values_as_training_does(tmp_path):
    for column in COLUMNS:
        pq.write_table(table := pa.table({"x": column}), tmp_path / "t.parquet")
        trained = read(tmp_path / "t.parquet")["x"]
        assert as_chunk(table, ["x"])["x"].by_row().to_pylist() == trained
        assert as_chunk(table.to_pylist(), ["x"])["x"].by_row().to_pylist() == trained


NUMBERS = st.one_of(
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.floats(width=32),
    st.floats(-1e17, 1e17).map("{:.3e}".format),
    st.decimals(-(10**9), 10**9, places=3).map(float),
)
WORDS = st.text(" \t\u00a0|.-+019eEnNaA/#tTrRuUlLé\u0301ü'\\", max_size=10)


def spelled(rows):
    return as_chunk(rows, ["x"], ["x"])["x"].by_row().to_pylist()


@given(st.lists(st.one_of(WORDS, NUMBERS.map(str), st.none()), min_size=1, max_size=30))
def test_the_rules_for_a_value_and_for_an_array_agree(texts):
    assert canonical(pa.array(texts, TEXT_TYPE)).to_pylist() == list(map(canonical_value, texts))


@st.composite
def one_column_in_several_types(draw, kind):
    def column(values):
        return draw(st.lists(st.one_of(values, st.none()), min_size=1, max_size=8))

    if kind == "integer":
        values = column(st.integers(-(2**24), 2**24))
        kinds = pa.int32(), pa.float32(), pa.float64(), pa.decimal128(22, 2), pa.string()
        return [pa.array(values, pa.int64()).cast(dtype) for dtype in kinds]
    if kind == "float32":
        singles = pa.array(column(st.floats(width=32)), pa.float32())
        return [singles, singles.cast(pa.float64())]
    if kind == "float64":
        values = draw(st.lists(st.floats(), min_size=1, max_size=8))
        return [pa.array(values, pa.float64()), pa.array(list(map(str, values)))]
    if kind == "text":
        text = pa.array(column(WORDS), pa.string())
        return [text, text.cast(pa.binary()), text.cast(TEXT_TYPE), text.dictionary_encode()]
    lists = pa.array(column(st.lists(WORDS, max_size=3)), pa.list_(pa.string()))
    return [lists, lists.cast(pa.large_list(pa.binary()))]


@pytest.mark.parametrize("kind", ["integer", "float32", "float64", "text", "list"])
@pytest.mark.parametrize("examples", [4, pytest.param(20, marks=pytest.mark.wide)])
def test_a_value_has_one_meaning_in_every_type_container_and_file(tmp_path, kind, examples):
    @settings(max_examples=examples)
    @given(one_column_in_several_types(kind))
    def check(columns):
        assert_one_meaning(tmp_path, columns)

    check()


def assert_one_meaning(tmp_path, columns):
    expected = spelled(pa.table({"x": columns[0]}))
    for column in columns:
        table = pa.table({"x": column, "row": range(len(column))})
        frame = table.to_pandas()
        containers = table, table.to_pylist(), table.to_pydict(), frame, polars.from_arrow(table)
        for rows in *containers, frame.to_dict("records"):
            assert spelled(rows) == expected
        pq.write_table(table, tmp_path / "t.parquet")
        assert read(tmp_path / "t.parquet")["x"] == read(table)["x"] == expected
        # pandas writes lists and bytes as Python's code, and drops a large float32's last digits.
        loses_digits = column.type == pa.float32() and frame["x"].abs().max() > 2**24
        if not (is_list(column.type) or column.type == pa.binary() or loses_digits):
            frame.to_csv(tmp_path / "t.csv", index=False)
            assert read(tmp_path / "t.csv", expected=[["row"]])["x"] == expected


def test_a_dict_of_lists_is_columns_whatever_the_model_reads():
    rows = {"a": ["p", "q"], "b": ["r", "s"]}
    for lists in [], ["a"], ["a", "b"]:
        assert as_chunk(rows, ["a", "b"], lists)["a"].by_row().to_pylist() == ["p", "q"]
    assert as_chunk(rows | {"b": "r"}, ["a", "b"], ["a"])["a"].by_row().to_pylist() == ["p|q"]
