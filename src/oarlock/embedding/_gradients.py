"""Lines a batch's gradients up with its ids, and joins micro-batches for one kernel call."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from oarlock._base.types import PyTree
from oarlock.embedding import kernels
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Context, Entries, Segment, StackConfig, Storage
from oarlock.embedding.prepare import FeatureShape, Ids


class GradientBatch(NamedTuple):
    """One stack's part of a batch, with its gradients."""

    #: One for each feature that has a gradient.
    segments: tuple[Segment, ...]
    #: The ids of all of the stack's features, as its engine packed them.
    packed: PyTree
    #: For each segment, float32 in the shape of its vectors.
    grads: list[Array]


def split_static(
    batches: Sequence[GradientBatch],
) -> tuple[tuple[tuple[Segment, ...], ...], list[tuple[PyTree, list[Array]]]]:
    """Separates the batches' segments, which are static under `jit`, from their arrays."""
    segments = tuple(batch.segments for batch in batches)
    return segments, [(batch.packed, batch.grads) for batch in batches]


def one_row_per_bag(rows: Array, grads: Array, stack_rows: int) -> GradientBatch:
    """Presents rows of a stack, in any shape, and a gradient for each as a batch."""
    segments = (Segment(0, rows.size, 0, stack_rows),)
    return GradientBatch(segments, Entries(rows.ravel()), [grads.reshape(rows.size, -1)])


def segments_of(stack: Stack, features: Sequence[FeatureShape]) -> tuple[Segment, ...]:
    """Returns a segment for each of a stack's features, in the order in which they were packed."""
    table_rows = {table.name: table.rows for table in stack.tables}
    segments = []
    first_bag = 0
    for feature in features:
        bags = math.prod(feature.shape)
        first_row = stack.first_rows[feature.table]
        segments.append(Segment(first_bag, bags, first_row, table_rows[feature.table]))
        first_bag += bags
    return tuple(segments)


def gradient_batches(
    stack: Stack, index: int, ids: Ids, grads: Mapping[str, ArrayLike | None]
) -> list[GradientBatch]:
    """Pairs one stack's ids with their gradients.

    Args:
        stack: The stack.
        index: Its position among the stacks of the `Embedding`.
        ids: A prepared batch, or several that are stacked along new first axes.
        grads: By feature name, the gradient of the vectors, or None to skip the feature.

    Returns:
        One batch for each that `ids` holds, or none if the stack gets no gradient.

    Raises:
        TypeError: If a gradient is not floating point.
        ValueError: If a gradient is missing or has the wrong shape.
    """
    features = ids.features[index]
    segments = []
    arrays = []
    for feature, segment in zip(features, segments_of(stack, features), strict=True):
        if feature.name not in grads:
            raise ValueError(
                f"Feature {feature.name!r} is in the ids but has no gradient. Pass None to skip it."
            )
        grad = grads[feature.name]
        if grad is not None:
            shape = (*ids.stacked_shape, *feature.shape, stack.dim)
            segments.append(segment)
            arrays.append(_checked(feature.name, grad, shape))
    if not segments:
        return []
    packed = ids.of_stack(index)
    batches = []
    for position in np.ndindex(ids.stacked_shape):
        parts = jax.tree.map(operator.itemgetter(position), (packed, arrays))
        batches.append(GradientBatch(tuple(segments), *parts))
    return batches


def concatenate(batches: Sequence[GradientBatch]) -> GradientBatch:
    """Joins batches that are packed as `Entries` into one, with [bags, dim] gradients.

    The padding at the end of each becomes a bag that no segment covers.
    """
    if not batches:
        return GradientBatch((), Entries(jnp.zeros(0, jnp.int32)), [])
    grads = [grad.reshape(-1, grad.shape[-1]) for batch in batches for grad in batch.grads]
    if len(batches) == 1:
        return batches[0]._replace(grads=grads)
    segments: list[Segment] = []
    offsets, weights, scales = [], [], []
    first_entry = 0
    first_bag = 0
    for batch in batches:
        entries: Entries = batch.packed
        size = len(entries.rows)
        # An array that one batch leaves out may be in another, so each is spelled out.
        starts = entries.offsets
        if starts is None:
            starts = jnp.arange(size + 1, dtype=jnp.int32)
        offsets.append(starts + first_entry)
        weights.append(jnp.ones(size, jnp.float32) if entries.weights is None else entries.weights)
        known = jnp.zeros(0, jnp.float32) if entries.scales is None else entries.scales
        scales.append(jnp.pad(known, (0, len(starts) - len(known)), constant_values=1))
        for segment in batch.segments:
            segments.append(segment._replace(first_bag=segment.first_bag + first_bag))
        first_entry += size
        first_bag += len(starts)
    joined = Entries(
        rows=jnp.concatenate([batch.packed.rows for batch in batches]),
        offsets=jnp.concatenate(offsets),
        weights=jnp.concatenate(weights),
        scales=jnp.concatenate(scales),
    )
    return GradientBatch(tuple(segments), joined, grads)


def step_idle_rows(config: StackConfig, storage: Storage, context: Context) -> Storage:
    """Takes a step without any gradient, for an optimizer that updates rows outside the batch."""
    segments, entries, grads = concatenate([])
    return kernels.update(config, segments, storage, context, entries, grads)


def _checked(name: str, grad: ArrayLike, shape: tuple[int, ...]) -> Array:
    grad = jnp.asarray(grad)
    if grad.shape != shape:
        raise ValueError(
            f"Feature {name!r}: the gradient has shape {grad.shape}, but its vectors have {shape}."
        )
    if not jnp.issubdtype(grad.dtype, jnp.floating):
        raise TypeError(f"Feature {name!r}: the gradient must be floating point, not {grad.dtype}.")
    return grad.astype(jnp.float32)
