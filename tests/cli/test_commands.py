import gzip
import io
import json
import shlex
import shutil
import tomllib

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from oarlock.fitting.run_folder import RunFolder
from oarlock.models.auc import auc
from tests.cli.clicks import write_clicks
from tests.training.models import records


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_learns_nearly_all_there_is(oarlock, predict, folder, tmp_path):
    clicked, true_logits = write_clicks(tmp_path / "test.csv", 5000, seed=1)
    metrics = json.loads(oarlock("evaluate", folder / "run", tmp_path / "test.csv", "--json").out)
    assert metrics["rows"] == 5000
    assert metrics["auc"] > auc(clicked, true_logits) - 0.02
    predictions = predict(folder / "run", tmp_path / "test.csv")
    assert auc(clicked, predictions) == metrics["auc"]
    losses = -np.log(np.where(clicked, predictions, 1 - predictions))
    assert metrics["log_loss"] == pytest.approx(losses.mean())


def test_says_what_it_decided_and_what_to_type_next(oarlock, folder, monkeypatch, tmp_path):
    log = (folder / "log.txt").read_text()
    words = " ".join(log.split())
    for expected in ("hour category + number", "site category 8 values", "[red]noise number"):
        assert expected in words
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    command = shlex.split(log.splitlines()[-1])
    assert shutil.which(command[0])
    assert "3,001 predictions" in oarlock(*command[command.index("oarlock") + 1 :]).out


def test_stops_early_and_keeps_the_best_epoch(oarlock, folder, tmp_path):
    write_clicks(tmp_path / "held.csv", 500, seed=2)
    arguments = folder / "train.csv", "--label=clicked", "--eval", tmp_path / "held.csv"
    flags = "--epochs=100", "--out", tmp_path / "run", "--json"
    best = json.loads(oarlock("train", *arguments, *flags).out)
    history = records(tmp_path / "run", "validation")
    config = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert best.items() >= min(history, key=lambda record: record["log_loss"]).items()
    assert len(history) == best["epoch"] + config["patience"] < config["epochs"]
    assert history[0]["step"] == -(-3001 // config["batch_size"])
    saved = json.loads(oarlock("evaluate", tmp_path / "run", tmp_path / "held.csv", "--json").out)
    assert saved == pytest.approx({name: best[name] for name in saved}, rel=1e-6)


def test_the_saved_config_repeats_a_run_and_another_seed_does_not(
    oarlock, predict, folder, tmp_path
):
    data, config = folder / "train.csv", folder / "run/config.toml"
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(data), tmp_path / "train.parquet")
    oarlock("train", tmp_path / "train.parquet", "--config", config, "--out", tmp_path / "same")
    oarlock("train", data, "--config", config, "--seed=1", "--out", tmp_path / "other")
    first = predict(folder / "run", data)
    np.testing.assert_array_equal(predict(tmp_path / "same", data), first)
    assert not np.array_equal(predict(tmp_path / "other", data), first)


def test_predicts_new_missing_and_rearranged_rows_in_order(oarlock, predict, folder, tmp_path):
    (tmp_path / "a.csv").write_text("site,ad,hour,[red]noise\ns7,ad1,3,0.5\ns0,ad0,3,0.5\n")
    rows = "x\t0.5\t3.0\tad0\ts0\nx\t\t99\tnew\tNA\n\t\t\t\t\nx\t0.5\t3\tad1\ts7\n"
    header = "extra\t[RED]noise\tHour\tad\tsite\n"
    (tmp_path / "b.tsv.gz").write_bytes(gzip.compress((header + rows).encode()))
    high, low, *rest = predict(folder / "run", tmp_path / "a.csv", tmp_path / "b.tsv.gz")
    assert low < min(rest[1:3]) <= max(rest[1:3]) < high
    assert (len(rest), rest[0], rest[3]) == (4, low, high)
    output = oarlock(
        "predict", folder / "run", tmp_path / "b.tsv.gz", "--out", tmp_path / "p.parquet"
    )
    assert "'ad': 1 of 4 values, such as 'new', are new or rare" in output.err
    assert pyarrow.parquet.read_table(tmp_path / "p.parquet")["prediction"].to_pylist() == rest


def test_trains_on_four_rows_and_honours_ignore(oarlock, tmp_path):
    (tmp_path / "t.csv").write_text("y,x,leak\nyes,a,1\nno,a,0\nyes,b,1\nno,b,0\n,,\n")
    (tmp_path / "first.csv").write_text("y,x\n1,a\n")
    arguments = (
        tmp_path / "first.csv",
        tmp_path / "t.csv",
        "--label=Y",
        "--ignore=leak",
        "--epochs=1",
    )
    output = oarlock("train", *arguments, "--eval", tmp_path / "t.csv", "--out", tmp_path / "run")
    assert "skipped 1 empty rows" in output.out
    config = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert config["columns"] == {"x": "category", "leak": "ignore"}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, ["--label=y"], "There is no file"),
        ("", ["--label=y"], "is empty"),
        ("y,x\n", ["--label=y"], "no rows"),
        ("clicked,x\n1,a\n", ["--label=click"], "Did you mean 'clicked'?"),
        ("y,x\n1,a\n", [], "--label"),
        ("y,x\n1,a\n1,b\n", ["--label=y"], "only one: '1'"),
        ("y,x\n1,a\n2,b\n3,c\n", ["--label=y"], "two classes, but it has 3"),
        ("y,x\n1,a\n,b\n0,c\n", ["--label=y"], "first in data row 2"),
        ("y,x\n1,a\n0,a\n0,b\n", ["--label=y"], "a single row"),
        ("y,x\n1,a\n1,a\n0,a\n0,a\n", ["--label=y"], "always the same"),
        ("y,x\n1,a\n", ["--label=y", "--ignore=z"], "no column 'z'"),
        ("y,x\n1,a\n", ["--label=y", "--epochs=0"], "--epochs must be"),
        ("y,x\n1,a\n", ["--label=y", "--negative-rate=nan"], "--negative-rate must be"),
        ("y,x\n1,a\n", ["--label=y", "--model=gbdt"], "--model must be one of"),
        ("y,x\n1,a\n", ["--user=y", "--item=x", "--batch-size=5"], "takes no --batch-size"),
        ("y,x\n1,a\n", ["--label=y", "--eval", "a.csv", "b.csv"], "b.csv would be trained on"),
    ],
)
def test_bad_training_input(oarlock, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "t.csv").write_text(content)
    output = oarlock("train", tmp_path / "t.csv", *options, "--out", tmp_path / "run", status=2)
    assert message in output.err
    assert output.err.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("batchsize = 3", "Did you mean 'batch_size'?"),
        ("dim = 'wide'", "dim is 'wide'"),
        ("dim = ", "not UTF-8 TOML"),
        ("format_version = 4", "Upgrade"),
    ],
)
def test_bad_config(oarlock, tmp_path, content, message):
    (tmp_path / "c.toml").write_text(content)
    output = oarlock("train", "t.csv", "--config", tmp_path / "c.toml", "--out=run", status=2)
    assert message in output.err


def test_nothing_that_exists_is_destroyed(oarlock, folder):
    run, data = folder / "run", folder / "train.csv"
    before = contents(run), data.read_bytes()
    taken = oarlock("train", data, "--label=clicked", "--out", folder, status=2)
    assert "already exists" in taken.err
    for out in data, f"{folder}/nodir/../train.csv":
        assert "overwrite" in oarlock("predict", run, data, "--out", out, status=2).err
    assert (
        "must end in" in oarlock("predict", run, data, "--out", run / "config.toml", status=2).err
    )
    assert (contents(run), data.read_bytes()) == before


def test_bad_scoring_input(oarlock, folder, tmp_path):
    (tmp_path / "t.csv").write_text("clicked,site,ad,hour,[red]noise\n1,s1,ad1,1,1\n")
    assert "one class" in oarlock("evaluate", folder / "run", tmp_path / "t.csv", status=2).err
    assert "no run folder" in oarlock("evaluate", tmp_path, tmp_path / "t.csv", status=2).err
    (tmp_path / "t.csv").write_text("clicked,sites\n1,s1\n")
    assert "has no column" in oarlock("evaluate", folder / "run", tmp_path / "t.csv", status=2).err


def test_the_same_command_resumes_and_a_changed_one_is_refused(oarlock, folder, tmp_path):
    run, data = shutil.copytree(folder / "run", tmp_path / "run"), tmp_path / "moved.csv"
    shutil.copy(folder / "train.csv", data)
    command, before = (
        ("train", data, "--label=clicked", "--out", run),
        contents(run / "checkpoints"),
    )
    assert "Resuming from step" in oarlock(*command).out
    assert "Kept epoch" in oarlock(*command, "--config", run / "config.toml").out
    for flags, message in [
        (["--seed=1"], "seed = 0, not 1"),
        (["--batch-size=7"], "batch_size = 128, not 7"),
        (["--ignore=ad"], "columns.ad = 'category', not 'ignore'"),
        (["--eval", data], "had 0 validation files, not 1"),
        (["--checkpoint-every=often"], "a number of steps, or a time"),
    ]:
        assert message in oarlock(*command, *flags, status=2).err
    with RunFolder(run).locked():
        assert "Another run is using" in oarlock(*command, status=2).err
    data.write_text(data.read_text().replace("s1", "s2", 1))
    assert "moved.csv is not the training data" in oarlock(*command, status=2).err
    assert contents(run / "checkpoints") == before


def test_divergence_is_reported(oarlock, folder, tmp_path):
    (tmp_path / "c.toml").write_text("dense_learning_rate = 1e30\nmodel = 'fm'\nmembers = 1")
    flags = "--label=clicked", "--config", tmp_path / "c.toml", "--out", tmp_path / "run"
    # The failed step is replayed under the tracer, whose time grows with the number of tables.
    flags += "--ignore=ad", "--ignore=hour"
    assert "diverged after step" in oarlock("train", folder / "train.csv", *flags, status=2).err


@pytest.mark.parametrize("name", ["checkpoints/*/manifest.json", "schema.json"])
def test_a_damaged_run_is_reported(oarlock, folder, tmp_path, name):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    for path in run.glob(name):
        path.write_bytes(path.read_bytes()[:-20])
    assert "is damaged" in oarlock("evaluate", run, folder / "train.csv", status=2).err


def test_a_changed_value_in_a_runs_schema_is_refused(oarlock, folder, tmp_path):
    schema = shutil.copytree(folder / "run", tmp_path / "run") / "schema.json"
    schema.write_text(schema.read_text().replace('"s1"', '"s9"'))
    refused = oarlock("evaluate", tmp_path / "run", folder / "train.csv", status=2)
    assert "schema.json is missing, cut off or changed" in refused.err


def test_devices_says_which_kernels_run(oarlock):
    report = json.loads(oarlock("devices", "--json").out)
    assert report["kernels"] == ("native" if report["devices"][0]["platform"] == "cpu" else "xla")
    assert f"{report['kernels']} ({report['reason']})" in oarlock("devices").out
    assert oarlock("--version").out.startswith("oarlock 0.")


def test_a_name_that_the_terminal_cannot_show_is_escaped(oarlock, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    oarlock("export", folder / "run", "--out", tmp_path / "modèle")
    terminal.flush()
    assert rb"mod\xe8le" in terminal.buffer.getvalue()


def test_an_escape_code_in_a_name_never_reaches_the_terminal(oarlock, folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run\x1b[2J")
    data = shutil.copy(folder / "train.csv", tmp_path / "\x1b[31m.csv")
    said = oarlock("train", data, "--label=clicked", "--out", run).out
    said += oarlock("predict", run, data, "--out", tmp_path / "\x1b[0m.csv").out
    assert "\x1b" not in said and r"\x1b[31m.csv" in said
