import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from tests.oracle import bags

pytestmark = pytest.mark.skip_backends("cpu_multi")

KEY = jax.random.key
COUNTING = np.arange(10.0)[:, None]


@pytest.mark.execution("compiled", "eager")
def test_sequences_report_lengths_and_what_was_cut(backend, single):
    embedding, state = single(COUNTING, max_sequence_length=2, on_invalid="zero")
    ids = embedding.prepare({"x": bags([[3, 4, 5, 6], [], [99, 7], [8]])})
    vectors = backend.run(embedding.lookup, state, ids)["x"]
    assert vectors[..., 0].tolist() == [[3, 4], [0, 0], [0, 7], [8, 0]]
    assert ids.sequence_lengths["x"].tolist() == [2, 0, 2, 1]
    assert (ids.truncated_counts, ids.invalid_counts) == ({"x": 2}, {"x": 1})


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 1, 4)])
def test_dense_ids_of_any_rank(single, shape):
    embedding, state = single(COUNTING, ol.optim.SGD(1.0))
    raw = np.random.default_rng(0).integers(0, 10, shape)
    ids = embedding.prepare({"x": raw})
    vectors = embedding.lookup(state, ids)
    np.testing.assert_array_equal(vectors["x"], COUNTING[raw], strict=False)
    state = embedding.update(state, ids, {"x": np.ones((*shape, 1))})
    moved = COUNTING - embedding.weights(state, "t")
    np.testing.assert_array_equal(moved[:, 0], np.bincount(raw.ravel(), minlength=10))


@pytest.mark.dtypes("integer")
def test_narrow_ids_reach_a_table_far_into_its_stack(kernels, dtype):
    tables = [ol.Table("a", 1000, 1), ol.Table("b", 10, 1)]
    embedding = ol.Embedding([ol.Feature(table) for table in tables], kernels=kernels)
    state = embedding.init(KEY(0), weights={"b": COUNTING})
    ids = embedding.prepare([None, ol.Bags(np.array([9, 2], dtype), np.array([2], dtype))])
    assert embedding.lookup(state, ids)[1].tolist() == [[5.5]]


def test_bags_take_the_shape_of_their_lengths(single):
    embedding, state = single(COUNTING, combiner="sum")
    ids = embedding.prepare({"x": ol.Bags([1, 2, 3, 4], [[2, 0], [1, 1]])})
    assert embedding.lookup(state, ids)["x"].tolist() == [[[3], [0]], [[3], [4]]]


def test_an_invalid_id_is_a_zero_vector_that_counts_in_the_mean(single):
    embedding, state = single(COUNTING, on_invalid="zero")
    assert embedding.lookup(state, embedding.prepare({"x": bags([[6, 10]])}))["x"] == 3


def test_quantization_rounds_each_row_and_passes_gradients_through(backend, single):
    weights = np.float32([[-3.0, -0.25, 0.2], [0.25, 0.74, 9.0]])
    quantization = ol.Quantization(num_buckets=5, lower=-1, upper=1)
    embedding, state = single(weights, ol.optim.SGD(1.0), {"quantization": quantization})
    ids = embedding.prepare({"x": bags([[0], [1], [0, 1]])})
    expected = [[-1, 0, 0], [0.5, 0.5, 1], [-0.25, 0.25, 0.5]]
    assert embedding.lookup(state, ids)["x"].tolist() == expected
    state = embedding.update(state, ids, {"x": np.ones((3, 3))})
    backend.assert_close(embedding.weights(state, "t"), weights - 1.5)


def test_nested_features_and_subsets(kernels):
    Pair = collections.namedtuple("Pair", "left right")
    feature = ol.Feature(ol.Table("t", 10, 1, ol.optim.SGD(1.0)), on_invalid="zero")
    features = {"user": {"id": feature, "pair": Pair(feature, [feature])}, "item": feature}
    embedding = ol.Embedding(features, kernels=kernels)
    state = embedding.init(KEY(0), weights={"t": COUNTING})

    ids = embedding.prepare({"user": {"id": [1], "pair": Pair([2], [[77]])}, "item": [4]})
    vectors = embedding.lookup(state, ids)
    assert jax.tree.map(jnp.sum, vectors) == {"user": {"id": 1, "pair": Pair(2, [0])}, "item": 4}
    assert ids.invalid_counts["user/pair/right/0"] == 1

    ids = embedding.prepare({"user": {"pair": Pair([5], None)}})
    vectors = embedding.lookup(state, ids)
    assert jax.tree.map(jnp.sum, vectors) == {"user": {"pair": Pair(5, [None])}}
    state = embedding.update(state, ids, vectors)
    assert embedding.weights(state, "t")[:, 0].tolist() == [0, 1, 2, 3, 4, 0, 6, 7, 8, 9]


def test_batches_of_many_sizes_share_a_few_shapes():
    features = [ol.Feature(ol.Table(f"t{i}", 5, 2)) for i in range(4)]
    embedding, rng, shapes = ol.Embedding(features), np.random.default_rng(0), set()
    for _ in range(200):
        counts = rng.integers(0, 2000, 4)
        ids = embedding.prepare([ol.Bags(np.zeros(n, int), [n, 0]) for n in counts])
        shapes.add((jax.tree.structure(ids), *(x.shape for x in jax.tree.leaves(ids))))
    assert len(shapes) <= 4


def test_is_vectorised_by_vmap(single):
    embedding, state = single(COUNTING)
    ids = jax.tree.map(lambda *x: jnp.stack(x), *(embedding.prepare({"x": [i]}) for i in (2, 7)))
    assert jax.vmap(embedding.lookup, (None, 0))(state, ids)["x"].tolist() == [[[2]], [[7]]]


@pytest.mark.dtypes("floating")
@pytest.mark.execution("compiled", "eager")
def test_plain_lookup_takes_traced_padded_bags(backend, dtype):
    def total(table, ids):
        return ol.lookup(table, ids).astype(dtype).sum()

    ids = ol.Bags(np.array([1, 3, 3, 0, 0]), np.array([2, 0, 1]), np.float32([1, 3, 2, 0, 0]))
    if jax.config.jax_disable_jit:  # concrete bags are checked, so they cannot be padded
        ids = ol.Bags(ids.values[:3], ids.lengths, ids.weights[:3])
    value, gradient = backend.run(jax.value_and_grad(total), COUNTING[:4].astype(dtype), ids)
    assert gradient.dtype == dtype
    backend.assert_close((value, gradient[:, 0]), (5.5, [0, 0.25, 0, 1.75]))


def test_plain_lookup_never_reads_another_row(backend):
    ids = np.array([1, 10, -1])
    with pytest.raises(ValueError, match="id 10"):
        ol.lookup(COUNTING, ids)
    np.testing.assert_array_equal(backend.run(ol.lookup, COUNTING, ids)[:, 0], [1, np.nan, np.nan])
    assert ol.lookup(COUNTING, [1, 2**32 + 1], on_invalid="zero").tolist() == [[1], [0]]
