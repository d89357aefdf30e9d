"""Rules that scale each step by a moving average of the squared gradient."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from oarlock.optim._base import Hyper, Optimizer, Slot, Slots, ignores_weights
from oarlock.optim._hyper import BELOW_ONE, FRACTION, POSITIVE, Range, Scalar


@dataclass(frozen=True, kw_only=True)
class Adadelta(Optimizer):
    """`d = g*sqrt(u + eps)/sqrt(a + eps)`, then `w -= lr*d` (Zeiler, 2012).

    `a` averages `g^2`, this step's included, and `u` averages the earlier `d^2`, both at `rho`.
    """

    rho: Scalar = 0.95
    eps: Scalar = 1e-8

    _ranges: ClassVar[dict[str, Range]] = {"rho": FRACTION, "eps": POSITIVE}

    def slots(self) -> dict[str, Slot]:
        return {"accum": Slot(), "accum_update": Slot()}

    @ignores_weights
    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        a = h.rho * slots["accum"] + (1 - h.rho) * g * g
        d = g * jnp.sqrt(slots["accum_update"] + h.eps) / jnp.sqrt(a + h.eps)
        u = h.rho * slots["accum_update"] + (1 - h.rho) * d * d
        return -h.learning_rate * d, {"accum": a, "accum_update": u}


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """`w -= lr*c*m/(sqrt(v) + eps)`, where `m` and `v` average `g` and `g^2` (Kingma and Ba, 2015).

    `c` is `sqrt(1 - b2^t)/(1 - b1^t)` for the 1-based global step `t`, or 1 without
    `bias_correction`. `sum_inside_sqrt` divides by `sqrt(v + eps^2)`. A `lazy` table updates
    only the rows in the batch; otherwise each step rewrites the whole table.
    """

    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-8
    lazy: bool = True
    bias_correction: bool = True
    sum_inside_sqrt: bool = False

    _ranges: ClassVar[dict[str, Range]] = {"b1": BELOW_ONE, "b2": BELOW_ONE, "eps": POSITIVE}

    def slots(self) -> dict[str, Slot]:
        return {"m": Slot(), "v": Slot()}

    @property
    def _moves_idle_rows(self) -> bool:
        return not self.lazy

    def _at(self, step: Array) -> Hyper:
        h = super()._at(step)
        h.step_size = h.learning_rate
        if self.bias_correction:
            # 1 - b^t, written so that it keeps its digits when b is close to 1.
            first, second = (-jnp.expm1((step + 1.0) * jnp.log1p(b - 1)) for b in (h.b1, h.b2))
            h.step_size = h.learning_rate * jnp.sqrt(second) / first
        h.eps_inside, h.eps_outside = (h.eps**2, 0.0) if self.sum_inside_sqrt else (0.0, h.eps)
        return h

    @ignores_weights
    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        m = h.b1 * slots["m"] + (1 - h.b1) * g
        v = h.b2 * slots["v"] + (1 - h.b2) * g * g
        return -h.step_size * m / (jnp.sqrt(v + h.eps_inside) + h.eps_outside), {"m": m, "v": v}


@dataclass(frozen=True, kw_only=True)
class RMSProp(Optimizer):
    """`p = momentum*p + lr*g/sqrt(s - c^2 + eps)`, then `w -= p` (Tieleman and Hinton, 2012).

    `s` averages `g^2`, starting from 1. `c` averages `g` if `centered`, and is 0 otherwise.
    """

    decay: Scalar = 0.9
    momentum: Scalar = 0.0
    eps: Scalar = 1e-10
    centered: bool = False

    _ranges: ClassVar[dict[str, Range]] = {"decay": FRACTION, "momentum": FRACTION, "eps": POSITIVE}

    def slots(self) -> dict[str, Slot]:
        return {"rms": Slot(1.0), "momentum": Slot()} | ({"mg": Slot()} if self.centered else {})

    @ignores_weights
    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        new = {"rms": h.decay * slots["rms"] + (1 - h.decay) * g * g}
        variance = new["rms"]
        if self.centered:
            new["mg"] = h.decay * slots["mg"] + (1 - h.decay) * g
            # Under a steady gradient, rounding alone can make this difference negative.
            variance = jnp.maximum(variance - new["mg"] * new["mg"], 0)
        scaled = h.learning_rate * g / jnp.sqrt(variance + h.eps)
        new["momentum"] = h.momentum * slots["momentum"] + scaled
        return -new["momentum"], new
