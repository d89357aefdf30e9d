"""Gradient descent, plain and with momentum."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from oarlock.optim._hyperparameters import FRACTION, Hyper, Range, Scalar
from oarlock.optim._optimizer import Optimizer, OptimizerWithL2, Slot, Slots, ignores_weights


@dataclass(frozen=True)
class SGD(OptimizerWithL2):
    """Stochastic gradient descent (Robbins and Monro, 1951). It keeps no state.

        w -= lr * g

    It also takes the options of `Optimizer`, and raises the same errors.

    Args:
        learning_rate: `lr`, at least 0.
        l2: After each step, every weight is multiplied by `exp(-l2 * lr)`. On a table that
            includes the rows outside the batch, at no cost until they are read.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> optimizer = ol.optim.SGD(0.5)
        >>> updates, state = optimizer.update(jnp.array([2.0, -4.0]), optimizer.init(jnp.zeros(2)))
        >>> updates.tolist()
        [-1.0, 2.0]
    """

    learning_rate: Scalar = 0.01

    @ignores_weights
    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        return -h.learning_rate * g, {}


@dataclass(frozen=True, kw_only=True)
class Momentum(Optimizer):
    """Gradient descent with momentum (Polyak, 1964), kept in the slot "momentum" as `a`.

        a = momentum * a + g
        w -= lr * a

    It also takes the options of `Optimizer`, and raises the same errors.

    Args:
        learning_rate: `lr`, at least 0.
        momentum: The share of `a` that is carried over, in [0, 1].
        nesterov: Whether the step is `lr * (g + momentum * a)` instead (Sutskever et al., 2013).

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> optimizer = ol.optim.Momentum(1.0, momentum=0.5)
        >>> state = optimizer.init(jnp.zeros(1))
        >>> for _ in range(2):
        ...     updates, state = optimizer.update(jnp.ones(1), state)
        ...     print(updates.tolist())
        [-1.0]
        [-1.5]
    """

    momentum: Scalar = 0.9
    nesterov: bool = False

    _ranges: ClassVar[dict[str, Range]] = {"momentum": FRACTION}

    def slots(self) -> dict[str, Slot]:
        return {"momentum": Slot()}

    @ignores_weights
    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        a = h.momentum * slots["momentum"] + g
        direction = g + h.momentum * a if self.nesterov else a
        return -h.learning_rate * direction, {"momentum": a}
