"""The gradients of a batch's mean loss, taken at once or added up over micro-batches."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from oarlock._base.types import PyTree
from oarlock.training._feed import VECTORS
from oarlock.training._model import Losses, Model, Tallies, check_rows


class Gradients(NamedTuple):
    """The result of a forward and a backward pass."""

    #: The sum of the real rows' losses.
    loss_sum: Array
    #: The mean loss's gradient for the trained parameters.
    dense: PyTree
    #: Its gradient for the looked-up vectors, or None without an embedding.
    vectors: PyTree
    #: The loss function's outputs.
    outputs: PyTree
    #: The parameters, with what the loss function has changed.
    params: PyTree
    #: The sums over the real rows, if the loss function has given a `Loss`.
    tallies: Tallies | None = None


def gradients(
    model: Model, params: PyTree, inputs: PyTree, is_real: Array, key: Array, micro_batches: int
) -> Gradients:
    """Differentiate the mean loss of the rows of `inputs` where `is_real` is true."""
    real_rows = is_real.sum(dtype=jnp.int32)
    if micro_batches == 1:
        result = _of_part(model, params, inputs, is_real, key, real_rows)
    else:
        result = _of_parts(model, params, inputs, is_real, key, real_rows, micro_batches)
    if result.tallies is None:
        return result
    # The total weight is known only now, so the gradients were divided by the rows instead.
    scale = real_rows / as_divisor(result.tallies.weight)
    both = (result.dense, result.vectors)
    dense, vectors = jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), both)
    return result._replace(dense=dense, vectors=vectors)


def as_divisor(weight: Array) -> Array:
    """A batch without any weight has a loss and gradients of zero."""
    return jnp.where(weight == 0, 1, weight)


def _of_parts(
    model: Model,
    params: PyTree,
    inputs: PyTree,
    is_real: Array,
    key: Array,
    real_rows: Array,
    micro_batches: int,
) -> Gradients:
    check_rows("With micro_batches, the vectors", inputs, len(is_real))

    def add_part(total: Gradients, part: PyTree) -> tuple[Gradients, PyTree]:
        part_inputs, part_mask, part_key = part
        new = _of_part(model, total.params, part_inputs, part_mask, part_key, real_rows)
        dense = jax.tree.map(jnp.add, total.dense, new.dense)
        total = Gradients(total.loss_sum + new.loss_sum, dense, None, None, new.params)
        return total, ((new.vectors, new.outputs), new.tallies)

    parts = _MicroBatches(len(is_real), micro_batches)
    keys = jax.random.split(key, micro_batches)
    zeros = jax.tree.map(jnp.zeros_like, eqx.filter(params, model.is_trained))
    total = Gradients(jnp.float32(0), zeros, None, None, params)
    results = []
    tallies = []
    for group in parts.groups:
        group_inputs, group_mask = parts.split((inputs, is_real), group)
        total, (by_row, by_part) = lax.scan(
            add_part, total, (group_inputs, group_mask, keys[group.parts])
        )
        results.append(by_row)
        tallies.append(by_part)
    vectors, outputs = jax.tree.map(parts.join, *results)
    summed = jax.tree.map(lambda *by_group: jnp.concatenate(by_group).sum(), *tallies)
    return total._replace(vectors=vectors, outputs=outputs, tallies=summed)


def sum_of_squares(tree: PyTree) -> Array:
    """The squared L2 norm of all arrays together, in float32."""
    squares = [jnp.square(jnp.abs(x).astype(jnp.float32)).sum() for x in jax.tree.leaves(tree)]
    return sum(squares, jnp.float32(0))


def _of_part(
    model: Model, params: PyTree, inputs: PyTree, is_real: Array, key: Array, real_rows: Array
) -> Gradients:
    """These rows' share of the gradients, in a batch that has `real_rows` in all."""
    trained, others = eqx.partition(params, model.is_trained)

    def share_of_mean(trained: PyTree, vectors: PyTree) -> tuple[Array, tuple[Array, Losses]]:
        with_vectors = inputs if vectors is None else {**inputs, VECTORS: vectors}
        losses = model.losses(eqx.combine(trained, others), with_vectors, key)
        loss_sum = jnp.where(is_real, losses.by_row, 0).sum()
        return loss_sum / real_rows, (loss_sum, losses)

    vectors = None if model.embedding is None else inputs[VECTORS]
    differentiate = jax.grad(share_of_mean, argnums=(0, 1), has_aux=True)
    (dense, vector_grads), (loss_sum, losses) = differentiate(trained, vectors)
    _, changed = eqx.partition(losses.params, model.is_trained)
    tallies = jax.tree.map(lambda by_row: by_row.sum(where=is_real), losses.tallies)
    params = eqx.combine(trained, changed)
    return Gradients(loss_sum, dense, vector_grads, losses.outputs, params, tallies)


class _Group(NamedTuple):
    """Micro-batches of one size."""

    parts: slice
    rows: int


class _MicroBatches:
    """Deals a batch's rows out to `count` parts in turn, which leaves each row on its device.

    If they do not divide evenly, the first parts have one more. A scan needs one shape, so the
    parts then form two groups.
    """

    def __init__(self, rows: int, count: int) -> None:
        self._rows = rows
        self._count = count
        self._longest = math.ceil(rows / count)
        shortest, longer_parts = divmod(rows, count)
        self.groups = []
        if longer_parts:
            self.groups.append(_Group(slice(0, longer_parts), self._longest))
        if shortest:
            self.groups.append(_Group(slice(longer_parts, count), shortest))

    def split(self, tree: PyTree, group: _Group) -> PyTree:
        """From arrays of [rows, ...] to a group's [parts, rows of a part, ...]."""

        def split(x: Array) -> Array:
            x = _padded(x, 0, self._count * self._longest)
            by_part = x.reshape(self._longest, self._count, *x.shape[1:]).swapaxes(0, 1)
            return by_part[group.parts, : group.rows]

        return jax.tree.map(split, tree)

    def join(self, *by_group: Array) -> Array:
        """The reverse of `split`, for one array of each group."""
        by_part = jnp.concatenate([_padded(x, 1, self._longest) for x in by_group])
        return lax.collapse(by_part.swapaxes(0, 1), 0, 2)[: self._rows]


def _padded(x: Array, axis: int, size: int) -> Array:
    if x.shape[axis] == size:
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths)
