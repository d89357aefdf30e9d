"""A group's total time counts what is nested once, in every grouping."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import oarlock as ol
from tests.profiler.traces import complete, on_tpu, op, write, write_chrome


def totals(rows):
    return {row.name: row.total_time_us for row in rows}


def nodes(root):
    return [root, *(node for child in root.children for node in nodes(child))]


def test_loops_branches_and_calls_count_once(tmp_path):
    def at(line, scope):
        return {"source": f"m.py:{line}", "tf_op": f"jit(f)/{scope}:"}

    ops = on_tpu(
        op("while.1", 0, 100, **at(1, "outer/while")),
        op("while.2", 5, 60, **at(2, "outer/inner/while")),
        op("conditional.1", 10, 50, **at(1, "outer/inner/while")),
        op("call.1", 12, 40, **at(3, "outer/inner/call")),
        op("dot.1", 15, 30, **at(2, "outer/inner/dot")),
        op("add.1", 70, 20, **at(2, "outer/add")),
        op("dot.1", 100, 7, **at(2, "outer/inner/dot")),
    )
    profile = ol.profiler.read(write(tmp_path / "a.xplane.pb", ops))
    assert totals(profile.lines) == {"m.py:1": 100, "m.py:2": 60 + 20 + 7, "m.py:3": 40}
    assert totals(profile.framework_ops)["jit(f)/outer/inner/while"] == 60
    assert totals(profile.by_category.children) == {
        "control flow": 100,
        "matmul": 37,
        "elementwise": 20,
    }
    assert totals(nodes(profile.by_program)) == {
        "all": 107,
        "f": 107,
        "outer": 107,
        "inner": 67,
        "while.1": 100,
        "while.2": 60,
        "conditional.1": 50,
        "call.1": 40,
        "dot.1": 37,
        "add.1": 20,
    }
    assert profile.by_category.total_time_us == profile.total_self_time_us == 107


NESTS = st.recursive(
    st.just([]), lambda inner: st.lists(st.tuples(st.sampled_from("abc"), inner), max_size=3)
)


@given(NESTS.filter(bool))
def test_totals_against_a_count_of_moments(tmp_path, nest):
    events, moments = [], {}

    def lay_out(children, time):
        for name, inner in children:
            end = lay_out(inner, time + 1) + 1
            events.append(complete(name, time, end - time, cat="c" if name == "c" else "a or b"))
            moments.setdefault(name, set()).update(range(time, end))
            time = end
        return time

    whole = lay_out(nest, 0)
    profile = ol.profiler.read(write_chrome(tmp_path / "a.json", events))
    assert totals(profile.ops) == {name: len(covered) for name, covered in moments.items()}
    either = moments.get("a", set()) | moments.get("b", set())
    assert totals(profile.by_category.children).get("a or b", 0) == len(either)
    assert profile.by_category.total_time_us == whole


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    def branch(_, x):
        return jax.lax.cond(x[0, 0] > 0, lambda x: jnp.tanh(x @ x), lambda x: x @ x.T, x)

    def step(x, noise):
        with jax.named_scope("loops"):
            x = jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.fori_loop(0, 4, branch, x), x)
        # This may run at the same time as the loops, but is not within them.
        return x, jnp.sort(noise)

    arguments = np.ones((64, 64), np.float32), np.random.default_rng(0).random(2**14, np.float32)
    compiled = jax.jit(step).lower(*arguments).compile()
    with ol.profiler.record(tmp_path_factory.mktemp("logs")) as path:
        jax.block_until_ready(compiled(*arguments))
    return ol.profiler.read(path)


def test_nested_loops_on_a_cpu(recorded):
    whole = recorded.total_self_time_us
    for tree in recorded.by_category, recorded.by_program:
        assert tree.total_time_us == pytest.approx(whole)
        assert all(n.self_time_us <= n.total_time_us <= whole * 1.000001 for n in nodes(tree))
    control_flow = [op for op in recorded.ops if op.category == "control flow"]
    outer, inner, branch = sorted(control_flow, key=lambda op: op.occurrences)
    assert (outer.occurrences, inner.occurrences, branch.occurrences) == (1, 3, 12)
    products = totals(recorded.by_category.children)["matmul"]
    assert outer.total_time_us > inner.total_time_us > branch.total_time_us > products
    assert totals(recorded.by_category.children)["control flow"] == pytest.approx(
        outer.total_time_us
    )
    assert outer.total_time_us <= whole - totals(recorded.by_category.children)["sort"] + 1e-6


def test_a_cpu_trace_without_programs_is_nested_by_time(recorded, tmp_path):
    recorded.write_chrome_trace(tmp_path / "a.json")
    again = ol.profiler.read(tmp_path / "a.json")
    by_category = totals(again.by_category.children)
    assert again.by_category.total_time_us == pytest.approx(recorded.total_self_time_us)
    assert by_category["matmul"] < by_category["control flow"] <= again.total_self_time_us
