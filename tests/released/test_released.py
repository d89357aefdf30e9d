"""What users stored with each release still opens, predicts as it did, and trains on."""

import json
import tarfile
from pathlib import Path

import jax
import numpy as np
import pyarrow.csv
import pytest
from pyarrow import parquet

import oarlock as ol
from tests.released.store import RUNS, WITH_L2
from tests.training import models


@pytest.fixture(params=["8d8b5dd"], autouse=True)
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_predicts_as_recorded(oarlock, model, tolerance=1e-5):
    oarlock("predict", model, "test.parquet", "--out", "now.csv")
    now, recorded = (pyarrow.csv.read_csv(name) for name in ("now.csv", f"{model}.csv"))
    assert now.schema == recorded.schema
    for name in recorded.column_names:
        np.testing.assert_allclose(now[name], recorded[name], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_and_its_export_predict_as_recorded(oarlock, name):
    assert_predicts_as_recorded(oarlock, name)
    assert_predicts_as_recorded(oarlock, f"{name}-export")
    assert "Left out" not in oarlock("report", name).err


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["fm", "deepfm"])
def test_an_export_predicts_rows_in_memory_as_recorded(name):
    model, table = ol.serving.load(f"{name}-export"), parquet.read_table("test.parquet")
    recorded = pyarrow.csv.read_csv(f"{name}-export.csv")["prediction"]
    np.testing.assert_allclose(model.predict(table), recorded, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("halfway", ["train.parquet", "--config=deepfm/config.toml"]),
        ("halfway-latest", ["train.parquet", "--config=dcnv2/config.toml"]),
        ("halfway-retrain", ["today.parquet", "--init-from=/runs/deepfm", "--epochs=4"]),
    ],
)
def test_a_run_that_was_stopped_halfway_ends_as_it_would_have(oarlock, name, arguments):
    assert "Resuming from step" in oarlock("train", *arguments, "--out", name).out
    assert models.records(Path(name), "validation")[-1]["epoch"] == 4
    assert_predicts_as_recorded(oarlock, name, tolerance=2e-3)


@pytest.mark.parametrize("name", ["deepfm", pytest.param("dcnv2", marks=pytest.mark.wide)])
def test_a_run_is_a_start_for_a_retrain_that_keeps_what_it_knew(oarlock, name):
    result = json.loads(
        oarlock("train", "today.parquet", "--init-from", name, "--out=new", "--json").out
    )
    judge = "log_loss" if "log_loss" in result else "rmse"
    before, after = (
        json.loads(oarlock("evaluate", run, "train.parquet", "--json").out)[judge]
        for run in (name, "new")
    )
    assert result["kept"] == "new" and after != before and after < 1.02 * before


def test_a_trainers_checkpoint_trains_on_and_its_export_predicts():
    recorded, batches = json.loads(Path("trainer.json").read_text()), models.click_batches([6] * 4)
    with jax.default_matmul_precision("highest"):
        scores = ol.serving.load("trainer-export").predict(batches[0])
    models.assert_close(scores, np.array(recorded["scores"]))
    trainer, embedding = models.clicks(models.mesh_of(1), WITH_L2, folder="trainer")
    assert trainer.step == 2
    trainer.train(batches, epochs=1)
    final = jax.tree.leaves(models.contents(trainer, embedding))
    models.assert_close(final, list(map(np.array, recorded["final"])))


def test_a_run_knows_its_files_by_their_contents(oarlock):
    repeated = oarlock("train", "train.parquet", "--init-from=deepfm", "--out=new", status=2)
    assert "has already learned from train.parquet" in repeated.err
    changed = "train", "today.parquet", "--config=deepfm/config.toml", "--out=halfway"
    assert "its contents differ" in oarlock(*changed, status=2).err
