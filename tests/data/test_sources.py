import bz2
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import zipfile
from datetime import date
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oarlock.data.sources._formats import FORMATS, Format
from oarlock.data.sources._source import Block, FileSource
from tests.data.tables import example, read

CLEAN = "y,site,n,price\n1,a,12,0.5\n0,007,,2.25\n1,#b's,3,4\n"
EXPECTED = {
    "y": ["1", "0", "1"],
    "site": ["a", "007", "#b's"],
    "n": ["12", None, "3"],
    "price": ["0.5", "2.25", "4"],
}
ROWS = [
    {"y": 1, "site": "a", "n": 12, "price": 0.5},
    {"y": 0, "site": "007", "price": 2.25},
    {"y": 1, "site": "#b's", "n": 3, "price": 4.0},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
RECORDS = b"".join(example(**row) for row in ROWS)


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("tabs.tsv", CLEAN.replace(",", "\t")),
        ("tabs.txt", CLEAN.replace(",", "\t")),
        ("zipped.csv.gz", gzip.compress(CLEAN.encode())),
        ("zipped.tsv.gz", gzip.compress(CLEAN.replace(",", "\t").encode())),
        ("UPPER.CSV.GZ", gzip.compress(CLEAN.encode())),
        ("windows.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("european.csv", CLEAN.replace(",", ";").replace(".", ",")),
        ("blank-lines.csv", "\n" + CLEAN.replace("\n", "\n\n")),
        ("spaces.csv", CLEAN.replace(",", " , ")),
        ("no-last-newline.csv", CLEAN.rstrip()),
        ("floats.csv", CLEAN.replace("12", "12.0").replace(",,", ",N/A,")),
        ("quoted.csv", CLEAN.replace("site", '"site"').replace("007", '"007"')),
        ("pandas.csv", "," + CLEAN.rstrip().replace("\n", "\n5,")),
        ("lines.jsonl", LINES),
        ("windows.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("lines.ndjson.gz", gzip.compress(LINES.encode())),
        ("records.tfrecord", RECORDS),
        ("records.tfrecord.gz", gzip.compress(RECORDS)),
        ("mixed.csv", CLEAN.replace("\n", "\r\n", 1).replace("2.25\n", "2.25\r")),
        ("line-of-spaces.csv", "  \n" + CLEAN.replace("\n", "\n   \n")),
        ("padded-quotes.csv", CLEAN.replace(",007,", ', "007" ,')),
        ("excel-hint.csv", "sep=;\n" + CLEAN.replace(",", ";")),
        ("unicode.txt", CLEAN.replace(",", "\t").encode("utf-16")),
        ("big-endian.csv", ("\ufeff" + CLEAN).encode("utf-16-be")),
        ("movielens.dat", CLEAN.replace(",", "::")),
        ("t.csv.bz2", bz2.compress(CLEAN.encode())),
        ("t.csv.xz", lzma.compress(CLEAN.encode())),
        ("t.csv.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)),
        ("t.zip", zipped({"in/t.csv": CLEAN, "__MACOSX/in/._t.csv": "x"})),
        ("lines.zip", zipped({"t.jsonl": LINES})),
        ("mac.jsonl", LINES.replace("\n", "\r")),
        ("powershell.jsonl", LINES.encode("utf-16")),
        ("data_tfrecord-00000-of-00001.gz", gzip.compress(RECORDS)),
        ("nameless", RECORDS),
        ("y=9/it's [1].csv", CLEAN),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path / name, content) == EXPECTED


def test_parquet_reads_like_its_csv(tmp_path):
    columns = {
        "flag": [True, False],
        "n": [12.0, float("nan")],
        "x": pa.array([0.1, None], pa.float32()),
        "id": pa.array([2**64 - 1, 2**32 + 7], pa.uint64()),
        "day": [date(2013, 1, 2), None],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    text = "flag,n,x,id,day\nTrue,12,0.1,18446744073709551615,2013-01-02\nFALSE,,NA,4294967303,\n"
    from_parquet = read(tmp_path / "t.parquet")
    assert from_parquet == read(tmp_path / "t.csv", text)
    assert from_parquet["id"] == ["18446744073709551615", "4294967303"]


def test_an_accent_is_one_value_however_it_is_composed(tmp_path):
    assert read(tmp_path / "t.csv", "a,b\n\u00e9,e\u0301\n") == {"a": ["é"], "b": ["é"]}


def test_column_names_stay_text(tmp_path):
    names = ['a"; DROP TABLE t; --', "$path", "it's", "*", "x.y"]
    header = ",".join('"' + name.replace('"', '""') + '"' for name in names)
    assert read(tmp_path / "t.csv", f"{header}\n0,1,2,3,4\n") == {
        name: [str(i)] for i, name in enumerate(names)
    }


def test_a_name_with_wildcards_reads_only_that_file(tmp_path):
    (tmp_path / "t1.csv").write_text("a,b\n9,9\n")
    assert read(tmp_path / "t[1].csv", "a,b\n1,2\n") == {"a": ["1"], "b": ["2"]}


LONG = "a,b\n" + "".join(f"{i},x{i}\n" for i in range(30_000))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "\n\n", "is empty"),
        ("t.csv.gz", gzip.compress(b""), "is empty"),
        ("t.csv", "a,b\n1,2\n3\n4,5\n", "line 3"),
        ("t.csv", "a,b\n1,2\n3,4,5\n6,7,8\n9,1,2\n", "line 3"),
        ("t.csv", LONG + '1,"cut', "line 30002: a quote"),
        ("t.csv.gz", gzip.compress(LONG.encode())[:-900], "cut off"),
        ("t.csv", "a,b\n1,café\n".encode("latin-1"), "not UTF-8"),
        ("t.csv", (LONG + "1,café\n").encode("cp1252"), "line 30002: it is not UTF-8.*iconv"),
        ("t.csv", "a,views,price,note\nx,2,447,170.05,\n", "line 2: .*4 cells, and this has 5"),
        # pandas leaves a carriage return without quotes.
        ("t.csv", "a,note,b\nx,one,1\ny,two\rlines,2\n", "line 3: .*a cell with a line break"),
        ("t.csv", 'a,b\r\n\r\n"x\r\ny",1\r\n1,2,3\r\n', "line 5: .*'1,2,3'"),
        ("t.csv", 'a,b\n1,x\n2,"open\n3,y\n4,"z"\n', "line 3: a quote"),
        ("t.csv", 'a,b\n1,"' + "x\n" * 1_500_000 + '"\n', "over 2,000,000"),
        ("t.csv", "a;price\nx;1170\ny;1.170\n", "1.170 in column 'price' is ambiguous"),
        ("t.csv.zst", pa.compress(LONG.encode(), "zstd", asbytes=True)[:-9], "cut off"),
        ("t.zip", zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "has 2 files. Unpack"),
        ("t.xlsx", zipped({"[Content_Types].xml": ""}), "spreadsheet. Save the sheet as CSV"),
        ("t.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "spreadsheet"),
        ("t.json", json.dumps(ROWS, indent=2), "JSON array.*jq"),
        ("t.ffm", "1 0:12:1 1:7:0.5\n0 0:3:1 1:8:1\n", "libffm.*Convert it"),
        ("t.vw", "1 |user u7 |item price:3\n", "Vowpal Wabbit.*Convert it"),
        ("t.vw", "-1 | price:.23 sqft:.25\n", "Vowpal Wabbit.*Convert it"),
        ("t.csv", "a;b\n0,5;1.076\n", "1.076 in column 'b' is ambiguous"),
        ("t.csv", "a,b,A\n1,2,3\n", "'A' twice"),
        ("t.parquet", "a,b\n1,2\n" * 9, "magic bytes"),
        ("t.csv", ",".join(f"c{i}" for i in range(1001)) + "\n", "limit of 1,000"),
        ("t.csv", LONG + "1," + "x" * 3_000_000 + "\n", "over 2,000,000"),
        ("t.jsonl", '{"a": 1}\n{"a": 2\n', "line 2.*one JSON object"),
        ("t.jsonl", '{"a": 1}\n[2]\n', "line 2.*one JSON object"),
        ("t.jsonl", '{"a": {"b": 1}}\n', "'a' holds objects.*ignore="),
        ("t.jsonl", '{"a": "' + "x" * 3_000_000 + '"}', "line 1.*limit of 2,000,000"),
        ("t.jsonl.gz", gzip.compress(b'{"a": 1}\n' * 9)[:-9], "line .*ended before"),
    ],
    ids=lambda value: value if len(value) < 20 and isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, list])
def test_a_table_in_memory_reads_like_its_file(make):
    assert read(make(ROWS)) == EXPECTED


def test_a_title_above_the_header_is_passed_with_a_note(tmp_path, capsys):
    content = "Clicks, by day\nsaved on Monday\n\n" + CLEAN
    assert read(tmp_path / "t.csv", content, [["y"]]) == EXPECTED
    assert capsys.readouterr().err == f"{tmp_path / 't.csv'}: the header is on line 4.\n"


def test_a_tsv_that_was_saved_with_commas_is_known_by_its_header(tmp_path):
    assert read(tmp_path / "t.tsv", CLEAN, [["y"]]) == EXPECTED


def test_columns_without_a_header_are_numbered(tmp_path):
    content = CLEAN.replace(",", "\t").partition("\n")[2]
    expected = {f"c{i}": values for i, values in enumerate(EXPECTED.values())}
    assert read(tmp_path / "day_0", content, [["c0"]]) == expected


@pytest.mark.parametrize("value", ["007", "1e500000", "12345678901234567890", "1e3", "0x1F"])
def test_an_id_is_unchanged_even_in_one_row(tmp_path, value):
    assert read(tmp_path / "t.csv", f"id,y\n{value},1\n")["id"] == [value]
    written = value if value[0] == "1" else f'"{value}"'
    assert read(tmp_path / "t.jsonl", f'{{"id": {written}}}')["id"] == [value]


def test_folders_and_patterns_give_their_files_in_order(tmp_path):
    for name, value in [("b.csv", 2), ("a.csv", 1), ("_SUCCESS", 8), (".a.csv.crc", 9)]:
        (tmp_path / name).write_text(f"x,y\n{value},0\n")
    assert read(tmp_path)["x"] == read(tmp_path / "*.csv")["x"] == ["1", "2"]
    with pytest.raises(ValueError, match=r"no file .*\*\.tsv"):
        read(tmp_path / "*.tsv")


def test_a_list_is_its_items_with_bars_between(tmp_path):
    tags = [["Action", " Comedy"], [], None, [None, "x"]]
    pq.write_table(pa.table({"tags": tags}), tmp_path / "t.parquet")
    lines = "".join(json.dumps({"tags": row}) + "\n" for row in tags)
    expected = {"tags": ["Action|Comedy", None, None, "x"]}
    assert read(tmp_path / "t.parquet") == read(tmp_path / "t.jsonl", lines) == expected


def test_a_nested_column_is_refused_with_the_way_out(tmp_path):
    pq.write_table(pa.table({"tags": [[[1, 2]]]}), tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=r"'tags'.*ignore="):
        read(tmp_path / "t.parquet")


def test_quotes_in_tab_separated_text_never_join_rows(tmp_path):
    rows = ['"Weird Al" song', '"open', '12" single"', '"said ""hi"""']
    content = '"title"\tn\n' + "".join(f"{row}\t1\n" for row in rows)
    assert read(tmp_path / "t.tsv", content)["title"] == [*rows[:3], 'said "hi"']
    assert read(tmp_path / "t.tsv", 'a\tb\n1\t2\n"x\ny\tz"\t2\n')["a"] == ["1", "x\ny\tz"]


def test_parquet_names_are_read_as_written(tmp_path):
    def columns(*names):
        pq.write_table(pa.table([[1]] * len(names), names=names), tmp_path / "t.parquet")
        return list(read(tmp_path / "t.parquet"))

    assert columns("", "e\u0301", "__index_level_0__") == ["\u00e9"]
    with pytest.raises(ValueError, match="'A' twice"):
        columns("a", "A")


def test_parquet_ids_are_never_rounded(tmp_path):
    ids = pa.array([10**40 + 1], pa.decimal256(50))
    pq.write_table(pa.table({"id": ids}), tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == {"id": [str(10**40 + 1)]}


def test_a_timestamp_does_not_depend_on_the_machines_zone(tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"at": pa.array([0], pa.timestamp("s", "UTC"))}), path)
    code = "import sys, tests.data.tables as t; print(t.read(sys.argv[1])['at'][0])"
    where = {"env": os.environ | {"TZ": "Asia/Tokyo"}, "cwd": Path(__file__).parents[2]}
    output = subprocess.check_output([sys.executable, "-c", code, path], **where)
    assert output.strip() == b"1970-01-01 00:00:00+00"


def test_a_format_is_one_class_and_one_entry(tmp_path, monkeypatch):
    class ArrowFileSource(FileSource):
        def __init__(self, name, path, hints):
            super().__init__(name, path, hints)
            self._table = pa.ipc.open_file(path.read_bytes()).read_all()
            self._set_header(self._table.column_names)

        def _read(self, positions):
            for batch in self._table.select(positions).to_batches():
                yield Block(len(batch), batch.columns)

    monkeypatch.setitem(FORMATS, "arrow", Format(r"\.arrow$", ArrowFileSource))
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_file(tmp_path / "t.arrow", table.schema) as writer:
        writer.write_table(table)
    assert read(tmp_path / "t.arrow") == EXPECTED
