"""The base class of optimizers, which adds clipping, decay, schedules and the Optax protocol."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from oarlock._base.types import PyTree
from oarlock.optim._hyperparameters import (
    NON_NEGATIVE,
    Bounds,
    Hyper,
    Range,
    Scalar,
    bounds_at,
    checked,
    checked_bounds,
    is_constant,
    value_at,
)

#: The optimizer state of one array of weights, by slot name.
Slots: TypeAlias = dict[str, Array]

_Rule = TypeVar("_Rule")
_CLIP_FIELDS = ("clip_gradient", "clip_weight")


@dataclass(frozen=True)
class Slot:
    """One array of state that an optimizer keeps beside the weights, such as a momentum.

    Args:
        initial_value: What every element holds before the first step.
        per_row: Whether it has one value for each row, in place of one for each weight.
    """

    initial_value: float = 0.0
    per_row: bool = False


class OptimizerState(NamedTuple):
    """An optimizer's state for a pytree of dense parameters."""

    #: The int32 count of updates so far.
    step: Array
    #: By slot name, a pytree with the structure of the parameters.
    slots: dict[str, PyTree]


@dataclass(frozen=True)
class Optimizer:
    """An update rule, with the options that all rules share.

    One step clips the gradient, runs the rule, subtracts the weight decay and clips the new
    weights. A table does this only for the rows in the batch. Any number may also be a schedule:
    a function of the 0-based step that JAX can trace.

    For a rule of your own, subclass it as a frozen dataclass with `rule` and, if the rule keeps
    state, `slots`.

    Args:
        learning_rate: The size of a step, at least 0.
        clip_gradient: Clips each element of the gradient to `[-c, c]` for a number `c`, or to a
            pair `(lower, upper)` in which None leaves a side open.
        clip_weight: Clips the new weights, in the same forms.
        weight_decay: The share of the weights from before the step that is subtracted from them.
        multiply_weight_decay_by_lr: Whether that share is multiplied by the learning rate, as in
            AdamW.

    Raises:
        TypeError: If an option is not a number, a schedule or a flag, as it should be.
        ValueError: If a number lies outside its range. A schedule's values are not checked.

    Example:
        >>> import dataclasses
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> @dataclasses.dataclass(frozen=True)
        ... class SignSGD(ol.optim.Optimizer):
        ...     def rule(self, w, g, slots, h):
        ...         return -h.learning_rate * jnp.sign(g), {}
        >>> optimizer, params = SignSGD(0.5), jnp.zeros(2)
        >>> updates, _ = optimizer.update(jnp.array([3.0, -7.0]), optimizer.init(params), params)
        >>> updates.tolist()
        [-0.5, 0.5]
    """

    learning_rate: Scalar = 0.001
    _: KW_ONLY
    clip_gradient: Bounds | None = None
    clip_weight: Bounds | None = None
    weight_decay: Scalar = 0.0
    multiply_weight_decay_by_lr: bool = False

    #: The range of each numeric field that a subclass adds.
    _ranges: ClassVar[dict[str, Range]] = {}

    def __post_init__(self) -> None:
        owner = type(self).__name__
        ranges = {"learning_rate": NON_NEGATIVE, "weight_decay": NON_NEGATIVE, **self._ranges}
        for name, allowed in ranges.items():
            value = checked(f"{owner}'s {name}", getattr(self, name), allowed)
            object.__setattr__(self, name, value)
        for name in _CLIP_FIELDS:
            bounds = checked_bounds(f"{owner}'s {name}", getattr(self, name))
            object.__setattr__(self, name, bounds)
        for field in dataclasses.fields(self):
            flag = getattr(self, field.name)
            if field.type is bool and not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{owner}'s {field.name} must be True or False, got {flag!r}.")

    def slots(self) -> dict[str, Slot]:
        """Returns the state that `rule` keeps, by name."""
        return {}

    def rule(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        """Computes one step for an array of weights.

        Args:
            w: The weights. Rows lie along the first axis, and must not affect each other.
            g: Their gradient, of the same shape.
            slots: The state by slot name. A per-row slot has trailing axes of size 1, so that it
                broadcasts against `w`.
            h: Has each field's value at step `h.step` as an attribute.

        Returns:
            The change to add to the weights, and the new slots.
        """
        raise TypeError(f"{type(self).__name__} must define rule(w, g, slots, h).")

    def init(self, params: PyTree) -> OptimizerState:
        """Makes the state for dense parameters.

        Args:
            params: A pytree of floating-point arrays.

        Returns:
            The state before the first step. Slots are sharded like their parameters, and are
            float32, or float64 for float64 parameters.
        """
        slots = {name: _initial_slot(slot, params) for name, slot in self.slots().items()}
        return OptimizerState(jnp.zeros((), jnp.int32), slots)

    def update(
        self, grads: PyTree, state: OptimizerState, params: PyTree = None
    ) -> tuple[PyTree, OptimizerState]:
        """Computes one step for dense parameters, as an Optax transformation does.

        Args:
            grads: A pytree like the parameters. A gradient of None leaves its parameter and its
                slots alone.
            state: From `init` or from the last update.
            params: The parameters. They may be left out unless the rule or an option reads them.

        Returns:
            The updates to add to the parameters with `optax.apply_updates`, and the new state.

        Raises:
            TypeError: If a gradient is not floating point.
            ValueError: If a gradient has the wrong shape, or `params` is needed and missing.
        """
        if params is None:
            if self._needs_params:
                raise ValueError(
                    f"This {type(self).__name__} reads the parameters: "
                    "call update(grads, state, params)."
                )
            params = jax.tree.map(jnp.zeros_like, grads)
        h = self._hyper_at(state.step)
        treedef: Any  # jaxlib does not publish this type.
        leaves, treedef = jax.tree.flatten_with_path(grads, is_leaf=lambda x: x is None)
        weights = treedef.flatten_up_to(params)
        slots = {name: treedef.flatten_up_to(tree) for name, tree in state.slots.items()}
        updates: list[Array | None] = []
        for index, (path, g) in enumerate(leaves):
            if g is None:
                updates.append(None)
                continue
            _check_gradient(jax.tree_util.keystr(path), g, weights[index])
            old = {name: arrays[index] for name, arrays in slots.items()}
            change, new = self._dense_step(weights[index], g, old, h)
            updates.append(change)
            for name, arrays in slots.items():
                arrays[index] = new[name]
        new_slots = {name: treedef.unflatten(arrays) for name, arrays in slots.items()}
        return treedef.unflatten(updates), OptimizerState(next_step(state.step), new_slots)

    def _dense_step(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        """Returns the whole change of one dense parameter, with every option applied."""
        dtype = _arithmetic_dtype(w)
        # A small step on float32 weights must not be rounded to a 16-bit gradient's type.
        result_dtype = jnp.promote_types(jnp.result_type(w), jnp.result_type(g))
        w = jnp.asarray(w, dtype)
        change, slots = self._unclipped_step(w, jnp.asarray(g, dtype), slots, h)
        if self.clip_weight is not None:
            change = jnp.clip(w + change, *h.clip_weight) - w
        if self._has_l2:
            change += l2_change(w + change, slots, h.l2 * h.learning_rate)
        return change.astype(result_dtype), slots

    def _unclipped_step(self, w: Array, g: Array, slots: Slots, h: Hyper) -> tuple[Array, Slots]:
        """Runs the rule, with the gradient's clip before it and the weight decay after it."""
        if self.clip_gradient is not None:
            g = jnp.clip(g, *h.clip_gradient)
        expanded = {name: expand_like(values, w) for name, values in slots.items()}
        change, new = self.rule(w, g, expanded, h)
        if new.keys() != slots.keys():
            raise ValueError(
                f"{type(self).__name__}.rule returned the slots {sorted(new)}, "
                f"but slots() declares {sorted(slots)}."
            )
        if not is_constant(self.weight_decay, 0.0):
            change = change - h.weight_decay * w
        stored = {
            name: new[name].reshape(old.shape).astype(old.dtype) for name, old in slots.items()
        }
        return change, stored

    def _hyper_at(self, step: Array) -> Hyper:
        """Evaluates every field at `step`. A subclass may add values that it derives from them."""
        h = Hyper(step=step)
        for field in dataclasses.fields(self):
            evaluate = bounds_at if field.name in _CLIP_FIELDS else value_at
            setattr(h, field.name, evaluate(field.name, getattr(self, field.name), step))
        if self.multiply_weight_decay_by_lr:
            h.weight_decay = h.weight_decay * h.learning_rate
        return h

    @property
    def _has_l2(self) -> bool:
        return False

    @property
    def _updates_idle_rows(self) -> bool:
        return False

    @property
    def _needs_params(self) -> bool:
        return (
            not hasattr(self.rule, "ignores_weights")
            or self._has_l2
            or self.clip_weight is not None
            or not is_constant(self.weight_decay, 0.0)
        )


@dataclass(frozen=True, kw_only=True)
class OptimizerWithL2(Optimizer):
    """The base of rules that take `l2`, a decay of every weight at every step.

    Under these rules the slots of an idle row do not change. Its decay over many steps therefore
    has a closed form, `l2_change`, which a table applies when it next reads the row.
    """

    l2: Scalar = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        owner = type(self).__name__
        object.__setattr__(self, "l2", checked(f"{owner}'s l2", self.l2, NON_NEGATIVE))
        if self._has_l2 and isinstance(self.clip_weight, tuple):
            lower, upper = (side if isinstance(side, float) else 0 for side in self.clip_weight)
            if lower > 0 or upper < 0:
                raise ValueError(
                    f"{owner}'s l2 pulls idle rows to 0, outside clip_weight={self.clip_weight}. "
                    "Widen the range to include 0, or drop one of the two."
                )

    @property
    def _has_l2(self) -> bool:
        return not is_constant(self.l2, 0.0)


def l2_change(w: Array, slots: Slots, elapsed: Array) -> Array:
    """Returns what l2 decay adds to `w` over steps whose `l2 * learning_rate` sum to `elapsed`."""
    if "accumulator" in slots:
        elapsed = elapsed / jnp.sqrt(expand_like(slots["accumulator"], w))
    # exp() of a tiny decay rounds the same way at every step, and that error would add up.
    return w * jnp.expm1(-elapsed)


def ignores_weights(rule: _Rule) -> _Rule:
    """Marks a rule that does not read `w`, so that `update` can do without `params`."""
    vars(rule)["ignores_weights"] = True
    return rule


def next_step(step: Array) -> Array:
    """Returns `step + 1`. It stops at the largest int32, as a negative step breaks schedules."""
    return jnp.minimum(step, jnp.iinfo(jnp.int32).max - 1) + 1


def expand_like(per_row: Array, w: Array) -> Array:
    """Gives an array the trailing axes of size 1 that it needs to broadcast against `w`."""
    return per_row.reshape(per_row.shape + (1,) * (w.ndim - per_row.ndim))


def _initial_slot(slot: Slot, params: PyTree) -> PyTree:
    def for_leaf(leaf: Array) -> Array:
        # The sum is never used. It only gives a per-row slot the shape and sharding of the rows.
        template = jnp.sum(leaf, tuple(range(1, jnp.ndim(leaf)))) if slot.per_row else leaf
        return jnp.full_like(template, slot.initial_value, _arithmetic_dtype(leaf))

    return jax.tree.map(for_leaf, params)


def _arithmetic_dtype(leaf: Array) -> DTypeLike:
    return jnp.float64 if jnp.result_type(leaf) == jnp.float64 else jnp.float32


def _check_gradient(path: str, g: Array, w: Array) -> None:
    if not jnp.issubdtype(jnp.result_type(g), jnp.floating):
        raise TypeError(
            f"The gradient{path} must be real floating point, not {jnp.result_type(g)}."
        )
    if jnp.shape(g) != jnp.shape(w):
        raise ValueError(
            f"The gradient{path} has shape {jnp.shape(g)}, but its parameter has {jnp.shape(w)}."
        )
