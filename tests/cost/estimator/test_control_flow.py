"""How often the bodies of loops and branches are counted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.cost.helpers import estimate, floats, halving, ops


def test_loops_count_every_trip():
    def inner(x, w):
        return lax.fori_loop(0, 3, lambda _, x: x @ w, x), None

    def nested(x, ws):
        return lax.scan(inner, x, ws)[0]

    cost = estimate(nested, floats(4, 8), floats(100, 8, 8))
    assert cost.flops == 300 * 2 * 4 * 8 * 8
    assert [op.count for op in ops(cost, "dot_general")] == [300]
    gradient = estimate(
        jax.grad(lambda *a: nested(*a).sum(), (0, 1)), floats(4, 8), floats(9, 8, 8)
    )
    assert sum(op.flops for op in ops(gradient, "dot_general")) == 3 * 27 * 2 * 4 * 8 * 8


def test_a_scan_of_convolutions():
    def layers(x, ws):
        return lax.scan(lambda x, w: (lax.conv(x, w, (1,), "SAME"), None), x, ws)[0]

    assert estimate(layers, floats(2, 6, 50), floats(7, 6, 6, 5)).flops == 7 * 2 * 600 * 30


def test_a_while_loop_is_counted_if_it_can_be_and_flagged_otherwise():
    def counted(x):
        return lax.while_loop(lambda c: c[0] < 20, lambda c: (c[0] + 3, c[1] @ c[1]), (0, x))

    known = estimate(counted, floats(4, 4))
    assert (known.flops, known.inaccurate) == (7 * 128, False)
    assert "Give while_trips" in estimate(halving, floats(4, 4)).unknowns[0]
    told = estimate(halving, floats(4, 4), while_trips=9)
    assert (ops(told, "dot_general")[0].flops, told.inaccurate) == (9 * 128, False)


def test_a_branch_costs_what_its_dearest_side_does():
    def branching(flag, x):
        return lax.cond(flag, lambda x: x @ x @ x, lambda x: x @ x, x)

    assert estimate(branching, np.array(False), floats(64, 64)).flops == 2 * 2 * 64**3


def test_what_newer_jax_keeps_as_one_operation_is_counted():
    cost = estimate(jnp.searchsorted, floats(1000), floats(10))
    assert not cost.inaccurate
    assert max(op.count for op in cost.ops) == 10


@pytest.mark.parametrize(
    ("start", "goes_on", "advance"),
    [
        (5, lambda i: i > 0, lambda i: i - 1),
        (9, lambda i: i >= 3, lambda i: i - 3),
        (9, lambda i: i > 2, lambda i: i + -2),
        (0, lambda i: i <= 6, lambda i: i + 2),
        (0, lambda i: lax.gt(4, i), lambda i: i + 1),
        (3, lambda i: i < 3, lambda i: i + 1),
    ],
)
def test_a_loop_may_count_up_or_down(start, goes_on, advance):
    def loop(x):
        return lax.while_loop(
            lambda c: goes_on(c[0]), lambda c: (advance(c[0]), c[1] @ x), (start, x)
        )

    trips, i = 0, start
    while goes_on(i):
        trips, i = trips + 1, advance(i)
    cost = estimate(loop, floats(4, 4))
    assert (cost.flops, cost.inaccurate) == (trips * 128, False)


def test_a_loop_that_counts_away_from_its_limit_is_flagged():
    def loop(x):
        return lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] - 1, c[1] @ x), (0, x))

    assert estimate(loop, floats(4, 4)).inaccurate


@pytest.mark.parametrize("trips", [0, 3])
def test_a_condition_runs_once_more_than_its_body(trips):
    def converge(x, w):
        return lax.while_loop(lambda x: (x @ w).max() > 1, jnp.sqrt, x)

    cost = estimate(converge, floats(4, 4), floats(4, 4), while_trips=trips)
    assert sum(op.flops for op in ops(cost, "dot_general")) == (trips + 1) * 128
    assert sum(op.count for op in ops(cost, "sqrt")) == trips
