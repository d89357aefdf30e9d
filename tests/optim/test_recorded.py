"""Every optimizer case recorded from TensorFlow: dense ones as pytrees, sparse ones as tables."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oarlock as ol
from tests.oracle import recorded

pytestmark = pytest.mark.skip_backends("cpu_multi")

RECORD = recorded("optimizers")
RULES = {
    "sgd": ol.optim.SGD,
    "momentum": ol.optim.Momentum,
    "adagrad": ol.optim.Adagrad,
    "adadelta": ol.optim.Adadelta,
    "adam": lambda **hyper: ol.optim.Adam(lazy=False, **hyper),
    "lazy_adam": ol.optim.Adam,
    "rmsprop": ol.optim.RMSProp,
    "ftrl": ol.optim.FTRL,
    "adagrad_momentum": ol.optim.AdagradMomentum,
}
RENAMED = {"use_nesterov": "nesterov", "epsilon": "eps", "beta1": "b1", "beta2": "b2"}


def cases(gradients):
    chosen = [case for case in RECORD["cases"] if case["gradients"] == gradients]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def optimizer_for(case):
    hyper = {
        RENAMED.get(name, name).removesuffix("_regularization_strength"): value
        for name, value in case["hyper"].items()
    }
    if isinstance(rates := hyper["learning_rate"], list):
        hyper["learning_rate"] = lambda step: jnp.array(rates)[step]
    return RULES[case["optimizer"]](**hyper)


def check(weights, slots, expected):
    np.testing.assert_allclose(weights, expected["var"], **RECORD["tolerance"])
    assert slots.keys() == expected["slots"].keys()
    for name, values in slots.items():
        np.testing.assert_allclose(values, expected["slots"][name], **RECORD["tolerance"])


def test_all_cases_are_covered():
    assert len(RECORD["cases"]) == 46
    assert {case["gradients"] for case in RECORD["cases"]} == {"dense", "sparse"}


@cases("dense")
def test_dense(backend, case):
    optimizer, weights = optimizer_for(case), jnp.array(RECORD["initial_var"])
    state, update = optimizer.init(weights), jax.jit(optimizer.update)
    for gradient, expected in zip(RECORD["dense_gradients"], case["expected"], strict=True):
        updates, state = update(jnp.array(gradient), state, weights)
        weights = optax.apply_updates(weights, updates)
        check(weights, state.slots, expected)


@cases("sparse")
def test_sparse(kernels, case):
    table = ol.Table("t", rows=7, dim=3, optimizer=optimizer_for(case))
    embedding = ol.Embedding(ol.Feature(table, on_invalid="zero"), kernels=kernels)

    @jax.jit
    def step(state, ids, grads):
        state = embedding.update(state, ids, grads)
        return state, embedding.weights(state, "t"), embedding.slots(state, "t")

    state = embedding.init(jax.random.key(0), weights={"t": RECORD["initial_var"]})
    for gradient, expected in zip(RECORD["sparse_gradients"], case["expected"], strict=True):
        # Padding, which updates nothing, gives every step five ids, so that one program serves.
        padding = (0, 5 - len(gradient["indices"]))
        ids = embedding.prepare(np.pad(gradient["indices"], padding, constant_values=-1))
        grads = np.pad(np.float32(gradient["values"]), (padding, (0, 0)))
        state, weights, slots = step(state, ids, grads)
        check(weights, slots, expected)
