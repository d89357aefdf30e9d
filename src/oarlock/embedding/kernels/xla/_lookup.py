"""The lookup in XLA operations: a gather of every entry's row, and a sum over each bag."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from oarlock.embedding.kernels.base import Context, Entries, Levels, Segment, StackConfig, Storage
from oarlock.embedding.kernels.xla._entries import expand
from oarlock.embedding.kernels.xla._rows import current_weights, gather_rows, materialize


def lookup(
    config: StackConfig,
    segments: Sequence[Segment],
    storage: Storage,
    context: Context,
    entries: Entries,
) -> tuple[list[Array], Array]:
    """Returns each segment's float32 [bags, dim] vectors, and a fence that depends on them."""
    stack_rows = len(storage.weights)

    def pool() -> Array:
        rows, bags, factors = expand(segments, entries, stack_rows)
        vectors = current_weights(config, gather_rows(storage, rows), context.clock)
        if config.levels is not None:
            vectors = _quantize(vectors, config.levels)
        vectors = jnp.where((rows < stack_rows)[:, None], vectors * factors, 0)
        if entries.offsets is None:
            return vectors
        return jax.ops.segment_sum(vectors, bags, len(entries.offsets) - 1, indices_are_sorted=True)

    pooled = materialize(pool, context.fence)
    # The fence stays zero, but the compiler must now compute the vectors to know that.
    fence = context.fence & lax.bitcast_convert_type(pooled[0, 0], jnp.int32)
    vectors = [pooled[segment.first_bag : segment.first_bag + segment.bags] for segment in segments]
    return vectors, fence


def _quantize(vectors: Array, levels: Levels) -> Array:
    """Rounds each value to the nearest level. Halves go up."""
    lower, upper, spacing = levels
    level = jnp.floor((jnp.clip(vectors, lower, upper) - lower) / spacing + 0.5)
    return level * spacing + lower
