"""Tables on a mesh must do what they do on one device.

A script in tests/runtime/test_launch.py imports every name from here, `Mesh` and `BATCH` too.
"""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh  # noqa: F401

import oarlock as ol
from tests.embedding.helpers import (
    BATCH,  # noqa: F401
    SHARDINGS,
    assert_same,
    portable,
    random_batches,
    train,
    wide,
)
from tests.oracle import OPTIMIZERS, bags

pytestmark = [
    pytest.mark.skip_backends("cpu"),
    # The oracle is the same tables on one device.
    pytest.mark.filterwarnings("ignore:.*but the Embedding has no mesh"),
]


def mixed_features(shardings, optimizer):
    """Two tables for each sharding, whose rows and columns divide by no device count."""
    features = {}
    for sharding in shardings:
        a, b = (
            ol.Table(f"{sharding}{rows}", rows, 5, optimizer, sharding=sharding)
            for rows in (7, 499)
        )
        features[str(sharding)] = {
            "one": ol.Feature(a, on_invalid="zero"),
            "sum": ol.Feature(b, "sum"),
            "mean": ol.Feature(b, "mean"),
            "sqrtn": ol.Feature(a, "sqrtn"),
            "sequence": ol.Feature(b, max_sequence_length=3),
        }
    return features


def assert_trains_like_one_device(features, batches, **options):
    assert_same(train(features, batches, **options), train(features, batches))


@functools.cache
def on_one_device(optimizer):
    features = mixed_features(SHARDINGS, OPTIMIZERS[optimizer])
    return train(features, random_batches(features))


def assert_every_sharding_trains_like_one_device(optimizer, **options):
    features = mixed_features(SHARDINGS, OPTIMIZERS[optimizer])
    assert_same(train(features, random_batches(features), **options), on_one_device(optimizer))


@pytest.mark.parametrize("devices", [wide(2), 3, wide(8)])
def test_every_sharding_mixed(mesh_of, kernels, devices):
    mesh = mesh_of(devices)
    assert_every_sharding_trains_like_one_device("adagrad-l2", mesh=mesh, kernels=kernels)


@pytest.mark.parametrize("name", ["rowwise-l2", "adam-non-lazy"])
def test_rules_that_look_beyond_one_element(mesh_of, name):
    assert_every_sharding_trains_like_one_device(name, mesh=mesh_of(3))


@pytest.mark.parametrize(
    ("axis", "kind"), [wide("model", AxisType.Auto), ("data", AxisType.Explicit)], ids=str
)
def test_one_axis_of_a_larger_mesh(mesh_of, axis, kind):
    mesh = mesh_of(2, 4, kind=kind)
    assert_every_sharding_trains_like_one_device("rowwise-l2", mesh=mesh, axis=axis)


@pytest.mark.parametrize("shape", [wide((8,)), (2, 4)])
def test_no_id_is_dropped_when_all_have_one_owner(mesh_of, kernels, shape):
    feature = ol.Feature(ol.Table("t", 8000, 3, ol.optim.Adagrad(0.5), sharding="rows"))
    rng = np.random.default_rng(0)
    batches = [8 * rng.integers(0, 1000, 4000), np.zeros(4000, int)]
    # Small integers add up exactly in any order, so one lost or split gradient would show.
    grads = np.float32(rng.integers(1, 4, (4000, 3)))
    options = {"mesh": mesh_of(*shape), "axis": "model", "kernels": kernels}
    actual, expected = (train(feature, batches, lambda v: grads, **o) for o in (options, {}))
    assert_same(actual, expected)
    np.testing.assert_allclose(
        actual[1]["t"][1]["accumulator"], expected[1]["t"][1]["accumulator"], rtol=2e-7
    )


INITIALIZERS = {
    "scaled by the rows": jax.nn.initializers.glorot_normal(),
    "several draws": lambda key, shape, dtype: (
        jax.random.normal(jax.random.split(key)[1], shape) * jax.random.uniform(key)
    ),
    "one draw a row": lambda key, shape, dtype: (
        jnp.zeros(shape) + jax.random.normal(key, (shape[0], 1))
    ),
    "one key a row": lambda key, shape, dtype: jax.vmap(lambda k: jax.random.normal(k, shape[1:]))(
        jax.random.split(key, shape[0])
    ),
    "counting": lambda key, shape, dtype: jnp.arange(55.0).reshape(shape),
    "constant": lambda key, shape, dtype: np.float32(np.arange(55)).reshape(shape),
    "inner constant": lambda key, shape, dtype: jax.jit(
        lambda k: jax.random.normal(k, shape) + np.eye(*shape)
    )(key),
    "orthogonal": jax.nn.initializers.orthogonal(),
}


@pytest.mark.parametrize("name", INITIALIZERS)
def test_initial_values_do_not_depend_on_the_sharding(mesh_of, name):
    features = [
        ol.Feature(ol.Table(sharding, 11, 5, initializer=INITIALIZERS[name], sharding=sharding))
        for sharding in ("rows", "columns")
    ]
    assert_trains_like_one_device(features, [], mesh=mesh_of(8))


def test_a_large_replicated_table(mesh_of):
    table = ol.Table("t", 5000, 3, ol.optim.Adagrad(0.5), sharding="replicated")
    assert_trains_like_one_device(ol.Feature(table), [np.array([1, 4999, 1, 7])], mesh=mesh_of(2))


def test_a_mean_is_taken_over_all_shards(backend, mesh_of):
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 8, 1, sharding="rows")), mesh_of(2))
    state = embedding.init(jax.random.key(0), weights={"t": np.arange(8.0)[:, None]})
    vectors = embedding.lookup(state, embedding.prepare(bags([[0, 1, 6], []])))
    backend.assert_close(vectors, np.array([[7 / 3], [0]]))


@pytest.mark.parametrize("precision", [wide("float32"), "bfloat16"])
def test_state_moves_between_meshes_bit_for_bit(mesh_of, precision):
    def feature(sharding):
        return ol.Feature(
            ol.Table("t", 11, 5, ol.optim.Adagrad(0.5), sharding=sharding, dtype=precision)
        )

    _, saved = train(feature("rows"), [np.array([0, 3, 3, 10])] * 3, mesh=mesh_of(4))
    weights, slots = saved["t"]
    (initial, _) = train(feature(None), [])[1]["t"]
    assert (weights != initial).any(1).tolist() == [row in (0, 3, 10) for row in range(11)]
    for sharding in SHARDINGS:
        embedding = ol.Embedding(feature(sharding), mesh_of(3))
        np.testing.assert_array_equal(
            embedding.weights(embedding.init(jax.random.key(0)), "t"), initial
        )
        state = embedding.init(jax.random.key(1), weights={"t": weights}, slots={"t": slots})
        jax.tree.map(
            np.testing.assert_array_equal, portable(embedding, state, feature(None)), saved
        )
        np.testing.assert_array_equal(
            embedding.weights(state, "t", [[10, 0]]), weights[None, [10, 0]]
        )


@pytest.mark.parametrize("kind", [AxisType.Auto, wide(AxisType.Explicit)], ids=str)
def test_micro_batches_and_skipped_features(mesh_of, kind):
    features = mixed_features(("rows", "columns"), OPTIMIZERS["momentum"])

    def accumulate(**options):
        embedding = ol.Embedding(features, **options)
        micro = [embedding.prepare(batch) for batch in random_batches(features, 2)]

        @jax.jit
        def step(state, stacked):
            grads = jax.lax.map(lambda ids: embedding.lookup(state, ids), stacked)
            grads["rows"]["sum"] = None
            return embedding.update(state, stacked, grads)

        stacked = jax.tree.map(lambda *x: jnp.stack(x), *micro)
        return portable(embedding, step(embedding.init(jax.random.key(0)), stacked), features)

    assert_same(accumulate(mesh=mesh_of(2, kind=kind)), accumulate())


def test_small_tables_are_replicated_and_large_ones_split(mesh_of):
    tables = [ol.Table("large", 2**26, 8), ol.Table("small", 100, 16, ol.optim.SGD(0.1))]
    embedding = ol.Embedding([ol.Feature(table) for table in tables], mesh_of(4))
    state = jax.jit(embedding.init).lower(jax.random.key(0)).compile().out_info
    weights = [storage.weights for storage in state.storages]
    assert [np.prod(w.sharding.shard_shape(w.shape)) for w in weights] == [2**26 * 8 / 4, 1600]
    assert embedding.shardings["small"] == "replicated"


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_neither_init_nor_a_step_has_a_table_sized_temporary(mesh_of, kernels, sharding):
    optimizer = OPTIMIZERS["adagrad-l2"]
    tables = [ol.Table(f"t{i}", 2_000_001, 32, optimizer, sharding=sharding) for i in range(4)]
    embedding = ol.Embedding([ol.Feature(table) for table in tables], mesh_of(4), kernels=kernels)
    init = jax.jit(embedding.init).lower(jax.random.key(0)).compile()

    def step(state, ids):
        vectors = embedding.lookup(state, ids)
        return embedding.update(state, ids, [jnp.ones(v.shape) for v in vectors]), vectors

    ids = embedding.prepare([np.arange(1024)] * 4)
    compiled = jax.jit(step, donate_argnums=0).lower(init.out_info, ids).compile()
    for program in (init, compiled):
        assert program.memory_analysis().temp_size_in_bytes < 0.05 * 2_000_000 * 32 * 4
    # The four features share their exchanges: ids and rows, there and back.
    assert len(re.findall(r" all-to-all(?:-start)?\(", compiled.as_text())) <= 4


def test_what_cannot_work_is_refused(mesh_of):
    @dataclasses.dataclass(frozen=True)
    class ByRow(ol.optim.Optimizer):
        def slots(self):
            return {"norm": ol.optim.Slot(per_row=True)}

    feature = ol.Feature(ol.Table("t", 9, 4))
    with pytest.raises(ValueError, match=r"'x': a batch of 10 .* 4 devices. Use 8 or 12"):
        ol.Embedding({"x": feature}, mesh_of(4)).prepare({"x": np.zeros(10, int)})
    with pytest.raises(ValueError, match="one of 'data', 'model'"):
        ol.Embedding(feature, mesh_of(2, 2))
    with pytest.raises(ValueError, match="ByRow keeps state for whole rows"):
        ol.Embedding(ol.Feature(ol.Table("t", 9, 4, ByRow(), sharding="columns")), mesh_of(2))


@pytest.mark.parametrize("devices", [1, 2])
def test_under_an_explicit_mesh_a_loaded_state_steps_with_one_compilation(mesh_of, devices):
    mesh, traces = mesh_of(devices, kind=AxisType.Explicit), []
    with jax.set_mesh(mesh):
        embedding = ol.Embedding(ol.Feature(ol.Table("t", 4, 2, ol.optim.Adagrad(1.0))), mesh)
        given = {"weights": {"t": np.ones((3, 2))}, "slots": {"t": {"accumulator": [[7, 7]]}}}
        state = embedding.init(jax.random.key(0), **given)

        @functools.partial(jax.jit, donate_argnums=0)
        def step(state, ids):
            traces.append(ids)
            return embedding.update(state, ids, jnp.ones_like(embedding.lookup(state, ids)))

        for _ in range(3):
            state = step(state, embedding.prepare(np.array([0, 1])))
        np.testing.assert_allclose(embedding.slots(state, "t")["accumulator"][0], 10)
    assert len(traces) == 1


def test_plain_parameters_under_an_explicit_mesh(mesh_of):
    table, optimizer = np.float32(np.arange(8).reshape(4, 2)), ol.optim.RowwiseAdagrad()
    with jax.set_mesh(mesh_of(2, kind=AxisType.Explicit)):
        split = functools.partial(jax.device_put, device=jax.P("model"))
        ids, params = split(np.array([3, 0, 1, 1])), split(table)
        for lookup in (ol.lookup, jax.jit(ol.lookup)):
            np.testing.assert_array_equal(lookup(params, ids), table[[3, 0, 1, 1]])
            pooled = lookup(params, ol.Bags(ids, split(np.array([2, 2]))))
            np.testing.assert_array_equal(pooled, [[3, 4], [2, 3]])
        before = optimizer.init(params)
        after = optimizer.update(params, before)[1]
        assert jax.tree.map(jax.typeof, before.slots) == jax.tree.map(jax.typeof, after.slots)
