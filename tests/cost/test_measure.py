import jax.numpy as jnp
from jax import lax

import oarlock as ol
from tests.cost.helpers import CPU, compiled_bytes, halving, ops


def test_measuring_records_what_ran():
    def program(x):
        return lax.cond(x[0, 0] > 0, halving, jnp.sin, x)

    x = jnp.full((4, 4), 32.0)
    cost = ol.cost.measure(program, x, hardware=CPU, donate_argnums=0, repeats=1)
    assert (cost.measured, cost.inaccurate, ops(cost, "sin")) == (True, False, [])
    assert [op.count for op in ops(cost, "dot_general")] == [5]
    assert cost.peak_memory_bytes == compiled_bytes(program, x)
    assert x[0, 0] == 32
