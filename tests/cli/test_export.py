import dataclasses
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pyarrow.csv
import pytest
import safetensors.numpy

import oarlock as ol
from oarlock._base.sealed import sealed, unsealed
from oarlock.data.in_memory import as_chunk
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.run_folder import RunFolder
from oarlock.models.activations import sigmoid
from oarlock.models.schema import ModelConstants, _version_2
from tests.cli.clicks import write_visits
from tests.training.models import mesh_of, records

HERE = Path(__file__).parent


@pytest.fixture
def export(oarlock, folder, tmp_path):
    oarlock("export", folder / "run", "--out", tmp_path / "export")
    return tmp_path / "export"


def test_an_export_predicts_as_the_trainer_does(oarlock, predict, folder, export):
    run, table = RunFolder(folder / "run"), pyarrow.csv.read_csv(folder / "train.csv")
    schema = run.schema()
    ranker = Ranker(schema, run.config(), 3001)
    trainer = ranker.trainer(mesh_of(1), folder=run)
    trainer.restore("best")
    encoded = schema.encode(as_chunk(table, schema.columns))
    others = {name: encoded[name] for name in ("weights", "positions")}
    (logits,) = trainer.predict(
        lambda dense, batch: dense(batch["vectors"], batch["positions"]).mean(1),
        [others | {"ids": ranker.tables.ids(encoded)}],
    )
    ids = ranker.tables.layout.stacked_ids(encoded)
    expected = sigmoid(logits[:, 0])

    with jax.default_device(jax.devices("cpu")[0]):
        weights = safetensors.numpy.load_file(export / "weights.safetensors")
        vectors = {name: weights.pop(f"table/{name}/weights")[rows] for name, rows in ids.items()}
        program = jax.export.deserialize(bytearray((export / "dense.stablehlo").read_bytes()))
        outputs = program.call(weights, others | {"vectors": vectors})
        np.testing.assert_allclose(outputs, logits, atol=1e-5)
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


def test_the_hint_for_a_version_serves_the_folder_of_all_versions(oarlock, tmp_path):
    out = oarlock("export", HERE / "export-v2", "--out", tmp_path / "clicks/1").out
    assert out.endswith(f"oarlock serve {tmp_path}/clicks\n")


def test_bad_rows_are_named(export):
    model, row = ol.serving.load(export), {"site": "s1", "ad": None, "hour": 3, "[red]noise": 0.5}
    for rows, message in [
        ({"sites": "s1"} | dict(list(row.items())[1:]), "Did you mean 'sites'"),
        (row | {"site": ["a", "b"], "ad": ["c"]}, "differ in length"),
        ({k: [v] for k, v in row.items()} | {"ad": [1, 2]}, "differ in length"),
        ([row | {"ad": {}}], "'ad' holds struct"),
        ("train.csv", "must be a dict, a list of dicts or a table"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.predict(rows)
    data = (export / "weights.safetensors").read_bytes()
    bias = np.asarray(model.network.bias).tobytes()
    (export / "weights.safetensors").write_bytes(data.replace(bias, bias[::-1]))
    with pytest.raises(ValueError, match="safetensors does not match its checksum"):
        ol.serving.load(export)
    with pytest.raises(ValueError, match="is no export"):
        ol.serving.load(export.parent)


@pytest.mark.parametrize("name", ["run-v2", "export-v2"])
def test_a_stored_folder_gives_its_recorded_predictions(predict, name):
    rows = HERE / "rows-v2.csv"
    expected = pyarrow.csv.read_csv(rows)[name].to_numpy()
    np.testing.assert_allclose(predict(HERE / name, rows), expected, atol=1e-4)


def test_a_model_predicts_by_the_constants_that_are_stored_with_it(folder, export):
    rows = pyarrow.csv.read_csv(folder / "train.csv")[:8]
    before = ol.serving.load(export).predict(rows)
    description = unsealed(json.loads((export / "export.json").read_text()), is_required=True)
    constants = description["schema"]["model_constants"]
    assert constants == dataclasses.asdict(ModelConstants())
    # A constant that is added later must be given the value that version 2 had.
    assert _version_2._MODEL_CONSTANTS.keys() == constants.keys()
    constants["penalty"] *= 4
    (export / "export.json").write_bytes(sealed(description))
    assert np.abs(ol.serving.load(export).predict(rows) - before).max() > 0.05


def test_format_version_1_is_refused(oarlock, tmp_path):
    rows = HERE / "rows-v2.csv"
    run = shutil.copytree(HERE / "run-v2", tmp_path / "run")
    export = shutil.copytree(HERE / "export-v2", tmp_path / "export")
    for file in run / "config.toml", export / "export.json":
        file.write_text(re.sub(r"(format_version\W+)2", r"\g<1>1", file.read_text()))
    for arguments in [
        ("evaluate", run, rows),
        ("evaluate", export, rows),
        ("train", rows, "--out", run),
        ("train", rows, "--init-from", run, "--out", tmp_path / "new"),
    ]:
        error = oarlock(*arguments, status=2).err
        assert "has format version 1" in error and "Train the model again" in error


def test_a_version_2_run_resumes_and_has_a_whole_report(oarlock, tmp_path):
    write_visits(data := tmp_path / "train.csv", 400)
    run = shutil.copytree(HERE / "run-v2", tmp_path / "run")
    assert "Left out" not in oarlock("report", run).err
    assert "Feature importance" in (run / "report.html").read_text()
    output = oarlock("train", data, "--config", run / "config.toml", "--out", run, "--json")
    assert "Resuming from step 50" in output.err
    assert json.loads(output.out).items() >= records(HERE / "run-v2", "validation")[-1].items()


@pytest.mark.wide
def test_flights_beats_boosted_trees_in_8_bits_too(oarlock, public_data, tmp_path):
    run, small = tmp_path / "run", tmp_path / "int8"
    data = public_data / "flights.train.csv.gz"
    oarlock("train", data, "--label=late", "--split=random", "--out", run)
    oarlock("export", run, "--out", small, "--int8")
    exact, rounded = (
        json.loads(oarlock("evaluate", model, public_data / "flights.test.csv.gz", "--json").out)
        for model in (run, small)
    )
    assert exact["rows"] == 65_470
    # CatBoost's, which is the best of the peers in docs/benchmarks.md.
    assert exact["auc"] > 0.8265
    assert 0 < abs(exact["auc"] - rounded["auc"]) <= 0.001
