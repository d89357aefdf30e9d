"""Lets arguments and results that are not arrays pass through JAX, and names those that are."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import jax
import numpy as np

from oarlock._base.types import PyTree

_T = TypeVar("_T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static(Generic[_T]):
    """Holds a value as part of a pytree's structure, so that JAX passes it along untouched."""

    value: _T
    #: Keeps 1, 1.0 and True apart in JAX's cache, though they are equal.
    value_type: type | None = None


def is_python_number(leaf: object) -> bool:
    return type(leaf) in (int, float, complex)


def wrap_static(tree: PyTree, *, numbers_are_arrays: bool) -> PyTree:
    """Wraps each leaf that is not an array in a `Static`."""

    def wrap(leaf: object) -> object:
        if isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf
        if numbers_are_arrays and is_python_number(leaf):
            return leaf
        return Static(leaf, type(leaf))

    return jax.tree.map(wrap, tree)


def unwrap_static(tree: PyTree) -> PyTree:
    """Replaces each `Static` by its value."""
    return jax.tree.map(
        lambda node: node.value if isinstance(node, Static) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Static),
    )


def positional_names(function: Callable[..., object], count: int) -> list[str]:
    """Returns names for the first `count` positional arguments. Extra ones are "args[0]" and on."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{i}]" for i in range(count - len(names))]
    return names[:count]


def leaf_names(name: str, tree: PyTree) -> list[str]:
    """Returns a name for each leaf of the pytree called `name`, such as "batch['price']"."""
    return [name + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
