"""A trainer whose table has keys: its checkpoints, warm starts, exports and metrics."""

import pickle
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import oarlock as ol
from oarlock.storage.batches import decode_batch, encode_batch
from oarlock.storage.checkpoints import Checkpoint, Series
from oarlock.training import WarmStart
from tests.embedding.keyed_oracle import Dictionary
from tests.embedding.test_keys import drifting, keyed
from tests.processes import launch, wait_until
from tests.training.models import SGD, assert_close, assert_equal, mesh_of, records

pytestmark = pytest.mark.filterwarnings("ignore:Table 't' is too small")


def summing(table, mesh=None, **options):
    """Each row's gradient is its "g", so the weights are whole numbers in any order of sums."""

    def loss(params, batch, key):
        return batch["vectors"]["x"].sum(1) * batch["g"]

    embedding = ol.Embedding({"x": ol.Feature(table)}, mesh)
    return ol.Trainer(loss, {}, SGD, embedding=embedding, steps_per_loop=5, **options)


def stream(steps):
    rng = np.random.default_rng(0)
    return [
        {"ids": {"x": drifting(rng, step, 256)}, "g": np.float32(rng.integers(-3, 4, 256) * 256)}
        for step in range(steps)
    ]


def table_of(trainer):
    embedding, state = trainer.embedding, trainer.tables
    keys = embedding.keys(state, "t").tolist()
    return dict(zip(keys, embedding.weights(state, "t")[:, 0].tolist(), strict=True))


def check_against(oracle, trainer):
    assert table_of(trainer) == {key: row.weight for key, row in oracle.rows().items()}
    assert trainer.embedding.weights(trainer.tables, "t", [12345]).item() == oracle.shared
    assert trainer.embedding.key_counts(trainer.tables, "t") == oracle.key_counts()


def followed(oracle, batches):
    for batch in batches:
        oracle.update(batch["ids"]["x"].tolist(), (batch["g"] / 256).tolist())
    return oracle


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that has moved from one device to two and back, and the dictionary that it equals."""
    folder, batches, oracle = tmp_path_factory.mktemp("run"), stream(60), Dictionary(300, 2)
    for stop, mesh in [(20, None), (40, mesh_of(2)), (60, None)]:
        trainer = summing(keyed(min_count=2), mesh, folder=folder, save_every=10)
        check_against(oracle, trainer)
        trainer.train(batches, max_steps=stop)
        check_against(followed(oracle, batches[stop - 20 : stop]), trainer)
    assert oracle.counts["evictions"] > 300
    return trainer, folder, oracle


def test_saving_restoring_and_resharding_agree_with_a_dictionary(run):
    _, folder, oracle = run
    check_against(oracle, summing(keyed(min_count=2), mesh_of(4), folder=folder))


def test_the_metrics_have_each_loops_counts(run):
    _, folder, oracle = run
    lines = records(folder, "train")
    assert lines[-1]["keys/t/keys"] == 300
    for name, count in oracle.counts.items():
        assert sum(line[f"keys/t/{name}"] for line in lines) == count


def test_the_report_has_their_totals(oarlock, run, tmp_path):
    _, folder, oracle = run
    oarlock("report", folder, "--out", tmp_path / "report.html")
    words = re.sub("<[^>]*>", " ", (tmp_path / "report.html").read_text()).split()
    names = "sightings", "misses", "overflows", "admissions", "evictions"
    row = ["Evictions", "t", "300", *(f"{oracle.counts[name]:,}" for name in names)]
    assert " ".join(row) in " ".join(words)


def test_evaluating_and_serving_read_by_key_and_admit_nothing(run, tmp_path):
    trainer, _, oracle = run
    batch = stream(61)[-1]
    expected = oracle.lookup(batch["ids"]["x"].tolist())
    assert 0 < expected.count(oracle.shared) < len(expected)
    assert trainer.evaluate([batch])["loss"] == pytest.approx(np.mean(expected * batch["g"]))
    trainer.export(lambda params, batch: batch["vectors"]["x"][:, 0], batch, tmp_path / "model")
    model = ol.serving.load(tmp_path / "model")
    assert model.predict(batch).tolist() == expected
    with pytest.raises(TypeError, match="keys of table 't' are integers, not text"):
        model.predict({"ids": {"x": ["7"]}})
    check_against(oracle, trainer)


def test_a_run_resumes_with_more_rows_and_warm_starts_with_fewer(run, tmp_path):
    _, original, oracle = run
    folder = shutil.copytree(original, tmp_path / "run")
    larger = summing(keyed(rows=5000, min_count=2), mesh_of(2), folder=folder)
    check_against(oracle, larger)
    # A key that was waiting has kept its count.
    waiting = next(iter(oracle.buckets[0].waiting))
    more = {"ids": {"x": np.uint64([waiting, 1])}, "g": np.ones(2, np.float32)}
    larger.train([more], epochs=1)
    assert table_of(larger).keys() == {*oracle.rows(), waiting}
    with pytest.raises(ValueError, match=r"has 5,000 rows in .* but only 300 now"):
        summing(keyed(min_count=2), folder=folder)

    with pytest.warns(UserWarning, match="no room for 280 of its 300 keys"):
        smaller = summing(keyed(rows=20), warm_start=WarmStart(original))
    best = sorted(oracle.rows().items(), key=lambda item: item[1].count)[-10:]
    assert table_of(smaller).items() >= {key: row.weight for key, row in best}.items()
    with pytest.raises(ValueError, match="has keys in the warm start's source, but row numbers"):
        summing(ol.Table("t", 300, 1, None), warm_start=WarmStart(original))


def test_text_in_bags_with_padding_decay_and_16_bits(tmp_path):
    table = keyed("t", 50, 4, ol.optim.Adagrad(0.3, l2=0.1), 3, None, dtype="bfloat16")
    batches = [
        {
            "ids": {"x": ol.Bags(["a", "b", "a", "a", "c"], [2, 0, 1, 2])},
            "g": np.ones(4, np.float32),
        },
        {"ids": {"x": ol.Bags(["c"], [1])}, "g": np.ones(1, np.float32)},
    ]
    first = summing(table, folder=tmp_path / "run", save_every=2)
    first.train(batches, epochs=1)
    # The copies that padded the short batch were no sightings.
    assert first.embedding.keys(first.tables, "t") == ol.Keys.fingerprints(["a"])
    first.train(batches, epochs=3)
    for later in ("4", "6"):
        shutil.rmtree(tmp_path / "run/checkpoints" / later)
    second = summing(table, folder=tmp_path / "run")
    with pytest.raises(TypeError, match="are text, not integers"):
        second.embedding.prepare({"x": [1]})
    second.train(batches, epochs=3)
    assert_equal(jax.tree.leaves(second.tables), jax.tree.leaves(first.tables))

    words = ["a", "b", "c", "unknown"]
    weights = np.float32(first.embedding.weights(first.tables, "t", words))
    warm = summing(table, warm_start=WarmStart(tmp_path / "run"))
    np.testing.assert_allclose(
        np.float32(warm.embedding.weights(warm.tables, "t", words)), weights, 0.01
    )
    first.export(
        lambda params, batch: batch["vectors"]["x"], batches[0], tmp_path / "model", int8=True
    )
    served = ol.serving.load(tmp_path / "model").predict({"ids": {"x": ol.Bags(words, [1] * 4)}})
    np.testing.assert_allclose(served, weights, atol=0.01)
    fingerprints = ol.Keys.fingerprints(words)
    assert_equal(decode_batch(encode_batch(fingerprints), "batch"), fingerprints)


def test_a_table_that_is_too_small_is_named_once_and_a_bad_row_by_its_key():
    trainer = summing(keyed(min_count=2))
    uniform = [batch | {"ids": {"x": batch["ids"]["x"] % 1000}} for batch in stream(30)]
    with pytest.warns(UserWarning, match="too small for its traffic") as caught:
        trainer.train(uniform, epochs=1)
    assert len(caught) == 1

    table = keyed(initializer=jax.nn.initializers.constant(np.nan))
    batch = {"ids": {"x": np.int64([-7])}, "g": np.ones(1, np.float32)}
    with pytest.raises(FloatingPointError, match="id -7 of the table 't'"):
        summing(table).train([batch], epochs=2)


@pytest.mark.wide
def test_the_tracer_finds_a_nan_in_a_step_with_keys():
    embedding = ol.Embedding(ol.Feature(keyed()))

    def step(state, ids):
        return embedding.update(state, ids, jax.numpy.log(embedding.lookup(state, ids) - 1))

    state, ids = embedding.init(jax.random.key(0)), embedding.prepare([5, 6])
    state, trace = ol.tracer.trace(jax.jit(step))(state, ids)
    assert "log" in str(trace.first_bad) and embedding.keys(state, "t").tolist() == [5, 6]
    assert ol.cost.estimate(step, state, ids).time_s > 0


@pytest.mark.wide
def test_two_processes_agree_with_a_dictionary(tmp_path):
    code = """
    import pickle, warnings
    from tests.training.test_keyed import *

    warnings.filterwarnings("ignore", "Table 't' is too small")
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    trainer = summing(keyed(min_count=2), mesh, folder="run", save_every=10)
    trainer.train(stream(30), epochs=1)
    pickle.dump(table_of(trainer), open(f"{jax.process_index()}.pickle", "wb"))
    trainer.export(lambda params, batch: batch["vectors"]["x"][:, 0], stream(1)[0], "export")
    """
    assert launch(code, cwd=tmp_path) == ("", "")
    oracle = followed(Dictionary(300, 2), stream(30))
    alone = summing(keyed(min_count=2), folder=tmp_path / "run")
    check_against(oracle, alone)
    for rank in range(2):
        assert pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) == table_of(alone)
    batch = stream(30)[-1]
    served = ol.serving.load(tmp_path / "export").predict(batch)
    assert_close(served, np.array(oracle.lookup(batch["ids"]["x"].tolist())))


def train_until_killed(folder):
    """Its table is large enough for its saves to be patches, and it evicts at every step."""
    table = keyed("t", 5000, 16, ol.optim.Adagrad(0.1, l2=0.01), initializer=None, dtype="bfloat16")
    trainer = summing(table, folder=folder, save_every=2, keep=2)
    trainer.train(stream(400), epochs=1)
    return trainer


@pytest.mark.wide
def test_killed_runs_resume_to_the_same_bits(tmp_path):
    code = f"import {__name__} as tests; tests.train_until_killed({str(tmp_path / 'killed')!r})"
    saves, rng = Series(tmp_path / "killed"), np.random.default_rng(0)
    for step in (30, 70, 130, 200, 260, 330):
        command = [sys.executable, "-W", "ignore", "-c", code]
        with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
            try:
                wait_until(lambda step=step: max(saves.steps(), default=0) >= step)
                time.sleep(rng.uniform(0, 0.03))
            finally:
                process.kill()
        assert saves.steps()[-1] < 400
    resumed, unbroken = (train_until_killed(tmp_path / name) for name in ("killed", "unbroken"))
    assert unbroken.embedding.key_counts(unbroken.tables, "t")["evictions"] > 5000
    assert any(piece["patches"] for piece in Checkpoint(saves.at(398)).pieces)
    assert_equal(jax.tree.leaves(resumed.tables), jax.tree.leaves(unbroken.tables))
