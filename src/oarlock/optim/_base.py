"""What all optimizers share: clipping, decay, schedules and the Optax protocol."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock.optim import _hyper
from oarlock.optim._hyper import NON_NEGATIVE, Bounds, Range, Scalar

Slots: TypeAlias = dict[str, Array]
#: An optimizer's fields at one step, with schedules evaluated, and `step` itself.
Hyper: TypeAlias = SimpleNamespace

_Rule = TypeVar("_Rule")
_BOUNDS = ("clip_gradient", "clip_weight")


@dataclass(frozen=True)
class Slot:
    """State that an optimizer keeps for each weight, or with `per_row` for each row."""

    initial_value: float = 0.0
    per_row: bool = False


class OptimizerState(NamedTuple):
    """The count of updates so far, and by slot name a tree shaped like the parameters."""

    step: Array
    slots: dict[str, Any]


@dataclass(frozen=True)
class Optimizer:
    """An update rule. Subclass it as a frozen dataclass, with `rule` and, if needed, `slots`.

    One step clips the gradient to `clip_gradient`, runs the rule, subtracts `weight_decay` times
    the weights from before the step, and clips the result to `clip_weight`. A table does this
    for the rows in the batch only.
    """

    learning_rate: Scalar = 0.001
    _: KW_ONLY
    clip_gradient: Bounds | None = None
    clip_weight: Bounds | None = None
    weight_decay: Scalar = 0.0
    multiply_weight_decay_by_lr: bool = False

    _ranges: ClassVar[dict[str, Range]] = {}

    def __post_init__(self) -> None:
        kind = type(self).__name__
        ranges = {"learning_rate": NON_NEGATIVE, "weight_decay": NON_NEGATIVE, **self._ranges}
        for name, allowed in ranges.items():
            value = _hyper.checked(f"{kind}'s {name}", getattr(self, name), allowed)
            object.__setattr__(self, name, value)
        for name in _BOUNDS:
            bounds = _hyper.checked_bounds(f"{kind}'s {name}", getattr(self, name))
            object.__setattr__(self, name, bounds)
        for field in dataclasses.fields(self):
            flag = getattr(self, field.name)
            if field.type is bool and not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{kind}'s {field.name} must be True or False, got {flag!r}.")

    def slots(self) -> dict[str, Slot]:
        """The state that `rule` keeps, by name."""
        return {}

    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        """Return the change to add to the weights `w` for gradient `g`, and the new slots.

        Rows lie along the first axis and must not affect each other. A per-row slot arrives with
        size-1 trailing axes, ready to broadcast. `h` has each field's value at step `h.step`.
        """
        raise TypeError(f"{type(self).__name__} must define rule(w, g, slots, h).")

    def init(self, params: Any) -> OptimizerState:
        """The state for a pytree of dense parameters."""

        def make(slot: Slot) -> Any:
            def like(leaf: Array) -> Array:
                # A sum, so that a per-row slot is sharded as the rows are.
                model = jnp.sum(leaf, tuple(range(1, jnp.ndim(leaf)))) if slot.per_row else leaf
                return jnp.full_like(model, slot.initial_value, _arithmetic_dtype(leaf))

            return jax.tree.map(like, params)

        slots = {name: make(slot) for name, slot in self.slots().items()}
        return OptimizerState(jnp.zeros((), jnp.int32), slots)

    def update(
        self, grads: Any, state: OptimizerState, params: Any = None
    ) -> tuple[Any, OptimizerState]:
        """Return the updates to add to `params` (see `optax.apply_updates`) and the new state.

        A gradient that is None leaves its parameter and slots alone.
        """
        if params is None:
            if self._needs_params:
                raise ValueError(
                    f"This {type(self).__name__} reads the parameters: "
                    "call update(grads, state, params)."
                )
            params = jax.tree.map(jnp.zeros_like, grads)
        h = self._at(state.step)
        tree: Any  # jaxlib does not publish its type
        leaves, tree = jax.tree_util.tree_flatten_with_path(grads, is_leaf=lambda x: x is None)
        slots = {name: tree.flatten_up_to(values) for name, values in state.slots.items()}
        updates: list[Array | None] = []
        for i, ((path, g), w) in enumerate(zip(leaves, tree.flatten_up_to(params), strict=True)):
            if g is None:
                updates.append(None)
                continue
            _check_gradient(jax.tree_util.keystr(path), g, w)
            change, new = self._dense_change(w, g, {k: v[i] for k, v in slots.items()}, h)
            updates.append(change)
            for name, values in slots.items():
                values[i] = new[name]
        new_slots = {name: tree.unflatten(values) for name, values in slots.items()}
        return tree.unflatten(updates), OptimizerState(next_step(state.step), new_slots)

    def _dense_change(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        dtype = _arithmetic_dtype(w)
        # A small step on float32 weights must not be rounded to a 16-bit gradient's type.
        result = jnp.promote_types(jnp.result_type(w), jnp.result_type(g))
        w = jnp.asarray(w, dtype)
        change, slots = self._change(w, jnp.asarray(g, dtype), slots, h)
        if self.clip_weight is not None:
            change = self._clip(w + change, h) - w
        if self._has_l2:
            change += self._l2_change(w + change, slots, h.l2 * h.learning_rate)
        return change.astype(result), slots

    # The rest is shared with the table kernels.

    def _at(self, step: Array) -> Hyper:
        h = Hyper(step=step)
        for field in dataclasses.fields(self):
            evaluate = _hyper.bounds_at if field.name in _BOUNDS else _hyper.value_at
            setattr(h, field.name, evaluate(field.name, getattr(self, field.name), step))
        if self.multiply_weight_decay_by_lr:
            h.weight_decay = h.weight_decay * h.learning_rate
        return h

    def _change(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        """The rule with gradient clipping before it and weight decay after it."""
        if self.clip_gradient is not None:
            g = jnp.clip(g, *h.clip_gradient)
        change, new = self.rule(w, g, {k: by_row(v, w) for k, v in slots.items()}, h)
        if new.keys() != slots.keys():
            raise ValueError(
                f"{type(self).__name__}.rule returned the slots {sorted(new)}, "
                f"but slots() declares {sorted(slots)}."
            )
        if is_set(self.weight_decay):
            change = change - h.weight_decay * w
        return change, {k: new[k].reshape(v.shape).astype(v.dtype) for k, v in slots.items()}

    def _clip(self, w: Array, h: Hyper) -> Array:
        return w if self.clip_weight is None else jnp.clip(w, *h.clip_weight)

    def _l2_change(self, w: Array, slots: Slots, elapsed: Any) -> Array:
        """What `w` gains over steps whose `l2 * learning_rate` add up to `elapsed`."""
        if "accumulator" in slots:
            elapsed = elapsed / jnp.sqrt(by_row(slots["accumulator"], w))
        # exp() of a tiny decay rounds the same way at every step, and that error would add up.
        return w * jnp.expm1(-elapsed)

    @property
    def _has_l2(self) -> bool:
        return False

    @property
    def _moves_idle_rows(self) -> bool:
        return False

    @property
    def _needs_params(self) -> bool:
        reads = not hasattr(self.rule, "ignores_weights")
        return reads or self._has_l2 or self.clip_weight is not None or is_set(self.weight_decay)


@dataclass(frozen=True, kw_only=True)
class WithL2(Optimizer):
    """Optimizers whose idle rows decay in closed form, so that a table can catch up on it."""

    l2: Scalar = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = type(self).__name__
        object.__setattr__(self, "l2", _hyper.checked(f"{kind}'s l2", self.l2, NON_NEGATIVE))
        if self._has_l2 and isinstance(self.clip_weight, tuple):
            lower, upper = (side if isinstance(side, float) else 0 for side in self.clip_weight)
            if lower > 0 or upper < 0:
                raise ValueError(
                    f"{kind}'s l2 pulls idle rows to 0, outside clip_weight={self.clip_weight}. "
                    "Widen the range to include 0, or drop one of the two."
                )

    @property
    def _has_l2(self) -> bool:
        return is_set(self.l2)


def ignores_weights(rule: _Rule) -> _Rule:
    """Mark a rule that does not read `w`, so that `update` can do without `params`."""
    vars(rule)["ignores_weights"] = True
    return rule


def equals(value: object, constant: float) -> bool:
    """Whether a hyper-parameter is known to be `constant` at every step."""
    return isinstance(value, float) and value == constant


def is_set(value: object) -> bool:
    return not equals(value, 0.0)


def next_step(step: Array) -> Array:
    """Saturates, since wrapping to a negative step would corrupt schedules."""
    return jnp.minimum(step, jnp.iinfo(jnp.int32).max - 1) + 1


def by_row(values: Array, w: Array) -> Array:
    """`values` with the trailing axes that it needs to broadcast against `w`."""
    return values.reshape(values.shape + (1,) * (w.ndim - values.ndim))


def _arithmetic_dtype(leaf: Any) -> Any:
    return jnp.float64 if jnp.result_type(leaf) == jnp.float64 else jnp.float32


def _check_gradient(path: str, g: Any, w: Any) -> None:
    if not jnp.issubdtype(jnp.result_type(g), jnp.floating):
        raise TypeError(
            f"The gradient{path} must be real floating point, not {jnp.result_type(g)}."
        )
    if jnp.shape(g) != jnp.shape(w):
        raise ValueError(
            f"The gradient{path} has shape {jnp.shape(g)}, but its parameter has {jnp.shape(w)}."
        )
