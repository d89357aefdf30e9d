"""Rules that scale each step by the sum of the squared gradients so far."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from oarlock.optim._hyperparameters import (
    FRACTION,
    INITIAL_ACCUMULATOR,
    NON_NEGATIVE,
    NON_POSITIVE,
    POSITIVE,
    Hyper,
    Range,
    Scalar,
    is_constant,
)
from oarlock.optim._optimizer import Optimizer, OptimizerWithL2, Slot, Slots, ignores_weights


@dataclass(frozen=True, kw_only=True)
class Adagrad(OptimizerWithL2):
    """Adagrad (Duchi, Hazan and Singer, 2011), with `n` in the slot "accumulator".

        n += g^2
        w -= lr * g / sqrt(n)

    It also takes the options of `Optimizer`, and raises the same errors.

    Args:
        learning_rate: `lr`, at least 0.
        initial_accumulator_value: Where `n` starts. It must be above 0, as there is no epsilon,
            and it cannot be a schedule.
        l2: After each step, every weight is multiplied by `exp(-l2 * lr / sqrt(n))`. On a table
            that includes the rows outside the batch, at no cost until they are read.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> optimizer = ol.optim.Adagrad(1.0, initial_accumulator_value=9.0)
        >>> updates, state = optimizer.update(jnp.array([4.0, -4.0]), optimizer.init(jnp.zeros(2)))
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.8, 0.8]
        >>> state.slots["accumulator"].tolist()
        [25.0, 25.0]
    """

    initial_accumulator_value: float = 0.1

    _ranges: ClassVar[dict[str, Range]] = {"initial_accumulator_value": INITIAL_ACCUMULATOR}

    def slots(self) -> dict[str, Slot]:
        return {"accumulator": Slot(self.initial_accumulator_value)}

    @ignores_weights
    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        n = slots["accumulator"] + g * g
        return -h.learning_rate * g / jnp.sqrt(n), {"accumulator": n}


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """Adagrad (Duchi, Hazan and Singer, 2011) with one accumulator `n` for each row.

        n += mean(g^2), over the row
        w -= lr * g / sqrt(n)

    A table then needs about half of Adagrad's memory. A dense parameter's rows lie along its first
    axis, so a 1-D parameter has rows of one element.

    It also takes the options of `Optimizer`, and raises the same errors.

    Args:
        learning_rate: `lr`, at least 0.
        initial_accumulator_value: Where `n` starts. It must be above 0, as there is no epsilon,
            and it cannot be a schedule.
        l2: After each step, every weight is multiplied by `exp(-l2 * lr / sqrt(n))`. On a table
            that includes the rows outside the batch, at no cost until they are read.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> optimizer = ol.optim.RowwiseAdagrad(1.0, initial_accumulator_value=1.0)
        >>> grads = jnp.array([[2.0, 4.0], [0.0, 2.0]])
        >>> updates, state = optimizer.update(grads, optimizer.init(jnp.zeros((2, 2))))
        >>> state.slots["accumulator"].tolist()
        [11.0, 3.0]
    """

    def slots(self) -> dict[str, Slot]:
        return {"accumulator": Slot(self.initial_accumulator_value, per_row=True)}

    @ignores_weights
    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        n = slots["accumulator"] + self._mean_square(g)
        return -h.learning_rate / jnp.sqrt(n) * g, {"accumulator": n}

    def _mean_square(self, g: Array) -> Array:
        """Returns each row's mean of `g^2`, with trailing axes of size 1."""
        return jnp.mean(g * g, tuple(range(1, g.ndim)), keepdims=True)


@dataclass(frozen=True, kw_only=True)
class AdagradMomentum(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011) with momentum on its scaled steps.

        n += g^2                        if b2 is 1
        n = b2 * n + (1 - b2) * g^2     otherwise
        d = g * (n + eps)^(-1 / exponent)
        m = momentum * m + d
        w -= lr * m

    The slot "accumulators" holds `n`, and "momenta" holds `m`.

    It also takes the options of `Optimizer`, and raises the same errors.

    Args:
        learning_rate: `lr`, at least 0.
        momentum: The share of `m` that is carried over, in [0, 1].
        nesterov: Whether the step is `lr * (momentum * m + d)` instead.
        exponent: Which root of `n` divides the gradient, above 0.
        b2: The decay of `n`, in [0, 1].
        eps: Keeps the divisor above 0.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> optimizer = ol.optim.AdagradMomentum(0.5, momentum=0.9)
        >>> updates, state = optimizer.update(jnp.array([4.0, -2.0]), optimizer.init(jnp.zeros(2)))
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.5, 0.5]
    """

    momentum: Scalar = 0.0
    nesterov: bool = False
    exponent: Scalar = 2.0
    b2: Scalar = 1.0
    eps: Scalar = 1e-10

    _ranges: ClassVar[dict[str, Range]] = {
        "momentum": FRACTION,
        "exponent": POSITIVE,
        "b2": FRACTION,
        "eps": POSITIVE,
    }

    def slots(self) -> dict[str, Slot]:
        return {"accumulators": Slot(), "momenta": Slot()}

    def _hyper_at(self, step: Array) -> Hyper:
        h = super()._hyper_at(step)
        # `gain` multiplies g^2, which gives the sum and the moving average one formula.
        h.gain = jnp.where(h.b2 == 1, 1.0, 1 - h.b2)
        return h

    @ignores_weights
    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        n = h.b2 * slots["accumulators"] + h.gain * g * g
        d = g / _power(n + h.eps, 1 / h.exponent)
        m = h.momentum * slots["momenta"] + d
        direction = h.momentum * m + d if self.nesterov else m
        return -h.learning_rate * direction, {"accumulators": n, "momenta": m}


@dataclass(frozen=True, kw_only=True)
class FTRL(Optimizer):
    """Follow the regularised leader (McMahan et al., 2013). With `k = -learning_rate_power`:

        n' = n + g^2
        z += g + 2 * l2_shrinkage * w - (n'^k - n^k) * w / lr
        w = (clip(z, -l1, l1) - z) / ((n'^k + beta) / lr + 2 * l2)

    The slot "accum" holds `n`, and "linear" holds `z`. As `w` is recomputed from `z`, a row's
    first update replaces its initial value.

    It also takes the options of `Optimizer`, and raises the same errors.

    Args:
        learning_rate: `lr`, above 0. A step at which a schedule gives 0 changes nothing.
        learning_rate_power: How the rate falls as `n` grows, at most 0.
        initial_accumulator_value: Where `n` starts, above 0. It cannot be a schedule.
        l1: A weight is exactly 0 while `|z|` is within this.
        l2: The proximal L2 penalty, which unlike SGD's `l2` acts only on the rows in the batch.
        l2_shrinkage: An L2 penalty that is added to the gradient in `z`.
        beta: Damps the first steps.
        multiply_linear_by_lr: Whether the slot holds `lr * z`, which allows a constant rate of 0.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> optimizer = ol.optim.FTRL(1.0, initial_accumulator_value=9.0, l1=2.0)
        >>> params = jnp.zeros(2)
        >>> updates, state = optimizer.update(jnp.array([4.0, 1.0]), optimizer.init(params), params)
        >>> [round(x, 3) for x in (params + updates).tolist()]
        [-0.4, 0.0]
    """

    learning_rate_power: Scalar = -0.5
    initial_accumulator_value: float = 0.1
    l1: Scalar = 0.0
    l2: Scalar = 0.0
    l2_shrinkage: Scalar = 0.0
    beta: Scalar = 0.0
    multiply_linear_by_lr: bool = False

    _ranges: ClassVar[dict[str, Range]] = {
        "learning_rate_power": NON_POSITIVE,
        "initial_accumulator_value": INITIAL_ACCUMULATOR,
        "l1": NON_NEGATIVE,
        "l2": NON_NEGATIVE,
        "l2_shrinkage": NON_NEGATIVE,
        "beta": NON_NEGATIVE,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_constant(self.learning_rate, 0.0) and not self.multiply_linear_by_lr:
            raise ValueError(
                "FTRL divides by learning_rate, so it must be above 0 "
                "unless multiply_linear_by_lr=True."
            )

    def slots(self) -> dict[str, Slot]:
        return {"accum": Slot(self.initial_accumulator_value), "linear": Slot()}

    def _hyper_at(self, step: Array) -> Hyper:
        h = super()._hyper_at(step)
        # The stored slot is `scale * z`; these two factors give both forms one formula.
        h.scale = h.learning_rate if self.multiply_linear_by_lr else 1.0
        h.scale_over_lr = 1.0 if self.multiply_linear_by_lr else 1 / h.learning_rate
        # A schedule has given a rate of 0, which the formula would divide by.
        h.paused = jnp.isinf(h.scale_over_lr)
        return h

    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        n = slots["accum"] + g * g
        before = _power(slots["accum"], -h.learning_rate_power)
        after = _power(n, -h.learning_rate_power)
        pull = (after - before) * h.scale_over_lr * w
        z = slots["linear"] + (h.scale * (g + 2 * h.l2_shrinkage * w) - pull)
        l1 = h.l1 * h.scale
        curvature = (after + h.beta) * h.scale_over_lr + 2 * h.l2 * h.scale
        # An accumulator that was loaded as 0 has no curvature until it sees a gradient.
        target = jnp.where(curvature == 0, 0, (jnp.clip(z, -l1, l1) - z) / curvature)
        change = target - w
        new = {"accum": n, "linear": z}
        kept = {name: jnp.where(h.paused, slots[name], new[name]) for name in new}
        return jnp.where(h.paused, 0, change), kept


def _power(x: Array, exponent: Array | float) -> Array:
    """Returns `x ** exponent`, by the quicker and more exact square root where it can."""
    return jnp.sqrt(x) if is_constant(exponent, 0.5) else x**exponent
