"""`oarlock report`, and the page that `oarlock train` leaves."""

import contextlib
import io
import json
import re
import shutil
import threading
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from oarlock.cli import main
from oarlock.fitting.report import Reporter
from oarlock.training import Profiling
from tests.browser import HOSTILE, new_page
from tests.training.models import hook, line, line_batches, records


def text_of(run):
    body = re.search("<main>(.*)</main>", (run / "report.html").read_text(), re.DOTALL)[1]
    return " ".join(re.sub("<[^>]*>", " ", body).split())


def findings_of(run):
    return json.loads((run / "report.json").read_text())


def train(run):
    arguments = run.parent / "t.parquet", "--label", HOSTILE, "--model=linear", "--epochs=3"
    with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as stop:
        main(list(map(str, ["train", *arguments, "--config", run.parent / "c.toml", "--out", run])))
    assert stop.value.code == 0
    return out.getvalue()


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A run on three classes, and how many programs its report compiled."""
    folder, rng, compiled = tmp_path_factory.mktemp("hostile"), np.random.default_rng(0), []
    kind = rng.integers(0, 3, 400)
    cause = np.where(rng.random(400) < 0.7, kind, rng.integers(0, 3, 400))
    columns = {
        HOSTILE: [f"{HOSTILE}{n}" for n in kind],
        f"cause {HOSTILE}": [f"c{n}" for n in cause],
        "gaps": pa.array(rng.random(400), mask=np.arange(400) < 100),
    }
    parquet.write_table(pa.table(columns), folder / "t.parquet")
    (folder / "c.toml").write_text("members = 1\ncrosses = false\nbatch_size = 50\nseed = 1")
    measure, backend = Reporter.measure, jax._src.compiler

    def counted(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backend, "compile_or_get_cached", lambda *a, **k: compiled.append(a))
            measure(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reporter, "measure", counted)
        # The first epoch stays the best, so that the last state is not the one to measure.
        patch.setattr(
            "oarlock.training._early_stopping._MORE_IS_BETTER", {"log_loss": True, "loss": False}
        )
        train(folder / "run")
    return folder / "run", len(compiled)


def test_training_measures_its_best_model_and_the_page_needs_no_data(oarlock, folder, tmp_path):
    run, found = shutil.copytree(folder / "run", tmp_path / "run"), findings_of(folder / "run")
    best = min(records(run, "validation"), key=lambda record: record["log_loss"])
    assert (found["step"], found["sampled_rows"]) == (best["step"], best["rows"])
    assert found["rocs"][0]["auc"] == pytest.approx(best["auc"], abs=1e-6)
    harm = {name: changes["log_loss"] for name, changes in found["importance"].items()}
    assert 5 * abs(harm.pop("[red]noise")) < min(harm.values())
    assert "Wrote run/report.html." in (folder / "log.txt").read_text()

    written = text_of(run).removeprefix("Training report run")
    assert oarlock("report", run).out == f"Wrote {run}/report.html.\n"
    assert text_of(run).endswith(written) and f"AUC {best['auc']:.4f}" in written
    assert not re.search("not known|not finished|left out", written, re.IGNORECASE)
    assert "site whole on each device float32" in written and "Restarts 0" in written


def test_it_compiles_nothing_and_a_checkpoint_gives_the_same_findings(hostile, tmp_path):
    run, compiled = hostile
    found, history = findings_of(run), records(run, "validation")
    assert compiled == 0 and found["step"] < history[-1]["step"]
    again = shutil.copytree(run.parent, tmp_path / "again") / "run"
    (again / "report.json").write_text('{"format_version": 1, "st')
    train(again)
    assert findings_of(again) | {"columns": None} == found | {"columns": None}
    assert "Restarts 0" in text_of(again)


def test_a_report_that_fails_costs_no_model(hostile, tmp_path, monkeypatch):
    run = shutil.copytree(hostile[0].parent, tmp_path / "copy") / "run"
    before = {path: path.read_bytes() for path in run.glob("checkpoints/**/*") if path.is_file()}
    (run / "report.json").unlink()
    (run / "report.html").unlink()
    (run / "report.html").mkdir()
    monkeypatch.setattr(Reporter, "_new_findings", lambda *_: 1 / 0)
    out = train(run)
    assert out.count("Warning: the model is saved") == 2 and "Kept epoch" in out
    assert before == {path: path.read_bytes() for path in before}


def test_what_an_old_or_killed_run_does_not_know_is_not_known(oarlock, tmp_path):
    run = shutil.copytree(Path(__file__).parent / "run-v2", tmp_path / "run")
    (run / "report.json").unlink()
    oarlock("report", run)
    for words in (
        "AUC 0.9437",
        "Restarts unknown",
        "5 values not known",
        "unknown float32 11 2 88 B",
    ):
        assert words in text_of(run)
    assert "Feature importance Not known" in text_of(run) and "not finished" not in text_of(run)

    shutil.rmtree(run / "checkpoints")
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:150])
    (run / "report.json").write_text('{"format_version": 2}')
    assert "format version 2" in oarlock("report", run).err
    assert "AUC unknown Log-loss unknown Steps 1 " in text_of(run)
    assert "has not finished" in text_of(run) and "Upgrade Oarlock" in text_of(run)


def test_mistakes(oarlock, folder, tmp_path):
    assert "is no run folder" in oarlock("report", tmp_path, status=2).err
    assert not list(tmp_path.iterdir())
    out = "--out", tmp_path / "config.toml"
    assert "an .html file" in oarlock("report", folder / "run", *out, status=2).err


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A Trainer's folder, with a trace, a profile, and a crash at step 5 while 3 is being saved."""
    run, batches = tmp_path_factory.mktemp("plain"), line_batches([4] * 8)
    crashed = threading.Event()

    def fail(trainer, record):
        if trainer.step == 5:
            crashed.set()
            raise ZeroDivisionError

    crash = hook(after_loop=fail, before_save=lambda step: crashed.wait(60))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OARLOCK_TRACE", "norm")
        trainer = line(folder=run, steps_per_loop=1, save_every=3, config={HOSTILE: HOSTILE})
    with pytest.raises(ZeroDivisionError):
        trainer.train(batches, epochs=1, hooks=[crash])
    trainer.restore()
    trainer.train(batches, epochs=1, validation=batches[:1], hooks=[Profiling(run, start=1)])
    trainer.evaluate(batches[:1], name=HOSTILE)
    return run


def test_a_trainers_folder_and_a_damaged_profile(oarlock, plain, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    next(run.rglob("*.xplane.pb")).write_bytes(b"junk")
    assert "neither an .xplane.pb" in oarlock("report", run).err
    text = text_of(run)
    assert re.search(r"Restarts 1 .*:\d\d 0 5 0 .*:\d\d 3 8 2 ", text)
    assert "The last traced step, 8" in text and "Feature importance" not in text


def test_in_a_browser_it_loads_nothing_and_names_stay_text(oarlock, hostile, plain):
    oarlock("report", plain)
    urls = [(run / "report.html").as_uri() for run in (hostile[0], plain)]
    with new_page() as (page, heard):

        def cells(section, column=1):
            return page.locator(f"#{section} td:nth-child({column})").all_text_contents()

        page.goto(urls[0])
        assert cells("feature-importance") == [f"cause {HOSTILE}", "gaps"]
        page.click("#columns th:has-text('Missing in training')")
        assert cells("columns")[0] == "gaps" and abs(float(cells("columns", 4)[0][:-1]) - 25) < 5
        classes = page.locator("#roc-and-calibration li").all_text_contents()
        assert sorted(text.split(" (")[0] for text in classes) == [HOSTILE + n for n in "012"]
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 400

        page.goto(urls[1])
        assert HOSTILE in cells("settings") and HOSTILE in page.inner_text("#learning-curves")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
        assert page.locator("#profile li").count() and page.get_attribute("canvas", "data-to")
        assert page.evaluate("window.ran") is None
    assert [request.url for request in heard if not request.url.startswith("data:")] == urls
