import jax
import jax.numpy as jnp
import pytest

import oarlock as ol
from tests.cost.helpers import CPU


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
