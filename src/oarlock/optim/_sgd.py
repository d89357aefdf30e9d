"""Gradient descent, plain and with momentum."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from oarlock.optim._base import Hyper, Optimizer, Slot, Slots, WithL2, ignores_weights
from oarlock.optim._hyper import FRACTION, Range, Scalar


@dataclass(frozen=True)
class SGD(WithL2):
    """`w -= lr*g`. With `l2`, every weight is then multiplied by `exp(-l2*lr)`."""

    learning_rate: Scalar = 0.01

    @ignores_weights
    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        return -h.learning_rate * g, {}


@dataclass(frozen=True, kw_only=True)
class Momentum(Optimizer):
    """`a = momentum*a + g`, then `w -= lr*a`, or with `nesterov` `w -= lr*(g + momentum*a)`."""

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
