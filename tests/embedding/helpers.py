"""What several tests of tables share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol

SHARDINGS = ("replicated", "table", "rows", "columns")
BATCH = 24


def wide(*values):
    """A further case of a matrix, which only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.wide)


def random_ids(rng, feature):
    if feature.on_invalid == "zero":
        return rng.integers(-1, feature.table.rows + 1, BATCH)
    lengths = rng.integers(0, 6, BATCH)
    weights = rng.uniform(0.5, 2, lengths.sum()) if feature.combiner == "sqrtn" else None
    return ol.Bags(rng.integers(0, feature.table.rows, lengths.sum()), lengths, weights)


def random_batches(features, steps=10):
    rng = np.random.default_rng(0)
    return [jax.tree.map(functools.partial(random_ids, rng), features) for _ in range(steps)]


def portable(embedding, state, features):
    """By table name, its weights and its slots."""
    names = sorted({feature.table.name for feature in jax.tree.leaves(features)})
    return {name: (embedding.weights(state, name), embedding.slots(state, name)) for name in names}


def train(features, batches, gradient=lambda v: 0.1 * jnp.cos(v), fetch=lambda v: v, **options):
    """Returns each step's vectors, and the tables at the end."""
    embedding = ol.Embedding(features, **options)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, ids):
        vectors = embedding.lookup(state, ids)
        return embedding.update(state, ids, jax.tree.map(gradient, vectors)), vectors

    state, outputs = embedding.init(jax.random.key(0)), []
    for batch in batches:
        state, vectors = step(state, embedding.prepare(batch))
        outputs.append(jax.device_get(fetch(vectors)))
    return outputs, portable(embedding, state, features)


def assert_same(actual, expected):
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5, strict=True)
    jax.tree.map(close, *jax.device_get((actual, expected)))
