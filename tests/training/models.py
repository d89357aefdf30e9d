"""Small models and data for the trainer's tests."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import oarlock as ol
from oarlock.training import Hook

SGD = optax.sgd(0.1)
ADAM = optax.adam(0.05)


def mesh_of(count):
    return Mesh(jax.devices("cpu")[:count], "model")


def line_loss(params, batch, key):
    predictions = batch["x"] @ params["w"]
    return (predictions - batch["y"]) ** 2, (predictions, batch["y"])


def line(optimizer=SGD, loss=line_loss, mesh=None, **options):
    return ol.Trainer(
        loss, {"w": np.zeros(2, np.float32)}, optimizer, mesh=mesh or mesh_of(1), **options
    )


def line_batches(sizes, seed=0):
    rng = np.random.default_rng(seed)
    inputs = [rng.normal(size=(size, 2)).astype(np.float32) for size in sizes]
    return [{"x": x, "y": x @ np.float32([2, -1])} for x in inputs]


def descend(batches, rate=0.1):
    """What `line` with SGD should learn, and each step's loss."""
    w, losses = np.zeros(2), []
    for batch in batches:
        errors = batch["x"] @ w - batch["y"]
        losses.append(np.mean(errors**2))
        w = w - rate * 2 * errors @ batch["x"] / len(errors)
    return w, losses


def click_loss(params, batch, key):
    vectors = batch["vectors"]["item"] * batch["vectors"]["history"]
    if key is not None and "noise" in params:
        vectors += params["noise"] * jax.random.normal(key, vectors.shape[1:])[None]
    logits = vectors @ params["w"]
    return optax.sigmoid_binary_cross_entropy(logits, batch["clicked"]), (logits, batch["clicked"])


def clicks(mesh=None, rule=None, sharding=None, rows=11, dtype="float32", noise=False, **options):
    """A trainer with an 11-row table, and its embedding."""
    table = ol.Table("t", rows, 5, rule or ol.optim.Adagrad(0.3), sharding=sharding, dtype=dtype)
    embedding = ol.Embedding({"item": ol.Feature(table), "history": ol.Feature(table)}, mesh)
    params = {"w": jnp.linspace(1, 2, 5)} | ({"noise": jnp.float32(0.1)} if noise else {})
    return ol.Trainer(click_loss, params, ADAM, embedding=embedding, **options), embedding


def click_batches(sizes, seed=0, rows=11):
    rng = np.random.default_rng(seed)

    def batch(size):
        lengths, item = rng.integers(0, 4, size), rng.integers(0, rows, size)
        weights = rng.uniform(1, 2, lengths.sum())
        history = ol.Bags(rng.integers(0, rows, lengths.sum()), lengths, weights)
        return {"ids": {"item": item, "history": history}, "clicked": np.float32(item % 2)}

    return list(map(batch, sizes))


def contents(trainer, embedding):
    tables = embedding.weights(trainer.tables, "t"), embedding.slots(trainer.tables, "t")
    return jax.tree.map(np.array, (trainer.params, trainer.optimizer_state, tables))


def assert_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), actual, expected)


def hook(**methods):
    return type("Custom", (Hook,), {k: staticmethod(f) for k, f in methods.items()})()


def records(folder, split):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["split"] == split]


def saved(folder):
    return sorted(
        (path.name for path in (folder / "checkpoints").iterdir()), key=lambda n: n.zfill(20)
    )
