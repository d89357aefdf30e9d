"""The oracle: a NaN in one element shows which results are computed from that element."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import Mesh

from oarlock._compat import elements, jaxprs

ROWS = np.array([2, 0, 2, 9])
OTHER = np.arange(1, 25, dtype=np.float32).reshape(4, 3, 2)
LOCAL = [
    lambda x: lax.dot_general(x, OTHER, (([1], [1]), ([2], [2]))),
    lambda x: lax.dot_general(OTHER, x, (([0], [0]), ([], []))),
    lambda x: lax.dot_general(OTHER[0, 0], x, (([], []), ([], []))),
    lambda x: lax.reduce_sum(x, (0, 2)),
    lambda x: lax.reduce_max(x, (1,)),
    lambda x: lax.max(x, OTHER),
    lambda x: lax.cumsum(x, 1, reverse=True),
    lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 1, 1), (2, 1, 1), "SAME"),
    lambda x: lax.conv(x, OTHER, (1,), "VALID"),
    lambda x: lax.conv(OTHER, x, (1,), "VALID"),
    lambda x: x.at[ROWS].get(mode="fill", fill_value=0),
    lambda x: jnp.asarray(OTHER).at[ROWS].add(x, mode="drop"),
    lambda x: x.at[1].set(OTHER[0]),
    lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 1), (0, 0, 0)]),
    lambda x: lax.select(OTHER > 7, x, OTHER),
    lambda x: lax.sort(x, 1),
    lambda x: lax.top_k(x, 1)[0],
]
ACROSS = [
    lambda x: lax.psum(x, "x"),
    lambda x: lax.psum_scatter(x, "x", tiled=True),
    lambda x: lax.all_gather(x, "x"),
    lambda x: lax.all_to_all(x, "x", 0, 1, tiled=True),
]


def spoiled_and_marked(function, x):
    """For the function's last operation, which is the one that takes `x`."""
    closed = jax.make_jaxpr(function)(x)
    jaxpr, constants = jaxprs.opened(closed)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, x], strict=True))
    for equation in jaxpr.eqns:
        operands = [v.val if jaxprs.is_literal(v) else known[v] for v in equation.invars]
        results = jaxprs.apply(equation, operands)
        known.update(zip(equation.outvars, results, strict=True))
    mark = jnp.where(jnp.isnan(x), np.uint32(5), elements.UNMARKED)
    marks = [mark if operand is x else None for operand in operands]
    return jnp.isnan(results[0]), elements.propagate(equation, operands, results, marks)[0] == 5


def test_marks_go_exactly_where_a_nan_does():
    def on_shard(x):
        return [jnp.stack(spoiled_and_marked(function, x)) for function in [*LOCAL, *ACROSS]]

    mesh = Mesh(jax.devices("cpu")[:2], "x")
    specs = {"in_specs": P("x"), "out_specs": P(None, "x")}
    run = jax.jit(jax.shard_map(on_shard, mesh=mesh, check_vma=False, **specs))
    reached = 0
    for position in range(2 * OTHER.size):
        x = np.concatenate([OTHER[::-1], OTHER])
        x.flat[position] = np.nan
        pairs = jax.device_get(run(x))
        for i, (spoiled, marked) in enumerate(pairs):
            np.testing.assert_array_equal(marked, spoiled, f"function {i}, element {position}")
        reached += np.array([pair.any() for pair in pairs])
    assert reached.all()
