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


def test_a_loop_that_never_ran_is_not_unknown():
    def program(x):
        return lax.cond(x[0, 0] > 0, halving, jnp.sin, x)

    cost = ol.cost.measure(program, jnp.zeros((4, 4)), hardware=CPU, repeats=1)
    assert (cost.unknowns, ops(cost, "while"), len(ops(cost, "sin"))) == ((), [], 1)


def test_loops_inside_a_scan_are_counted_in_order():
    def program(limits):
        def count_up(start, limit):
            end = lax.while_loop(lambda x: x < limit, lambda x: x + 1.0, start)
            return end, end

        ends = lax.scan(count_up, 0.0, limits, reverse=True)[1]
        return halving(jnp.full((4, 4), ends[0]))

    cost = ol.cost.measure(program, jnp.array([8.0, 3.0, 2.0]), hardware=CPU, repeats=1)
    assert [op.count for op in ops(cost, "dot_general")] == [3]
    assert [op.count for op in ops(cost, "while")] == [3, 1]
    assert 8 in [op.count for op in ops(cost, "add")]
