"""NumPy code in the middle of a replicated step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from oarlock import parallel

pytestmark = pytest.mark.backends("cpu_multi")


X = np.arange(32, dtype=np.float32).reshape(8, 4)


def test_host_computation_runs_on_each_replica_and_differentiates(mesh):
    seen = []

    def cube(x, n):
        seen.append(type(x))
        return x**3 * n

    hosted = parallel.on_host(cube, lambda x, n: x, vjp=lambda g, x, n: (g * 3 * x**2 * n, None))

    def function(x):
        return jax.value_and_grad(lambda x: jnp.sin(hosted(x, jnp.int32(2))).sum())(x)

    x = X / 32
    values, grads = parallel.shard(function, mesh)(x)
    assert_allclose(values.sum(), np.sin(2 * x**3).sum(), rtol=1e-5)
    assert_allclose(grads, np.cos(2 * x**3) * 6 * x**2, atol=1e-5)
    assert seen == [np.ndarray] * 4
    with pytest.raises(TypeError, match="give on_host its vjp"):
        jax.grad(parallel.on_host(np.sin, lambda x: x))(jnp.float32(1))


def test_host_computation_sees_a_whole_replica_of_several_cores(two_cores_each):
    norm = parallel.on_host(
        np.linalg.norm,
        jax.ShapeDtypeStruct((), jnp.float32),
        vjp=lambda g, x: (g * x / np.linalg.norm(x),),
    )
    split = jax.device_put(X, jax.NamedSharding(two_cores_each, jax.P("replica", "core")))
    values, grads = parallel.shard(jax.value_and_grad(norm), two_cores_each)(split)
    norms = np.linalg.norm(X.reshape(4, -1), axis=1)
    assert_allclose(values, norms, rtol=1e-6)
    assert_allclose(grads, X / norms.repeat(2)[:, None], rtol=1e-6)
