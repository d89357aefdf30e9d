"""Ids that are prepared under `jit` must do what they do when the host prepares them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.dispatch import runtime_tokens
from jax.sharding import AxisType

import oarlock as ol
from tests.embedding.helpers import SHARDINGS, assert_same, portable, wide

ADAGRAD = ol.optim.Adagrad(0.5)
#: JAX raises either, depending on how the program was dispatched.
RUN_TIME_ERRORS = (ValueError, jax.errors.JaxRuntimeError)


@pytest.fixture(autouse=True)
def forget_failed_programs():
    """JAX would raise their errors again at the next `effects_barrier`, and at exit."""
    yield
    runtime_tokens.clear()


def mixed_features(shardings=(None, None)):
    a, b = (
        ol.Table(name, rows, 3, ADAGRAD, sharding=sharding)
        for name, rows, sharding in zip("ab", (7, 300), shardings, strict=True)
    )
    return {
        "a_mean": ol.Feature(a, "mean", on_invalid="zero"),
        "b_one": ol.Feature(b, on_invalid="zero"),
        "c_sqrtn": ol.Feature(b, "sqrtn", max_ids_per_batch=99),
        "d_sequence": ol.Feature(a, max_sequence_length=2, on_invalid="zero"),
        "e_sum": ol.Feature(b, "sum"),
        "f_alone": ol.Feature(ol.Table("c", 5, 2, ADAGRAD, sharding=shardings[0])),
    }


def mixed_batch(seed):
    rng = np.random.default_rng(seed)

    def bags(low, high, *, has_weights=False):
        lengths = rng.integers(0, 5, 12)
        weights = np.float32(rng.integers(-1, 3, lengths.sum())) if has_weights else None
        return ol.Bags(rng.integers(low, high, lengths.sum(), np.int32), lengths, weights)

    return {
        "a_mean": bags(-1, 8, has_weights=True),
        "b_one": rng.integers(-128, 128, (12, 2), np.int8),
        "c_sqrtn": bags(0, 300, has_weights=True),
        "d_sequence": bags(-1, 8),
        "e_sum": bags(0, 300),
        "f_alone": rng.integers(0, 5, 12, np.uint32),
    }


def padded(ids):
    """Gives bags a fixed size, with padding that would be refused inside a bag."""
    if not isinstance(ids, ol.Bags):
        return ids
    padding = (0, 48 - len(ids.values))
    weights = None if ids.weights is None else np.pad(ids.weights, padding, constant_values=np.nan)
    return ol.Bags(np.pad(ids.values, padding, constant_values=-5), ids.lengths, weights)


def assert_trains_like_the_host(features, **options):
    def step(embedding, state, ids):
        vectors = embedding.lookup(state, ids)
        found = vectors, ids.sequence_lengths, ids.invalid_counts, ids.truncated_counts
        return embedding.update(state, ids, jax.tree.map(jnp.cos, vectors)), found

    host, device = ol.Embedding(features), ol.Embedding(features, **options)
    host_step = jax.jit(lambda state, ids: step(host, state, ids))
    device_step = jax.jit(lambda state, batch: step(device, state, device.prepare(batch)))
    host_state, state = host.init(jax.random.key(0)), device.init(jax.random.key(0))
    for batch in map(mixed_batch, range(4)):
        host_state, expected = host_step(host_state, host.prepare(batch))
        state, found = device_step(state, {name: padded(ids) for name, ids in batch.items()})
        assert_same(found, expected)
    assert_same(portable(device, state, features), portable(host, host_state, features))


@pytest.mark.skip_backends("cpu_multi")
def test_a_step_equals_the_hosts(kernels):
    assert_trains_like_the_host(mixed_features(), kernels=kernels)


@pytest.mark.skip_backends("cpu")
@pytest.mark.filterwarnings("ignore:.*but the Embedding has no mesh")
@pytest.mark.parametrize(
    ("shape", "kind", "shardings"),
    [
        ((2, 2), AxisType.Explicit, ("table", "rows")),
        wide((1,), AxisType.Auto, (None, None)),
        *(wide((3,), AxisType.Auto, (sharding, "rows")) for sharding in SHARDINGS),
    ],
)
def test_a_step_on_a_mesh_equals_the_hosts(mesh_of, shape, kind, shardings):
    mesh = mesh_of(*shape, kind=kind)
    assert_trains_like_the_host(mixed_features(shardings), mesh=mesh, axis="model")


@pytest.mark.skip_backends("cpu_multi")
def test_bad_values_fail_the_program_with_the_hosts_message(single):
    embedding, state = single(np.ones((5, 1)), ADAGRAD)
    look_up = jax.jit(lambda ids: embedding.lookup(state, embedding.prepare({"x": ids}))["x"])
    good = ol.Bags(np.int32([0, 1, 4]), np.int32([1, 2, 0]), np.float32([1, 1, 1]))
    for ids in [
        ol.Bags(np.int32([0, 5, -1]), good.lengths, good.weights),
        ol.Bags(good.values, np.int32([1, 3, -1]), good.weights),
        ol.Bags(good.values, np.int32([1, 2, 1]), good.weights),
        ol.Bags(good.values, np.int32([2**31 - 1, 2**31 - 1, 5]), good.weights),
        ol.Bags(good.values, good.lengths, np.float32([1, np.inf, 1])),
    ]:
        with pytest.raises(ValueError, match="Feature 'x'") as on_host:
            embedding.prepare({"x": ids})
        with pytest.raises(RUN_TIME_ERRORS, match=re.escape(str(on_host.value))):
            jax.block_until_ready(look_up(ids))
        assert look_up(good).tolist() == [[1], [1], [0]]


@pytest.mark.skip_backends("cpu")
def test_an_invalid_id_of_one_device_fails_all_of_them(mesh_of):
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 9, 1, sharding="rows")), mesh_of(2))
    state = embedding.init(jax.random.key(0))
    look_up = jax.jit(lambda state, ids: embedding.lookup(state, embedding.prepare(ids)))
    with pytest.raises(RUN_TIME_ERRORS, match="id 9 at position 3 is outside table 't'"):
        jax.block_until_ready(look_up(state, np.int32([0, 1, 2, 9])))
    assert np.all(np.asarray(look_up(state, np.int32([0, 1, 2, 8]))))
    with pytest.raises(ValueError, match="a batch of 3 does not divide between 2 devices"):
        look_up(state, np.int32([0, 1, 2]))


@pytest.mark.parametrize(
    ("feature", "ids"),
    [
        ({}, np.float32([1])),
        ({}, ol.Bags(np.int32([[1]]), np.int32([1]))),
        ({}, ol.Bags(np.int32([1]), np.int32([1]), np.float32([1, 1]))),
        ({"max_ids_per_batch": 1}, ol.Bags(np.int32([1, 1]), np.int32([2]))),
        ({"max_sequence_length": 2}, np.int32([1])),
        ({"max_sequence_length": 2}, ol.Bags(np.int32([1]), np.int32([1]), np.float32([1]))),
        ({"output_shape": (2, 2)}, np.int32([1])),
    ],
)
def test_bad_shapes_are_refused_while_tracing(feature, ids):
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 5, 1), **feature))
    with pytest.raises((TypeError, ValueError)) as on_host:
        embedding.prepare(ids)
    with pytest.raises(on_host.type, match=re.escape(str(on_host.value))):
        jax.eval_shape(embedding.prepare, ids)


def test_ids_keep_their_high_bits():
    table = ol.Table("t", 5, 1)
    embedding = ol.Embedding([ol.Feature(table, on_invalid="zero")] * 3)
    wide_ids = np.int64([2**32 + 1, -(2**32), 1])
    count = jax.jit(lambda ids: embedding.prepare([ids, wide_ids, np.uint8([1, 9])]).invalid_counts)
    with jax.enable_x64():
        assert count(wide_ids) == {"0": 2, "1": 2, "2": 1}
    assert count(np.uint32([2**31, 1])) == {"0": 1, "1": 2, "2": 1}


@pytest.mark.skip_backends("cpu_multi")
def test_micro_batches_under_vmap_and_bags_without_ids(single):
    embedding, state = single(np.zeros((3, 1)), ol.optim.SGD(1.0))
    stacked = jax.jit(jax.vmap(embedding.prepare))({"x": np.int32([[0, 2], [2, 2]])})
    state = embedding.update(state, stacked, {"x": np.ones((2, 2, 1))})
    assert embedding.weights(state, "t").tolist() == [[-1], [0], [-3]]
    empty = jax.jit(embedding.prepare)({"x": ol.Bags(np.int32([]), np.int32([0, 0]))})
    assert embedding.lookup(state, empty)["x"].tolist() == [[0], [0]]
