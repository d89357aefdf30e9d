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
from oarlock.training import WarmStart, load_batch
from tests.processes import launch, wait_until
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


def test_a_warm_start_fetches_only_what_it_takes(run, server):
    source, embedding = clicks(folder=run)
    source.train(click_batches([4]), epochs=1)
    for place in run, f"{run}/checkpoints/1/":
        server.requests.clear()
        warm = clicks(warm_start=WarmStart(place, "params/w"))[0]
        assert_equal(warm.params, source.params)
        chunks = {path for method, path in server.requests if path.endswith(("/0", "/0.0"))}
        # The parameter, and the tables' step.
        assert len(chunks) == 2
    assert_equal(
        embedding.weights(clicks(warm_start=WarmStart(run))[0].tables, "t"),
        embedding.weights(source.tables, "t"),
    )
    with pytest.raises(ValueError, match=f"no checkpoint in {run}x/checkpoints"):
        clicks(warm_start=WarmStart(f"{run}x"))


@pytest.mark.parametrize("refused", ["/checkpoints/4/process-0/0/0", "/4/manifest.json"])
def test_a_save_that_is_cut_off_does_not_count(run, server, download, refused):
    # Nor can it be cleared away, as when the machine is lost.
    server.refuses = lambda method, path: (
        method == "DELETE" or (method == "PUT" and path.endswith(refused))
    )
    with pytest.raises(
        OSError, match=f"Could not save step 4 in {run}.*Access Denied.*Step 2 is intact"
    ):
        line(folder=run, save_every=2, steps_per_loop=1).train(BATCHES, epochs=1)
    server.refuses = lambda method, path: False
    assert saved(download()) == ["2", "4"]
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
    s3.pipe_file(f"{run}/checkpoints/6/process-0/0/0", b"12345678")
    s3.rm(f"{run}/checkpoints/4/process-0", recursive=True)
    with pytest.warns(UserWarning, match="checksum.*process-0 is missing. Using step 2"):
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


def test_of_two_runs_in_one_folder_the_later_goes_on(run, download):
    def intrude(trainer, record):
        if trainer.step == 1:
            line(folder=run, steps_per_loop=3).train(BATCHES, steps=3)

    with pytest.raises(OSError, match="Another run has taken over"):
        line(folder=run, steps_per_loop=1).train(BATCHES, steps=2, hooks=[hook(after_loop=intrude)])
    assert saved(copy := download()) == ["3"]
    assert [record["step"] for record in records(copy, "train")] == [3]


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
