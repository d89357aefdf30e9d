"""The norm of the tables' gradients, against dense arrays in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import oarlock as ol
from tests.embedding.helpers import SHARDINGS, wide
from tests.oracle import pooling_matrix

SGD = ol.optim.SGD(0.1)
BATCH, DIM = 8, 5


def features_for(sharding):
    """Two tables that share a stack, the first with two features, and a frozen one."""
    small, large = (ol.Table(f"t{rows}", rows, DIM, SGD, sharding=sharding) for rows in (7, 999))
    return {
        "one": ol.Feature(small, on_invalid="zero"),
        "sqrtn": ol.Feature(small, "sqrtn", max_ids_per_batch=32),
        "mean": ol.Feature(large, "mean", max_ids_per_batch=32),
        "frozen": ol.Feature(ol.Table("frozen", 7, DIM, None, sharding=sharding)),
    }


def random_batch(rng):
    lengths = rng.integers(0, 5, BATCH)
    count = lengths.sum()
    ids = {
        "one": rng.integers(-1, 8, BATCH),
        "sqrtn": ol.Bags(rng.integers(0, 7, count), lengths, rng.uniform(0.5, 2, count)),
        "mean": ol.Bags(998 - rng.integers(0, 9, count), lengths),
        "frozen": rng.integers(0, 7, BATCH),
    }
    return ids, {name: np.float32(rng.normal(size=(BATCH, DIM))) for name in ids}


def dense_norm(features, batches):
    dense = {}
    for ids, grads in batches:
        for name, feature in features.items():
            table = feature.table
            if table.optimizer is not None and grads[name] is not None:
                matrix, _ = pooling_matrix(ids[name], table.rows, feature.combiner)
                dense[table.name] = dense.get(table.name, 0) + matrix.T @ grads[name]
    return np.sqrt(sum(np.sum(gradient**2) for gradient in dense.values()))


def assert_norm(embedding, form):
    rng = np.random.default_rng(0)
    batches = [random_batch(rng) for _ in range(1 if form == "single" else 2)]
    ids = [embedding.prepare(ids) for ids, _ in batches]
    grads = [grads for _, grads in batches]
    if form == "single":
        given = ids[0], grads[0]
    elif form == "listed":
        grads[1]["sqrtn"] = None
        given = ids, grads
    else:
        given = jax.tree.map(lambda *parts: jnp.stack(parts), *zip(ids, grads, strict=True))
    norm = jax.jit(embedding.gradient_norm)(*given)
    assert (norm.shape, norm.dtype) == ((), jnp.float32)
    assert len({float(shard.data) for shard in norm.addressable_shards}) == 1
    np.testing.assert_allclose(norm, dense_norm(embedding.features, batches), rtol=1e-5)


@pytest.mark.parametrize("form", ["single", "listed", "stacked"])
def test_on_one_device(backend, form):
    assert_norm(ol.Embedding(features_for(None)), form)


@pytest.mark.parametrize("form", ["stacked", wide("listed")])
@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.skip_backends("cpu")
def test_on_a_mesh_with_copies(mesh_of, sharding, form):
    assert_norm(ol.Embedding(features_for(sharding), mesh_of(2, 2), axis="model"), form)


@pytest.mark.skip_backends("cpu")
def test_on_an_explicit_mesh(mesh_of):
    assert_norm(ol.Embedding(features_for("rows"), mesh_of(4, kind=AxisType.Explicit)), "listed")


@pytest.mark.skip_backends("cpu")
def test_a_skewed_batch_that_takes_several_rounds(mesh_of):
    table = ol.Table("t", 4000, 3, SGD, sharding="rows")
    embedding = ol.Embedding(ol.Feature(table), mesh_of(4))
    rng = np.random.default_rng(0)
    ids, grads = 4 * rng.integers(0, 1000, 4000), np.float32(rng.normal(size=(4000, 3)))
    dense = np.zeros((4000, 3))
    np.add.at(dense, ids, grads)
    norm = jax.jit(embedding.gradient_norm)(embedding.prepare(ids), grads)
    np.testing.assert_allclose(norm, np.linalg.norm(dense), rtol=1e-5)


@pytest.mark.parametrize("sharding", [None, "replicated", "rows", "columns"])
@pytest.mark.skip_backends("cpu")
def test_nothing_of_a_large_tables_size_is_allocated(mesh_of, sharding):
    table = ol.Table("t", 10**7, 4, SGD, sharding=sharding)
    embedding = ol.Embedding(ol.Feature(table), None if sharding is None else mesh_of(2))
    ids, grads = embedding.prepare(np.array([5, 5, 10**7 - 1, 0])), np.ones((4, 4), np.float32)
    compiled = jax.jit(embedding.gradient_norm).lower(ids, grads).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5
    np.testing.assert_allclose(compiled(ids, grads), np.sqrt(4 * (2**2 + 1 + 1)), rtol=1e-6)


def test_frozen_tables_give_zero_and_one_without_an_optimizer_is_refused():
    ids, grads = np.array([1]), np.ones((1, 2))
    frozen = ol.Embedding(ol.Feature(ol.Table("t", 3, 2, None)))
    assert frozen.gradient_norm(frozen.prepare(ids), grads) == 0
    unset = ol.Embedding(ol.Feature(ol.Table("t", 3, 2)))
    with pytest.raises(ValueError, match="'t' has no optimizer"):
        unset.gradient_norm(unset.prepare(ids), grads)
