"""An export is whole or refused, and a loaded one never changes."""

import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import oarlock as ol
from oarlock._base.files import replacing
from oarlock.storage import exports
from oarlock.storage.exports import _files, _mapping

ROWS = 20_000
EVERY_ID = {"ids": {"item": np.arange(ROWS)}}


def score(params, batch):
    return batch["vectors"]["item"] @ params["w"]


def export(out, seed=0, initializer=jax.nn.initializers.normal(1.0), **options):  # noqa: B008
    table = ol.Table("item", ROWS, 16, ol.optim.SGD(0.1), initializer=initializer)
    embedding = ol.Embedding({"item": ol.Feature(table)})
    trainer = ol.Trainer(None, {"w": np.ones(16)}, optax.sgd(0.1), embedding=embedding, seed=seed)
    trainer.export(score, {"ids": {"item": [0]}}, out, **options)
    return out


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return export(tmp_path_factory.mktemp("integrity") / "export")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture(params=["copied", "mapped"])
def is_mapped(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(_mapping, "_MOST_COPIED", 0)
    return request.param == "mapped"


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


@pytest.mark.parametrize(
    ("name", "is_mapped"),
    [
        ("export.json", "copied"),
        ("dense.stablehlo", "copied"),
        ("weights.safetensors", "copied"),
        ("weights.safetensors", "mapped"),
    ],
    indirect=["is_mapped"],
)
def test_any_flipped_bit_is_refused(folder, is_mapped, name):
    data, rng = (folder / name).read_bytes(), np.random.default_rng(0)
    # The start has the version, or the layout of the arrays.
    for bit in [*rng.integers(0, 8 * 200, 60), *rng.integers(0, 8 * len(data), 60)]:
        (folder / name).write_bytes(flipped(data, bit))
        with pytest.raises(ValueError, match=r"is damaged|format version"):
            ol.serving.load(folder)._tables["item"].take(np.arange(ROWS))


def test_a_mapped_table_is_read_only_where_it_is_used(folder, monkeypatch):
    monkeypatch.setattr(_mapping, "_MOST_COPIED", 0)
    expected, file = ol.serving.load(folder).predict(EVERY_ID), folder / "weights.safetensors"
    file.write_bytes(flipped(data := file.read_bytes(), 4 * len(data)))
    model = ol.serving.load(folder)
    np.testing.assert_allclose(model.predict({"ids": {"item": [0, 1]}}), expected[:2], atol=1e-5)
    with pytest.raises(ValueError, match="does not match its checksum"):
        model.predict(EVERY_ID)


@pytest.mark.parametrize("int8", [False, True], ids=["same size", "smaller"])
def test_files_copied_over_a_loaded_model_never_change_its_scores(
    folder, tmp_path, is_mapped, int8
):
    model = ol.serving.load(folder)
    expected = model.predict(EVERY_ID)
    shutil.copytree(export(tmp_path / "new", seed=1, int8=int8), folder, dirs_exist_ok=True)
    if is_mapped:
        with pytest.raises(OSError, match="was overwritten while its model was loaded"):
            model.predict(EVERY_ID)
    else:
        np.testing.assert_array_equal(model.predict(EVERY_ID), expected)


def test_a_loaded_model_outlives_its_folder(folder, is_mapped):
    model = ol.serving.load(folder)
    expected = model.predict(EVERY_ID)
    os.utime(folder / "weights.safetensors")
    shutil.rmtree(folder)
    np.testing.assert_array_equal(model.predict(EVERY_ID), expected)


def test_an_export_that_was_killed_blocks_nothing(folder, tmp_path):
    (folder / "export.json").rename(folder / ".12345.export.json")
    (folder / ".tmpAb12Cd").touch()
    with pytest.raises(ValueError, match="not an empty folder"):
        export(folder)
    (folder / _files.UNFINISHED).touch()
    assert sorted(os.listdir(export(folder))) == [
        "dense.stablehlo",
        "export.json",
        "weights.safetensors",
    ]
    assert np.isfinite(ol.serving.load(folder).predict(EVERY_ID)).all()


def test_a_killed_writers_hidden_file_is_removed_by_the_next(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        dead.wait()
    kept = [f".{os.getppid()}.out.csv", f".{dead.pid}.other.out.csv"]
    for name in f".{dead.pid}.out.csv", *kept:
        (tmp_path / name).touch()
    with replacing(tmp_path / "out.csv") as partial:
        partial.touch()
    assert sorted(os.listdir(tmp_path)) == sorted([*kept, "out.csv"])


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("int8", [False, True])
def test_a_row_that_is_not_finite_is_named_and_not_exported(tmp_path, int8):
    def initializer(key, shape, dtype=np.float32):
        return jax.numpy.zeros(shape, dtype).at[7, 3].set(np.inf)

    with pytest.raises(ValueError, match="Id 7 of the table 'item'"):
        export(tmp_path / "out", initializer=initializer, int8=int8)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("position", "row"), [(1, "The key with the bits 0xff"), (2, "The shared")]
)
def test_a_keyed_row_that_is_not_finite_is_named_by_its_key(tmp_path, position, row):
    values = np.zeros((3, 2), np.float32)
    values[position] = np.nan
    tables = {"user": exports.Rows(values, keys=np.uint64([7, 255]))}
    with pytest.raises(ValueError, match=f"{row}.* of the table 'user'"):
        exports.write(tmp_path / "out", {}, tables, {}, program=None)


def test_a_program_that_jax_cannot_read_names_the_version_that_can(folder, monkeypatch):
    monkeypatch.setattr(jax.export, "deserialize", lambda data: 1 / 0)
    with pytest.raises(
        ValueError, match=f"Serve it with jax {jax.__version__}.*weights are intact"
    ):
        ol.serving.load(folder)
