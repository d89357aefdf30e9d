"""FLOPs, bytes and times. The oracles are worked counts and loops over indices."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import oarlock as ol
from tests.cost.helpers import CPU, MB, estimate, floats, ops


@pytest.mark.parametrize("hardware", ["h100", "tpu-v5e", CPU], ids=["gpu", "tpu", "cpu"])
@pytest.mark.parametrize(
    "formula", ["mk,kn->mn", "km,kn->nm", "bmk,bkn->bmn", "mbk,nkb->bnm", "mkb,kbn->mn", "k,k->"]
)
def test_a_product_has_two_flops_for_each_combination_of_indices(formula, hardware):
    sizes = {"b": 3, "m": 5, "k": 7, "n": 11}
    operands = [floats(*map(sizes.get, side)) for side in formula.split("->")[0].split(",")]
    cost = estimate(functools.partial(jnp.einsum, formula), *operands, hardware=hardware)
    assert cost.flops == 2 * math.prod(size for name, size in sizes.items() if name in formula)
    assert not cost.inaccurate


@pytest.mark.parametrize(
    ("stride", "dilation", "groups"), [(1, 1, 1), (2, 1, 1), (1, 2, 1), (3, 1, 2), (1, 1, 4)]
)
def test_a_convolution_has_two_flops_for_each_term(stride, dilation, groups):
    def convolve(x, w):
        options = {"rhs_dilation": (dilation, 1), "feature_group_count": groups}
        return lax.conv_general_dilated(x, w, (stride, 1), "VALID", **options)

    x, w = np.ones((2, 4, 13, 9), "f4"), np.ones((8, 4 // groups, 3, 2), "f4")
    # With ones, each output is the number of its terms.
    terms = int(convolve(x, w).sum())
    assert estimate(convolve, x, w).flops == 2 * terms
    # Each term has one more in each of the two gradients.
    backward = estimate(lambda x, w: jax.vjp(convolve, x, w)[1](convolve(x, w))[1], x, w)
    assert backward.flops == 4 * terms


def test_the_zeros_inside_a_transposed_convolution_are_no_terms():
    def spread(x, w):
        return lax.conv_transpose(x, w, (2,), "VALID")

    x, w = np.ones((3, 10, 4), "f4"), np.ones((3, 4, 5), "f4")
    assert estimate(spread, x, w).flops == 2 * int(spread(x, w).sum())


def test_remat_computes_the_forward_pass_again():
    def block(x, w):
        return jnp.tanh(jnp.tanh(x @ w) @ w)

    def products(block):
        step = jax.value_and_grad(lambda x, w: block(x, w).sum(), (0, 1))
        return len(ops(estimate(step, floats(8, 8), floats(8, 8)), "dot_general"))

    assert (products(block), products(jax.checkpoint(block))) == (6, 8)


def test_what_has_no_rule_is_flagged_and_its_bytes_count():
    cost = estimate(lambda x: jax.pure_callback(np.sin, x, x), floats(512, 512))
    (op,) = cost.ops
    assert (op.flops, op.bytes_accessed, cost.inaccurate) == (None, 2 * MB, True)
    assert cost.time_s > 2 * MB / 3350e9
    assert "Not known: pure_callback at " in str(cost)


def test_a_chain_of_elementwise_work_moves_only_its_ends():
    cost = estimate(lambda x, y: jnp.tanh(x * y + 1) - x, floats(512, 512), floats(512, 512))
    assert (cost.flops, cost.bytes_accessed) == (4 * 512 * 512, pytest.approx(3 * MB, abs=16))
    assert len({op.kernel for op in cost.ops}) == 1


def test_a_gather_and_a_scatter_move_only_their_rows_of_a_table_that_is_never_made():
    table, ids = floats(10**9, 64), jax.ShapeDtypeStruct((1024,), "int32")
    rows = 1024 * 64 * 4
    assert 2 * rows <= estimate(lambda t, i: t[i], table, ids).bytes_accessed < 2.2 * rows

    def update(t, i):
        return t.at[i].add(t[i] * 0.1)

    donated = estimate(update, table, ids, donate_argnums=0)
    assert donated.bytes_accessed < 6 * rows
    assert donated.peak_memory_bytes == pytest.approx(256e9, rel=1e-4)
    assert not donated.fits
    assert estimate(update, table, ids).peak_memory_bytes == pytest.approx(512e9, rel=1e-4)
    jitted = estimate(jax.jit(update, donate_argnums=0), table, ids)
    assert jitted.peak_memory_bytes == donated.peak_memory_bytes


def test_times_follow_from_the_hardware():
    square = jax.ShapeDtypeStruct((8192, 8192), "bfloat16")
    product = estimate(jnp.matmul, square, square)
    assert product.time_s == pytest.approx(2 * 8192**3 / 989e12, rel=0.02)
    assert product.memory_time_s == pytest.approx(3 * 2 * 8192**2 / 3350e9)
    stream = estimate(jnp.negative, floats(2**29), hardware="tpu-v5e")
    assert stream.time_s == pytest.approx(2**32 / 819e9, rel=0.01)


@pytest.mark.parametrize("hardware", [CPU, "h100"], ids=["native", "xla"])
def test_table_kernels_touch_only_their_rows(hardware):
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 10**8, 32, ol.optim.Adagrad(0.1))))

    def step(state, ids):
        return embedding.update(state, ids, embedding.lookup(state, ids))

    args = jax.eval_shape(embedding.init, jax.random.key(0)), embedding.prepare(np.arange(1000))
    cost, skewed = (
        estimate(step, *args, hardware=hardware, donate_argnums=0, skew=skew) for skew in (0, 2)
    )
    # Weights are read twice and written, and accumulators read and written.
    assert 5 * 128_000 <= cost.bytes_accessed < 30 * 128_000
    assert cost.peak_memory_bytes == pytest.approx(25.6e9, rel=1e-3)
    assert not cost.inaccurate
    assert (skewed.bytes_accessed < cost.bytes_accessed) == (hardware is CPU)


def test_l2_makes_a_lookup_dearer():
    def lookup_s(l2):
        embedding = ol.Embedding(ol.Feature(ol.Table("t", 1000, 32, ol.optim.Adagrad(0.1, l2=l2))))
        state = jax.eval_shape(embedding.init, jax.random.key(0))
        ids = embedding.prepare(np.arange(10**5) % 1000)
        return estimate(embedding.lookup, state, ids, hardware=CPU).compute_time_s

    assert lookup_s(0.1) > 3 * lookup_s(0)
