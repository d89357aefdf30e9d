"""Catching up on missed decay must equal decaying the whole table at every step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding._state import advance_clock
from tests.embedding.helpers import wide
from tests.oracle import DenseTable

pytestmark = pytest.mark.skip_backends("cpu_multi")

ROWS, DIM, STEPS, LATE = 300, 5, 1000, 10_000_000


def sawtooth(step):
    return 0.02 + 0.001 * (step % 50)


def clock_after(steps, increment):
    def tick(_, clock):
        return advance_clock(clock, increment)

    # Ten million tiny kernels would take minutes on a GPU.
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(jax.lax.fori_loop(0, steps, tick, jnp.zeros(2)))


@pytest.mark.parametrize("rule", [ol.optim.SGD, ol.optim.Adagrad, ol.optim.RowwiseAdagrad])
@pytest.mark.parametrize(("rate", "start"), [wide(0.05, 0), (sawtooth, 0), (sawtooth, LATE)])
def test_equals_the_dense_computation(kernels, rule, rate, start):
    rng, optimizer = np.random.default_rng(0), rule(rate, l2=0.01)
    embedding = ol.Embedding(ol.Feature(ol.Table("t", ROWS, DIM, optimizer)), kernels=kernels)
    oracle = DenseTable(np.float32(rng.normal(size=(ROWS, DIM))), optimizer, start)
    state = embedding.init(jax.random.key(0), weights={"t": oracle.w}, step=start)
    if start:
        # As if training had really run that long, and every row had just been written.
        clock = np.float32([start * 0.01 * 0.0445, 0])
        state.clocks[0] = jnp.asarray(clock)
        state.storages[0] = state.storages[0]._replace(stamps=jnp.tile(clock, (ROWS, 1)))
    # Some rows come at every step, some rarely, and the last never.
    ids = np.minimum(rng.zipf(1.3, (STEPS, 4)) - 1, ROWS - 2)
    grads = np.float32(rng.normal(size=(STEPS, 4, DIM)))

    def step(state, batch):
        return embedding.update(state, *batch), embedding.lookup(state, batch[0])

    prepared = jax.tree.map(lambda *x: np.stack(x), *map(embedding.prepare, ids))
    state, vectors = jax.lax.scan(step, state, (prepared, grads))

    expected = []
    for batch, grad in zip(ids, grads, strict=True):
        expected.append(oracle.w[batch])
        dense = np.zeros((ROWS, DIM))
        np.add.at(dense, batch, grad)
        oracle.update(dense, np.isin(np.arange(ROWS), batch))
    np.testing.assert_allclose(vectors, expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(embedding.weights(state, "t"), oracle.w, rtol=0, atol=1e-4)
    assert state.step == start + STEPS


def test_the_clock_is_exact_after_ten_million_steps():
    increment = np.float32(1e-4 / 3)
    high, low = np.float64(clock_after(LATE, increment))
    assert high + low == pytest.approx(LATE * float(increment), rel=1e-8)


def test_a_long_idle_row_decays_to_zero_and_stays_finite(single):
    embedding, state = single(np.ones((2, 9)), ol.optim.Adagrad(1.0, l2=1e4))
    state = embedding.update(state, embedding.prepare({"x": [0]}), {"x": np.zeros((1, 9))})
    assert not embedding.lookup(state, embedding.prepare({"x": [1]}))["x"].any()
