"""Text files, against what Python's and pandas' writers have put into them."""

import csv
import gzip
import io
import os
import threading

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.data.sources import Cursor, ReadHints, open_sources
from oarlock.data.sources._parsing import Parser, Quoting, RowError
from tests.data.tables import read


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("oarlock.data.sources._parsing._BLOCK_BYTES", 37)


def as_written(path):
    with open_sources(path, ReadHints(["a"])) as (source,):
        tables = source.tables([], verbatim=source.columns)
        return [list(row.values()) for table in tables for row in table.to_pylist()]


def in_parts(path, part_bytes):
    with open_sources(path, ReadHints(["a"])) as (source,):
        cursor, rows = Cursor(), []
        for cut in *source.cuts(part_bytes), None:
            for table in source.tables_between(source.columns, cursor, cut):
                rows += [list(row.values()) for row in table.to_pylist()]
        return rows


def test_any_cell_survives_wherever_a_block_or_a_part_ends(tmp_path, small_blocks):
    cell = st.text('x,;|"\\\r\n é', min_size=1, max_size=8).map(lambda text: f"<{text}")

    @settings(max_examples=60)
    @given(
        st.lists(st.lists(cell, min_size=3, max_size=3), min_size=1, max_size=8),
        st.sampled_from(",;|"),
        st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    def check(rows, delimiter, quoting):
        writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
        writer.writerows([["a", "b", "c"], *rows])
        (tmp_path / "t.csv").write_bytes(text.getvalue().encode())
        assert as_written(tmp_path / "t.csv") == rows
        assert in_parts(tmp_path / "t.csv", 11) == rows

    check()


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("row", ["1,22", '1,"x\ny"', '1,"say \\"x\\", y"', '1\t"x\ny"'])
def test_where_a_part_starts_is_guessed_without_reading_up_to_it(tmp_path, monkeypatch, row, end):
    monkeypatch.setattr("oarlock.data.sources._delimited._TRIAL_BYTES", 100)
    monkeypatch.setattr("oarlock.data.sources._parsing.MAX_BYTES", 30)
    (tmp_path / "t.txt").write_bytes(end.join([f"a{row[1]}b", *[row] * 600]).encode())
    with open_sources(tmp_path / "t.txt", ReadHints(["a"])) as (source,):
        cursor, cuts = Cursor(), source.cuts(source.size // 13)
        assert len(cuts) >= 12
        for cut in cuts:
            list(source.tables_between(["a"], cursor, cut))
            assert source.cursor_near(cut) == cursor


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_cells_of_several_lines_from_pandas(tmp_path, delimiter):
    notes = ["Fine", "Bad\nLate, broken, dirty\nNever again", 'So-so\n"as, is"']
    notes = np.random.default_rng(0).choice(notes, 120_000)
    frame = pd.DataFrame({"a": np.arange(len(notes)).astype(str), "note": notes, "b": "x"})
    frame.to_csv(tmp_path / "t.txt", sep=delimiter, index=False)
    assert read(tmp_path / "t.txt") == frame.to_dict("list")


def test_sparks_escapes(tmp_path):
    (tmp_path / "t.csv").write_text('a,b\n"say \\"hi\\", go",C:\\dir\n"5\\"","x\\\\,y"\n')
    assert as_written(tmp_path / "t.csv") == [['say "hi", go', "C:\\dir"], ['5"', "x\\,y"]]


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        (r'"x\\y",1', r'"5\"",1', [["x\\y", "1"], ['5"', "1"]]),
        (r'"x\\y",1', r'"C:\",1', [["x\\\\y", "1"], ["C:\\", "1"]]),
        (r'"x""y",1', r'"5\"",1', [['x"y', "1"], ['5"', "1"]]),
        (r'"5\"",1', r'"C:\",1', "at line 32: a quote that opens a cell is not closed"),
        ('"x\ty\nz"\t1', '"x\ny"\t1', [["x\ty\nz", "1"], ["x\ny", "1"]]),
        (' "x"\t""', '"x\ny"\t1', [["x", None], ["x\ny", "1"]]),
        (' "x"\t""', '"x\t1', [["x", None], ['"x', "1"]]),
        ('"x" y\t1', '"x\ny"\t1', "at line 32: a row must have 2 cells"),
    ],
)
def test_the_whole_file_tells_how_it_quotes(tmp_path, monkeypatch, first, last, expected):
    delimiter = "\t" if "\t" in first else ","
    lines = [f"a{delimiter}b", first, *[f"7{delimiter}8"] * 29, last]
    (path := tmp_path / "t.txt").write_text("\n".join(lines))
    for block_bytes, part_bytes in (1000, 1000), (5, 1000), (37, 1000), (1000, 11):
        monkeypatch.setattr("oarlock.data.sources._parsing._BLOCK_BYTES", block_bytes)
        if isinstance(expected, str):
            with pytest.raises(ValueError, match=expected):
                in_parts(path, part_bytes)
        else:
            assert in_parts(path, part_bytes) == [expected[0], *[["7", "8"]] * 29, expected[1]]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_the_line_of_a_bad_row_is_counted_across_blocks(tmp_path, small_blocks, end):
    for good_rows in range(20, 30):
        with pytest.raises(ValueError, match=f"at line {good_rows + 3}: "):
            read(tmp_path / "t.csv", end.join(["", "a,b", *["1,22"] * good_rows, "3", "4,5"]))


def test_a_blank_line_among_single_cells_is_one_missing_value(tmp_path, small_blocks):
    assert read(tmp_path / "t.csv", "a\r\n" + "10\r\n\r\n" * 40)["a"] == ["10", None] * 40


def test_a_huge_cell_of_many_lines_is_refused_before_its_end_is_read(monkeypatch):
    monkeypatch.setattr("oarlock.data.sources._parsing._BLOCK_BYTES", 2**20)
    stream = io.BytesIO(b'1,x\n2,"' + b"line\n" * 2_000_000 + b'"\n')
    with pytest.raises(RowError, match="over the limit"):
        list(Parser(",", 2, [0, 1], Cursor(), lambda: Quoting.DOUBLED).tables(stream))
    assert stream.tell() <= 2**22


def test_a_flipped_bit_in_a_gzip_never_changes_a_value(tmp_path):
    text = "a,b\n" + "".join(f"{i},{i * i}\n" for i in range(300))
    sound = gzip.compress(text.encode())
    # The first ten bytes have a time and other notes, which no checksum covers.
    for position in np.random.default_rng(0).integers(10, len(sound) - 10, 60):
        damaged = bytearray(sound)
        damaged[position] ^= 1
        with pytest.raises(ValueError, match=r"t\.csv\.gz"):
            read(tmp_path / "t.csv.gz", damaged)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["1.170;x", "2,5;x", "1.076,25;x"], ["1170", "2.5", "1076.25"]),
        (["1.170;x", "2.5;x"], ["1.170", "2.5"]),
        (["1.170;x", "3;0.25"], ["1.170", "3"]),
        (["1,170;x", "3;y"], ["1.170", "3"]),
        (["1,170;x", "3;0.25"], ["1,170", "3"]),
        (["192.168.100.200;0,5"], ["192.168.100.200"]),
    ],
)
def test_between_semicolons_the_whole_file_tells_the_decimal_mark(
    tmp_path, small_blocks, rows, expected
):
    filler = "7;z\n" * 20
    values = read(tmp_path / "t.csv", "a;b\n" + f"\n{filler}".join(rows))["a"]
    assert values[::21] == expected


def test_a_pipe_is_read_like_its_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[gzip.compress(b"a,b\n1,2\n")])
    writer.start()
    assert read(pipe) == {"a": ["1"], "b": ["2"]}
    writer.join()
