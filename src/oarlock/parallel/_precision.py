"""Arithmetic in bfloat16 over float32 master weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


def in_bfloat16(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., Any]:
    """`function`, reading the float32 arrays in the arguments at `argnums` as bfloat16.

    Its bfloat16 results and its gradients come back as float32, so that weights and optimizer
    state stay float32. Other dtypes and other arguments are left alone.
    """
    chosen = {argnums} if isinstance(argnums, int) else set(argnums)

    @functools.wraps(function)
    def narrowed(*args: Any, **keywords: Any) -> Any:
        if not chosen <= set(range(len(args))):
            raise TypeError(
                f"argnums is {argnums}, but there are {len(args)} positional arguments."
            )
        own = (cast(x, jnp.float32, jnp.bfloat16) if i in chosen else x for i, x in enumerate(args))
        return cast(function(*own, **keywords), jnp.bfloat16, jnp.float32)

    return narrowed


def cast(tree: Any, source: Any, target: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return jnp.asarray(leaf, target) if getattr(leaf, "dtype", None) == source else leaf

    return jax.tree.map(convert, tree)
