import gc
import json
import os
import pickle
import tempfile

import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet
import pytest

import oarlock as ol
from tests.data.tables import PROTOS, example, framed
from tests.training.models import mesh_of

COLUMNS = {"id": int, "word": str, "x": float, "ok": bool, "tags": list[str], "xs": list[float]}
ROWS = [
    {"id": 2**53 + 1, "word": "007", "x": 0.5, "ok": True, "tags": ["a", "b"], "xs": [1.5, 2.0]},
    {"id": -3, "word": None, "x": None, "ok": False, "tags": [], "xs": []},
    {"id": None, "word": "é", "x": -1000.0, "ok": None, "tags": ["c"], "xs": [3.0]},
]
TEXTS = {
    "clean.csv": "id,word,x,ok,tags,xs\n9007199254740993,007,.5,1,a|b,1.5|2\n"
    "-3,,,0,,\n,é,-1e3,,c,3\n",
    "typed.csv": "\ufeffXS; Id ;word;x;ok;tags;other\r\n"
    "1.5|2;+9007199254740993; 007;0,5;TRUE;a | b;1"
    "\r\nNA;-3.0;NA;nan;False;;2\r\n3;;e\u0301;-1000;;c;3\r\n",
    "rows.jsonl": "\n".join(map(json.dumps, ROWS)),
    "sparse.jsonl": "\n".join(
        json.dumps({k: v for k, v in row.items() if v is not None} | extra)
        for row, extra in zip(ROWS, [{}, {"tags": None}, {"tags": "c", "xs": 3}], strict=True)
    ),
}


def rows_of(data, columns, **options):
    reader = ol.Reader(data, columns, 2, **{"shuffle": False} | options)
    return [row for batch in reader(0) for row in batch.to_pylist()]


def write(file, rows):
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), file)
    elif file.suffix == ".tfrecord":
        present = ({k: v for k, v in row.items() if v not in (None, [])} for row in rows)
        plain = ({k: int(v) if type(v) is bool else v for k, v in row.items()} for row in present)
        file.write_bytes(b"".join(example(**row) for row in plain))
    else:
        file.write_text("\n".join(map(json.dumps, rows)))
    return file


@pytest.mark.parametrize("name", [*TEXTS, "a.parquet", "a.tfrecord"])
def test_every_format_gives_the_same_rows(tmp_path, name):
    file = tmp_path / name
    file.write_bytes(TEXTS[name].encode()) if name in TEXTS else write(file, ROWS)
    assert rows_of(file, COLUMNS) == ROWS == rows_of(ROWS, COLUMNS)


@pytest.mark.parametrize("name", ["a.parquet", "a.tfrecord", "a.jsonl"])
def test_a_format_with_types_keeps_its_text(tmp_path, name):
    rows = [{"word": word, "tags": [word, "x|y"]} for word in ("NA", " a ", "", "12.0", "True")]
    assert rows_of(write(tmp_path / name, rows), {"word": str, "tags": list[str]}) == rows
    rows.append({"word": "x|y", "tags": []})
    lists = [{"word": [row["word"]]} for row in rows]
    assert rows_of(write(tmp_path / name, rows), {"word": list[str]}) == lists


def test_a_list_in_a_cell_keeps_its_positions(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1|NA| 3||1e+05,1\n")
    assert rows_of(tmp_path, {"a": list[int]}) == [{"a": [1, None, 3, None, 100_000]}]
    with pytest.raises(TypeError, match="mixes kinds"):
        rows_of({"a": [[1, 2], "x"]}, {"a": list[str]})


def test_shards_may_be_empty_and_have_any_name(tmp_path):
    for number, rows in enumerate([[{"a": 1, "rare": 5}], [], [{"a": 2}]]):
        write(tmp_path / "x.tfrecord", rows).rename(tmp_path / f"train-{number}")
    columns = {"a": int, "rare": int}
    shards = []
    with pytest.warns(UserWarning, match="train-1 is empty|no rows in|No record of"):
        for shard in None, (0, 3), (1, 3), (2, 3):
            shards.append(rows_of(tmp_path, columns, format="tfrecord", shard=shard, shuffle=True))
    first, last = {"a": 1, "rare": 5}, {"a": 2, "rare": None}
    assert shards[0] in ([first, last], [last, first]) and shards[1:] == [[first], [], [last]]


def test_conversions():
    table = {
        "gaps": [1.0, np.nan],
        "word": pa.array(["7", None]).dictionary_encode(),
        "day": pa.array([0, None], pa.date32()),
        "none": [None, None],
        "fixed": pa.array([[1, None], None], pa.list_(pa.int8(), 2)),
    }
    for kind, value in (int, 1), (str, "1"), (bytes, b"1"), (bool, True), (list[int], [1]):
        assert [row["gaps"] for row in rows_of(table, {"gaps": kind})] == [
            value,
            [] if kind == list[int] else None,
        ]
    for values in [np.inf, -np.inf], ["inf", "-Infinity"]:
        assert rows_of({"a": values}, {"a": float}) == [{"a": np.inf}, {"a": -np.inf}]
    columns = {"word": float, "day": str, "none": list[int], "fixed": list[float]}
    assert rows_of(table, columns) == [
        {"word": 7, "day": "1970-01-01", "none": [], "fixed": [1, None]},
        {"word": None, "day": None, "none": [], "fixed": []},
    ]


@pytest.mark.parametrize(
    ("values", "kind", "cause"),
    [
        (["1", "1", "one"], int, "has 'one', and not an integer"),
        (["1", "1", "0x10"], int, "has '0x10', and not an integer"),
        (["1", "1", "1e20"], int, "has '1e20', and not an integer"),
        (["1", "1", "9" * 20], int, "and not an integer of 64 bits"),
        ([1, 1, 1.5], int, "has 1.5, and not an integer"),
        ([1, 1, 2.0**53], int, "and not an integer"),
        (np.uint64([1, 1, 2**63]), int, "and not an integer"),
        (["1", "1", "1,000"], float, "has '1,000', and not a number"),
        ([1, 1, 1e300], float, "that float32 holds"),
        ([1, 1, 1_700_000_024], float, "has 1700000024, and not a number that float32 holds"),
        ([1, 0, 2], bool, "has 2, and not true"),
        ([b"a", b"b", b"\xff"], str, "Declare the column as bytes"),
        ([[1], [], [1, 2]], int, "has 2 values. Declare the column as a list"),
        ([["1", "2", "3"], None, ["4", "x"]], list[int], "has 'x', and not an integer"),
    ],
)
def test_a_value_that_does_not_fit_is_named(values, kind, cause, monkeypatch):
    for rows in 2, 10:
        monkeypatch.setattr("oarlock.data.sources._source._CHUNK_ROWS", rows)
        with pytest.raises(ValueError, match=f"column 'a' in data row 3 .*{cause}"):
            rows_of({"a": values}, {"a": kind})


def test_bytes_stay_bytes(tmp_path):
    message = PROTOS.Example()
    message.features.entries.add(key="a").feature.bytes.value.append(b"\xff\0")
    (tmp_path / "a.tfrecord").write_bytes(framed(message.SerializeToString()))
    assert rows_of(tmp_path, {"a": bytes}) == [{"a": b"\xff\0"}]
    for kind in pa.binary(2), pa.binary_view():
        table = {"a": pa.array([b"\xff ", None], kind)}
        assert rows_of(table, {"a": bytes}) == [{"a": b"\xff "}, {"a": None}]
        assert rows_of(table, {"a": list[bytes]}) == [{"a": [b"\xff "]}, {"a": []}]


def test_only_rows_without_any_cell_are_skipped(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n,\n,3\n,\n")
    with pytest.warns(UserWarning, match="skipped 2 empty rows") as warned:
        assert rows_of(tmp_path, {"a": int}) == [{"a": 1}, {"a": None}]
    assert warned[0].filename == __file__


def test_mistakes(tmp_path):
    file = write(tmp_path / "a.jsonl", [{"item": 1}])
    (tmp_path / "header.csv").write_text("item\n")
    (tmp_path / "nameless").write_text("{}\n")
    for cause, (data, columns, options) in {
        "No record of .* has 'itm'. Did you mean 'item'": (file, {"itm": int}, {}),
        "has no column 'itm'. Did you mean 'item'": (tmp_path / "header.csv", {"itm": int}, {}),
        "There are no rows": (tmp_path / "header.csv", {"item": int}, {}),
        "There is no file": (tmp_path / "*.parquet", {"item": int}, {}),
        "list of files is empty": ([], {"item": int}, {}),
        "from names to types": (file, ["item"], {}),
        "or a list of one": (file, {"item": list}, {}),
        "or leave it out of columns": ({"a": [{"b": 1}]}, {"a": int}, {}),
        "give its format": (tmp_path / "nameless", {"item": int}, {}),
        "format must be one of": (file, {"item": int}, {"format": "xlsx"}),
        "leaves no batch": (file, {"item": int}, {"drop_remainder": True}),
        "2 shards need as many files": (file, {"item": int}, {"shard": (0, 2)}),
        "index must be between 0 and 0": (file, {"item": int}, {"shard": (1, 1)}),
    }.items():
        with pytest.raises((ValueError, TypeError), match=cause):
            rows_of(data, columns, **options)


class TestOrder:
    @pytest.fixture
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setattr("oarlock.data.shuffling.PARTITION_BYTES", 2000)
        monkeypatch.setattr("oarlock.data._arrow_store._PIECE_BYTES", 1)
        self.rows = [{"n": n, "tags": [str(n)] * (n % 3)} for n in range(1000)]
        (tmp_path / "parts").mkdir()
        for i, ending in enumerate(["jsonl", "parquet", "tfrecord", "parquet"]):
            write(tmp_path / f"parts/{i}.{ending}", self.rows[250 * i : 250 * (i + 1)])
        return tmp_path / "parts"

    def reader(self, data, **options):
        def numbers(batch):
            assert batch.to_pylist() == [self.rows[n] for n in batch["n"].to_pylist()]
            return batch["n"].to_pylist()

        return ol.Reader(data, {"n": int, "tags": list[str]}, 64, **options).map(numbers)

    def test_unshuffled(self, folder):
        batches = self.reader(folder, shuffle=False)(3)
        assert list(batches) == [list(range(1000)[i : i + 64]) for i in range(0, 1000, 64)]
        assert list(self.reader(folder, shuffle=False, drop_remainder=True)()) == batches[:-1]
        shares = [self.reader(folder, shuffle=False, shard=(i, 3)) for i in range(3)]
        assert [(share.rows, share()[0][0]) for share in shares] == [
            (500, 0),
            (250, 250),
            (250, 500),
        ]

    def test_each_epoch_mixes_all_rows_anew(self, folder):
        reader = self.reader(folder, shuffle=True)
        assert len(reader._store.partition_sizes) > 10
        first, second = (np.concatenate(list(reader(epoch))) for epoch in (0, 1))
        assert sorted(first) == sorted(second) == list(range(1000))
        assert (first == second).mean() < 0.1
        assert all(np.ptp(batch) > 800 for batch in reader(0))

    def test_a_batch_follows_from_the_rows_the_seed_and_its_position(self, folder):
        batches = list(self.reader(folder, shuffle=True, seed=5)(2))
        again = self.reader(self.rows, shuffle=True, seed=5)(2)
        assert [again[i] for i in (15, 3, 9)] == [batches[i] for i in (15, 3, 9)]
        assert self.reader(folder, shuffle=True, seed=6)(2)[0] != batches[0]


def test_an_error_in_a_function_does_not_pass_for_the_end():
    reader = ol.Reader({"a": [1]}, {"a": int}, 1, shuffle=False).map(lambda batch: [][0])
    with pytest.raises(IndexError):
        list(reader())


def test_its_temporary_file_goes_with_it(tmp_path, monkeypatch):
    def files():
        gc.collect()
        links = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        return sum(link.startswith(str(tmp_path)) for link in links)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    batches = ol.Reader({"a": [1]}, {"a": int}, 1, shuffle=True).map(len)()
    assert (files(), list(batches)) == (1, [1])
    del batches
    assert files() == 0


def test_a_trainer_asks_for_arrays_in_place_of_its_tables():
    trainer = ol.Trainer(lambda w, batch, key: w * batch["y"], np.float32(0), optax.sgd(0.1))
    with pytest.raises(TypeError, match=r"Arrow table.*reader\.map"):
        trainer.train(ol.Reader({"y": [1, 2]}, {"y": float}, 2, shuffle=False), epochs=1)


def test_a_trainer_resumes_within_an_epoch(tmp_path):
    def train(folder, *limits):
        for steps in limits:
            reader = ol.Reader({"y": np.arange(20)}, {"y": float}, 4, shuffle=True)
            trainer = ol.Trainer(
                lambda w, y, key: (w - y) ** 2,
                np.float32(0),
                optax.sgd(0.1),
                mesh=mesh_of(1),
                folder=folder,
            )
            trainer.train(reader.map(lambda batch: batch["y"].to_numpy()), max_steps=steps)
        return trainer.params, reader

    actual, reader = train(tmp_path, 3, 8)
    expected = 0.0
    for batch in [*reader(0), *reader(1)[:3]]:
        expected -= 0.2 * (expected - batch["y"].to_numpy().mean())
    assert actual == pytest.approx(expected)


def test_an_error_in_one_of_many_small_files_names_that_file_and_its_row(tmp_path):
    for number, rows in enumerate(["1,a\n2,b\n", "3,c\n,\nx,d\n", "4,e\n"]):
        (tmp_path / f"{number}.csv").write_text("n,word\n" + rows)
    with pytest.raises(ValueError, match=r"1\.csv: column 'n' in data row 3 has 'x'"):
        rows_of(tmp_path, {"n": int})


def test_an_epoch_has_what_grain_asks_of_a_source():
    """That is a length, items by any kind of index, a text that repeats, and pickling."""
    first, second = (ol.Reader(ROWS, COLUMNS, 2, shuffle=True) for _ in range(2))
    source = first(1)
    assert repr(source) == repr(second(1)) != repr(first(2))
    pickled = pickle.dumps(source)
    copy = pickle.loads(pickled)
    assert [copy[np.int64(i)] for i in range(len(copy))] == list(source)
    del first, source, copy
    gc.collect()
    with pytest.raises(OSError, match="while the original is alive"):
        pickle.loads(pickled)
