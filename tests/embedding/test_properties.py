"""Random embeddings, trained for a few steps beside the dense oracle."""

import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from tests.embedding.helpers import portable, wide
from tests.oracle import OPTIMIZERS, DenseTable, pooling_matrix

pytestmark = pytest.mark.skip_backends("cpu_multi")

PRECISIONS = ("float32", "bfloat16", "float16")
USUAL_ROWS = [(1, "float32"), (1, "float16"), (129, "float32"), (129, "bfloat16")]
ROWS = [
    row if row in USUAL_ROWS else wide(*row)
    for row in itertools.product((1, 3, 17, 129), PRECISIONS)
]
FEATURES = st.tuples(
    st.integers(0, 1),
    st.sampled_from(["single", "bags", "weighted"]),
    st.sampled_from(["sum", "mean", "sqrtn"]),
    st.integers(1, 24),
)


def random_ids(rng, form, batch, rows):
    """With repeats, empty bags, and a few ids on either side of the table."""
    if form == "single":
        return rng.integers(-1, rows + 1, batch)
    lengths = rng.integers(0, 6, batch) * (rng.random(batch) < 0.8)
    weights = np.float32(rng.uniform(0.2, 2, lengths.sum())) if form == "weighted" else None
    return ol.Bags(rng.integers(-1, rows + 1, lengths.sum()), lengths, weights)


# Runs that differ only in the emulator's settings share the program.
@functools.lru_cache(maxsize=64)
def embedding_and_step(kernels, optimizer, dim, dtype, sizes, specs):
    """The step gives the vectors, the new state, and by table its weights and its slots."""
    tables = [ol.Table(f"t{i}", rows, dim, optimizer, dtype=dtype) for i, rows in enumerate(sizes)]
    features = [ol.Feature(tables[t], combiner, on_invalid="zero") for t, _, combiner, _ in specs]
    embedding = ol.Embedding(features, kernels=kernels)

    @jax.jit
    def step(state, ids, grads):
        vectors, state = embedding.lookup(state, ids), embedding.update(state, ids, grads)
        return vectors, state, portable(embedding, state, features)

    return embedding, features, step


def train_beside_oracle(kernels, optimizer, dim, dtype, sizes, specs, seed):
    rng = np.random.default_rng(seed)
    embedding, features, step = embedding_and_step(
        kernels, optimizer, dim, dtype, sizes, tuple(specs)
    )
    start = {f.table.name: rng.uniform(-1, 1, (f.table.rows, dim)).astype(dtype) for f in features}
    state = embedding.init(jax.random.key(seed), weights=start)
    oracles = {name: DenseTable(weights, optimizer) for name, weights in start.items()}
    close = {"rtol": 1e-4, "atol": 2e-5}
    # Each step may round a 16-bit weight to either neighbour, and reading it rounds its decay.
    rounded = {"rtol": 1e-4 + 2 * float(jax.numpy.finfo(dtype).eps), "atol": 2e-5}
    has_decay = getattr(optimizer, "l2", 0) and not isinstance(optimizer, ol.optim.FTRL)

    for _ in range(3):
        raw = [random_ids(rng, form, batch, sizes[t]) for t, form, _, batch in specs]
        grads = [np.float32(rng.normal(size=(batch, dim))) for *_, batch in specs]
        vectors, state, tables = step(state, embedding.prepare(raw), grads)
        totals = {name: [np.zeros(w.shape), np.zeros(len(w), bool)] for name, w in start.items()}
        for feature, ids, grad, actual in zip(features, raw, grads, vectors, strict=True):
            name = feature.table.name
            matrix, touched = pooling_matrix(ids, feature.table.rows, feature.combiner)
            np.testing.assert_allclose(actual, matrix @ oracles[name].w, **close)
            totals[name][0] += matrix.T @ grad
            totals[name][1] |= touched
        for name, oracle in oracles.items():
            oracle.update(*totals[name])
            weights = np.float64(tables[name][0])
            np.testing.assert_allclose(weights, oracle.w, **rounded)
            for slot, values in tables[name][1].items():
                np.testing.assert_allclose(values, oracle.slots[slot], **close)
            if dtype != "float32":
                oracle.w = weights
        if dtype != "float32" and has_decay:
            # Settle the decay, so that both sides go on from the same rounded weights.
            weights = {name: oracle.w for name, oracle in oracles.items()}
            slots = {name: oracle.slots for name, oracle in oracles.items()}
            state = embedding.init(jax.random.key(0), weights=weights, slots=slots, step=state.step)


@pytest.mark.parametrize(("dim", "precision"), ROWS)
@settings(max_examples=4)
@given(
    sizes=st.tuples(st.integers(1, 30), st.integers(1, 30)),
    specs=st.lists(FEATURES, min_size=1, max_size=3),
    seed=st.integers(0, 2**16),
)
def test_random_shapes(kernels, dim, precision, sizes, specs, seed):
    dtype = jax.numpy.dtype(precision)
    name = np.random.default_rng([seed, dim, *dtype.name.encode()]).choice(list(OPTIMIZERS))
    train_beside_oracle(kernels, OPTIMIZERS[name], dim, dtype, sizes, specs, seed)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(kernels, name):
    specs = [(0, "weighted", "mean", 9), (0, "single", "sum", 5), (1, "bags", "sqrtn", 7)]
    train_beside_oracle(kernels, OPTIMIZERS[name], 29, np.dtype("float32"), (40, 9), specs, 1)


@pytest.mark.parametrize("name", ["adagrad-l2", "adam-non-lazy"])
def test_one_table_large_enough_to_be_shared_between_threads(kernels, name):
    specs = [(0, "bags", "mean", 3000)]
    train_beside_oracle(kernels, OPTIMIZERS[name], 40, np.dtype("float32"), (4500,), specs, 2)
