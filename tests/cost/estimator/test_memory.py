"""Peak memory. The oracles are worked counts and the compiler's buffer sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import oarlock as ol
from oarlock.cost.estimator._heap import LiveRange, packed_bytes
from tests.cost.helpers import CPU, MB, compiled_bytes, estimate, floats


def test_the_three_memories_and_what_is_alive():
    cost = estimate(lambda x: x @ x @ x @ x @ x, floats(512, 512))
    assert (cost.worst_case_memory_bytes, cost.peak_memory_bytes) == (5 * MB, 3 * MB)
    assert (cost.best_case_memory_bytes, cost.streaming_memory_bytes) == (3 * MB, 2 * MB)
    alive = [(buffer.name, buffer.bytes) for buffer in cost.alive_at_peak]
    assert alive == [("argument 0", MB), ("dot_general", MB), ("dot_general", MB)]
    twice = cost + cost
    assert (twice.flops, twice.best_case_memory_bytes) == (2 * cost.flops, 3 * MB)
    with pytest.raises(ValueError, match="h100 and a100 do not add"):
        cost + estimate(jnp.sin, floats(2), hardware="a100")


@pytest.mark.parametrize("layout", ["unrolled", "scan", "remat"])
def test_the_peak_of_a_training_step_is_the_compilers(layout):
    def block(x, w):
        return x + jax.nn.gelu(x @ w), None

    def loss(ws, x):
        if layout == "unrolled":
            return functools.reduce(lambda x, w: block(x, w)[0], ws, x).mean()
        return lax.scan(jax.checkpoint(block) if layout == "remat" else block, x, ws)[0].mean()

    def step(state, x):
        updates, moments = optax.adam(0.1).update(jax.grad(loss)(state[0], x), state[1])
        return optax.apply_updates(state[0], updates), moments

    ws = [floats(200, 200)] * 4 if layout == "unrolled" else floats(4, 200, 200)
    args = (ws, jax.eval_shape(optax.adam(0.1).init, ws)), floats(300, 200)
    cost = estimate(step, *args, hardware=CPU, donate_argnums=0)
    assert cost.peak_memory_bytes == pytest.approx(compiled_bytes(step, *args), rel=0.15)
    assert sum(buffer.bytes for buffer in cost.alive_at_peak) == cost.peak_memory_bytes


@pytest.mark.parametrize("normalize", [jax.nn.softmax, jax.nn.standardize])
def test_the_peak_counts_what_a_cpu_stores_for_the_gradient_of_many_rows(normalize):
    def loss(ws, x):
        for w in ws:
            x = normalize(x @ w)
        return (x @ ws[0]).var()

    args = [floats(64, 64)] * 3, floats(5000, 64)
    cost = estimate(jax.grad(loss), *args, hardware=CPU, donate_argnums=0)
    assert cost.peak_memory_bytes >= 0.85 * compiled_bytes(jax.grad(loss), *args)


@pytest.mark.parametrize(("width", "copies"), [(16, 0), (32, 0), (64, 2), (128, 0)])
def test_a_tpu_copies_a_table_whose_wide_rows_do_not_fill_its_lanes(width, copies):
    """As libtpu 0.0.42 compiles it for v5e and v6e."""
    table, ids = floats(10**7, width), jax.ShapeDtypeStruct((1024,), "int32")
    peak = estimate(lambda t, i: t[i], table, ids, hardware="v5e").peak_memory_bytes
    assert peak == pytest.approx((1 + copies) * 4e7 * width, rel=0.01)


def test_a_tpu_does_not_copy_our_own_tables():
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 10**7, 64, None)))
    args = jax.eval_shape(embedding.init, jax.random.key(0)), embedding.prepare(np.arange(1000))
    peak = estimate(embedding.lookup, *args, hardware="v5e").peak_memory_bytes
    assert peak == pytest.approx(4e7 * 64, rel=0.01)


def test_a_buffer_takes_a_gap_only_if_that_is_wide_enough_for_all_its_life():
    assert (
        packed_bytes(
            [LiveRange(4, 0, 1), LiveRange(4, 1, 2), LiveRange(3, 2, 3), LiveRange(1, 2, 3)]
        )
        == 8
    )
    # No more than 7 are alive at once, but the 2 fit neither below the 3 nor beside the second 4.
    assert (
        packed_bytes(
            [LiveRange(4, 0, 0), LiveRange(3, 0, 1), LiveRange(2, 1, 2), LiveRange(4, 2, 2)]
        )
        == 9
    )
