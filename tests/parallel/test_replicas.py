"""Running a function on each replica, and what is refused."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oarlock import parallel

pytestmark = pytest.mark.backends("cpu_multi")


X = np.arange(32, dtype=np.float32).reshape(8, 4)


def test_replicate_compiles_once_and_keeps_structures(mesh):
    traces = []

    def function(x, extra):
        traces.append(x)
        return {"scaled": x * extra["scale"], "all": parallel.cross_replica_sum(x), "none": None}

    replicated = parallel.replicate(function, mesh)
    for _ in range(2):
        results = replicated([[X[r], {"scale": r, "unused": None}] for r in range(4)])
    assert len(traces) == 1
    for r, result in enumerate(results):
        assert_array_equal(result["scaled"], X[r] * r)
        assert_array_equal(result["all"], X[:4].sum(0))
        assert result["scaled"].devices() == {mesh.devices[r]}


def test_shard_splits_and_joins_along_any_axes(mesh):
    def function(rows, columns, whole):
        return rows.T, columns.sum(), whole + rows[0, 0]

    sharded = parallel.shard(function, mesh, in_axes=(0, -1, None), out_axes=(1, 0, None))
    for actual, expected in zip(sharded(X, X, 5.0), (X.T, X.sum(0), 5), strict=True):
        assert_array_equal(actual, expected)


def test_a_replica_may_have_several_cores(two_cores_each):
    def function(x):
        x = jax.lax.with_sharding_constraint(x, jax.P(None, "core"))
        return parallel.cross_replica_sum(x @ x.T)

    blocks = X.reshape(4, 2, 4)
    expected = np.tile((blocks @ blocks.swapaxes(1, 2)).sum(0), (4, 1))
    assert_allclose(parallel.batch_parallel(function, two_cores_each)(X), expected)


def test_rewrite_is_one_replica(mesh):
    result = parallel.rewrite(lambda x: parallel.cross_replica_sum(x) + 1, mesh)(X)
    assert_array_equal(result, X + 1)
    assert result.devices() == {mesh.devices[0]}


def test_bfloat16_keeps_float32_master_weights(backend):
    seen = []

    def loss(params, x):
        seen.extend(leaf.dtype.name for leaf in (params["w"], params["n"], x))
        return params["w"] * params["w"]

    narrowed = parallel.in_bfloat16(loss)
    value, grad = jax.value_and_grad(lambda w: narrowed({"w": w, "n": jnp.int32(1)}, w))(
        jnp.float32(1.001)
    )
    assert seen == ["bfloat16", "int32", "float32"]
    assert (value, grad, value.dtype, grad.dtype) == (1, 2, np.float32, np.float32)


def test_serving_calls_are_spread_evenly(devices):
    serve = parallel.spread(lambda w, x: w * x, np.float32(2), devices[:4])
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(serve, X))
    assert_array_equal(results, 2 * X)
    assert sorted(result.device.id for result in results) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_the_system_is_described(devices):
    system = parallel.System.from_devices(devices)
    assert (system.num_cores, system.num_hosts, system.num_cores_per_host) == (8, 1, 8)
    assert system.embedding_feature == "unsupported"


def test_what_cannot_work_is_refused(mesh):
    identity = parallel.shard(lambda x: x, mesh)
    replicated = parallel.replicate(lambda x: x, mesh)
    grouped = parallel.shard(lambda x: parallel.cross_replica_sum(x, [[0], [1, 2, 3]]), mesh)
    for message, call in {
        "axis 0 of 6 does not divide between 4 devices. Use 4 or 8": lambda: identity(X[:6]),
        "no axis 0": lambda: identity(1.0),
        "does not fit": lambda: parallel.shard(lambda x: x, mesh, in_axes=(0, 0))(X),
        "cannot nest": lambda: parallel.shard(identity, mesh, in_axes=None)(X),
        "4 replicas here, but inputs for 1": lambda: replicated([[X]]),
        r"Replica 3 .*\[2,4\].*pad": lambda: replicated([[X]] * 3 + [[X[:2]]]),
        "groups must be of one size": lambda: grouped(X),
        "over its maximum of 2": lambda: parallel.pad([X], (2, 4)),
        "one rank": lambda: parallel.pad([X, X[0]]),
        "all three": lambda: parallel.initialize(rank=1),
        "HOST:PORT": lambda: parallel.initialize("localhost", 0, 2),
        "rank must be between 0 and 1": lambda: parallel.initialize("localhost:1", 2, 2),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
