import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oarlock as ol
from tests.oracle import OPTIMIZERS, DenseTable

pytestmark = pytest.mark.skip_backends("cpu_multi")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_matches_the_formulas(backend, name):
    rng, optimizer = np.random.default_rng(0), OPTIMIZERS[name]
    params = {"layer": [jnp.float32(rng.normal(size=(4, 3)))]}
    oracle = DenseTable(params["layer"][0], optimizer)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for gradient in np.float32(rng.normal(size=(5, 4, 3))):
        updates, state = update({"layer": [gradient]}, state, params)
        params = optax.apply_updates(params, updates)
        oracle.update(np.float64(gradient), np.ones(4, bool))
    backend.assert_close(params["layer"][0], oracle.w)
    backend.assert_close({k: v["layer"][0] for k, v in state.slots.items()}, oracle.slots)


@pytest.mark.dtypes("floating")
@pytest.mark.execution("compiled", "eager")
def test_keeps_each_dtype_and_has_wide_slots(backend, dtype):
    optimizer, params = ol.optim.Adagrad(0.3), jnp.ones(2, dtype)
    grads = jnp.array([3, -1], dtype)
    updates, state = backend.run(optimizer.update, grads, optimizer.init(params))
    assert updates.dtype == dtype
    assert state.slots["accumulator"].dtype == ("float64" if dtype == "float64" else "float32")
    backend.assert_close(updates, [-0.9 / 9.1**0.5, 0.3 / 1.1**0.5])


def test_chains_with_optax(backend):
    chain = optax.chain(optax.clip_by_global_norm(5), ol.optim.SGD(0.5), optax.scale(2))
    params = jnp.zeros(2)
    updates, _ = backend.run(chain.update, jnp.array([30.0, 40.0]), chain.init(params), params)
    backend.assert_close(updates, [-3, -4])


def test_takes_a_rate_that_optax_injects(backend):
    optimizer = optax.inject_hyperparams(lambda rate: ol.optim.SGD(rate))(rate=0.25)
    updates, _ = backend.run(optimizer.update, jnp.ones(1), optimizer.init(jnp.ones(1)))
    backend.assert_close(updates, [-0.25])


def test_rowwise_rows_lie_along_the_first_axis(backend):
    optimizer = ol.optim.RowwiseAdagrad(1.0, initial_accumulator_value=1.0)
    grads = [jnp.float32(2), jnp.array([1.0, 3.0]), jnp.arange(8.0).reshape(2, 2, 2)]
    _, state = optimizer.update(grads, optimizer.init(grads))
    backend.assert_close(state.slots["accumulator"], [5, np.array([2, 10]), np.array([4.5, 32.5])])


def test_a_gradient_of_none_is_skipped():
    optimizer, params = ol.optim.Adagrad(1.0), {"a": jnp.ones(1), "b": jnp.ones(1)}
    updates, state = optimizer.update({"a": None, "b": jnp.ones(1)}, optimizer.init(params), params)
    assert updates["a"] is None
    assert state.slots["accumulator"] == {"a": np.float32(0.1), "b": np.float32(1.1)}


def test_centered_rmsprop_survives_a_steady_gradient(backend):
    optimizer, grads = ol.optim.RMSProp(centered=True), jnp.linspace(1, 3, 64)

    def step(state, _):
        return optimizer.update(grads, state)[::-1]

    assert np.isfinite(jax.lax.scan(step, optimizer.init(grads), length=400)[1]).all()


def test_defaults_are_tensorflows():
    o = ol.optim
    assert o.SGD() == o.SGD(0.01)
    assert o.Adagrad() == o.Adagrad(0.001, initial_accumulator_value=0.1)
    assert o.Adadelta() == o.Adadelta(0.001, rho=0.95, eps=1e-8)
    assert o.Adam() == o.Adam(0.001, b1=0.9, b2=0.999, eps=1e-8, lazy=True, sum_inside_sqrt=False)
    assert o.RMSProp() == o.RMSProp(0.001, decay=0.9, momentum=0, eps=1e-10, centered=False)
    assert o.FTRL() == o.FTRL(0.001, learning_rate_power=-0.5, initial_accumulator_value=0.1)
    assert o.AdagradMomentum() == o.AdagradMomentum(0.001, momentum=0, exponent=2, b2=1, eps=1e-10)


@pytest.mark.parametrize(
    ("rule", "hyper", "error"),
    [
        ("SGD", {"learning_rate": -0.1}, ValueError),
        ("SGD", {"learning_rate": float("nan")}, ValueError),
        ("SGD", {"learning_rate": "0.1"}, TypeError),
        ("SGD", {"l2": -1}, ValueError),
        ("SGD", {"clip_gradient": 0}, ValueError),
        ("SGD", {"clip_weight": (1, -1)}, ValueError),
        ("SGD", {"clip_weight": (0.5, 1), "l2": 0.1}, ValueError),
        ("Momentum", {"momentum": 1.5}, ValueError),
        ("Momentum", {"l2": 0.1}, TypeError),
        ("Adagrad", {"initial_accumulator_value": 0}, ValueError),
        ("RowwiseAdagrad", {"initial_accumulator_value": lambda step: 1}, TypeError),
        ("AdagradMomentum", {"exponent": 0}, ValueError),
        ("Adadelta", {"rho": -0.1}, ValueError),
        ("Adam", {"b2": 1}, ValueError),
        ("Adam", {"eps": 0}, ValueError),
        ("Adam", {"lazy": "False"}, TypeError),
        ("RMSProp", {"decay": 2}, ValueError),
        ("FTRL", {"learning_rate_power": 0.5}, ValueError),
        ("FTRL", {"learning_rate": 0}, ValueError),
    ],
)
def test_impossible_values_are_refused_by_name(rule, hyper, error):
    with pytest.raises(error, match=next(iter(hyper))):
        getattr(ol.optim, rule)(**hyper)


@pytest.mark.parametrize("optimizer", [ol.optim.FTRL(), ol.optim.SGD(l2=0.1)])
def test_asks_for_params_when_it_needs_them(optimizer):
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        optimizer.update(jnp.ones(2), optimizer.init(jnp.ones(2)))


def test_a_misshapen_gradient_is_named():
    optimizer, params = ol.optim.SGD(), {"w": jnp.ones((2, 3))}
    with pytest.raises(ValueError, match=r"\['w'\] has shape \(3,\).*\(2, 3\)"):
        optimizer.update({"w": jnp.ones(3)}, optimizer.init(params), params)


def test_a_16_bit_gradient_does_not_round_a_float32_step(backend):
    optimizer, params = ol.optim.SGD(1e-9), jnp.zeros(1)
    updates, _ = optimizer.update(jnp.ones(1, "float16"), optimizer.init(params), params)
    np.testing.assert_array_equal(updates, np.float32([-1e-9]), strict=True)
