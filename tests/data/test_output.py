import csv
import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oarlock.data.sources import open_writer

IDS = ["-abc", "x\r=1+1", "a;=1+1", 'q"\t,', "-5", "007"]
TABLE = pa.table({"id": IDS, "prediction": [0.1, 1e-9, 1.0, 1 / 3, 0.0, 0.5]})


def write(path, *tables):
    with open_writer(str(path), TABLE.schema) as append:
        for table in tables:
            append(table)


@pytest.mark.parametrize(("name", "delimiter"), [("p.csv", ","), ("p.tsv.gz", "\t")])
def test_text_has_one_row_each_and_no_formula_and_changes_are_reported(
    tmp_path, capsys, name, delimiter
):
    write(tmp_path / name, TABLE[:2], TABLE[2:3], TABLE[3:])
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "rt", newline="") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    assert header == ["id", "prediction"]
    assert [row[0] for row in rows] == ["'-abc", *IDS[1:]]
    assert [float(row[1]) for row in rows] == TABLE["prediction"].to_pylist()
    assert "'id': 1 values, such as '-abc', got an apostrophe" in capsys.readouterr().err


def test_plain_text_gets_no_quotes(tmp_path):
    write(tmp_path / "p.csv", TABLE[5:])
    assert (tmp_path / "p.csv").read_text() == "id,prediction\n007,0.5\n"


def test_parquet_joins_exactly(tmp_path, capsys):
    write(tmp_path / "p.parquet", TABLE)
    assert pq.read_table(tmp_path / "p.parquet") == TABLE
    assert not capsys.readouterr().err
