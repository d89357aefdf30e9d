import json
from pathlib import Path

import jax
import numpy as np
import pyarrow.csv
import pytest
import safetensors.numpy

import oarlock as ol
from oarlock.models._heads import probabilities
from oarlock.training.ranking._ranker import trainer_for
from oarlock.training.ranking._run import RunFolder
from tests.training.models import mesh_of

HERE = Path(__file__).parent


@pytest.fixture
def export(oarlock, folder, tmp_path):
    oarlock("export", folder / "run", "--out", tmp_path / "export")
    return tmp_path / "export"


def test_an_export_predicts_as_the_trainer_does(oarlock, predict, folder, export):
    run, table = RunFolder(folder / "run"), pyarrow.csv.read_csv(folder / "train.csv")
    schema = run.schema()
    trainer = trainer_for(schema, run.config(), 0.5, mesh_of(1), folder=run)
    trainer.restore("best")
    text = pyarrow.table({name: table[name].cast("string") for name in schema.columns})
    batch = {"ids": schema.encode(text) + schema.first_rows[:-1]}
    (logits,) = trainer.predict(lambda dense, batch: dense(batch["vectors"]), [batch])
    expected = probabilities(logits)

    with jax.default_device(jax.devices("cpu")[0]):
        weights = safetensors.numpy.load_file(export / "weights.safetensors")
        vectors = weights.pop("table/views/weights")[batch["ids"]]
        program = jax.export.deserialize(bytearray((export / "dense.stablehlo").read_bytes()))
        np.testing.assert_allclose(program.call(weights, vectors), logits, atol=1e-5)
        (export / "dense.stablehlo").unlink()
        model, rows = ol.serving.load(export), table.to_pylist()
        for given in (table, table.to_pydict(), rows):
            np.testing.assert_allclose(model.predict(given), expected, atol=1e-5)
        np.testing.assert_allclose(
            model.predict(rows[7] | {"tags": ["unused"]}), expected[7:8], atol=1e-5
        )
        np.testing.assert_allclose(predict(export, folder / "train.csv"), expected, atol=1e-5)
    assert model.predict([]).shape == (0,)
    assert "not an empty folder" in oarlock("export", run.path, "--out", export, status=2).err


def test_bad_rows_are_named(export):
    model, row = ol.serving.load(export), {"site": "s1", "ad": None, "hour": 3, "[red]noise": 0.5}
    for rows, message in [
        ({"sites": "s1"} | dict(list(row.items())[1:]), "Did you mean 'sites'"),
        (row | {"site": ["a", "b"]}, "single value, and others are lists"),
        ({k: [v] for k, v in row.items()} | {"ad": [1, 2]}, "differ in length"),
        ([row | {"ad": {}}], "'ad' holds struct"),
        ("train.csv", "must be a dict, a list of dicts or a table"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.predict(rows)
    data = (export / "weights.safetensors").read_bytes()
    bias = np.asarray(model._dense.biases[0]).tobytes()
    (export / "weights.safetensors").write_bytes(data.replace(bias, bias[::-1]))
    with pytest.raises(ValueError, match="'params/biases/0' does not match its checksum"):
        ol.serving.load(export)
    with pytest.raises(ValueError, match="is no export"):
        ol.serving.load(export.parent)


@pytest.mark.parametrize("name", ["run-v1", "export-v1"])
def test_a_version_1_folder_gives_its_recorded_predictions(predict, name):
    expected = pyarrow.csv.read_csv(HERE / "rows-v1.csv")[name].to_numpy()
    np.testing.assert_allclose(predict(HERE / name, HERE / "rows-v1.csv"), expected, atol=1e-4)


def test_flights_beats_boosted_trees_in_8_bits_too(oarlock, public_data, tmp_path):
    run, small = tmp_path / "run", tmp_path / "int8"
    oarlock("train", public_data / "flights.train.csv.gz", "--label=late", "--out", run)
    oarlock("export", run, "--out", small, "--int8")
    exact, rounded = (
        json.loads(oarlock("evaluate", model, public_data / "flights.test.csv.gz", "--json").out)
        for model in (run, small)
    )
    assert exact["rows"] == 65_470
    assert exact["auc"] >= 0.800
    assert 0 < abs(exact["auc"] - rounded["auc"]) <= 0.001
