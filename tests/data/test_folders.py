"""Folders as Spark, Hive and pandas leave them."""

import datetime as dt

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oarlock.data.scanning import read_chunks, read_labelled_chunks
from oarlock.data.sources import ReadHints, open_sources
from tests.data.tables import read


@pytest.fixture
def cities(tmp_path):
    table = pa.table({"n": [1, 2, 3], "city": ["007", "San José/East", None]})
    pq.write_to_dataset(table, tmp_path / "run=1/t", partition_cols=["city"])
    return tmp_path / "run=1/t"


def test_the_folders_of_a_partitioned_table_are_a_column(cities):
    expected = {"n": ["1", "2", "3"], "city": ["007", "San José/East", None]}
    assert read(cities) == read(cities / "city=*/*.parquet") == read(cities / "*") == expected


def test_a_single_partition_has_its_value_for_a_model_that_asks(cities):
    with open_sources(cities / "city=007", ReadHints()) as sources:
        assert sources[0].columns == ["n"]
        assert next(read_chunks(sources, ["city"], {}))["city"].by_row().to_pylist() == ["007"]


def test_a_delta_table_is_refused_since_it_keeps_removed_rows(cities):
    (cities / "_delta_log").mkdir()
    for name in cities, cities / "city=007", cities / "*/*.parquet":
        with pytest.raises(ValueError, match=r"Delta.*removed.*Export its current rows"):
            read(name)


def test_an_empty_part_is_passed_over(tmp_path, capsys):
    (tmp_path / "part-0.csv").touch()
    (tmp_path / "part-1.csv").write_text("a,b\n1,2\n")
    assert read(tmp_path) == {"a": ["1"], "b": ["2"]}
    assert "part-0.csv is empty" in capsys.readouterr().err


def test_small_files_become_one_chunk_and_errors_still_name_theirs(tmp_path):
    for number in range(30):
        columns = ["y", "x"] if number % 2 else ["x", "y"]
        frame = pd.DataFrame({"x": [number, number], "y": [1, None if number == 17 else 0]})
        frame[columns].to_csv(tmp_path / f"{number:02}.csv", index=False)
    with open_sources(tmp_path, ReadHints(["y"])) as sources:
        (chunk,) = read_chunks(sources, ["x"], {})
        assert chunk["x"].by_row().to_pylist() == [str(n // 2) for n in range(60)]
        with pytest.raises(ValueError, match=r"17\.csv: the label 'y' .* data row 2\."):
            list(read_labelled_chunks(sources, ["x"], {}, ["y"], None))


def test_sparks_times_keep_their_year(tmp_path):
    table = pa.table({"until": [dt.datetime(9999, 12, 31), dt.datetime(2024, 5, 31, 1, 2, 3, 4)]})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(table, tmp_path / "t.parquet", **options)
    expected = ["9999-12-31 00:00:00", "2024-05-31 01:02:03.000004"]
    assert read(tmp_path / "t.parquet")["until"] == expected
