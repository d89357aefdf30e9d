"""Exports that write only the rows that differ from the version before."""

import os
import shutil

import numpy as np
import pytest

import oarlock as ol
from oarlock.storage import exports
from oarlock.storage.exports import Export, Rows, _increments, _mapping
from tests.embedding.test_keys import keyed
from tests.training.test_checkpoints import cut, flip
from tests.training.test_incremental import BATCHES, ROWS, trainer_in

EVERY_ID = {"ids": {"x": np.arange(ROWS)}}


def vectors(params, batch):
    return batch["vectors"]["x"] * params[None]


def own_bytes(folder):
    return sum(x.st_size for x in map(os.stat, folder.iterdir()) if x.st_nlink == 1)


@pytest.mark.parametrize(
    ("table", "int8"),
    [
        (ol.Table("t", ROWS, 8, ol.optim.Adagrad(0.1, l2=0.5)), False),
        pytest.param(
            keyed(
                rows=20_000, dim=8, optimizer=ol.optim.RowwiseAdagrad(0.1, l2=0.5), initializer=None
            ),
            True,
            marks=pytest.mark.wide,
        ),
    ],
)
def test_a_version_costs_its_changed_rows_even_under_l2(tmp_path, monkeypatch, table, int8):
    monkeypatch.setattr(_increments, "_SMALL_BYTES", 0)
    trainer = trainer_in(None, table)
    trainer.train(BATCHES, max_steps=27)
    for out, base in [("1", None), ("2", None), ("new", tmp_path / "2")]:
        trainer.train(BATCHES, steps=1)
        trainer.export(vectors, BATCHES[0], tmp_path / out, int8=int8, base=base)
    size = (tmp_path / "1/weights.safetensors").stat().st_size
    assert own_bytes(tmp_path / "new") < size / (10 if int8 else 35)
    for old in ("1", "2"):
        shutil.rmtree(tmp_path / old)
    (expected,) = trainer.predict(vectors, [EVERY_ID])
    served = ol.serving.load(tmp_path / "new").predict(EVERY_ID)
    np.testing.assert_allclose(served, expected, rtol=1e-5, atol=0.01 if int8 else 1e-7)
    with pytest.raises(ValueError, match=r"The base .* is no export"):
        trainer.export(vectors, BATCHES[0], tmp_path / "3", base=tmp_path / "2")


@pytest.fixture(scope="module")
def write():
    params = {"w": np.ones(1, np.float32)}
    program = exports.lowered(lambda params, x: x, params, np.ones(1, np.float32))
    description = {"features": {}, "inputs": []}
    return lambda out, **tables: exports.write(out, description, tables, params, program)


def read(folder, name="t"):
    return Export(folder, folder).table(name)


@pytest.mark.parametrize("has_keys", [False, True])
def test_every_version_equals_a_dictionary_as_rows_come_change_and_go(
    write, tmp_path, monkeypatch, has_keys
):
    monkeypatch.setattr(_increments, "_SMALL_BYTES", 0)
    monkeypatch.setattr(_mapping, "_MOST_COPIED", 0)
    rng = np.random.default_rng(0)
    table, versions = {key: rng.normal(size=16) for key in range(2000)}, {}
    for version in range(1, 30):
        # Version 3 changes nothing, and a plain table is smaller in version 25.
        for key in rng.integers(3000 if has_keys else len(table), size=20 * (version != 3)):
            table[int(key)] = rng.normal(size=16)
        if has_keys:
            table = {key: row for key, row in table.items() if version == 3 or rng.random() > 0.01}
        elif version == 25:
            del table[len(table) - 1]
        elif version % 2 == 0:
            table[len(table)] = rng.normal(size=16)
        keys = np.uint64(sorted(table))
        values = np.float32(
            [*(table[key] for key in sorted(table)), *[np.full(16, version)] * has_keys]
        )
        versions[version] = Rows(values, keys=keys if has_keys else None)
        write(tmp_path / str(version), t=versions[version])
    earlier = [len(list(tmp_path.glob(f"{version}/earlier-*"))) for version in versions]
    assert earlier[:22] == [*range(20), 0, 1] and (earlier[24] == 0) != has_keys
    for version, expected in versions.items():
        stored = read(tmp_path / str(version))
        np.testing.assert_array_equal(stored.keys, expected.keys)
        np.testing.assert_array_equal(stored.in_memory().values, expected.values, strict=True)
        ids = rng.integers(len(expected.values), size=(5, 7))
        np.testing.assert_array_equal(stored.take(ids), expected.values[ids])
        shutil.rmtree(tmp_path / str(version))


VALUES = np.random.default_rng(0).random((ROWS, 8), np.float32)
CHANGED = np.vstack([VALUES[:-1], VALUES[:1]])


@pytest.mark.parametrize("damage", [flip, cut, os.unlink])
@pytest.mark.parametrize("file", ["earlier-0.safetensors", "weights.safetensors"])
def test_a_damaged_copy_is_refused_and_no_base_for_the_next(write, tmp_path, damage, file):
    write(tmp_path / "old/1", t=Rows(VALUES))
    write(tmp_path / "old/2", t=Rows(CHANGED))
    copy = shutil.copytree(tmp_path / "old/2", tmp_path / "new/2")
    np.testing.assert_array_equal(read(copy).values, CHANGED)
    damage(copy / file)
    with pytest.raises(ValueError, match="is damaged"):
        ol.serving.load(copy)
    with pytest.warns(
        UserWarning, match="3 is written whole, as it cannot build on .*2 is damaged"
    ):
        write(tmp_path / "new/3", t=Rows(CHANGED))
    np.testing.assert_array_equal(read(tmp_path / "new/3").values, CHANGED)


def test_tables_may_come_go_and_change_their_form(write, tmp_path):
    large = np.tile(VALUES, (8, 1))
    versions = [
        {"t": Rows(large), "u": Rows(VALUES)},
        {"t": Rows(large)},
        {"t": Rows(large), "u": Rows(CHANGED)},
        {"t": Rows(large), "u": Rows(VALUES).as_int8()},
    ]
    for number, tables in enumerate(versions):
        write(tmp_path / str(number), **tables)
        assert len(list(tmp_path.glob(f"{number}/earlier-*"))) == number
        for name, rows in tables.items():
            np.testing.assert_array_equal(read(tmp_path / str(number), name).values, rows.values)


def test_a_killed_version_is_replaced_without_harm_to_the_one_before(write, tmp_path):
    write(tmp_path / "1", t=Rows(VALUES))
    write(tmp_path / "2", t=Rows(VALUES))
    (tmp_path / "2/export.json").rename(tmp_path / "2/.unfinished-export")
    write(tmp_path / "2", t=Rows(CHANGED))
    np.testing.assert_array_equal(read(tmp_path / "1").values, VALUES)
    np.testing.assert_array_equal(read(tmp_path / "2").values, CHANGED)
