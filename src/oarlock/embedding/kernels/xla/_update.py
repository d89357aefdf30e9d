"""The update in XLA operations: gather the distinct rows, run the optimizer, scatter them back."""

import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock._base.arithmetic import ceil_div
from oarlock.embedding.kernels import bits, row_access
from oarlock.embedding.kernels.base import Context, Entries, Segment, StackConfig, Storage
from oarlock.embedding.kernels.xla._entries import expand, sum_by_row
from oarlock.embedding.kernels.xla._rows import (
    current_weights,
    gather_rows,
    materialize,
    scatter_rows,
    slots_of,
)
from oarlock.optim.tables import expand_like, hyper_at, step_rows

#: About how many weights are updated at a time, which bounds the temporaries.
_BLOCK_ELEMENTS = 2**22
#: The most blocks that a batch's rows are updated in.
_MAX_BATCH_BLOCKS = 8
#: A sweep over all rows takes about this many blocks, if they are neither too large nor too small.
_SWEEP_BLOCKS = 32
_MIN_SWEEP_ROWS = 1024


def update(
    config: StackConfig,
    segments: Sequence[Segment],
    storage: Storage,
    context: Context,
    entries: Entries,
    grads: Sequence[Array],
) -> Storage:
    """Runs the optimizer once on each distinct row, in place, after `context.fence`."""
    stack_rows = len(storage.weights)
    is_touched = jnp.zeros(stack_rows, bool)
    if any(segment.bags for segment in segments):
        rows, sums = sum_by_row(segments, entries, grads, stack_rows)
        # Adding the fence, which is zero, orders the writes after an earlier lookup's reads.
        rows += context.fence
        storage = _update_batch_rows(config, storage, context, rows, sums)
        is_touched = is_touched.at[rows].set(True, mode="drop")
    if config.updates_idle_rows:
        storage = _update_idle_rows(config, storage, context, is_touched)
    return storage


def written_rows(
    config: StackConfig,
    segments: Sequence[Segment],
    storage: Storage,
    context: Context,
    entries: Entries,
    grads: Sequence[Array],
) -> list[Array]:
    """Returns the float32 weights and the slots of each entry's row, and zeros for padding.

    It takes the arguments of `update`. The tracer calls it with the updated storage, to check what
    an update wrote without reading the whole table.
    """
    if not any(segment.bags for segment in segments):
        return []
    stack_rows = len(storage.weights)
    rows = expand(segments, entries, stack_rows).rows
    gathered = gather_rows(storage, rows)
    arrays = [bits.widen(cast(Array, gathered.weights), config.dtype), *slots_of(gathered).values()]
    return [jnp.where(expand_like(rows < stack_rows, array), array, 0) for array in arrays]


def _step(
    config: StackConfig, gathered: Storage, context: Context, rows: Array, grads: Array
) -> Storage:
    """Returns the stored form of `gathered`, which are the stack's `rows`, after one step."""
    optimizer = config.optimizer
    assert optimizer is not None
    h = hyper_at(optimizer, context.step)
    weights = current_weights(config, gathered, context.clock)
    weights, slots = step_rows(optimizer, weights, grads, slots_of(gathered), h)
    weights = weights.astype(jnp.float32)
    if config.dtype != jnp.float32:
        random = bits.noise(context.seed, rows, weights.shape[1])
        weights = bits.round_stochastically(weights, random, config.dtype)
    # This step's own l2 decay stays pending, like that of any idle step after it.
    stamps = None if context.clock is None else jnp.broadcast_to(context.clock, (len(rows), 2))
    return Storage(weights, dict(slots), stamps)


def _update_batch_rows(
    config: StackConfig, storage: Storage, context: Context, rows: Array, grads: Array
) -> Storage:
    """Updates distinct, rising `rows` by their summed gradients. Those past the end are padding."""

    def update_block(storage: Storage, rows: Array, grads: Array) -> Storage:
        def step() -> Storage:
            return _step(config, gather_rows(storage, rows), context, rows, grads)

        return scatter_rows(storage, rows, materialize(step, context.fence))

    # A large batch goes in blocks, which bounds the temporaries and skips most of the padding.
    blocks = math.gcd(len(rows), _MAX_BATCH_BLOCKS) if grads.size > 2 * _BLOCK_ELEMENTS else 1
    if blocks == 1:
        return update_block(storage, rows, grads)
    rows = rows.reshape(blocks, -1)
    grads = grads.reshape(blocks, -1, grads.shape[1])
    used_blocks = jnp.sum(rows[:, 0] < len(storage.weights))
    return lax.fori_loop(
        0, used_blocks, lambda i, storage: update_block(storage, rows[i], grads[i]), storage
    )


def _update_idle_rows(
    config: StackConfig, storage: Storage, context: Context, is_touched: Array
) -> Storage:
    """Gives every untouched row a zero gradient, a block at a time so that it stays in place."""
    stack_rows, dim = storage.weights.shape
    largest = max(1, _BLOCK_ELEMENTS // dim)
    size = min(stack_rows, largest, max(stack_rows // _SWEEP_BLOCKS, _MIN_SWEEP_ROWS))

    def update_block(block: Array, storage: Storage) -> Storage:
        # The last block steps back to fit, and must skip the rows that it then repeats.
        start = jnp.minimum(block * size, stack_rows - size) + context.fence
        rows = start + jnp.arange(size, dtype=jnp.int32)
        is_idle = ~lax.dynamic_slice_in_dim(is_touched, start, size) & (rows >= block * size)

        def new_if_idle(new: Array, old: Array) -> Array:
            return jnp.where(expand_like(is_idle, new), new, old)

        def step() -> Storage:
            old = row_access.map_arrays(
                lambda array: row_access.read_range(array, start, size), storage
            )
            new = _step(config, old, context, rows, jnp.zeros((size, dim), jnp.float32))
            return jax.tree.map(new_if_idle, new, old)

        return row_access.map_arrays(
            lambda array, values: row_access.write_range(array, start, values),
            storage,
            materialize(step, context.fence),
        )

    blocks = ceil_div(stack_rows, size)
    return lax.fori_loop(np.int32(0), np.int32(blocks), update_block, storage)
