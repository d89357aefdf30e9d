"""Each trainer has a scratch folder of its own, so each is as on a fresh machine."""

import gc
import json
import pickle
import tempfile

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import oarlock as ol
from oarlock._base import mirror
from oarlock.training import WarmStart, _lease, load_batch
from tests.processes import launch, wait_until
from tests.storage import test_versions as versions
from tests.training import test_incremental as incremental
from tests.training.models import (
    assert_close,
    assert_equal,
    click_batches,
    clicks,
    contents,
    descend,
    hook,
    line,
    line_batches,
    records,
    saved,
)

BATCHES = line_batches([4] * 6)


@pytest.fixture
def run(bucket):
    return f"{bucket}/run"


@pytest.fixture
def download(s3, run, tmp_path_factory):
    def copy():
        s3.get(f"{run}/", str(folder := tmp_path_factory.mktemp("copy")), recursive=True)
        return folder

    return copy


def test_a_resumed_run_is_a_local_one_file_for_file(run, download, tmp_path, monkeypatch):
    batches, options = click_batches([4] * 6), {"save_every": 2, "steps_per_loop": 1, "keep": 2}
    local, embedding = clicks(folder=tmp_path / "local", **options)
    local.train(batches, epochs=1)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    paths = []
    clicks(folder=run, **options)[0].train(batches, steps=3)
    resumed = clicks(folder=run, **options)[0]
    resumed.train(batches, epochs=1, hooks=[hook(after_save=lambda _, path: paths.append(path))])
    assert_equal(contents(resumed, embedding), contents(local, embedding))
    assert paths == [f"{run}/checkpoints/{step}" for step in (4, 6)]
    resumed.evaluate(batches, name="test")

    copy = download()
    assert saved(copy) == ["4", "6"]
    assert_equal(contents(*clicks(folder=copy)), contents(local, embedding))
    losses = [record["loss"] for record in records(tmp_path / "local", "train")]
    assert [record["loss"] for record in records(copy, "train")] == losses
    assert len(records(copy, "test")) == 1
    assert_close(
        [e.value for e in EventAccumulator(str(copy)).Reload().Scalars("train/loss")], losses
    )
    del resumed
    gc.collect()
    assert not list(scratch.iterdir())


def test_the_store_copies_the_rows_that_have_not_changed(run, s3):
    trainer = incremental.trainer_in(run, keep=1)
    trainer.train(incremental.BATCHES, max_steps=2)
    sizes = {name: entry["size"] for name, entry in s3.find(run, detail=True).items()}
    first, second = (sum(n for name, n in sizes.items() if name.endswith(x)) for x in ("-1", "-2"))
    assert 0 < second < first / 40 and not s3.exists(f"{run}/checkpoints/1")
    assert_equal(incremental.bits(incremental.trainer_in(run)), incremental.bits(trainer))


def test_a_version_of_an_export_uploads_only_its_changed_rows(run, s3):
    trainer = incremental.trainer_in(None)
    for version in (1, 2):
        trainer.train(incremental.BATCHES, steps=1)
        trainer.export(versions.vectors, incremental.BATCHES[0], f"{run}/{version}")
    first, second = (s3.size(f"{run}/{version}/weights.safetensors") for version in (1, 2))
    assert second < first / 35
    s3.rm(f"{run}/1", recursive=True)
    (expected,) = trainer.predict(versions.vectors, [versions.EVERY_ID])
    assert_close(ol.serving.load(f"{run}/2").predict(versions.EVERY_ID), expected)


def test_a_warm_start_fetches_only_what_it_takes(run, server):
    source, embedding = clicks(folder=run)
    source.train(click_batches([4]), epochs=1)
    for place in run, f"{run}/checkpoints/1/":
        server.requests.clear()
        warm = clicks(warm_start=WarmStart(place, "params/w"))[0]
        assert_equal(warm.params, source.params)
        chunks = {path for method, path in server.requests if "/process-0/" in path}
        # The parameter, and the tables' step.
        assert len(chunks) == 2
    assert_equal(
        embedding.weights(clicks(warm_start=WarmStart(run))[0].tables, "t"),
        embedding.weights(source.tables, "t"),
    )
    with pytest.raises(ValueError, match=f"no checkpoint in {run}x/checkpoints"):
        clicks(warm_start=WarmStart(f"{run}x"))


@pytest.mark.parametrize("refused", ["/checkpoints/4/process-0/0-", "/4/manifest.json"])
def test_a_save_that_is_cut_off_does_not_count(run, server, download, monkeypatch, refused):
    # Nor can it be cleared away, as when the machine is lost.
    server.refuses = lambda method, path: (
        method == "DELETE" or (method == "PUT" and refused in path)
    )
    with pytest.raises(
        OSError, match=f"Could not save step 4 in {run}.*Access Denied.*Step 2 is intact"
    ):
        line(folder=run, save_every=2, steps_per_loop=1).train(BATCHES, epochs=1)
    server.refuses = lambda method, path: False
    assert saved(download()) == ["2", "4"]
    # Its lease is left too, and has to expire.
    monkeypatch.setattr(_lease, "_EXPIRY_S", 0.1)
    resumed = line(folder=run, steps_per_loop=1)
    assert resumed.step == 2
    resumed.train(BATCHES, epochs=1)
    assert_close(resumed.params["w"], descend(BATCHES)[0])
    assert saved(copy := download()) == ["2", "6"]
    assert [record["step"] for record in records(copy, "train")] == [1, 2, 3, 4, 5, 6]


def test_damage_sends_a_run_back_but_an_outage_does_not(run, server, s3, download):
    line(folder=run, save_every=2).train(BATCHES, epochs=1)
    server.refuses = lambda method, path: "/6/process-0/" in path
    with pytest.raises(OSError, match=f"{run}/checkpoints/6"):
        line(folder=run)
    server.refuses = lambda method, path: False
    s3.pipe_file(min(s3.find(f"{run}/checkpoints/6/process-0")), b"12345678")
    s3.rm(f"{run}/checkpoints/4/process-0", recursive=True)
    with pytest.warns(UserWarning, match="checksum.*process-0/0-.* is missing. Using step 2"):
        resumed = line(folder=run)
    resumed.train(BATCHES, epochs=1)
    assert_close(resumed.params["w"], descend(BATCHES)[0])
    assert saved(download()) == ["2", "6", "4.damaged", "6.damaged"]


def test_logs_arrive_while_it_trains(run, s3, monkeypatch):
    monkeypatch.setattr(mirror, "_PUSH_EVERY_S", 0.05)

    def wait(trainer, record):
        file = f"{run}/metrics.jsonl"
        wait_until(lambda: s3.exists(file) and json.dumps(record).encode() in s3.cat_file(file), 20)
        assert not s3.exists(f"{run}/checkpoints")

    line(folder=run, steps_per_loop=1).train(BATCHES, steps=2, hooks=[hook(after_loop=wait)])


def test_a_second_run_is_refused_but_may_log_an_evaluation(run, download, monkeypatch):
    monkeypatch.setattr(_lease, "_RENEW_EVERY_S", 0.1)

    def intrude(trainer, record):
        if trainer.step == 1:
            second = line(folder=run)
            with pytest.raises(ValueError, match=f"Another run is using {run}"):
                second.train(BATCHES, steps=3)
            second.evaluate(BATCHES, name="test")

    line(folder=run, steps_per_loop=1).train(BATCHES, steps=2, hooks=[hook(after_loop=intrude)])
    copy = download()
    assert (saved(copy), [record["step"] for record in records(copy, "train")]) == (["2"], [1, 2])
    (beside,) = copy.glob("metrics-*.jsonl")
    assert json.loads(beside.read_text())["split"] == "test"
    assert not list(copy.glob("*lease*"))


def test_a_checkpoint_that_another_run_has_finished_is_not_overwritten(run, s3):
    def finish_first(step):
        line(folder=f"{run}-other", seed=1).train(BATCHES[::-1], steps=1)
        s3.copy(f"{run}-other/checkpoints/1/", f"{run}/checkpoints/1/", recursive=True)

    with pytest.raises(OSError, match=r"Could not save step 1 .*File exists"):
        line(folder=run).train(BATCHES, steps=1, hooks=[hook(before_save=finish_first)])
    assert_close(line(folder=run, seed=1).params["w"], descend(BATCHES[-1:])[0])


def test_another_programs_metrics_are_left_alone(run, s3):
    s3.pipe_file(f"{run}/metrics.jsonl", b"theirs")
    with pytest.raises(ValueError, match=f"{run}/metrics.jsonl is not from a trainer"):
        line(folder=run).train(BATCHES, steps=1)
    assert s3.cat_file(f"{run}/metrics.jsonl") == b"theirs"


def test_traces_bad_batches_and_exports_go_there_too(run, download, monkeypatch):
    monkeypatch.setenv("OARLOCK_TRACE", "norm")
    bad = BATCHES[1] | {"y": np.full(4, np.nan, np.float32)}
    line(folder=run).train(BATCHES, steps=1)
    with pytest.raises(FloatingPointError, match=f"saved in {run}/bad-batch-2.npz"):
        (trainer := line(folder=run)).train([bad], epochs=1)
    assert_equal(load_batch(f"{run}/bad-batch-2.npz"), bad)
    arguments = lambda params, batch: batch["x"] @ params["w"], bad, f"{run}/export"
    trainer.export(*arguments)
    with pytest.raises(ValueError, match="already exists"):
        trainer.export(*arguments)
    copy = download()
    lines = (copy / "trace/trace.jsonl").read_text().splitlines()
    assert [json.loads(text)["step"] for text in lines] == [1, 2]
    assert_close(ol.serving.load(copy / "export").predict(bad), bad["x"] @ descend(BATCHES[:1])[0])


def test_two_processes_need_no_shared_disk(run, download, tmp_path):
    code = f"""
    import pickle
    from tests.training.models import *

    mesh = Mesh(jax.devices(), "x")
    trainer, embedding = clicks(mesh, sharding="rows", folder="{run}")
    trainer.train(click_batches([4, 4]), epochs=2)
    pickle.dump(contents(trainer, embedding), open(f"{{jax.process_index()}}.pickle", "wb"))
    """
    clicks(folder=run)[0].train(click_batches([4, 4]), epochs=1)
    assert launch(code, cwd=tmp_path) == ("", "")
    alone, embedding = clicks()
    alone.train(click_batches([4, 4]), epochs=2)
    theirs = pickle.loads((tmp_path / "1.pickle").read_bytes())
    assert_close(theirs, contents(alone, embedding))
    assert_equal(contents(*clicks(folder=run)), theirs)
    assert (download() / "checkpoints/4/process-1").is_dir()
