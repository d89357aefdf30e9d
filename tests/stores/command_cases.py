import io
import json
import os

import pyarrow.csv
import pytest

import oarlock as ol
from oarlock.serving.http._versions import Versions
from tests.cli.clicks import write_clicks
from tests.serving.visits import EXPORT

QUICK = "--label=clicked", "--model=linear", "--epochs=2", "--checkpoint-every=2", "--json"


@pytest.fixture
def oarlock(oarlock, tmp_path, monkeypatch):
    """Runs the command in an empty folder, where a URL that is taken for a path would show."""
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)

    def call(*arguments, status=0):
        out, error = oarlock(*arguments, status=status)
        assert not os.listdir()
        return error if status else json.loads(out) if "--json" in arguments else out

    return call


def test_from_data_in_a_store_to_predictions_in_a_store(oarlock, bucket, s3, tmp_path):
    data, run = f"{bucket}/data", f"{bucket}/run"
    for seed, name in enumerate(["a.csv", "b.csv"]):
        write_clicks(tmp_path / name, 300, seed=seed)
        s3.put_file(tmp_path / name, f"{data}/{name}")
    s3.pipe_file(f"{data}/_SUCCESS", b"")
    # A store's console marks a new folder with such a key.
    s3.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key="data/", Body=b"")
    local = [tmp_path / "a.csv", tmp_path / "b.csv"]
    oarlock("train", *local, "--out", tmp_path / "run", *QUICK)
    expected = oarlock("evaluate", tmp_path / "run", *local, "--json")

    oarlock("train", f"{data}/*.csv", "--out", run, "--profile", *QUICK)
    assert oarlock("profile", "report", run, "--json")["total_self_time_us"] > 0
    assert oarlock("evaluate", run, data, "--json") == expected
    # As if the machine had been lost before the last save.
    last = max(int(name.rpartition("/")[2]) for name in s3.ls(f"{run}/checkpoints"))
    s3.rm_file(manifest := f"{run}/checkpoints/{last}/manifest.json")
    oarlock("train", data, "--out", run, "--config", f"{run}/config.toml", "--json")
    assert s3.exists(manifest)
    oarlock("export", run, "--out", f"{bucket}/export")
    assert oarlock("evaluate", f"{bucket}/export", f"{data}/", "--json") == expected

    oarlock("predict", tmp_path / "run", local[0], "--out", tmp_path / "scores.csv")
    oarlock("predict", run, f"{data}/a.csv", "--out", f"{bucket}/scores.csv")
    scores = s3.cat_file(f"{bucket}/scores.csv")
    assert scores == (tmp_path / "scores.csv").read_bytes()
    served = ol.serving.load(f"{bucket}/export").predict(pyarrow.csv.read_csv(local[0]))
    assert served == pytest.approx(
        pyarrow.csv.read_csv(io.BytesIO(scores))["prediction"].to_numpy()
    )

    options = "--init-from", run, "--out", f"{bucket}/next", "--epochs=1", "--json"
    write_clicks(tmp_path / "c.csv", 300, seed=2)
    oarlock("train", tmp_path / "c.csv", *options)
    assert run.encode() in s3.cat_file(f"{bucket}/next/config.toml")
    assert f"{bucket}/export already exists" in oarlock(
        "export", run, "--out", f"{bucket}/export", status=2
    )


def test_a_server_follows_the_versions_in_a_store(bucket, s3):
    def upload(version, names):
        for name in names:
            s3.put_file(EXPORT / name, f"{bucket}/visits/{version}/{name}")

    upload(1, ["export.json", "weights.safetensors", "dense.stablehlo"])
    upload(2, ["export.json", "weights.safetensors"])
    versions = Versions(f"{bucket}/visits")
    with pytest.warns(UserWarning, match="Version 2 is refused"):
        versions.refresh()
    assert versions.current.number == 1
    upload(2, ["dense.stablehlo"])
    versions.refresh()
    assert versions.current.number == 2


def test_mistakes_name_the_url(oarlock, bucket, s3, tmp_path):
    write_clicks(good := tmp_path / "good.csv", 100, seed=0)
    s3.pipe_file(cut := f"{bucket}/full/cut.parquet", b"PAR1")
    absent, run = f"{bucket}-absent/x", f"{bucket}/run"
    for named, arguments in [
        (absent, ("train", absent, "--out", run, *QUICK)),
        (absent, ("train", good, "--out", absent, *QUICK)),
        (absent, ("evaluate", absent, good)),
        (run, ("evaluate", run, good)),
        (cut, ("train", cut, "--out", run, *QUICK)),
        (f"{bucket}/*.tsv", ("train", f"{bucket}/*.tsv", "--out", run, *QUICK)),
        (f"{bucket}/full", ("train", good, "--out", f"{bucket}/full", *QUICK)),
    ]:
        assert named in oarlock(*arguments, status=2)
    assert s3.find(bucket) == [cut.removeprefix("s3://")]
