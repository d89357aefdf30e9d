"""Finds the row, bag and factor of each entry of a batch, and sums the gradients of each row."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from oarlock.embedding.kernels.base import Entries, Segment


class ExpandedEntries(NamedTuple):
    """A batch with one value of everything for each entry."""

    #: int32 [entries]. It is one past the stack's last row for padding and for an invalid id.
    rows: Array
    #: int32 [entries], rising.
    bags: Array
    #: float32 [entries, 1]: the entry's weight times its bag's scale.
    factors: Array


def expand(segments: Sequence[Segment], entries: Entries, stack_rows: int) -> ExpandedEntries:
    """Expands a batch for a stack of `stack_rows` rows. Only the bags of `segments` count."""
    size = len(entries.rows)
    bags = jnp.arange(size, dtype=jnp.int32)
    if entries.offsets is not None:
        bag_starts = jnp.zeros(size, jnp.int32).at[entries.offsets].add(1, mode="drop")
        bags = jnp.cumsum(bag_starts, dtype=jnp.int32) - 1
    first_bags, bag_counts, first_rows, row_counts = np.array(segments, np.int32).T
    # Before the first segment this gives -1, which wraps to a segment that the bag is not in.
    segment = jnp.searchsorted(first_bags, bags, side="right", method="compare_all") - 1

    def is_in_segment(values: Array, firsts: NDArray[np.int32], counts: NDArray[np.int32]) -> Array:
        is_from_first = values >= jnp.asarray(firsts)[segment]
        return is_from_first & (values < jnp.asarray(firsts + counts)[segment])

    rows = jnp.asarray(entries.rows)
    is_valid = is_in_segment(bags, first_bags, bag_counts)
    is_valid &= is_in_segment(rows, first_rows, row_counts)
    if entries.weights is None:
        factors = jnp.ones(size, jnp.float32)
    else:
        factors = jnp.asarray(entries.weights)
    if entries.scales is not None:
        factors = factors * jnp.asarray(entries.scales).at[bags].get(mode="clip")
    return ExpandedEntries(jnp.where(is_valid, rows, stack_rows), bags, factors[:, None])


def sum_by_row(
    segments: Sequence[Segment], entries: Entries, grads: Sequence[Array], stack_rows: int
) -> tuple[Array, Array]:
    """Turns each segment's [bags, dim] gradient into one gradient for each distinct row.

    Returns:
        The distinct rows in rising order, as int32 [entries], and their float32 [entries, dim]
        gradients. The list is padded with distinct rows past the end, whose gradient is zero.
    """
    rows, bags, factors = expand(segments, entries, stack_rows)
    grads_by_bag = []
    next_bag = 0
    for segment, grad in zip(segments, grads, strict=True):
        skipped_bags = jnp.zeros((segment.first_bag - next_bag, grad.shape[1]), jnp.float32)
        grads_by_bag += [skipped_bags, grad]
        next_bag = segment.first_bag + segment.bags
    positions = jnp.arange(len(rows), dtype=jnp.int32)
    rows, order = lax.sort_key_val(rows, positions)
    terms = jnp.concatenate(grads_by_bag).at[bags[order]].get(mode="clip") * factors[order]
    # Each run of equal rows is a group.
    groups = jnp.cumsum(jnp.diff(rows, prepend=rows[:1]) != 0, dtype=jnp.int32)
    # Dropping the padding spares a GPU from adding all of it into one row.
    groups = jnp.where(rows < stack_rows, groups, len(rows))
    sums = jax.ops.segment_sum(terms, groups, len(rows), indices_are_sorted=True)
    return (stack_rows + positions).at[groups].set(rows, mode="drop"), sums


def squared_gradient_norm(
    segments: Sequence[Segment], entries: Entries, grads: Sequence[Array], stack_rows: int
) -> Array:
    """Returns the sum of the squares of a stack's gradient, as a dense array would have it."""
    if not any(segment.bags for segment in segments):
        return jnp.zeros((), jnp.float32)
    _, sums = sum_by_row(segments, entries, grads, stack_rows)
    return jnp.sum(sums * sums)


def touched_rows(segments: Sequence[Segment], entries: Entries, stack_rows: int) -> Array:
    """Returns a bool [stack_rows] mask of the rows that the bags of `segments` read."""
    rows = expand(segments, entries, stack_rows).rows
    return jnp.zeros(stack_rows, bool).at[rows].set(True, mode="drop")
