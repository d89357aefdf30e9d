"""What each mode records, checked against NumPy through loops, branches and shards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

from oarlock.tracer import point, trace
from tests.tracer.programs import mesh

pytestmark = pytest.mark.as_users_compile


VALUES = np.random.default_rng(0).normal(100, 3, (8, 4, 2)).astype(np.float32)
VALUES[1, 2] = 0, 2e-7
VALUES[5] *= -2


def summary(x):
    x = np.float64(x)
    found = {"norm": np.linalg.norm(x), "min": x.min(), "max": x.max(), "max-abs": abs(x).max()}
    found |= {"mean": x.mean(), "variance": x.var(), "size": x.size}
    return pytest.approx(found | {"sparsity": (abs(x) < 1e-6).mean()}, 1e-5)


def nested(x):
    """Sees all of x in a loop in a shard_map, and some of it in a branch."""
    grid = Mesh(np.reshape(jax.devices("cpu")[:8], (4, 2)), ("rows", "copies"))

    def body(_, row):
        point(row, "row")
        return None, lax.cond(row[0, 0] < 0, lambda: point(row, "negative"), lambda: row)

    def on_shard(x):
        lax.cond(x[0, 0, 0] > 1e9, lambda: point(x, "never"), lambda: x)
        return point(lax.psum(lax.scan(body, None, x)[1], "rows"), "sum")

    return jax.shard_map(on_shard, mesh=grid, in_specs=P("rows"), out_specs=P())(point(x, "x"))


def test_statistics_are_merged_exactly_over_shards_and_iterations():
    stats = trace(nested, "summary")(VALUES)[1].stats
    assert list(stats) == ["x", "row", "negative", "sum"]
    assert stats["x"] == summary(VALUES)
    assert stats["row"] == summary(VALUES)
    assert stats["negative"] == summary(VALUES[5])
    assert stats["sum"] == summary(VALUES.reshape(4, 2, 4, 2).sum(0))


def test_statistics_by_shard_also_where_the_compiler_shards():
    def f(x):
        y = point(2 * x, "automatic")
        manual = jax.shard_map(
            lambda y: point(y, "manual"), mesh=mesh(), in_specs=P("x"), out_specs=P("x")
        )
        return point(manual(y).sum(), "whole")

    x = jax.device_put(VALUES, NamedSharding(mesh(), P("x")))
    stats = trace(f, "summary", per_shard=True)(x)[1].stats
    for name in ("automatic", "manual"):
        for shard in range(8):
            assert {k: v[shard] for k, v in stats[name].items()} == summary(2 * VALUES[shard])
    assert stats["whole"]["size"].tolist() == [1]


def test_statistics_of_a_tensor_that_is_only_rearranged():
    result, found = trace(lambda x: jnp.broadcast_to(x.T, (3, 2, 4, 8)), "summary", level=7)(VALUES)
    assert list(found.stats.values()) == [summary(VALUES), summary(VALUES), summary(result)]


def test_a_nan_shows_in_the_extremes_of_a_large_tensor_and_large_numbers_are_finite():
    x = np.full(2**16, 3e38, np.float32)
    y = np.where(np.arange(x.size) == 77, np.nan, np.float32(1))
    options = {"statistics": ["min", "max", "max-abs", "sparsity"], "blame": False}
    stats = trace(lambda y: -y, "summary", **options)(y)[1].stats["y"]
    np.testing.assert_equal(list(stats.values()), [np.nan, np.nan, np.nan, 0])
    found = trace(lambda x, i: (x, x + x, i), blame=False)(x, np.arange(3))[1]
    assert found.stats == {"x": {"nan-inf": 0}, "i": {"nan-inf": 0}, "add.2": {"nan-inf": 1}}


def test_parts_and_whole_tensors():
    def f(x):
        lax.scan(lambda _, row: (None, point(row, "scanned")), None, x)
        return lax.while_loop(lambda x: x[0, 0] < 3, lambda x: point(x + 1, "last"), point(x, "x"))

    x = np.arange(40, dtype=np.float32).reshape(4, 10)
    whole, part = (trace(f, mode)(x)[1] for mode in ("full-tensor", "part-tensor"))
    expected = {"scanned": x, "x": x, "last": x + 3}
    np.testing.assert_equal(whole.values, expected)
    np.testing.assert_equal(part.values, {k: v[:, [0, 1, 2, 7, 8, 9]] for k, v in expected.items()})
    assert "[10. 11. 12. 17. 18. 19.]" in part.table()


def test_history_lists_what_moved_by_more_than_the_threshold():
    traced = trace(lambda a, b: a * b, "history", threshold=1, blame=False)
    calls = [(1.0, 1.0), (2.0, 1.0), (2.0, 1.75), (2.0, np.nan), (2.0, np.nan)]
    traces = [traced(*call)[1] for call in calls]
    assert [list(t.changes) for t in traces] == [[], [], ["mul.2"], ["b", "mul.2"], []]
    assert traces[2].changes["mul.2"] == (2, 3.5)
    assert traces[2].table().split()[-3:] == ["2", "3.5", "1.5"]
