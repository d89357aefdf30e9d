import functools

import jax
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.cost.helpers import estimate, floats, ops


def test_a_sharded_function_costs_each_device_its_share():
    mesh = AbstractMesh((256,), ("x",), axis_types=(AxisType.Auto,))
    x = jax.ShapeDtypeStruct((256 * 32, 64), "float32", sharding=NamedSharding(mesh, P("x")))
    cost = estimate(lambda x: x.T @ x, x)
    assert (cost.flops, cost.peak_memory_bytes < 10**5) == (2 * 32 * 64 * 64, True)
    assert [str(op.outputs[0]) for op in ops(cost, "psum")] == ["float32[64,64]"]


@pytest.mark.parametrize(("collective", "passes"), [(lax.psum, 2), (lax.psum_scatter, 1)])
def test_a_collective_sends_what_a_ring_does(collective, passes):
    mesh = AbstractMesh((8,), ("x",), axis_types=(AxisType.Auto,))
    options = {"tiled": True} if passes == 1 else {}
    each = functools.partial(collective, axis_name="x", **options)
    cost = estimate(
        jax.shard_map(each, mesh=mesh, in_specs=P("x"), out_specs=P("x")), floats(2**30)
    )
    assert cost.exchange_time_s == pytest.approx(passes * 2**29 * 7 / 8 / 450e9, rel=0.02)
