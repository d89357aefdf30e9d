"""What the compiled step looks like: in place, few kernel calls, and portable."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from tests.oracle import OPTIMIZERS, bags

pytestmark = [pytest.mark.skip_backends("cpu_multi"), pytest.mark.as_users_compile]

ROWS, DIM = 4_000_000, 32
RAW = {"one": np.arange(64), "many": ol.Bags(np.arange(192), np.full(64, 3))}


def embedding_for(optimizer, kernels="auto", rows=ROWS, dtype="float32"):
    table = ol.Table("t", rows, DIM, optimizer, dtype=dtype)
    return ol.Embedding({name: ol.Feature(table) for name in RAW}, kernels=kernels)


def ones(vectors):
    return {name: jnp.ones(x.shape) for name, x in vectors.items()}


def usual(embedding, state, ids, other):
    vectors = embedding.lookup(state, ids)
    return embedding.update(state, ids, jax.tree.map(jnp.sin, vectors)), None


def returning_vectors(embedding, state, ids, other):
    vectors = embedding.lookup(state, ids)
    return embedding.update(state, ids, ones(vectors)), vectors


def returning_other_rows(embedding, state, ids, other):
    vectors = embedding.lookup(state, other)
    return embedding.update(state, ids, ones(vectors)), vectors["one"].sum(0)


def skipping_bad_steps(embedding, state, ids, other):
    vectors = embedding.lookup(state, ids)
    is_good = other.invalid_counts["one"] == 0

    def update(state):
        return embedding.update(state, ids, ones(vectors))

    # A GPU's compiler copies the tables around a `cond`, so there a loop stands in for it.
    def once(state):
        return jax.lax.while_loop(
            lambda c: c[0], lambda c: (False, update(c[1])), (is_good, state)
        )[1]

    def branch(state):
        return jax.lax.cond(is_good, update, lambda state: state, state)

    is_gpu = jax.config.jax_default_device.platform == "gpu"
    return (once if is_gpu else branch)(state), vectors


def scanning(embedding, state, ids, other):
    stacked = jax.tree.map(lambda *x: jnp.stack(x), ids, other)
    return jax.lax.scan(lambda s, i: returning_vectors(embedding, s, i, None), state, stacked)


def temporary_share(embedding, step, raw=RAW):
    """The step's temporaries over the size of one 16-bit table."""
    state, ids = jax.eval_shape(embedding.init, jax.random.key(0)), embedding.prepare(raw)
    jitted = jax.jit(lambda *args: step(embedding, *args), donate_argnums=0)
    memory = jitted.lower(state, ids, ids).compile().memory_analysis()
    fresh = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return fresh / (ROWS * DIM * 2)


@pytest.mark.parametrize(
    "step", [usual, returning_vectors, returning_other_rows, skipping_bad_steps, scanning]
)
@pytest.mark.parametrize("name", [pytest.param("sgd", marks=pytest.mark.wide), "adagrad-l2"])
def test_a_step_copies_no_table(kernels, name, step):
    assert temporary_share(embedding_for(OPTIMIZERS[name], kernels), step) < 0.02


@pytest.mark.dtypes("float32", "bfloat16", "float16")
@pytest.mark.parametrize(("name", "limit"), [("rowwise-l2", 0.02), ("adam-non-lazy", 0.25)])
def test_no_dtype_converts_a_table(kernels, dtype, name, limit):
    embedding = embedding_for(OPTIMIZERS[name], kernels, dtype=dtype)
    assert temporary_share(embedding, returning_vectors) < limit


def test_a_large_batch_copies_no_table(kernels):
    embedding = embedding_for(OPTIMIZERS["adagrad-l2"], kernels)
    raw = {"many": ol.Bags(np.arange(300_000), np.full(3000, 100))}
    assert temporary_share(embedding, returning_vectors, raw) < 0.5


def test_a_lookup_in_an_inner_transformation_leaks_nothing(single):
    embedding, state = single(np.ones((2, 1)), ol.optim.SGD(1.0))

    def step(state, ids):
        inner = jax.jit(lambda: embedding.lookup(state, ids))()
        slope = jax.grad(lambda x: x * embedding.lookup(state, ids)["x"].sum())(1.0)
        return embedding.update(state, ids, {"x": slope * inner["x"]})

    with jax.checking_leaks():
        state = jax.jit(step)(state, embedding.prepare({"x": [0]}))
    assert embedding.weights(state, "t").tolist() == [[0], [1]]


@pytest.mark.backends("cpu")
def test_26_features_are_one_kernel_call_each_way(backend):
    features = {
        i: ol.Feature(ol.Table(f"t{i}", 9 + i, 8, ol.optim.Adagrad(0.1))) for i in range(26)
    }
    embedding = ol.Embedding(features)
    state, ids = embedding.init(jax.random.key(0)), embedding.prepare({i: [1] for i in features})
    text = jax.jit(lambda *args: usual(embedding, *args)).lower(state, ids, None).as_text()
    assert (text.count("@oarlock_lookup"), text.count("@oarlock_update")) == (1, 1)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("name", "precision"), [("adagrad-l2", "float32"), ("adam-non-lazy", "bfloat16")]
)
def test_the_step_lowers_for_accelerators(platform, name, precision):
    embedding = embedding_for(OPTIMIZERS[name], dtype=precision)
    state, ids = jax.eval_shape(embedding.init, jax.random.key(0)), embedding.prepare(RAW)
    step = jax.jit(lambda *args: usual(embedding, *args), donate_argnums=0)
    module = jax.export.export(step, platforms=[platform])(state, ids, None).mlir_module()
    assert "stablehlo.scatter" in module
    assert "@oarlock_" not in module


def test_an_exported_step_runs_and_agrees(backend):
    embedding = embedding_for(OPTIMIZERS["adagrad-l2"], rows=9)
    args = embedding.init(jax.random.key(0)), embedding.prepare({"many": bags([[1, 1], [4]])}), None
    step = jax.jit(lambda *args: usual(embedding, *args))
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(*args)
    backend.assert_close(exported.call(*args), step(*args))
