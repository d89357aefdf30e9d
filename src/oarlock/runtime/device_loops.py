"""The parts of a loop that stays on the devices for many steps, each with a batch of its own.

The compiled loop takes a list of batches of one shape, and how many of them to use. So a shorter
run of steps needs no other program, if its list is filled up to the same length.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from oarlock._base.types import PyTree
from oarlock.runtime.prefetching import Prefetcher

#: The most batches that one call takes, which bounds both memory and compile time.
MAX_STEPS_PER_CALL = 32

_Batch = TypeVar("_Batch")
_State = TypeVar("_State")


def take_alike(batches: Prefetcher[_Batch], count: int) -> list[_Batch]:
    """Take up to `count` batches, but none from the first that has another shape on."""
    taken: list[_Batch] = []
    for batch in batches:
        if taken and _signature(batch) != _signature(taken[0]):
            batches.put_back([batch])
            break
        taken.append(batch)
        if len(taken) == count:
            break
    return taken


def filled(batches: list[_Batch], length: int) -> list[_Batch]:
    """The list with its last batch repeated, up to `length`."""
    return batches + batches[-1:] * (length - len(batches))


def over_batches(
    condition: Callable[[_State], ArrayLike],
    body: Callable[[_State, _Batch], _State],
    state: _State,
    batches: list[_Batch],
    count: ArrayLike,
) -> tuple[Array, _State]:
    """Under `jit`, run `state = body(state, batch)` while `condition(state)` holds.

    Returns:
        How many batches were used, which is at most `count`, and the last state.
    """
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *batches)

    def goes_on(carry: tuple[Array, _State]) -> Array:
        used, state = carry
        return (used < count) & condition(state)

    def step(carry: tuple[Array, _State]) -> tuple[Array, _State]:
        used, state = carry
        return used + 1, body(state, jax.tree.map(lambda leaf: leaf[used], stacked))

    return lax.while_loop(goes_on, step, (jnp.int32(0), state))


def _signature(batch: PyTree) -> object:
    """What `jit` tells batches apart by."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
