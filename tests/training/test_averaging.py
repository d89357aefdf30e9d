"""Averaged weights, against the average that NumPy takes of every step's weights."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding.kernels import row_access
from oarlock.training import Averaging, EarlyStopping
from tests.processes import launch
from tests.training.models import (
    ADAM,
    assert_close,
    assert_equal,
    click_batches,
    clicks,
    descend,
    hook,
    line,
    line_batches,
    mesh_of,
)

AVERAGING = Averaging(0.8, every=3)
BATCHES = click_batches([8] * 8)
WIDE = pytest.mark.wide


def weights_of(trainer):
    table = trainer.embedding.weights(trainer.tables, "t")
    return jax.tree.map(lambda x: np.array(x, np.float32), (trainer.params, table))


def averaged(trainer):
    with trainer.best_weights():
        return weights_of(trainer)


def expected_average(by_step):
    """Each step counts with the weights of the first update from then on, or else with the last."""
    steps = np.arange(1, len(by_step) + 1)
    counted = [by_step[n - 1] for n in np.minimum(-(-steps // 3) * 3, len(steps))]
    return jax.tree.map(lambda *x: np.average(x, 0, 0.8 ** (len(steps) - steps)), *counted)


def train_and_record(trainer, batches=BATCHES):
    by_step = []
    recorder = hook(after_loop=lambda trainer, record: by_step.append(weights_of(trainer)))
    trainer.train(batches, epochs=1, hooks=[recorder])
    return by_step


def item_vectors(params, batch):
    return batch["vectors"]["item"] * params["w"][None]


@pytest.mark.parametrize(
    ("devices", "sharding"),
    [
        (2, "rows"),
        pytest.param(0, None, marks=WIDE),
        pytest.param(2, "columns", marks=WIDE),
        pytest.param(2, "table", marks=WIDE),
        pytest.param(2, "replicated", marks=WIDE),
    ],
)
def test_predictions_and_exports_use_the_average_and_a_resumed_run_has_it(
    devices, sharding, tmp_path
):
    def make(mesh, **options):
        rule = ol.optim.Adagrad(0.3, l2=0.1)
        return clicks(mesh, rule, mesh and sharding, averaging=AVERAGING, **options)[0]

    mesh = mesh_of(devices) if devices else None
    trainer = make(mesh, steps_per_loop=1, folder=tmp_path / "run", save_every=4)
    by_step = train_and_record(trainer)
    params, table = expected = expected_average(by_step)
    assert_close(averaged(trainer), expected)
    assert_equal(weights_of(trainer), by_step[-1])

    request = {"ids": {"item": np.arange(8)}}
    assert_close(next(trainer.predict(item_vectors, [request])), table[:8] * params["w"])
    trainer.export(item_vectors, request, tmp_path / "1")
    assert_close(ol.serving.load(tmp_path / "1").predict(request), table[:8] * params["w"])

    # Step 4 lies between two updates, and without `steps_per_loop` a loop would run past both.
    shutil.rmtree(tmp_path / "run/checkpoints/8")
    resumed = make(mesh_of(1), folder=tmp_path / "run")
    assert resumed.step == 4
    resumed.train(BATCHES, epochs=1)
    assert_close(averaged(resumed), expected)


@pytest.mark.parametrize("has_folder", [False, True])
def test_validation_judges_the_average_and_the_best_one_is_kept(has_folder, tmp_path):
    batches = line_batches([4] * 8)
    averages = [
        expected_average([descend(batches[: n + 1])[0] for n in range(step)]) for step in (4, 8)
    ]
    # These labels are just what the average at step 4 predicts.
    held_out = [{"x": np.eye(2, dtype=np.float32), "y": np.float32(averages[0])}]
    options = {"averaging": AVERAGING, "folder": tmp_path if has_folder else None}
    trainer = line(**options)
    trainer.train(
        batches, epochs=1, validation=held_out, validate_every=4, early_stopping=EarlyStopping()
    )
    if has_folder:
        trainer = line(**options)
    assert (trainer.best["step"], trainer.best["loss"]) == (4, pytest.approx(0, abs=1e-10))
    with trainer.best_weights():
        assert_close(trainer.params["w"], averages[0])
        with pytest.raises(ValueError, match="within best_weights"):
            trainer.train(batches, steps=1)
    assert_close(trainer.evaluate(held_out)["loss"], np.mean(np.square(np.diff(averages, axis=0))))
    if has_folder:
        with pytest.raises(ValueError, match="trained with averaging"):
            line(folder=tmp_path)


@WIDE
def test_a_packed_16_bit_table_is_averaged_and_a_frozen_one_is_left_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(row_access, "PACKING_PLATFORMS", ("cpu",))
    features = {
        "item": ol.Feature(ol.Table("t", 11, 60, ol.optim.SGD(0.5, l2=0.1), dtype="bfloat16")),
        "history": ol.Feature(ol.Table("frozen", 11, 60, None, keys=ol.Keys())),
    }

    def loss(params, batch, key):
        return jnp.square(batch["vectors"]["item"] - batch["vectors"]["history"] - 1).sum(1)

    def make():
        embedding = ol.Embedding(features, kernels="xla")
        options = {"averaging": AVERAGING, "steps_per_loop": 1, "folder": tmp_path}
        return ol.Trainer(loss, {}, ADAM, embedding=embedding, **options)

    _, expected = expected_average(train_and_record(make()))
    np.testing.assert_allclose(averaged(make())[1], expected, atol=2**-7)


@WIDE
def test_two_processes_keep_the_average_of_one(tmp_path):
    code = """
    from tests.training.models import *
    from tests.training.test_averaging import AVERAGING, BATCHES

    mesh = jax.sharding.Mesh(jax.devices(), "x")
    trainer, _ = clicks(mesh, sharding="rows", averaging=AVERAGING, folder="run")
    trainer.train(BATCHES, epochs=1, validation=BATCHES[:1])
    """
    launch(code, cwd=tmp_path)
    alone, _ = clicks(averaging=AVERAGING, steps_per_loop=1)
    restored, _ = clicks(averaging=AVERAGING, folder=tmp_path / "run")
    assert_close(averaged(restored), expected_average(train_and_record(alone)))


def test_mistakes_are_named():
    embedding = ol.Embedding(ol.Feature(ol.Table("user", 9, 2, ol.optim.SGD(), keys=ol.Keys())))
    with pytest.raises(ValueError, match="Table 'user' has keys"):
        ol.Trainer(lambda *_: 0, {}, ADAM, embedding=embedding, averaging=AVERAGING)
    with pytest.raises(ValueError, match="decay must be"):
        Averaging(1)
    with pytest.raises(TypeError, match=r"Averaging\(decay\)"):
        line(averaging=0.99)
