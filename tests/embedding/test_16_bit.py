import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol

pytestmark = [pytest.mark.skip_backends("cpu_multi"), pytest.mark.dtypes("bfloat16", "float16")]


def test_takes_half_the_memory(dtype):
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 1000, 64, ol.optim.SGD(), dtype=dtype)))
    state = embedding.init(jax.random.key(0))
    assert sum(x.nbytes for x in jax.tree.leaves(state)) == pytest.approx(128_000, abs=32)
    assert embedding.weights(state, "t").dtype == dtype


def test_every_value_is_read_exactly_and_survives_a_zero_gradient(single, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    # XLA flushes what is subnormal in float32 on some devices.
    values = values[np.isfinite(values) & ~((np.abs(values) < 2**-126) & (values != 0))][:, None]
    embedding, state = single(values, ol.optim.SGD(1.0), {"dtype": dtype})
    ids = embedding.prepare({"x": np.arange(len(values))})
    state = embedding.update(state, ids, {"x": np.zeros_like(values)})
    np.testing.assert_array_equal(embedding.lookup(state, ids)["x"], values, strict=True)


@pytest.mark.parametrize("start", [1.0, -1.0, 3 * 2.0**-24])
def test_rounding_is_unbiased(single, dtype, start):
    gap = abs(float(np.nextafter(dtype.type(start), dtype.type(2 * start))) - start)
    change = np.sign(start) * gap / 8
    embedding, state = single(np.full((400, 100), start), ol.optim.SGD(1.0), {"dtype": dtype})
    ids, grads = embedding.prepare({"x": np.arange(400)}), {"x": np.full((400, 100), -change)}
    state = embedding.update(state, ids, grads)
    gaps = (np.float64(embedding.weights(state, "t")) - start) / (8 * change)
    assert set(gaps.ravel()) == {0, 1}
    assert gaps.mean() == pytest.approx(1 / 8, abs=0.007)
    # Neither rows, columns nor steps share their noise.
    assert max(gaps.mean(0).max(), gaps.mean(1).max()) < 0.3
    state = embedding.update(state, ids, grads)
    gaps = (np.float64(embedding.weights(state, "t")) - start) / (8 * change)
    assert (gaps == 2).mean() == pytest.approx(1 / 64, abs=0.003)


def test_non_finite_results_stay_non_finite(single, dtype):
    embedding, state = single(np.zeros((1, 3)), ol.optim.SGD(1.0), {"dtype": dtype})
    ids = embedding.prepare({"x": [0]})
    state = embedding.update(state, ids, {"x": np.float32([[np.nan, np.inf, -np.inf]])})
    np.testing.assert_array_equal(embedding.lookup(state, ids)["x"], [[np.nan, -np.inf, np.inf]])


@pytest.mark.backends("cpu")
def test_both_back_ends_round_alike(dtype):
    results, rng = [], np.random.default_rng(0)
    grads = np.float32(rng.normal(size=(50, 19)) * 10.0 ** rng.integers(-9, 6, (50, 1)))
    for kernels in ("native", "xla"):
        table = ol.Table("t", 50, 19, ol.optim.SGD(1.0), dtype=dtype)
        embedding = ol.Embedding(ol.Feature(table), kernels=kernels)
        state = embedding.init(jax.random.key(5), weights={"t": jnp.zeros((50, 19))})
        state = embedding.update(state, embedding.prepare(np.arange(50)), grads)
        results.append(np.float32(embedding.weights(state, "t")))
    np.testing.assert_array_equal(*results)
