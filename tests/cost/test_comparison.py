import jax
import jax.numpy as jnp
import pytest

import oarlock as ol
from tests.cost.helpers import CPU, ops


def test_any_function_beside_its_profile(tmp_path):
    @jax.jit
    def step(x):
        y = x @ x
        return jnp.sort(y, axis=0)

    x = step(jnp.ones((128, 128))).block_until_ready()
    with ol.profiler.record(tmp_path) as path:
        for number in range(3):
            with jax.profiler.StepTraceAnnotation("step", step_num=number):
                step(x).block_until_ready()
    cost = ol.cost.estimate(step, x, hardware=CPU)
    comparison = ol.cost.compare(cost, ol.profiler.read(path))
    first = step.__wrapped__.__code__.co_firstlineno
    both = {pair.name for pair in comparison.lines if pair.predicted_s and pair.measured_s}
    assert both == {f"{__file__}:{first + 2}", f"{__file__}:{first + 3}"}
    assert (comparison.steps, comparison.busy.predicted_s) == (3, cost.time_s)
    with pytest.raises(TypeError, match=r"what profiler\.read returns"):
        ol.cost.compare(cost, path)


def test_a_loop_counts_once_and_work_outside_the_steps_does_not(tmp_path):
    @jax.jit
    def step(x):
        def trip(_, y):
            return y @ x

        return jax.lax.fori_loop(0, 8, trip, x)

    @jax.jit
    def evaluate(x):
        return jnp.sort(x, axis=0)

    x = jnp.eye(256)
    jax.block_until_ready([step(x), evaluate(x)])
    with ol.profiler.record(tmp_path) as path:
        evaluate(x).block_until_ready()
        for number in range(3):
            with jax.profiler.StepTraceAnnotation("step", step_num=number):
                step(x).block_until_ready()
    cost = ol.cost.estimate(step, x, hardware=CPU)
    comparison = ol.cost.compare(cost, ol.profiler.read(path))

    lines = {pair.name: pair for pair in comparison.lines}
    (product,) = ops(cost, "dot_general")
    in_loop = lines[f"{product.file}:{product.line}"]
    assert (product.count, in_loop.predicted_s) == (8, product.time_s)
    assert in_loop.measured_s > 0.5 * comparison.busy.measured_s
    assert (
        sum(pair.measured_s or 0 for pair in lines.values()) <= 1.001 * comparison.busy.measured_s
    )
    assert f"{__file__}:{evaluate.__wrapped__.__code__.co_firstlineno + 2}" not in lines


def test_the_copy_of_an_undonated_table_is_work_on_both_sides(tmp_path):
    @jax.jit
    def step(table):
        return table.at[jnp.arange(0, 99, 3)].add(1.0)

    table = step(jnp.zeros((10**6, 16))).block_until_ready()
    with ol.profiler.record(tmp_path) as path, jax.profiler.StepTraceAnnotation("step", step_num=0):
        step(table).block_until_ready()
    cost = ol.cost.estimate(step, table, hardware=CPU)
    profile = ol.profiler.read(path)
    busy = ol.cost.compare(cost, profile).busy
    assert busy.measured_s >= profile.mean_step.copies_us / 1e6 > 0
    assert busy.predicted_s > cost.missed_donations[0].saved_time_s > 0.9 * cost.time_s
