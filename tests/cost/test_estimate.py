"""The oracles are worked counts, loops over indices, and XLA's own figures where they are right."""

import functools
import inspect
import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import oarlock as ol
from oarlock.cost._heap import Life, packed_bytes
from oarlock.cost.traffic import Popularity
from tests.cost.helpers import CPU, compiled_bytes, floats

estimate = functools.partial(ol.cost.estimate, hardware="h100")
MB = 4 * 512 * 512


def ops(cost, primitive):
    return [op for op in cost.ops if op.primitive == primitive]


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


def test_loops_count_every_trip():
    def inner(x, w):
        return lax.fori_loop(0, 3, lambda _, x: x @ w, x), None

    def nested(x, ws):
        return lax.scan(inner, x, ws)[0]

    cost = estimate(nested, floats(4, 8), floats(100, 8, 8))
    assert cost.flops == 300 * 2 * 4 * 8 * 8
    assert [op.count for op in ops(cost, "dot_general")] == [300]
    gradient = estimate(
        jax.grad(lambda *a: nested(*a).sum(), (0, 1)), floats(4, 8), floats(9, 8, 8)
    )
    assert sum(op.flops for op in ops(gradient, "dot_general")) == 3 * 27 * 2 * 4 * 8 * 8


def test_a_scan_of_convolutions():
    def layers(x, ws):
        return lax.scan(lambda x, w: (lax.conv(x, w, (1,), "SAME"), None), x, ws)[0]

    assert estimate(layers, floats(2, 6, 50), floats(7, 6, 6, 5)).flops == 7 * 2 * 600 * 30


def test_remat_computes_the_forward_pass_again():
    def block(x, w):
        return jnp.tanh(jnp.tanh(x @ w) @ w)

    def products(block):
        step = jax.value_and_grad(lambda x, w: block(x, w).sum(), (0, 1))
        return len(ops(estimate(step, floats(8, 8), floats(8, 8)), "dot_general"))

    assert (products(block), products(jax.checkpoint(block))) == (6, 8)


def halving(x):
    return lax.while_loop(lambda x: x[0, 0] > 1, lambda x: x @ (jnp.eye(4) / 2), x)


def test_a_while_loop_is_counted_if_it_can_be_and_flagged_otherwise():
    def counted(x):
        return lax.while_loop(lambda c: c[0] < 20, lambda c: (c[0] + 3, c[1] @ c[1]), (0, x))

    known = estimate(counted, floats(4, 4))
    assert (known.flops, known.inaccurate) == (7 * 128, False)
    assert "Give while_trips" in estimate(halving, floats(4, 4)).unknowns[0]
    told = estimate(halving, floats(4, 4), while_trips=9)
    assert (ops(told, "dot_general")[0].flops, told.inaccurate) == (9 * 128, False)


def test_a_branch_costs_what_its_dearest_side_does():
    def branching(flag, x):
        return lax.cond(flag, lambda x: x @ x @ x, lambda x: x @ x, x)

    assert estimate(branching, np.array(False), floats(64, 64)).flops == 2 * 2 * 64**3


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


def test_each_operation_has_its_types_and_its_line():
    def layer(x, w):
        with jax.named_scope("dense"):
            y = x @ w
        return (y * 3).astype("bfloat16")

    cost = estimate(layer, floats(2, 3), floats(3, 5))
    product, scaling, cast = cost.ops
    assert list(map(str, product.inputs)) == ["float32[2,3]", "float32[3,5]"]
    assert (product.file, product.scope) == (__file__, "dense")
    assert product.line == inspect.getsourcelines(layer)[1] + 2
    assert (scaling.inputs[1].value, str(cast.outputs[0])) == (3, "bfloat16[2,5]")
    assert json.loads(json.dumps(cost.to_dict(), allow_nan=False))["ops"][0]["flops"] == 60


def test_a_symbolic_batch_size():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), "float32")

    def doubled(x, w):
        return jnp.concatenate([x, x]) @ w

    unknown = estimate(doubled, x, floats(8, 4))
    assert unknown.ops[-1].outputs[0].shape == ("2*batch", 4)
    assert unknown.unknowns == ("The size 'batch' is counted as 1. Give sizes.",)
    sized = estimate(doubled, x, floats(8, 4), sizes={"batch": 100})
    assert (sized.flops, sized.inaccurate) == (2 * 200 * 8 * 4, False)
    with pytest.raises(ValueError, match=r"No shape has the size 'bach'\. Did you mean 'batch'"):
        estimate(doubled, x, floats(8, 4), sizes={"bach": 100})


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


def test_a_sharded_function_costs_each_device_its_share():
    mesh = AbstractMesh((256,), ("x",), axis_types=(AxisType.Auto,))
    x = jax.ShapeDtypeStruct((256 * 32, 64), "float32", sharding=NamedSharding(mesh, P("x")))
    cost = estimate(lambda x: x.T @ x, x)
    assert (cost.flops, cost.peak_memory_bytes < 10**5) == (2 * 32 * 64 * 64, True)
    assert [str(op.outputs[0]) for op in ops(cost, "psum")] == ["float32[64,64]"]


@pytest.mark.parametrize(("collective", "passes"), [(lax.psum, 2), (lax.psum_scatter, 1)])
def test_a_collective_sends_what_a_ring_does(collective, passes):
    mesh = AbstractMesh((8,), ("x",), axis_types=(AxisType.Auto,))
    options = {"tiled": True} if passes == 1 else {}
    each = functools.partial(collective, axis_name="x", **options)
    cost = estimate(
        jax.shard_map(each, mesh=mesh, in_specs=P("x"), out_specs=P("x")), floats(2**30)
    )
    assert cost.exchange_time_s == pytest.approx(passes * 2**29 * 7 / 8 / 450e9, rel=0.02)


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


def test_measuring_records_what_ran():
    def program(x):
        return lax.cond(x[0, 0] > 0, halving, jnp.sin, x)

    x = jnp.full((4, 4), 32.0)
    cost = ol.cost.measure(program, x, hardware=CPU, donate_argnums=0, repeats=1)
    assert (cost.measured, cost.inaccurate, ops(cost, "sin")) == (True, False, [])
    assert [op.count for op in ops(cost, "dot_general")] == [5]
    assert cost.peak_memory_bytes == compiled_bytes(program, x)
    assert x[0, 0] == 32


def test_distinct_ids_are_those_of_draws():
    rng = np.random.default_rng(0)
    for rows, skew in itertools.product((50, 100_000), (0, 1.05, 1.5)):
        weights = np.arange(1.0, rows + 1) ** -skew
        draws = rng.choice(rows, (20, 5000), p=weights / weights.sum())
        expected = np.mean([len(set(batch)) for batch in draws])
        for popularity in Popularity.zipf(rows, skew), Popularity.counted(rng.permutation(weights)):
            assert popularity.distinct(5000) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardware": "h1000"}, "no hardware named 'h1000'. Use one of tpu-v4, .*h200 or local"),
        ({"donate_argnums": 1}, "donate_argnums must be between 0 and 0"),
        ({"while_trips": -1}, "while_trips must be between"),
        ({"skew": math.nan}, "skew must be between"),
        ({"sizes": {"batch": 0}}, "The size 'batch' must be between 1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        estimate(jnp.sin, floats(2), **options)


def test_a_negative_size_is_refused_by_name():
    with pytest.raises(ValueError, match=r"\(-1, 3\) of argument 0/x has a negative size"):
        estimate(lambda batch: batch["x"], {"x": floats(-1, 3)})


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
    assert packed_bytes([Life(4, 0, 1), Life(4, 1, 2), Life(3, 2, 3), Life(1, 2, 3)]) == 8
    # No more than 7 are alive at once, but the 2 fit neither below the 3 nor beside the second 4.
    assert packed_bytes([Life(4, 0, 0), Life(3, 0, 1), Life(2, 1, 2), Life(4, 2, 2)]) == 9


def test_what_newer_jax_keeps_as_one_operation_is_counted():
    cost = estimate(jnp.searchsorted, floats(1000), floats(10))
    assert not cost.inaccurate
    assert max(op.count for op in cost.ops) == 10


def test_l2_makes_a_lookup_dearer():
    def lookup_s(l2):
        embedding = ol.Embedding(ol.Feature(ol.Table("t", 1000, 32, ol.optim.Adagrad(0.1, l2=l2))))
        state = jax.eval_shape(embedding.init, jax.random.key(0))
        ids = embedding.prepare(np.arange(10**5) % 1000)
        return estimate(embedding.lookup, state, ids, hardware=CPU).compute_time_s

    assert lookup_s(0.1) > 3 * lookup_s(0)
