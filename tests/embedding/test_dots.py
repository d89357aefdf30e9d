import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import oarlock as ol
from tests.cost.helpers import CPU


def expected(x, given):
    """The products and their gradient, pair by pair in float64."""
    x, dots, gradient = np.float64(x), np.zeros(given.shape), np.zeros(x.shape)
    for pair, (i, j) in enumerate(itertools.combinations(range(x.shape[1]), 2)):
        dots[:, pair] = (x[:, i] * x[:, j]).sum(1)
        gradient[:, i] += given[:, pair, None] * x[:, j]
        gradient[:, j] += given[:, pair, None] * x[:, i]
    return dots, gradient


def drawn(batch, fields, dim):
    rng = np.random.default_rng(0)
    shapes = (batch, fields, dim), (batch, fields * (fields - 1) // 2)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def both_ways(x, given):
    dots, back = jax.vjp(lambda x: ol.pairwise_dots([x[:, 0], x[:, 1:]]), x)
    return dots, back(given)[0]


def assert_right(results, x, given):
    for actual, wanted in zip(results, expected(x, given), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize(
    "shape", [(300, 27, 32), (3, 2, 1), (65, 17, 19), (2, 41, 7), (4, 1, 3), (0, 3, 4), (2, 3, 0)]
)
def test_every_instruction_set_gives_the_products_and_their_gradient(backend, use_library, shape):
    args, results = drawn(*shape), []
    for lanes in (0, 4, 8, 16):  # 0 is an install without the C++ kernels
        use_library(lanes=lanes)
        results.append(jax.jit(lambda *args: both_ways(*args))(*args))
        assert_right(results[-1], *args)
    for other in results[2:]:
        jax.tree.map(np.testing.assert_array_equal, other, results[1])


def test_outside_jit_under_vmap_exported_and_in_16_bits():
    x, given = drawn(6, 4, 5)
    assert_right(both_ways(x, given), x, given)
    assert_right([r[0] for r in jax.vmap(both_ways)(x[None], given[None])], x, given)
    assert_right(jax.export.export(jax.jit(both_ways))(x, given).call(x, given), x, given)
    short = ol.pairwise_dots(jnp.bfloat16(x))
    assert short.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(short), expected(x, given)[0], atol=0.1)


@pytest.mark.parametrize("devices", [1, 2])
def test_under_vmap_it_keeps_the_kernel_or_the_split(devices):
    x, given = drawn(6, 4, 5)
    copies, mesh = np.stack([x, -2 * x, x[::-1]], 2), Mesh(jax.devices("cpu")[:devices], "batch")
    args = jax.device_put((copies, given), NamedSharding(mesh, P("batch")))
    compiled = jax.jit(jax.vmap(both_ways, (2, None))).lower(*args).compile()
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    assert ('"oarlock_dots"' in compiled.as_text()) == (devices == 1)
    for copy, results in enumerate(zip(*compiled(*args), strict=True)):
        assert_right(results, copies[:, :, copy], given)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_mapped_axis_stays_split_too(kind):
    x, given = drawn(6, 4, 5)
    with jax.set_mesh(Mesh(jax.devices("cpu")[:2], "copy", axis_types=(kind,))):
        args = jax.device_put(np.stack([x, -2 * x]), P("copy")), given
        compiled = jax.jit(jax.vmap(both_ways, (0, None))).lower(*args).compile()
        results = jax.device_get(compiled(*args))
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    assert_right([r[1] for r in results], -2 * x, given)


def test_a_gradient_of_the_gradient():
    x, given = drawn(3, 4, 2)
    # The gradient is a symmetric linear map of x, so its square's gradient applies it twice.
    twice = jax.jit(jax.grad(lambda x: (both_ways(x, given)[1] ** 2).sum() / 2))(x)
    np.testing.assert_allclose(twice, expected(expected(x, given)[1], given)[1], atol=1e-4)


@pytest.mark.parametrize("manual", [False, True])
def test_a_batch_stays_split_between_devices(manual):
    mesh = Mesh(jax.devices("cpu")[:2], "batch")
    args = jax.device_put(drawn(6, 4, 5), NamedSharding(mesh, P("batch")))
    mapped = jax.shard_map(both_ways, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    compiled = jax.jit(mapped if manual else both_ways).lower(*args).compile()
    assert "all-gather" not in compiled.as_text()
    assert ('"oarlock_dots"' in compiled.as_text()) == manual
    assert_right(compiled(*args), *map(np.asarray, args))


def test_the_tracer_and_the_cost_model_see_it():
    x, given = drawn(6, 4, 5)
    cost = ol.cost.estimate(ol.pairwise_dots, x, hardware="h100")
    assert cost.flops >= 2 * given.size * 5
    assert not cost.inaccurate
    _, trace = ol.tracer.trace(both_ways, mode="nan-inf")(x * np.float32(1e30), given)
    assert (trace.first_bad.primitive, trace.first_bad.file) == ("pairwise_dots", __file__)


@pytest.mark.parametrize("devices", [1, 2])
def test_the_cost_model_prices_the_form_that_runs(devices):
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:devices], "x"), P("x"))
    x, given = jax.device_put(drawn(64, 20, 16), sharding)
    cost = ol.cost.estimate(both_ways, x, given, hardware=CPU)
    is_native = "oarlock_dots" in jax.jit(both_ways).lower(x, given).as_text()
    assert is_native == (devices == 1) == ("pairwise_dots" in {op.primitive for op in cost.ops})
    if is_native:
        flops = [op.flops for op in cost.ops if op.primitive.startswith("pairwise")]
        assert flops == [2 * given.size * 16, 4 * given.size * 16]
        alone = ol.cost.estimate(ol.pairwise_dots, x, hardware=CPU)
        assert alone.peak_memory_bytes == x.nbytes + given.nbytes


@pytest.mark.parametrize(
    ("vectors", "error", "message"),
    [
        ([], ValueError, r"shapes \[\]"),
        (np.ones((2, 3)), ValueError, r"shapes \[\(2, 3\)\]"),
        ([np.ones((2, 3)), np.ones((2, 4))], ValueError, "one batch and one dim"),
        ({"a": np.ones((2, 3))}, TypeError, r"list\(vectors.values\(\)\)"),
        (np.ones((2, 3, 4), int), TypeError, "floating-point"),
    ],
)
def test_refusals(vectors, error, message):
    with pytest.raises(error, match=message):
        ol.pairwise_dots(vectors)
