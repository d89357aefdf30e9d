"""Files that TensorFlow 2.22 wrote and read back, by benchmarks/tensorflow_checkpoints.py."""

import functools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock.training import WarmStart
from tests.training.models import assert_close, assert_equal, clicks, contents, mesh_of

FOLDER = Path(
    os.environ.get("OARLOCK_TEST_TENSORFLOW", Path(__file__).parents[1] / "training/tensorflow")
)
read_tensorflow = functools.partial(ol.training.read_tensorflow, partition_strategy="div")


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FOLDER / "estimator", tmp_path / "a [1]"))


def test_every_array_is_as_tensorflow_reads_it(monkeypatch):
    if "OARLOCK_TEST_TENSORFLOW" not in os.environ:
        monkeypatch.setattr("oarlock.storage.tensorflow._bundle._BLOCK_BYTES", 50)
    checkpoints, counts = {}, {}
    with np.load(FOLDER / "expected.npz") as expected:
        for key, values in expected.items():
            prefix, dtype, name = key.split(":")
            if prefix not in checkpoints:
                checkpoints[prefix], counts[prefix] = read_tensorflow(FOLDER / prefix), 0
            actual = checkpoints[prefix][name]
            assert actual.dtype.name == {"string": "object"}.get(dtype, dtype)
            np.testing.assert_array_equal(actual.astype(values.dtype), values, strict=True)
            counts[prefix] += 1
    assert {prefix: len(dict(own)) for prefix, own in checkpoints.items()} == counts != {}


def test_names():
    saved = read_tensorflow(FOLDER / "objects")
    assert "  embedding/items: float32[5, 4]\n" in str(saved)
    assert "embedding/items" in saved and saved.get("items") is None
    with pytest.raises(
        ValueError, match=r"^\S+ has no 'embedding/item'. Did you mean 'embedding/items'"
    ):
        saved["embedding/item"]
    with pytest.raises(KeyError, match="only it can read"):
        saved["position/.ATTRIBUTES/ITERATOR_STATE"]
    assert list(read_tensorflow(FOLDER / "saved_model")) == ["table"]


def test_the_caller_says_how_a_table_was_partitioned(folder):
    unsaid = ol.training.read_tensorflow(folder)
    assert "items: float32[7, 4], in 3 parts" in str(unsaid) and unsaid["global_step"] == 3
    with pytest.raises(
        ValueError, match=r"'items' is partitioned into 3 parts.*partition_strategy"
    ):
        unsaid["items"]
    stored = read_tensorflow(folder)
    by_id = read_tensorflow(folder, partition_strategy={"items": "mod", "items/Adam_1": "div"})
    # The three parts have the ids 0, 3, 6; 1, 4; and 2, 5.
    for name in "items", "items/Adam":
        assert_equal(by_id[name][[0, 3, 6, 1, 4, 2, 5]], stored[name])
    assert_equal(by_id["items/Adam_1"], stored["items/Adam_1"])
    with pytest.raises(ValueError, match=r"no 'item'\. Did you mean 'items'"):
        read_tensorflow(folder, partition_strategy={"item": "mod"})


def test_ways_to_name_a_checkpoint(folder):
    def step(path=folder):
        return read_tensorflow(path)["global_step"]

    endings = "", ".index", ".data-00000-of-00001"
    assert [step(folder / f"model.ckpt-2{ending}") for ending in endings] == [2, 2, 2]
    assert step() == step(folder / "checkpoint") == 3
    for elsewhere in "gs://runs/model.ckpt-2", "C:\\\\runs\\\\model.ckpt-2":
        (folder / "checkpoint").write_text(f'model_checkpoint_path: "{elsewhere}"\r\nother: 1.5\n')
        assert step() == 2
    (folder / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-4"')
    with pytest.raises(ValueError, match=r"lacks its latest .*'model\.ckpt-2', 'model\.ckpt-3'"):
        step()
    (folder / "checkpoint").unlink()
    with pytest.raises(ValueError, match="does not name its latest"):
        step()
    (folder / "model.ckpt-3.index").unlink()
    assert step() == 2
    for name, cause in ("model.ckpt-3", "There is no TensorFlow"), ("a.weights.h5", "Keras"):
        with pytest.raises(ValueError, match=cause):
            step(folder / name)


@pytest.mark.parametrize("ending", [".index", ".data-00000-of-00001"])
def test_no_damage_gives_other_values(folder, ending):
    file, whole = folder / f"model.ckpt-3{ending}", dict(read_tensorflow(folder))
    data, refused = file.read_bytes(), 0
    places = range(0, len(data), 5)
    flipped = [data[:i] + bytes([data[i] ^ 0x81]) + data[i + 1 :] for i in places]
    for damaged in (*flipped, *(data[:i] for i in places)):
        file.write_bytes(damaged)
        try:
            assert_equal(dict(read_tensorflow(folder)), whole)
        except ValueError as error:
            refused += "Copy the checkpoint again" in str(error)
    # The index has some bytes of padding.
    assert refused >= 2 * len(places) - 12 * (ending == ".index")


def test_a_missing_data_file_is_named(folder):
    (folder / "model.ckpt-3.data-00000-of-00001").unlink()
    with pytest.raises(ValueError, match=r"'items' in .*data-00000-of-00001 is missing"):
        read_tensorflow(folder)["items"]


def test_a_warm_start_takes_the_step_that_tensorflow_took_next():
    def loss(params, batch, key):
        return (batch["vectors"]["item"] @ params["w"] - 1) ** 2

    before, after = (read_tensorflow(FOLDER / f"estimator/model.ckpt-{step}") for step in (2, 3))
    renamed = {
        "table/item": "items",
        "table/item/slots/m": "items/Adam",
        "table/item/slots/v": "items/Adam_1",
        "embedding/step": "global_step",
        "params/w": "dense/kernel",
        "optimizer/slots/m/w": "dense/kernel/Adam",
        "optimizer/slots/v/w": "dense/kernel/Adam_1",
        "optimizer/step": "global_step",
    }
    adam = ol.optim.Adam(0.1, lazy=False)
    table = ol.Table("item", 7, 4, adam, sharding="rows")
    embedding = ol.Embedding({"item": ol.Feature(table)}, mesh_of(2))
    start = WarmStart(before, renamed=renamed)
    trainer = ol.Trainer(loss, {"w": np.zeros(4)}, adam, embedding=embedding, warm_start=start)
    trainer.train([{"ids": {"item": np.array([3, 4, 5])}}], steps=1)
    tables = trainer.tables
    actual = trainer.params["w"], embedding.weights(tables, "item"), embedding.slots(tables, "item")
    slots = {"m": after["items/Adam"], "v": after["items/Adam_1"]}
    assert_close(actual, (after["dense/kernel"], after["items"], slots))


def test_a_warm_start_from_a_dict():
    def start(arrays, pattern="", **options):
        return contents(*clicks(rows=3, warm_start=WarmStart(arrays, pattern, **options)))

    rows = np.arange(1.0, 11).reshape(2, 5)
    arrays = {"params/w": [1, 2, 3, 4, 6], "table/t": rows, "sums": rows**2}
    arrays |= {"power": 0.7, "long": 2**32}
    params, moments, (weights, slots) = start(
        arrays,
        renamed={"table/t/slots/accumulator": "sums"},
        vocabularies={"table/t": ([b"a", b"b"], "bca")},
    )
    fresh = contents(*clicks(rows=3))
    assert_close(weights, np.stack([rows[1], fresh[2][0][1], rows[0]]))
    assert_close(slots["accumulator"], np.stack([rows[1] ** 2, np.full(5, 0.1), rows[0] ** 2]))
    assert_equal((params, moments), ({"w": np.float32([1, 2, 3, 4, 6])}, fresh[1]))
    for cause, options in {
        "have no 'sum'. Did you mean 'sums'": {"renamed": {"table/t": "sum"}},
        "Did you mean 'table/t/slots/accumulator'": {"renamed": {"table/t/slots/sum": "sums"}},
        r"has shape \(2, 5\) in its source": {"renamed": {"params/w": "sums"}},
        "which is 'optimizer/0/count'": {"with_optimizer_state": True},
        "cannot hold its source's 0.7": {"renamed": {"optimizer/0/count": "power"}},
        "cannot hold its source's 4294967296": {"renamed": {"embedding/step": "long"}},
        r"'embedding/step' has shape \(2, 5\)": {"renamed": {"embedding/step": "sums"}},
    }.items():
        with pytest.raises(ValueError, match=cause):
            start(arrays, **options)
    named = {"table/t": rows, "table/t/slots/accumulator": rows + 1, "embedding/step": 3}
    named |= {"optimizer/0/count": 3}
    _, moments, (_, slots) = start(named, "^table", with_optimizer_state=True)
    assert_equal((moments[0].count, slots["accumulator"][:2]), (3, rows + 1))


def test_a_checkpoint_in_the_wrong_place():
    with pytest.raises(ValueError, match="is a TensorFlow checkpoint"):
        clicks(warm_start=WarmStart(FOLDER / "estimator"))
    with pytest.raises(TypeError, match=r"must be a WarmStart\(source\)"):
        clicks(warm_start=read_tensorflow(FOLDER / "estimator"))
