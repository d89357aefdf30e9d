"""Names for the leaves of a pytree, and casts of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from oarlock._base.types import KeyPath, PyTree


def name_of(path: KeyPath) -> str:
    """A leaf's path as text, such as "layers/0/weight"."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: PyTree, is_leaf: Callable[[object], bool] | None = None) -> dict[str, Any]:
    """The leaves in order, each under the name of its path."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf):
        name = name_of(path)
        if name in named:
            raise ValueError(f"Two arrays have the name {name!r}. Rename one.")
        named[name] = leaf
    return named


def cast(tree: PyTree, source: DTypeLike, target: DTypeLike) -> PyTree:
    """The tree with its arrays of the dtype `source` converted to `target`."""

    def convert(leaf: object) -> object:
        return jnp.asarray(leaf, target) if getattr(leaf, "dtype", None) == source else leaf

    return jax.tree.map(convert, tree)
