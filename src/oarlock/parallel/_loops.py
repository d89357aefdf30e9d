"""Loops that stay on the devices for many steps, each with a batch of its own."""

import functools
import sys
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax.typing import ArrayLike

from oarlock._base.checks import check_integer
from oarlock.parallel._infeed import Infeed
from oarlock.runtime.device_loops import MAX_STEPS_PER_CALL, filled, over_batches, take_alike

_State = TypeVar("_State")


def repeat(
    n: int, body: Callable[..., _State], state: _State, infeed: Infeed | None = None
) -> _State:
    """Run `state = body(state, batch)` n times, or `state = body(state)` without an infeed.

    Args:
        n: The number of steps. The loop ends sooner if the infeed does.
        body: Is compiled, once for each shape of batch.
        state: A pytree of arrays. It is donated, so that tables are updated in place.
        infeed: Gives a batch for each step.

    Returns:
        The last state.

    Example:
        >>> import jax.numpy as jnp, oarlock as ol
        >>> with ol.parallel.Infeed([1, 2, 3, 4]) as infeed:
        ...     int(ol.parallel.repeat(3, lambda total, x: total + x, jnp.int32(0), infeed))
        6
    """
    n = check_integer("n", n, 0)
    if infeed is None:
        return _repeat(body, state, n)
    return _run_on_infeed(_always, body, state, infeed, n)


def while_loop(
    condition: Callable[[_State], ArrayLike],
    body: Callable[..., _State],
    state: _State,
    infeed: Infeed | None = None,
) -> _State:
    """Like `repeat`, but for as long as `condition(state)` holds.

    Args:
        condition: Is compiled, and gives a boolean scalar.
        body: Takes the state, and a batch if there is an infeed.
        state: A pytree of arrays. It is donated.
        infeed: The loop ends with it. Batches that the loop has not used stay in it.

    Returns:
        The last state.

    Example:
        >>> import jax.numpy as jnp, oarlock as ol
        >>> int(ol.parallel.while_loop(lambda x: x < 100, lambda x: 3 * x, jnp.int32(1)))
        243
    """
    if infeed is None:
        return _while(condition, body, state)
    return _run_on_infeed(condition, body, state, infeed, sys.maxsize)


def _run_on_infeed(
    condition: Callable[[_State], ArrayLike],
    body: Callable[..., _State],
    state: _State,
    infeed: Infeed,
    steps_left: int,
) -> _State:
    if not isinstance(infeed, Infeed):
        raise TypeError(f"infeed must be an Infeed, got {type(infeed).__name__}.")
    prefetcher = infeed._prefetcher
    length = min(steps_left, MAX_STEPS_PER_CALL)
    while steps_left:
        batches = take_alike(prefetcher, min(steps_left, length))
        if not batches:
            break
        used, state = _over_batches(condition, body, state, filled(batches, length), len(batches))
        # Only a loop that can end early has to wait for its devices.
        if condition is not _always and used < len(batches):
            prefetcher.put_back(batches[int(used) :])
            break
        steps_left -= len(batches)
    return state


def _always(state: object) -> bool:
    return True


_over_batches = jax.jit(over_batches, static_argnums=(0, 1), donate_argnums=2)
_while = jax.jit(lax.while_loop, static_argnums=(0, 1), donate_argnums=2)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _repeat(body: Callable[[_State], _State], state: _State, n: int) -> _State:
    return lax.fori_loop(0, n, lambda _, state: body(state), state)
