"""Keys against hashing at equal memory, on a stream with ten times as many ids as rows.

Users and items appear at random times, with log-normal popularity that then fades. A click depends
on a bias of each and on the product of their vectors, and the model has that form. Each batch is
scored before it is trained on.
"""

import functools

import jax
import numpy as np
import optax
from workloads import as_keys

import oarlock as ol

ROWS, IDS, DIM = 10_000, 100_000, 8
STEPS, BATCH = 1500, 2048
#: The steps in which an id's popularity falls by a factor of e.
LIFETIME = 100
OPTIMIZER = ol.optim.Adagrad(0.15)
NAMES = ("user", "item")


def logits(user, item):
    return user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)


def stream(seed: int):
    """Yields each batch's ids, its labels, and their true logits."""
    rng = np.random.default_rng(seed)
    born = np.sort(rng.uniform(-3 * LIFETIME, STEPS, (2, IDS)))
    cumulative = np.cumsum(rng.lognormal(0, 1.5, (2, IDS)) * np.exp(born / LIFETIME), axis=1)
    truth = rng.normal(size=(2, IDS, DIM)) * np.r_[0.8, [0.45] * (DIM - 1)]
    for step in range(STEPS):
        alive = [c[: np.searchsorted(b, step)] for b, c in zip(born, cumulative, strict=True)]
        ids = [np.searchsorted(c, rng.random(BATCH) * c[-1]) for c in alive]
        true = logits(truth[0, ids[0]], truth[1, ids[1]])
        yield ids, np.float32(true + rng.logistic(size=BATCH) > 0), true


def embedding_for(rows: int, keys: ol.Keys | None = None) -> ol.Embedding:
    start = jax.nn.initializers.normal(0.05)
    tables = [ol.Table(name, rows, DIM, OPTIMIZER, initializer=start, keys=keys) for name in NAMES]
    return ol.Embedding([ol.Feature(table) for table in tables])


def state_bytes(embedding: ol.Embedding) -> int:
    state = jax.eval_shape(embedding.init, jax.random.key(0))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))


def log_loss(embedding: ol.Embedding, to_ids, batches) -> float:
    """The mean over the last two thirds of the stream."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, ids, labels):
        def loss(vectors):
            return optax.sigmoid_binary_cross_entropy(logits(*vectors), labels).sum()

        total, grads = jax.value_and_grad(loss)(embedding.lookup(state, ids))
        return embedding.update(state, ids, grads), total / BATCH

    state, losses = embedding.init(jax.random.key(0)), []
    for ids, labels, _ in batches:
        state, loss = step(state, embedding.prepare([to_ids(x) for x in ids]), labels)
        losses.append(float(loss))
    return float(np.mean(losses[STEPS // 3 :]))


if __name__ == "__main__":
    rows = (
        ROWS * state_bytes(embedding_for(ROWS, ol.Keys())) // state_bytes(embedding_for(ROWS)) + 1
    )
    hashed = np.random.default_rng(0).integers(rows, size=IDS)
    sides = {
        "Keys": (embedding_for(ROWS, ol.Keys()), as_keys),
        "Keys, min_count=3": (embedding_for(ROWS, ol.Keys(3)), as_keys),
        f"Hashing into {rows:,} rows": (embedding_for(rows), hashed.__getitem__),
        "A row for every id": (embedding_for(IDS), np.asarray),
    }
    streams = [list(stream(seed)) for seed in range(3)]
    for name, (embedding, to_ids) in sides.items():
        losses = [log_loss(embedding, to_ids, batches) for batches in streams]
        size = f"{state_bytes(embedding) / 1e6:5.2f} MB"
        print(f"{name:28} {size}  {np.mean(losses):.4f} {np.round(losses, 4)}")
    later = [batch for batches in streams for batch in batches[STEPS // 3 :]]
    floor = np.mean([np.logaddexp(0, true) - labels * true for _, labels, true in later])
    print(f"The true probabilities have {floor:.4f}.")
