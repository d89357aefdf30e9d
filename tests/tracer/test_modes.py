import functools
import json
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh, NamedSharding
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import oarlock as ol
from oarlock.tracer import point, trace
from tests.tracer.programs import X, mesh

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


def layers(x, flag):
    with jax.named_scope("first"):
        y = jnp.exp(x).reshape(2, 2) + 1
    jnp.cos(y)
    with jax.named_scope("second"):
        return lax.select(flag, -y, y)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "x first/exp.2 first/add.4 second/neg.6 second/select_n.7"),
        ({"level": 1}, "first/exp.2 second/select_n.7"),
        ({"level": 0, "include": "first"}, "first/exp.2 first/reshape.3 first/add.4"),
        (
            {"level": 1, "include_primitives": "re.*", "exclude": "^first"},
            "first/reshape.3 second/select_n.7",
        ),
        ({"op_range": (2, 6), "exclude_primitives": "add"}, "first/exp.2 second/neg.6"),
    ],
)
def test_selection(options, expected):
    assert list(trace(layers, blame=False, **options)(X, np.True_)[1].stats) == expected.split()


def test_the_report_gives_a_reason_for_each_tensor():
    found = trace(layers, exclude="neg", op_range=(1, 9))(X, np.True_)[1]
    assert {t.primitive + t.name * (t.op < 2): t.reason for t in found.tensors} == {
        "argumentx": "outside op_range",
        "argumentflag": "not numbers",
        "exp": "its level is 1",
        "reshape": "its level, 6, is above 3",
        "add": "its level is 3",
        "cos": "no result depends on it",
        "neg": "excluded",
        "select_n": "its level is 1",
    }
    assert re.search(
        r"first/add.4 +float32\[2, 2\] +test_modes.py:\d+ +yes .* 5 6 7\n", found.report()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "nan"}, "'nan-inf', 'norm', 'max-abs', 'summary'"),
        ({"mode": "summary", "statistics": ["var"]}, "'mean', 'variance'"),
        ({"mode": "summary", "statistics": "mean"}, "a list of some of norm"),
        ({"statistics": ["mean"]}, 'for mode="summary"'),
        ({"include": "third"}, "'first/exp.2'"),
        ({"exclude": "("}, "no regular expression"),
        ({"include": ["a"]}, r"such as \"a\|b\""),
        ({"exclude_primitives": "ex"}, "add, argument, cos, exp"),
        ({"level": 8}, "between 0 and 7"),
        ({"op_range": (5, 2)}, "between 5 and"),
        ({"threshold": np.nan}, "from 0 up"),
    ],
)
def test_refusals_name_the_valid_choices(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trace(layers, **options)(X, np.True_)


NAME = "<script>&\x1b[2J"


@functools.cache
def traces():
    traced = trace(lambda x: jnp.sqrt(point({"a": x * 1}, NAME)["a"]), "norm", include="sqrt")
    return [traced(np.float32([x]))[1] for x in (4, 9, -1)]


def test_json_is_strict_and_text_cannot_drive_a_terminal():
    found = json.loads(traces()[2].to_json(), parse_constant=pytest.fail)
    assert found["stats"] == {f"{NAME}/a": {"norm": 1}, "sqrt.3": {"norm": "nan"}}
    assert (found["format_version"], found["step"], found["first_bad"]["primitive"]) == (
        1,
        2,
        "sqrt",
    )
    assert found["first_bad"]["operands"][0]["min"] == -1
    assert "\x1b" not in traces()[2].table() + traces()[2].report()


def test_tensorboard_reads_the_summaries(tmp_path):
    ol.tracer.write_tensorboard([*traces(), trace(lambda x: x, "full-tensor")(X)[1]], tmp_path)
    events = EventAccumulator(str(tmp_path)).Reload()
    scalars = [(event.step, event.value) for event in events.Scalars("norm/sqrt.3")]
    np.testing.assert_equal(scalars, [(0, 2), (1, 3), (2, np.nan)])
    np.testing.assert_array_equal(make_ndarray(events.Tensors("tensor/x")[0].tensor_proto), X)
    assert events.Histograms("histogram/x")[0].histogram_value.num == 4


@pytest.mark.parametrize(("healthy", "columns"), [(1, 2), (1000, 126)])
def test_the_heat_map_escapes_names_and_never_hides_a_bad_step(tmp_path, healthy, columns):
    image = ol.tracer.heat_map(traces()[:1] * healthy + traces()[2:], tmp_path / "map.svg")
    assert (tmp_path / "map.svg").read_text() == image
    marked, root = ElementTree.fromstring(image).findall("{*}g")
    assert marked.find("{*}title").text == "<script>&\\x1b[2J/a"
    before, last = root.findall("{*}rect")
    assert last.get("fill") == "#e4341f" != before.get("fill")
    assert float(last.get("width")) == pytest.approx(640 / columns, abs=0.1)
    with pytest.raises(ValueError, match="one of 'norm'"):
        ol.tracer.heat_map(traces(), statistic="mean")
