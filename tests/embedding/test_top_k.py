import jax
import numpy as np
import pytest

import oarlock as ol
from tests.embedding.helpers import wide


def whole_numbers(*shape, seed=0):
    """Their dot products are exact, and often tie."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(np.float32)


def mesh_of(*shape):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, ("model", "copies")[: len(shape)])


@pytest.mark.parametrize(
    ("rows", "queries", "k"),
    [(9001, 601, 3), (5, 2, 8), wide(9001, 3, 700), (9001, 2, 3), wide(1, 1, 1)],
)
def test_an_array_is_searched_as_by_a_stable_sort(rows, queries, k):
    table, given = whole_numbers(rows, 3), whole_numbers(queries, 3, seed=1)
    scores, ids = ol.top_k(table, given, k)
    expected = np.argsort(-given @ table.T, 1, kind="stable")[:, :k]
    np.testing.assert_array_equal(ids[:, :rows], expected)
    np.testing.assert_array_equal(
        scores[:, :rows], np.take_along_axis(given @ table.T, expected, 1)
    )
    assert (ids[:, rows:] == -1).all() and (scores[:, rows:] == -np.inf).all()


@pytest.mark.parametrize(
    ("sharding", "shape", "k"),
    [
        ("rows", (3, 2), 4),
        ("columns", (2,), 4),
        wide("table", (3,), 4),
        wide("replicated", (2,), 4),
        wide("rows", (3,), 600),
        wide(None, (1,), 4),
    ],
)
def test_any_sharding_gives_the_best_rows_of_its_own_table(sharding, shape, k):
    weights = {"a": 9 * whole_numbers(40, 5), "b": whole_numbers(1001, 5, seed=1)}
    features = {
        n: ol.Feature(ol.Table(n, len(w), 5, sharding=sharding)) for n, w in weights.items()
    }
    embedding = ol.Embedding(features, mesh_of(*shape), axis="model")
    state = embedding.init(jax.random.key(0), weights=weights)
    queries = whole_numbers(2, 3, 5, seed=2)
    scores, ids = jax.jit(lambda state, x: embedding.top_k(state, "b", x, k))(state, queries)
    all_scores = queries @ weights["b"].T
    np.testing.assert_array_equal(scores, -np.sort(-all_scores)[..., :k])
    np.testing.assert_array_equal(scores, np.take_along_axis(all_scores, np.asarray(ids), 2))
    assert np.diff(np.sort(ids)).all()


@pytest.mark.parametrize(
    ("keys", "devices"),
    [
        (np.arange(30, dtype=np.uint64) + np.uint64(2**63), 2),
        wide(np.arange(30) - 2**40, 1),
        wide(ol.Keys.fingerprints([f"item {n}" for n in range(30)]), 1),
    ],
)
def test_a_keyed_table_gives_keys_and_never_a_free_row(keys, devices):
    tables = [ol.Table(name, 900, 2, keys=ol.Keys()) for name in "ab"]
    embedding = ol.Embedding({t.name: ol.Feature(t) for t in tables}, mesh_of(devices))
    # Every score is below that of a free row.
    weights = -np.arange(1, 61, dtype=np.float32).reshape(30, 2)
    state = embedding.init(jax.random.key(0), weights={"b": weights}, keys={"b": keys})
    search = jax.jit(
        lambda state, k: embedding.top_k(state, "b", np.ones((1, 2)), k), static_argnums=1
    )
    for k in 3, 32:
        scores, found = search(state, k)
        assert np.asarray(found).dtype == keys.dtype
        assert found.tolist()[0][:30] == keys[:k].tolist()
        assert scores[0].tolist() == [*weights.sum(1), -np.inf, -np.inf][:k]


@pytest.mark.wide
def test_pending_decay_counts_in_a_16_bit_table():
    table = ol.Table("item", 500, 4, ol.optim.SGD(0.5, l2=0.5), dtype="bfloat16")
    embedding = ol.Embedding(ol.Feature(table))
    state = embedding.update(
        embedding.init(jax.random.key(0)), embedding.prepare([1]), np.ones((1, 4))
    )
    scores, _ = embedding.top_k(state, "item", np.ones(4), 3)
    expected = np.sort(np.asarray(embedding.weights(state, "item"), np.float32).sum(1))[:-4:-1]
    np.testing.assert_allclose(scores, expected, rtol=0.01)


def test_memory_does_not_grow_with_queries_times_rows():
    shapes = (jax.ShapeDtypeStruct((n, 64), np.float32) for n in (1_000_000, 5000))
    compiled = jax.jit(ol.top_k, static_argnums=2).lower(*shapes, 10).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**25


def test_mistakes_are_named():
    embedding = ol.Embedding(ol.Feature(ol.Table("item", 5, 4)))
    state = jax.eval_shape(embedding.init, jax.random.key(0))
    with pytest.raises(ValueError, match=r"shape \[..., 4\], got \(2, 3\)"):
        embedding.top_k(state, "item", np.ones((2, 3)), 1)
    with pytest.raises(ValueError, match="k must"):
        embedding.top_k(state, "item", np.ones((2, 4)), 0)
