"""Rules that scale each step by a moving average of the squared gradient."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from oarlock.optim._hyperparameters import BELOW_ONE, FRACTION, POSITIVE, Hyper, Range, Scalar
from oarlock.optim._optimizer import Optimizer, Slot, Slots, ignores_weights


@dataclass(frozen=True, kw_only=True)
class Adadelta(Optimizer):
    """Adadelta (Zeiler, 2012), with `a` in the slot "accum" and `u` in "accum_update".

        a = rho * a + (1 - rho) * g^2
        d = g * sqrt(u + eps) / sqrt(a + eps)
        u = rho * u + (1 - rho) * d^2
        w -= lr * d

    It also takes the options of `Optimizer`, and raises the same errors.

    Args:
        learning_rate: `lr`, at least 0.
        rho: The decay of both averages, in [0, 1].
        eps: Sets the size of the first steps, above 0.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> optimizer = ol.optim.Adadelta(1.0, rho=0.5, eps=1.0)
        >>> updates, state = optimizer.update(jnp.array([4.0, -4.0]), optimizer.init(jnp.zeros(2)))
        >>> [round(x, 3) for x in updates.tolist()]
        [-1.333, 1.333]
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
    """Adam (Kingma and Ba, 2015), with the slots "m" and "v". At the 1-based global step `t`:

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g^2
        c = sqrt(1 - b2^t) / (1 - b1^t)
        w -= lr * c * m / (sqrt(v) + eps)

    It also takes the options of `Optimizer`, and raises the same errors.

    Args:
        learning_rate: `lr`, at least 0.
        b1: The decay of `m`, in [0, 1).
        b2: The decay of `v`, in [0, 1).
        eps: Keeps the divisor above 0.
        lazy: Whether a table updates only the rows in the batch. Otherwise the others get a zero
            gradient, so that each step rewrites the whole table.
        bias_correction: Whether to multiply by `c`.
        sum_inside_sqrt: Whether the divisor is `sqrt(v + eps^2)` instead.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> optimizer = ol.optim.Adam(0.1)
        >>> updates, state = optimizer.update(jnp.array([4.0, -2.0]), optimizer.init(jnp.zeros(2)))
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.1, 0.1]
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
    def _updates_idle_rows(self) -> bool:
        return not self.lazy

    def _hyper_at(self, step: Array) -> Hyper:
        h = super()._hyper_at(step)
        h.step_size = h.learning_rate
        if self.bias_correction:
            first = _bias_correction(h.b1, step)
            second = _bias_correction(h.b2, step)
            h.step_size = h.learning_rate * jnp.sqrt(second) / first
        # One of the two is 0, which gives both places of epsilon one formula.
        h.eps_inside = h.eps**2 if self.sum_inside_sqrt else 0.0
        h.eps_outside = 0.0 if self.sum_inside_sqrt else h.eps
        return h

    @ignores_weights
    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        m = h.b1 * slots["m"] + (1 - h.b1) * g
        v = h.b2 * slots["v"] + (1 - h.b2) * g * g
        return -h.step_size * m / (jnp.sqrt(v + h.eps_inside) + h.eps_outside), {"m": m, "v": v}


@dataclass(frozen=True, kw_only=True)
class RMSProp(Optimizer):
    """RMSProp (Tieleman and Hinton, 2012).

        s = decay * s + (1 - decay) * g^2
        c = decay * c + (1 - decay) * g     if centered, and otherwise 0
        p = momentum * p + lr * g / sqrt(s - c^2 + eps)
        w -= p

    The slot "rms" holds `s`, which starts at 1, "mg" holds `c`, and "momentum" holds `p`.

    It also takes the options of `Optimizer`, and raises the same errors.

    Args:
        learning_rate: `lr`, at least 0.
        decay: The decay of the averages, in [0, 1].
        momentum: The share of `p` that is carried over, in [0, 1].
        eps: Keeps the divisor above 0.
        centered: Whether to divide by the gradient's deviation, in place of its root mean square.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> optimizer = ol.optim.RMSProp(1.0, decay=0.5)
        >>> updates, state = optimizer.update(jnp.array([7.0, -1.0]), optimizer.init(jnp.zeros(2)))
        >>> [round(x, 3) for x in updates.tolist()]
        [-1.4, 1.0]
    """

    decay: Scalar = 0.9
    momentum: Scalar = 0.0
    eps: Scalar = 1e-10
    centered: bool = False

    _ranges: ClassVar[dict[str, Range]] = {"decay": FRACTION, "momentum": FRACTION, "eps": POSITIVE}

    def slots(self) -> dict[str, Slot]:
        slots = {"rms": Slot(1.0), "momentum": Slot()}
        if self.centered:
            slots["mg"] = Slot()
        return slots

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


def _bias_correction(decay: Array | float, step: Array) -> Array:
    """Returns `1 - decay^(step + 1)`, in a form that keeps its digits when `decay` is near 1."""
    return -jnp.expm1((step + 1.0) * jnp.log1p(decay - 1))
