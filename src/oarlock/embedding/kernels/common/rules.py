"""Describes an optimizer to the C++ and CUDA updates, in the terms of `rules.h`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from oarlock import optim
from oarlock.optim.tables import Hyper, hyper_at

#: The optimizers in the order of the C++ enum `Rule`. Each has the function that lists its own
#: hyperparameters, in the order in which its C++ rule reads them.
_RULES: dict[type[optim.Optimizer], Callable[[Hyper], list[Array | float]]] = {
    optim.SGD: lambda h: [],
    optim.Momentum: lambda h: [h.momentum, h.nesterov],
    optim.Adagrad: lambda h: [],
    optim.RowwiseAdagrad: lambda h: [],
    optim.AdagradMomentum: lambda h: [h.momentum, h.nesterov, 1 / h.exponent, h.b2, h.gain, h.eps],
    optim.Adadelta: lambda h: [h.rho, 1 - h.rho, h.eps],
    optim.Adam: lambda h: [
        h.step_size,
        h.b1,
        1 - h.b1,
        h.b2,
        1 - h.b2,
        h.eps_inside,
        h.eps_outside,
    ],
    optim.RMSProp: lambda h: [h.decay, 1 - h.decay, h.momentum, h.eps],
    optim.FTRL: lambda h: [
        -h.learning_rate_power,
        h.scale,
        h.scale_over_lr,
        h.l1,
        h.l2,
        h.l2_shrinkage,
        h.beta,
    ],
}


def has_rule(optimizer: optim.Optimizer) -> bool:
    """Whether C++ has this optimizer's rule. It has no subclass's, which may have changed it."""
    return type(optimizer) in _RULES


def rule_number(optimizer: optim.Optimizer) -> int:
    """The optimizer's value in the C++ enum `Rule`."""
    return list(_RULES).index(type(optimizer))


def hyperparameters(optimizer: optim.Optimizer, step: Array) -> Array:
    """The optimizer's values at `step`, as the float32 fields of the C++ struct `Hyper`."""
    h = hyper_at(optimizer, step)
    shared = [h.learning_rate, h.weight_decay, *h.clip_gradient, *h.clip_weight]
    return jnp.array(shared + _RULES[type(optimizer)](h), jnp.float32)
