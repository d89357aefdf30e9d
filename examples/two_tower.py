"""Retrieval in Flax NNX: a user's history picks the next item, against the batch's other items.

oarlock launch --processes 2 examples/two_tower.py runs/towers    # or python, for one process
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import oarlock as ol

ITEMS, GENRES, DIM, BATCH = 2000, 50, 32, 256


def sessions(seed, batches):
    """Made up: each user keeps to one genre, which is an item's id modulo GENRES."""
    rng = np.random.default_rng(seed)

    def items_of(genres):
        return genres + GENRES * rng.integers(0, ITEMS // GENRES, len(genres))

    for _ in range(batches):
        genres, lengths = rng.integers(0, GENRES, BATCH), rng.integers(1, 6, BATCH)
        history = ol.Bags(items_of(np.repeat(genres, lengths)), lengths)
        yield {"ids": {"history": history, "item": items_of(genres)}}


class Towers(nnx.Module):
    def __init__(self, rngs):
        self.user = nnx.Sequential(
            nnx.Linear(DIM, 64, rngs=rngs), nnx.relu, nnx.Linear(64, DIM, rngs=rngs)
        )
        self.item = nnx.Linear(DIM, DIM, rngs=rngs)


graph, params = nnx.split(Towers(nnx.Rngs(0)))


def users(params, batch):
    return nnx.merge(graph, params).user(batch["vectors"]["history"])


def items(params, batch):
    return nnx.merge(graph, params).item(batch["vectors"]["item"])


def loss(params, batch, key):
    # The function sees every replica's rows, so the whole batch supplies the negatives.
    scores = users(params, batch) @ items(params, batch).T
    return jax.nn.logsumexp(scores, 1, where=batch["is_real"][None]) - jnp.diag(scores)


table = ol.Table("item", ITEMS, DIM, ol.optim.Adam(0.02), sharding="rows")
history = ol.Feature(table, "mean", max_ids_per_batch=5 * BATCH)
mesh = jax.sharding.Mesh(jax.devices(), "devices")
embedding = ol.Embedding({"history": history, "item": ol.Feature(table)}, mesh)
folder = Path(sys.argv[1])
trainer = ol.Trainer(loss, params, optax.adam(0.003), embedding=embedding, folder=folder)
trainer.train(lambda epoch: sessions([0, epoch], batches=50), epochs=3)

(catalogue,) = trainer.predict(items, [{"ids": {"item": np.arange(ITEMS)}}])
fans = {"ids": {"history": ol.Bags(np.arange(ITEMS), np.ones(ITEMS, int))}}
if not (folder / "users").exists():
    trainer.export(users, fans, folder / "users")
if jax.process_index() == 0:
    best = (ol.serving.load(folder / "users").predict(fans) @ catalogue.T).argmax(1)
    print(f"top item in the user's genre {np.mean((best - np.arange(ITEMS)) % GENRES == 0):.3f}")
