"""Reads rows from a stack, in a way that still lets XLA update the stack in place."""

from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from oarlock.embedding.kernels import bits, row_access
from oarlock.embedding.kernels.base import StackConfig, Storage
from oarlock.optim.tables import l2_change

_Result = TypeVar("_Result")


def gather_rows(storage: Storage, rows: Array) -> Storage:
    """Returns some rows of each of a stack's arrays. None of the results is packed."""
    return row_access.map_arrays(lambda array: row_access.gather(array, rows), storage)


def scatter_rows(storage: Storage, rows: Array, values: Storage) -> Storage:
    """The reverse of `gather_rows`, for distinct, rising rows. Those past the end are dropped."""
    return row_access.map_arrays(
        lambda array, new: row_access.scatter(array, rows, new), storage, values
    )


def write_rows(storage: Storage, fence: Array, rows: Array, values: Storage) -> Storage:
    """Writes distinct, rising rows, which -1 may follow. One row of values stands for all."""
    past_the_end = len(storage.weights) + jnp.arange(len(rows), dtype=jnp.int32)
    values = jax.tree.map(lambda new: jnp.broadcast_to(new, (len(rows), *new.shape[1:])), values)
    return scatter_rows(storage, jnp.where(rows < 0, past_the_end, rows) + fence, values)


def slots_of(gathered: Storage) -> dict[str, Array]:
    """The slots of rows that were taken from a stack, which are plain arrays."""
    return cast(dict[str, Array], gathered.slots)


def current_weights(config: StackConfig, gathered: Storage, clock: Array | None) -> Array:
    """Returns gathered rows' weights as float32, with the l2 decay that they have missed."""
    weights = bits.widen(cast(Array, gathered.weights), config.dtype)
    stamps = gathered.stamps
    if config.optimizer is None or clock is None or stamps is None:
        return weights
    # Subtracting the high and the low parts separately keeps the clock's precision.
    elapsed = (clock[0] - stamps[:, :1]) + (clock[1] - stamps[:, 1:])
    return weights + l2_change(weights, slots_of(gathered), elapsed)


def materialize(compute: Callable[[], _Result], fence: Array) -> _Result:
    """Returns `compute()`, and makes XLA finish it before anything uses it.

    Otherwise XLA may fuse a read of the table into each of its users. Those reads are then not
    ordered before the write, and XLA keeps them correct by copying the whole table.

    Args:
        compute: Reads from a table.
        fence: A zero that the compiler cannot know to be one.
    """
    traced_once = jax.jit(compute)

    def behind_branch() -> _Result:
        # The CPU compiler drops barriers before it fuses, but it cannot see through a branch.
        shapes = jax.eval_shape(traced_once)
        return lax.cond(fence == 0, traced_once, lambda: jax.tree.map(jnp.zeros_like, shapes))

    return lax.platform_dependent(
        cpu=behind_branch, default=lambda: lax.optimization_barrier(traced_once())
    )
