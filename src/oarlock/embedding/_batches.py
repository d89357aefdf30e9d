"""Lines a batch's gradients up with its ids, and joins micro-batches into one kernel call."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock.embedding._specs import Feature
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries, Segment
from oarlock.embedding.prepare._ids import Ids, Member


class Batch(NamedTuple):
    """One stack's share of a batch, with a gradient for each segment."""

    segments: tuple[Segment, ...]
    entries: Any
    grads: list[Array]


def segments(
    stack: Stack, features: Mapping[str, Feature], members: Sequence[Member]
) -> tuple[Segment, ...]:
    result, first_bag = [], 0
    for name, shape in members:
        table = features[name].table
        result.append(
            Segment(first_bag, math.prod(shape), stack.first_rows[table.name], table.rows)
        )
        first_bag += math.prod(shape)
    return tuple(result)


def leading_shape(ids: Ids) -> tuple[int, ...]:
    """The axes that stacking batches has added."""
    return ids._counts.shape[:-2]


def with_gradients(
    stack: Stack, features: Mapping[str, Feature], ids: Ids, index: int, grads: Mapping[str, Any]
) -> list[Batch]:
    """One Batch for each batch stacked in `ids`, without the features whose gradient is None."""
    entries, members = ids._entries[index], ids._members[index]
    if entries is None:
        return []
    leading = leading_shape(ids)
    kept, arrays = [], []
    for (name, shape), segment in zip(members, segments(stack, features, members), strict=True):
        if name not in grads:
            raise ValueError(
                f"Feature {name!r} is in the ids but has no gradient. Pass None to skip it."
            )
        if grads[name] is not None:
            kept.append(segment)
            arrays.append(_checked(name, grads[name], (*leading, *shape, stack.dim)))
    if not kept:
        return []
    return [
        Batch(tuple(kept), *jax.tree.map(operator.itemgetter(i), (entries, arrays)))
        for i in np.ndindex(leading)
    ]


def join(batches: Sequence[Batch]) -> Batch:
    """One batch with all of the entries. Each part's padding becomes a bag outside any segment."""
    batches = [b._replace(grads=[g.reshape(-1, g.shape[-1]) for g in b.grads]) for b in batches]
    if len(batches) <= 1:
        return batches[0] if batches else Batch((), Entries(jnp.zeros(0, jnp.int32)), [])
    joined: list[Segment] = []
    offsets, weights, scales = [], [], []
    entry = bag = 0
    for batch in batches:
        part = batch.entries
        size = len(part.rows)
        starts = jnp.arange(size + 1, dtype=jnp.int32) if part.offsets is None else part.offsets
        offsets.append(starts + entry)
        weights.append(jnp.ones(size, jnp.float32) if part.weights is None else part.weights)
        known = jnp.zeros(0, jnp.float32) if part.scales is None else part.scales
        scales.append(jnp.pad(known, (0, len(starts) - len(known)), constant_values=1))
        joined += [s._replace(first_bag=s.first_bag + bag) for s in batch.segments]
        entry, bag = entry + size, bag + len(starts)
    rows = [batch.entries.rows for batch in batches]
    entries = Entries(*map(jnp.concatenate, (rows, offsets, weights, scales)))
    return Batch(tuple(joined), entries, [grad for batch in batches for grad in batch.grads])


def _checked(name: str, grad: Any, shape: tuple[int, ...]) -> Array:
    grad = jnp.asarray(grad)
    if grad.shape != shape:
        raise ValueError(
            f"Feature {name!r}: the gradient has shape {grad.shape}, but its vectors have {shape}."
        )
    if not jnp.issubdtype(grad.dtype, jnp.floating):
        raise TypeError(f"Feature {name!r}: the gradient must be floating point, not {grad.dtype}.")
    return grad.astype(jnp.float32)
