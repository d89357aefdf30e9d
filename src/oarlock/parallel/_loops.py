"""Loops that stay on the devices for many steps, each with a batch of its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock._base.checks import check_integer
from oarlock.parallel._infeed import Infeed

#: The most batches that one call takes, which bounds both memory and compile time.
MAX_STEPS_PER_CALL = 32


def repeat(n: int, body: Callable[..., Any], state: Any, infeed: Infeed | None = None) -> Any:
    """Run `state = body(state, batch)` n times, or `body(state)` without an infeed.

    `state` is donated, so that tables are updated in place. The loop also ends with the infeed.
    """
    n = check_integer("n", n, 0)
    if infeed is None:
        return _repeat(body, state, n)
    return _drain(_always, body, state, infeed, n)


def while_loop(
    condition: Callable[[Any], Any],
    body: Callable[..., Any],
    state: Any,
    infeed: Infeed | None = None,
) -> Any:
    """Like `repeat`, for as long as `condition(state)`. Unused batches stay in the infeed."""
    if infeed is None:
        return _while(condition, body, state)
    return _drain(condition, body, state, infeed, np.iinfo(np.int64).max)


def take_alike(infeed: Infeed, count: int) -> list[Any]:
    """Up to `count` batches, ending before the first of another shape."""

    def shapes(batch: Any) -> Any:
        leaves, tree = jax.tree.flatten(batch)
        return tree, [(leaf.shape, leaf.dtype) for leaf in leaves]

    taken: list[Any] = []
    for batch in infeed:
        if taken and shapes(batch) != shapes(taken[0]):
            infeed._put_back([batch])
            break
        taken.append(batch)
        if len(taken) == count:
            break
    return taken


def filled(batches: list[Any], size: int) -> list[Any]:
    """With the last one repeated, so that a short run of steps reuses the compiled loop."""
    return batches + batches[-1:] * (size - len(batches))


def over_batches(
    condition: Callable[[Any], Any],
    body: Callable[[Any, Any], Any],
    state: Any,
    batches: list[Any],
    count: Array,
) -> tuple[Array, Any]:
    """Traced: run on at most the first `count` batches. Returns how many it used."""
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *batches)
    return lax.while_loop(
        lambda carry: (carry[0] < count) & condition(carry[1]),
        lambda carry: (carry[0] + 1, body(carry[1], jax.tree.map(lambda x: x[carry[0]], stacked))),
        (jnp.int32(0), state),
    )


def _drain(condition: Any, body: Any, state: Any, infeed: Infeed, limit: int) -> Any:
    if not isinstance(infeed, Infeed):
        raise TypeError(f"infeed must be an Infeed, got {type(infeed).__name__}.")
    size = min(limit, MAX_STEPS_PER_CALL)
    while limit and (batches := take_alike(infeed, min(limit, size))):
        used, state = _over_batches(condition, body, state, filled(batches, size), len(batches))
        # Only a loop that can end early has to wait for its devices.
        if condition is not _always and used < len(batches):
            infeed._put_back(batches[int(used) :])
            break
        limit -= len(batches)
    return state


def _always(state: Any) -> bool:
    return True


_over_batches = jax.jit(over_batches, static_argnums=(0, 1), donate_argnums=2)
_while = jax.jit(lax.while_loop, static_argnums=(0, 1), donate_argnums=2)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _repeat(body: Callable[[Any], Any], state: Any, n: Array) -> Any:
    return lax.fori_loop(0, n, lambda _, state: body(state), state)
