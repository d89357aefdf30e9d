"""Nothing that is meant for the whole model's gradient skips the tables in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oarlock as ol
from oarlock.training import dense_only
from tests.training.models import (
    SGD,
    assert_close,
    assert_equal,
    descend,
    line,
    line_batches,
    mesh_of,
)

CLIPPED = optax.chain(optax.clip_by_global_norm(1e-6), SGD)
BATCH = {
    "ids": {"a": np.array([1, 1, 2, 5]), "b": np.array([1, 0, 2, 2])},
    "y": np.float32([9] * 4),
}


def loss(params, batch, key):
    return ((batch["vectors"]["a"] + batch["vectors"]["b"]) @ params["w"] - batch["y"]) ** 2


def with_table(optimizer, rule=ol.optim.SGD(0.1), mesh=None, **options):  # noqa: B008
    table = ol.Table("t", 6, 3, rule, sharding="rows" if mesh else None)
    embedding = ol.Embedding({"a": ol.Feature(table), "b": ol.Feature(table)}, mesh)
    return ol.Trainer(
        loss, {"w": np.ones(3, np.float32)}, optimizer, embedding=embedding, **options
    )


def weights_of(trainer):
    return np.array(trainer.params["w"]), np.array(trainer.embedding.weights(trainer.tables, "t"))


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("clip_by_global_norm", CLIPPED),
        ("clip_by_global_norm", optax.apply_if_finite(CLIPPED, 3)),
        ("clip_by_global_norm", optax.inject_hyperparams(optax.clip_by_global_norm)(1.0)),
        ("clip", optax.chain(optax.clip(1.0), SGD)),
        ("adaptive_grad_clip", optax.chain(optax.adaptive_grad_clip(1.0), SGD)),
        ("MultiSteps", optax.MultiSteps(SGD, 4)),
        ("apply_every", optax.chain(optax.apply_every(4), SGD)),
        ("conditionally_mask", optax.conditionally_mask(SGD, lambda step: step % 2 == 0)),
        ("reduce_on_plateau", optax.chain(SGD, optax.contrib.reduce_on_plateau())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrapper_that_would_skip_the_tables_is_refused(name, optimizer):
    trainer = with_table(optimizer)
    with pytest.raises(ValueError, match=f"Optax's {name} would govern only the dense weights"):
        trainer.train([BATCH], epochs=1)
    assert trainer.step == 0


@pytest.mark.parametrize("make", [optax.adamw, optax.adafactor, optax.lion, optax.lamb])
def test_plain_optimizers_are_not_taken_for_wrappers(make):
    trainer = with_table(make(0.1))
    trainer.train([BATCH], steps=0)
    assert trainer.step == 0


def test_a_wrapper_may_be_meant_for_the_dense_weights_alone():
    for trainer, table_moves in (
        (with_table(dense_only(CLIPPED)), True),
        (with_table(CLIPPED, None), False),
    ):
        w, table = weights_of(trainer)
        trainer.train([BATCH], epochs=1)
        assert_close(weights_of(trainer)[0], w)
        assert (abs(weights_of(trainer)[1] - table).max() > 0.1) == table_moves


def test_apply_if_finite_leaves_neither_part_to_move_alone():
    trainer = with_table(optax.apply_if_finite(SGD, 3), skip_non_finite=True)
    before = weights_of(trainer)
    trainer.train([BATCH | {"y": np.float32([1, np.nan, 1, 1])}], epochs=1)
    assert_equal(weights_of(trainer), before)


@pytest.mark.parametrize(
    ("clip_norm", "devices", "micro_batches"), [(0.5, 1, 1), (1e4, 1, 1), (0.5, 2, 2)]
)
def test_one_clip_covers_dense_weights_and_summed_table_rows(clip_norm, devices, micro_batches):
    def dense_loss(weights):
        vectors = {name: weights[1][ids] for name, ids in BATCH["ids"].items()}
        return loss({"w": weights[0]}, BATCH | {"vectors": vectors}, None).mean()

    mesh = mesh_of(devices) if devices > 1 else None
    trainer = with_table(SGD, mesh=mesh, clip_norm=clip_norm, micro_batches=micro_batches)
    weights = jax.tree.map(jnp.asarray, weights_of(trainer))
    oracle = optax.chain(optax.clip_by_global_norm(clip_norm), SGD)
    updates, _ = jax.jit(oracle.update)(
        jax.jit(jax.grad(dense_loss))(weights), oracle.init(weights)
    )
    trainer.train([BATCH], epochs=1)
    assert_close(weights_of(trainer), optax.apply_updates(weights, updates))


def test_a_clip_without_tables_and_another_one_in_the_same_folder(tmp_path):
    batches = line_batches([4])
    trainer = line(clip_norm=0.01, folder=tmp_path)
    trainer.train(batches, epochs=1)
    unclipped = descend(batches)[0]
    assert_close(trainer.params["w"] * 1000, unclipped / np.linalg.norm(unclipped))
    with pytest.raises(ValueError, match=r"clip_norm = 0\.01, not None"):
        line(folder=tmp_path).train(batches, epochs=2)
    with pytest.raises(ValueError, match="above 0"):
        line(clip_norm=0)
