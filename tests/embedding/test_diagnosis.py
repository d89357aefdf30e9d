"""Naming the rows whose weights are not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding.diagnosis import rows_not_finite
from tests.embedding.helpers import SHARDINGS


@pytest.mark.parametrize("sharding", [None, *SHARDINGS])
@pytest.mark.skip_backends("cpu")
def test_only_the_bad_rows_that_a_batch_reads_are_named(mesh_of, sharding):
    rows = {"a": 11, "b": 29, "c": 5}
    features = {
        name: ol.Feature(
            ol.Table(name, count, 3, sharding=sharding, dtype="bfloat16"),
            on_invalid="zero",
            max_ids_per_batch=16,
        )
        for name, count in rows.items()
    }
    embedding = ol.Embedding(features, None if sharding is None else mesh_of(3))
    weights = {name: np.ones((count, 3)) for name, count in rows.items()}
    weights["a"][[0, 4, 10], 2] = np.nan
    weights["b"][[0, 7, 28], 0] = -np.inf
    weights["c"][:] = np.nan
    state = embedding.init(jax.random.key(0), weights=weights)

    def batch(a, b):
        return embedding.prepare({"a": np.array(a), "b": ol.Bags(b, [3, 0, 1])})

    clean = batch([1, -1, 11], [1, 27, 29, 8])
    first, second = batch([10, 3, 10], [28, 6, 7, 7]), batch([4, 9, 2], [0, 1, 1, 28])
    assert rows_not_finite(embedding, state, clean) == []
    assert rows_not_finite(embedding, state, first) == [("a", 10), ("b", 7), ("b", 28)]
    both = [("a", 4), ("a", 10), ("b", 0), ("b", 7), ("b", 28)]
    assert rows_not_finite(embedding, state, [first, second]) == both
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), first, second)
    assert rows_not_finite(embedding, state, stacked, limit=3) == both[:3]


def check_processes_find_the_same_rows_and_the_same_norm(mesh):
    """Both processes of a job in tests/runtime/test_launch.py call this."""
    table = ol.Table("t", 9, 2, ol.optim.SGD(), sharding="rows")
    embedding = ol.Embedding(ol.Feature(table), mesh)
    weights = np.ones((9, 2))
    weights[[2, 5, 7]] = np.nan
    state = embedding.init(jax.random.key(0), weights={"t": weights})
    share = np.tile([[5, 0], [2, 0]][jax.process_index()], jax.local_device_count())
    ids = embedding.prepare(share)
    assert rows_not_finite(embedding, state, ids) == [("t", 2), ("t", 5)]
    norm = jax.jit(lambda ids: embedding.gradient_norm(ids, np.ones((2 * len(share), 2))))(ids)
    np.testing.assert_allclose(norm, jax.local_device_count() * np.sqrt(12), rtol=1e-6)
