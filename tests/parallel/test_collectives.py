"""Sums over replicas, alone and in an optimizer."""

import jax
import numpy as np
import optax
import pytest

from oarlock import parallel

pytestmark = pytest.mark.backends("cpu_multi")


def test_a_sum_over_groups_is_its_own_gradient(mesh):
    def function(x, weight):
        def total(x):
            return parallel.cross_replica_sum(x, [[0, 3], [1, 2]])

        return total(x), jax.grad(lambda x: (total(x) * weight).sum())(x)

    sums, grads = parallel.shard(function, mesh)(np.float32([1, 2, 4, 8]), np.float32([1, 2, 3, 5]))
    assert (sums.tolist(), grads.tolist()) == ([9, 6, 6, 9], [6, 5, 5, 6])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3.75] * 4),
        ({"reduction": "sum"}, [15] * 4),
        ({"groups": [[0, 1], [2, 3]]}, [1.5, 1.5, 6, 6]),
    ],
)
def test_the_optimizer_sees_all_replicas_gradients(mesh, options, expected):
    optimizer = parallel.CrossReplicaOptimizer(optax.scale(1), **options)

    def function(g):
        return optimizer.update({"w": g, "frozen": None}, optimizer.init(g))[0]

    updates = parallel.shard(function, mesh)(np.float32([1, 2, 4, 8]))
    assert (updates["w"].tolist(), updates["frozen"]) == (expected, None)
