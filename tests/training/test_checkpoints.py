import contextlib
import json
import resource
import shutil
import threading
import time
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import oarlock as ol
from oarlock.training import WarmStart
from tests.training.models import (
    ADAM,
    SGD,
    assert_close,
    assert_equal,
    click_batches,
    clicks,
    contents,
    hook,
    line,
    line_batches,
    line_loss,
    mesh_of,
    records,
    saved,
)

FIXTURE = Path(__file__).parent / "checkpoint-v1"
WITH_L2 = ol.optim.RowwiseAdagrad(0.3, l2=0.05)


def test_a_resumed_run_keeps_every_bit(backend, tmp_path):
    """With pending l2 decay, stochastic rounding, the loss's own noise, and a short last batch."""
    if backend.device.platform == "gpu":
        pytest.skip("a GPU adds gradients in no fixed order")
    mesh, batches = jax.sharding.Mesh(backend.devices[:3], "x"), click_batches([6, 6, 1])
    options = {"rule": WITH_L2, "sharding": "rows", "dtype": "bfloat16", "noise": True}
    first, embedding = clicks(mesh, folder=tmp_path, save_every=2, **options)
    first.train(batches, epochs=2)
    for later in ("4", "6"):
        shutil.rmtree(tmp_path / "checkpoints" / later)
    second, _ = clicks(mesh, folder=tmp_path, **options)
    assert second.step == 2
    second.train(batches, epochs=2)
    assert_equal(contents(second, embedding), contents(first, embedding))
    assert sum(record["rows"] for record in records(tmp_path, "train")) == 26


@pytest.mark.parametrize(
    ("rule", "sharding"),
    [(ol.optim.Adagrad(0.3), "rows"), (WITH_L2, "columns")],
    ids=["rows", "columns"],
)
def test_state_survives_any_change_of_devices(tmp_path, monkeypatch, rule, sharding):
    monkeypatch.setattr("oarlock.storage.checkpoints._shards._PIECE_BYTES", 48)
    batches = click_batches([12] * 4)
    trainer, embedding = clicks(mesh_of(4), rule, sharding, folder=tmp_path)
    trainer.train(batches, max_steps=3)
    expected = contents(trainer, embedding)
    for devices, other in [(2, "replicated"), (1, None), (2, "table"), (3, "rows"), (3, "columns")]:
        moved = clicks(mesh_of(devices), rule, other, folder=tmp_path)
        assert_equal(contents(*moved), expected)
    trainer.train(batches, max_steps=4)
    shutil.rmtree(tmp_path / "checkpoints/4")
    moved[0].train(batches, max_steps=4)
    assert_close(contents(*moved), contents(trainer, embedding))


@pytest.mark.parametrize("as_list", [True, False])
def test_resuming_goes_on_with_the_next_batch(tmp_path, as_list):
    batches, seen = [np.arange(start, start + 4) for start in range(0, 20, 4)], []
    note = hook(after_step=lambda step, rows: seen.append(rows.tolist()))
    stop = hook(after_loop=lambda trainer, record: trainer.step == 2 and trainer.stop())
    for hooks in ([note, stop], [note]):
        loss = lambda w, rows, key: (w * rows, rows)  # noqa: E731
        trainer = ol.Trainer(
            loss, np.zeros(()), SGD, folder=tmp_path, steps_per_loop=2, mesh=mesh_of(1)
        )
        trainer.train(batches if as_list else lambda epoch: iter(batches), epochs=2, hooks=hooks)
        assert len(seen) == (2 if stop in hooks else 10)
    assert seen[2] == [8, 9, 10, 11]
    assert np.bincount(np.ravel(seen)).tolist() == [2] * 20


def test_listeners_retention_and_saving_by_time(tmp_path):
    events = []
    listener = hook(
        before_save=lambda step: events.append(("before", step)),
        after_save=lambda step, path: events.append(
            ("after", step, (path / "manifest.json").exists())
        ),
        end=lambda trainer: events.append("end"),
    )
    trainer = line(folder=tmp_path, save_every="0.000001s", steps_per_loop=2, keep=2)
    trainer.train(line_batches([4] * 5), epochs=1, hooks=[listener])
    assert events == [*(e for n in (2, 4, 5) for e in [("before", n), ("after", n, True)]), "end"]
    assert saved(tmp_path) == ["4", "5"]


def test_tensorboard_gets_how_long_a_save_paused_training_and_wrote(tmp_path):
    # The first write outlasts the second step, so the second save has to wait for it.
    stepped = threading.Event()
    slow = hook(
        before_save=lambda step: step == 1 and stepped.wait(60) and time.sleep(0.5),
        after_loop=lambda trainer, record: record["step"] == 2 and stepped.set(),
    )
    trainer, start = line(folder=tmp_path, save_every=1), time.monotonic()
    trainer.train(line_batches([4] * 2), epochs=1, hooks=[slow])
    elapsed, events = time.monotonic() - start, EventAccumulator(str(tmp_path)).Reload()
    pause, write = (
        {event.step: event.value for event in events.Scalars(f"checkpoint/{name}")}
        for name in ("pause_s", "write_s")
    )
    assert list(pause) == list(write) == [1, 2]
    assert write[1] >= 0.5 and pause[2] > 0.25
    assert 0 < pause[1] < elapsed - write[1] - write[2]


@contextlib.contextmanager
def file_size_limit():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_reaches_the_caller_and_the_last_checkpoint_loads(
    tmp_path, capfd, monkeypatch
):
    monkeypatch.setattr("oarlock.storage.checkpoints._changes.WHOLE_EVERY", 1)
    trainer, _ = clicks(rows=100_000, folder=tmp_path, save_every=1)
    with file_size_limit() as limit, pytest.raises(OSError) as error:
        full = hook(after_save=lambda step, path: limit(10**6))
        trainer.train(click_batches([4] * 9), epochs=1, hooks=[full])
    assert error.match(r"Could not save step 2 in .*: File too large\. Step 1 is intact")
    assert (trainer.step <= 3, saved(tmp_path), capfd.readouterr().err) == (True, ["1"], "")
    assert clicks(rows=100_000, folder=tmp_path)[0].step == 1
    trainer.train(click_batches([4] * 9), steps=0)
    assert saved(tmp_path) == ["1", str(trainer.step)]


@pytest.fixture(scope="module")
def two_saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trainer = line(ADAM, folder=folder, save_every=10)
    trainer.train(line_batches([4] * 20), epochs=1)
    return folder, np.array(trainer.params["w"])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-3])


@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
@pytest.mark.parametrize("file", ["manifest.json", "process-0/0-*"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(two_saves, tmp_path, damage, file):
    folder = shutil.copytree(two_saves[0], tmp_path / "run")
    damage(*folder.glob(f"checkpoints/20/{file}"))
    with pytest.warns(UserWarning, match=r"checkpoints/20 is damaged: .*\. Using step 10 instead"):
        trainer = line(ADAM, folder=folder)
    assert trainer.step == 10
    if damage is flip:
        trainer.train(line_batches([4] * 20), epochs=1)
        assert saved(folder) == ["10", "20", "20.damaged"]
        assert_equal(trainer.params["w"], two_saves[1])
    else:
        damage(*folder.glob(f"checkpoints/10/{file}"))
        with pytest.raises(ValueError, match="No other can take its place"):
            line(ADAM, folder=folder)
        assert saved(folder) == ["10", "20"]


@pytest.mark.parametrize("how", ["is damaged", "is gone"])
def test_a_lost_best_is_reported_and_harms_no_other(tmp_path, how):
    batches = line_batches([8] * 4)
    held = [{"x": batch["x"], "y": batch["y"] * 0} for batch in batches]
    trainer = line(folder=tmp_path, save_every=1)
    trainer.train(batches, epochs=1, validation=held, validate_every=1)
    assert trainer.best["step"] == 1
    if how == "is gone":
        shutil.rmtree(tmp_path / "checkpoints/1")
    else:
        cut(tmp_path / "checkpoints/1/manifest.json")
    with pytest.warns(UserWarning, match=f"checkpoints/1,? {how}.* Using step"):
        trainer.restore("best")
    trainer.restore()
    trainer.train(batches, steps=1)
    assert [name for name in saved(tmp_path) if name.isdecimal()] == ["2", "3", "4", "5"]


def test_a_half_written_checkpoint_is_passed_over_and_written_again(two_saves, tmp_path):
    folder = shutil.copytree(two_saves[0], tmp_path / "run")
    (folder / "checkpoints/20").rename(folder / "checkpoints/20.partial")
    cut(folder / "metrics.jsonl")
    trainer = line(ADAM, folder=folder)
    assert trainer.step == 10
    trainer.train(line_batches([4] * 20), epochs=1)
    assert saved(folder) == ["10", "20"]
    assert sum(record["rows"] for record in records(folder, "train")) == 80
    assert_equal(line(ADAM, folder=folder).params["w"], two_saves[1])


def test_a_changed_run_is_refused_by_name(two_saves, tmp_path):
    folder = shutil.copytree(two_saves[0], tmp_path / "run")
    with pytest.raises(ValueError, match="trained with seed = 0, not 1"):
        line(ADAM, folder=folder, seed=1)
    with pytest.raises(ValueError, match=r"config\.seed = None, not 0\.5"):
        line(ADAM, folder=folder, config={"seed": np.float32(0.5)})
    with pytest.raises(ValueError, match=r"'optimizer/0/count' is int32\[\] in .*, but absent now"):
        line(SGD, folder=folder)
    with pytest.raises(ValueError, match=r"'params/w' is float32\[2\] in .*, but float32\[3\] now"):
        ol.Trainer(line_loss, {"w": np.zeros(3)}, ADAM, folder=folder)
    with pytest.raises(ValueError, match=r"no step 7\. It has \[10, 20\]"):
        line(ADAM, folder=folder).restore(7)
    path = folder / "checkpoints/20/manifest.json"
    newer = json.loads(path.read_text())["contents"] | {"format_version": 3}
    path.write_text(
        json.dumps({"contents": newer, "crc32": zlib.crc32(json.dumps(newer).encode())})
    )
    with pytest.raises(ValueError, match="Upgrade Oarlock"):
        line(ADAM, folder=folder)


def test_a_folder_in_use_or_anothers_metrics_are_refused(tmp_path):
    def intrude(trainer):
        line(folder=tmp_path / "run").train(line_batches([4]), epochs=1)

    with pytest.raises(ValueError, match="Another run is using"):
        line(folder=tmp_path / "run").train(
            line_batches([4]), epochs=1, hooks=[hook(begin=intrude)]
        )
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(ValueError, match="not from a trainer"):
        line(folder=tmp_path).train(line_batches([4]), epochs=1)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_a_version_1_checkpoint_opens_whole():
    actual = contents(*clicks(mesh_of(2), WITH_L2, "columns", folder=FIXTURE))
    recorded = json.loads((FIXTURE / "values.json").read_text())
    assert_close(jax.tree.leaves(actual), list(map(np.array, recorded)))


def test_a_warm_start_gives_a_new_token_a_row_of_its_own(tmp_path):
    old, embedding = clicks(rule=WITH_L2, rows=2, folder=tmp_path / "old")  # a, unknown
    old.train(click_batches([4] * 3, rows=2), epochs=1)
    params, moments, (weights, slots) = contents(old, embedding)
    fresh = contents(*clicks(rule=WITH_L2, rows=3))
    words = {"table/t": (["a"], ["a", "b"])}

    start = WarmStart(tmp_path / "old", vocabularies=words)
    trainer, grown = clicks(
        mesh_of(2), WITH_L2, "rows", 3, warm_start=start, folder=tmp_path / "new"
    )
    rows = np.stack([weights[0], fresh[2][0][1], weights[1]])
    assert_close(contents(trainer, grown), (params, fresh[1], (rows, fresh[2][1])))
    assert (trainer.step, len(np.unique(rows, axis=0))) == (0, 3)

    start = WarmStart(tmp_path / "old/checkpoints/3", vocabularies=words, with_optimizer_state=True)
    _, kept, (_, grown_slots) = contents(*clicks(rule=WITH_L2, rows=3, warm_start=start))
    assert_equal(kept, moments)
    assert_equal(grown_slots["accumulator"], np.insert(slots["accumulator"], 1, 0.1))

    start = WarmStart(tmp_path / "old", "^table/")
    dense, _, (longer, _) = contents(*clicks(rule=WITH_L2, rows=3, warm_start=start))
    assert_close((dense, longer), (fresh[0], np.concatenate([weights, fresh[2][0][2:]])))


def test_a_warm_start_renames_and_says_what_is_missing(two_saves):
    def make(size=2, optimizer=SGD, **options):
        start = WarmStart(two_saves[0], **options)
        return ol.Trainer(
            line_loss, {"v": np.zeros(size)}, optimizer, warm_start=start, mesh=mesh_of(1)
        )

    assert_equal(make(renamed={"params/v": "params/w"}).params["v"], two_saves[1])
    options = {"renamed": {"params/v": "params/w"}, "vocabularies": {"params/v": ("ab", "bca")}}
    moved = make(3, ADAM, pattern="^params/v", with_optimizer_state=True, **options).optimizer_state
    a, b = line(ADAM, folder=two_saves[0]).optimizer_state[0].mu["w"]
    assert (moved[0].count, moved[0].mu["v"].tolist()) == (20, [b, 0, a])
    with pytest.raises(ValueError, match=r"has no 'params/v'\. Did you mean 'params/w'"):
        make()
    with pytest.raises(ValueError, match=r"has shape \(2,\) in .*, but \(3,\) now"):
        make(3, renamed={"params/v": "params/w"})
    with pytest.raises(ValueError, match="No name has the pattern 'bias'"):
        make(pattern="bias")


def test_a_job_that_fits_but_not_beside_a_save_is_refused_only_with_a_folder(tmp_path, monkeypatch):
    state_bytes = 2 * 1_000_000 * 5 * 4
    monkeypatch.setattr("oarlock.cost.host.memory_bytes", lambda **_: int(1.6 * state_bytes))
    assert clicks(rows=1_000_000)[0].step == 0
    with pytest.raises(ValueError, match="save"):
        clicks(rows=1_000_000, folder=tmp_path)
