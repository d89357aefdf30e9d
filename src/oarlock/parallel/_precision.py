"""Arithmetic in bfloat16 over float32 master weights."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from oarlock._base.trees import cast
from oarlock._base.types import PyTree


def in_bfloat16(
    function: Callable[..., PyTree], argnums: int | Sequence[int] = 0
) -> Callable[..., PyTree]:
    """Make `function` read some of its arguments as bfloat16.

    Args:
        function: Takes and gives pytrees.
        argnums: The positional arguments whose float32 arrays are converted. Other dtypes and
            other arguments are left alone.

    Returns:
        A function whose bfloat16 results and whose gradients come back as float32, so that weights
        and optimizer state stay float32.

    Example:
        >>> import jax.numpy as jnp, oarlock as ol
        >>> halve = ol.parallel.in_bfloat16(lambda x: x / 2)
        >>> halve(jnp.float32(257))
        Array(128., dtype=float32)
    """
    chosen = {argnums} if isinstance(argnums, int) else set(argnums)

    @functools.wraps(function)
    def wrapper(*args: PyTree, **keywords: PyTree) -> PyTree:
        if not chosen <= set(range(len(args))):
            raise TypeError(
                f"argnums is {argnums}, but there are {len(args)} positional arguments."
            )
        narrowed = [
            cast(argument, jnp.float32, jnp.bfloat16) if position in chosen else argument
            for position, argument in enumerate(args)
        ]
        return cast(function(*narrowed, **keywords), jnp.bfloat16, jnp.float32)

    return wrapper
