"""Tells two spirals apart with an Equinox MLP. Stop it at any time, and run it again to resume.

python examples/no_tables.py runs/spirals
"""

import sys

import equinox as eqx
import jax
import numpy as np
import optax

import oarlock as ol


def spirals(seed, batches):
    rng = np.random.default_rng(seed)
    for _ in range(batches):
        turn, label = rng.uniform(1, 8, 128), rng.integers(0, 2, 128)
        angle = turn + np.pi * label + rng.normal(0, 0.2, 128)
        yield {"point": turn[:, None] / 4 * np.c_[np.cos(angle), np.sin(angle)], "label": label}


def logits(model, batch):
    return jax.vmap(model)(batch["point"])


def loss(model, batch, key):
    scores = logits(model, batch)
    return optax.sigmoid_binary_cross_entropy(scores, batch["label"]), (scores, batch["label"])


model = eqx.nn.MLP(2, "scalar", width_size=64, depth=2, key=jax.random.key(0))
trainer = ol.Trainer(
    loss, model, optax.adam(0.01), folder=sys.argv[1], metrics=ol.training.BinaryMetrics
)
trainer.train(
    lambda epoch: spirals([0, epoch], batches=100),
    epochs=5,
    validation=list(spirals(1, batches=10)),
    early_stopping=ol.training.EarlyStopping(patience=2),
)
trainer.restore("best")
print(f"test accuracy {trainer.evaluate(spirals(2, batches=10))['accuracy']:.3f}")
