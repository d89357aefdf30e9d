"""Initial values, and the portable form of the state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding._initializers import Initializer, table_seed

pytestmark = pytest.mark.skip_backends("cpu_multi")


def initial(*tables, seed=0, kernels="auto"):
    embedding = ol.Embedding([ol.Feature(table) for table in tables], kernels=kernels)
    state = embedding.init(jax.random.key(seed))
    return [np.asarray(embedding.weights(state, table.name)) for table in tables]


def test_default_values_are_an_independent_truncated_normal(kernels):
    a, b = initial(ol.Table("a", 20_000, 16), ol.Table("b", 20_000, 16), kernels=kernels)
    assert abs(a.mean()) < 0.002
    assert a.std() == pytest.approx(0.8796 / 4, rel=0.01)  # 0.8796 is that of a cut unit normal
    assert 0.49 < np.abs(a).max() <= 0.5
    columns = np.concatenate([a[1:], a[:-1], b[1:]], axis=1).T
    assert np.abs(np.corrcoef(columns) - np.eye(48)).max() < 0.035


def test_values_follow_the_key_and_not_the_other_tables(backend):
    (alone,) = initial(ol.Table("m", 5, 3))
    np.testing.assert_array_equal(initial(ol.Table("a", 7, 3), ol.Table("m", 9, 3))[1][:5], alone)
    assert not np.any(initial(ol.Table("m", 5, 3), seed=1)[0] == alone)


def test_an_initializer_sees_the_whole_table(backend):
    def counting(key, shape, dtype):
        return jnp.arange(np.prod(shape), dtype=dtype).reshape(shape)

    orthogonal = jax.nn.initializers.orthogonal()
    a, b = initial(
        ol.Table("a", 3, 2, initializer=counting), ol.Table("b", 9, 2, initializer=orthogonal)
    )
    assert a.tolist() == [[0, 1], [2, 3], [4, 5]]
    np.testing.assert_allclose(b.T @ b, np.eye(2), atol=1e-5)


def test_init_can_be_traced(backend):
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 5, 2, ol.optim.Adagrad(l2=0.1))))
    backend.assert_close(
        jax.jit(embedding.init)(jax.random.key(3)), embedding.init(jax.random.key(3))
    )


def test_the_portable_form_resumes_in_a_larger_table(backend, kernels):
    optimizer = ol.optim.Adagrad(lambda step: 1 / (1 + step), l2=0.3)
    small, large = (
        ol.Embedding(ol.Feature(ol.Table("t", rows, 2, optimizer)), kernels=kernels)
        for rows in (4, 6)
    )

    def train(embedding, state):
        for ids in ([0, 1], [1, 2]):
            state = embedding.update(state, embedding.prepare(ids), np.ones((2, 2)))
        return state

    state = train(small, small.init(jax.random.key(0)))
    weights, slots = {"t": small.weights(state, "t")}, {"t": small.slots(state, "t")}
    grown = large.init(jax.random.key(1), weights=weights, slots=slots, step=state.step)
    fresh = large.init(jax.random.key(1))
    backend.assert_close(large.weights(grown, "t", [4, 5]), large.weights(fresh, "t")[4:])
    backend.assert_close(large.slots(grown, "t", 5), {"accumulator": [0.1, 0.1]})
    state, grown = train(small, state), train(large, grown)
    backend.assert_close(large.weights(grown, "t", np.arange(4)), small.weights(state, "t"))
    backend.assert_close(large.slots(grown, "t", np.arange(4)), small.slots(state, "t"))


def test_arrays_given_and_taken_outlive_a_donated_state(single):
    given = jnp.ones((2, 2))
    embedding, state = single(given, ol.optim.Adagrad(1.0))
    weights, slots = embedding.weights(state, "t"), embedding.slots(state, "t")
    step = jax.jit(embedding.update, donate_argnums=0)
    jax.block_until_ready(step(state, embedding.prepare({"x": [0]}), {"x": np.ones((1, 2))}))
    assert (given == 1).all()
    assert (weights == 1).all()
    assert (slots["accumulator"] == 0.1).all()


def test_large_host_arrays_arrive_whole(single):
    weights = np.random.default_rng(0).random((70_001, 33), np.float32)
    embedding, state = single(weights)
    np.testing.assert_array_equal(embedding.weights(state, "t"), weights)


def test_tables_of_many_lengths_share_programs_and_keep_their_own_values():
    lengths = [1, 63, 64, 100, 4095]
    scaled = jax.nn.initializers.variance_scaling(1, "fan_in", "uniform")

    def embedding_of(initializer, lengths):
        tables = [ol.Table(f"t{n}", n, 3, initializer=initializer) for n in lengths]
        return ol.Embedding({table.name: ol.Feature(table) for table in tables})

    programs = {Initializer(table) for table in embedding_of(None, lengths).tables.values()}
    assert len(programs) == 2
    embedding = embedding_of(scaled, [100, 1000])
    state = embedding.init(jax.random.key(0))
    for n in 100, 1000:
        assert 0.9 < np.abs(embedding.weights(state, f"t{n}")).max() / (3 / n) ** 0.5 <= 1

    embedding = embedding_of(None, lengths)
    given = np.arange(99 * 3.0).reshape(99, 3)
    state = embedding.init(jax.random.key(0), weights={"t100": given})
    for name, table in embedding.tables.items():
        seed = table_seed(jax.random.key(0), name)
        where = {"first_id": 0, "id_stride": 1, "first_column": 0, "shape": (table.rows, 3)}
        whole = np.asarray(jax.jit(functools.partial(Initializer(table).draw, **where))(seed))
        expected = np.vstack([given, whole[99:]]) if name == "t100" else whole
        np.testing.assert_allclose(embedding.weights(state, name), expected, atol=1e-6)
