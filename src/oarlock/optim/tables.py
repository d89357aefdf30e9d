"""What tables, their kernels and their planner need of an optimizer.

These are functions and not methods, so that `Optimizer`, which users subclass, has few names that
theirs could collide with. An "idle" row is one that the step's batch does not contain.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from oarlock.optim._adagrad import RowwiseAdagrad
from oarlock.optim._hyperparameters import Hyper
from oarlock.optim._optimizer import Optimizer, Slots, expand_like, l2_change, next_step

__all__ = [
    "Hyper",
    "expand_like",
    "for_column_shards",
    "has_l2",
    "hyper_at",
    "is_elementwise",
    "l2_change",
    "next_step",
    "step_rows",
    "updates_idle_rows",
]


def hyper_at(optimizer: Optimizer, step: Array) -> Hyper:
    """Returns the optimizer's hyperparameters at a 0-based step, with schedules evaluated."""
    return optimizer._hyper_at(step)


def step_rows(
    optimizer: Optimizer, weights: Array, grads: Array, slots: Slots, h: Hyper
) -> tuple[Array, Slots]:
    """Runs one step on some rows, with every option but l2, which a table applies later.

    Args:
        optimizer: The rule and its options.
        weights: The rows, as float32 [rows, dim].
        grads: The summed gradient of each, of the same shape.
        slots: Their state by slot name, [rows, dim] or [rows].
        h: From `hyper_at`.

    Returns:
        The new weights and the new slots.
    """
    change, slots = optimizer._unclipped_step(weights, grads, slots, h)
    weights = weights + change
    if optimizer.clip_weight is not None:
        weights = jnp.clip(weights, *h.clip_weight)
    return weights, slots


def has_l2(optimizer: Optimizer) -> bool:
    """Whether every row decays at every step, so that a table must track what each has missed."""
    return optimizer._has_l2


def updates_idle_rows(optimizer: Optimizer) -> bool:
    """Whether idle rows take a step too, with a zero gradient, as under a non-lazy Adam."""
    return optimizer._updates_idle_rows


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether the rule is known to update each weight without looking at the rest of its row."""
    is_built_in = type(optimizer).__module__.startswith("oarlock.")
    return is_built_in and not any(slot.per_row for slot in optimizer.slots().values())


def for_column_shards(optimizer: Optimizer, axis: str, dim: int) -> Optimizer | None:
    """Adapts an optimizer to a table whose columns are split between devices.

    Args:
        optimizer: The table's optimizer.
        axis: The mesh axis along which the columns are split. The result runs inside `shard_map`.
        dim: The width of a whole row.

    Returns:
        The optimizer to run on each device's columns, or None if its state for whole rows cannot
        be kept that way.
    """
    if type(optimizer) is RowwiseAdagrad:
        fields = {f.name: getattr(optimizer, f.name) for f in dataclasses.fields(optimizer)}
        return _ColumnShardedRowwiseAdagrad(**fields, axis=axis, dim=dim)
    if any(slot.per_row for slot in optimizer.slots().values()):
        return None
    return optimizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ColumnShardedRowwiseAdagrad(RowwiseAdagrad):
    """Row-wise Adagrad that takes a row's mean over the columns of all devices."""

    axis: str
    dim: int

    def _mean_square(self, g: Array) -> Array:
        columns = lax.axis_index(self.axis) * g.shape[1] + jnp.arange(g.shape[1])
        # The last devices may hold padding beyond the row's end.
        squares = jnp.where(columns[None] < self.dim, g * g, 0).sum(1, keepdims=True)
        return lax.psum(squares, self.axis) / self.dim
