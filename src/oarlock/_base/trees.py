"""Names for the leaves of a pytree."""

from collections.abc import Callable
from typing import Any

import jax


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves in order, each under its path."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf):
        if (name := name_of(path)) in named:
            raise ValueError(f"Two arrays have the name {name!r}. Rename one.")
        named[name] = leaf
    return named
