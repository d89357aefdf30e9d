"""Keeps the semantics of Flax NNX's variables, which a step changes in place and layers may share.

To JAX a variable is a pytree like any other. So a traced function would get a separate copy for
each reference to it, and whatever the function set would be dropped. The functions here restore
the sharing inside the trace, and report the changes so that the caller can apply them.

Flax is optional and is never imported here. If the user has not imported it, there are no
variables.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import jax

from oarlock._base.types import PyTree


class Variable(Protocol):
    """What the tracer uses of `flax.nnx.Variable`."""

    def update_from_state(self, state: "Variable", /) -> None: ...


def variables_in(tree: PyTree) -> list[Variable]:
    """Returns the variables in a pytree. One that is shared is listed once for each reference."""
    if "flax.nnx" not in sys.modules:
        return []
    return [node for node in jax.tree.leaves(tree, _is_variable) if _is_variable(node)]


def variable_paths(name: str, tree: PyTree) -> list[str]:
    """Returns a path that starts with `name` for each of `variables_in(tree)`."""
    ids = set(map(id, variables_in(tree)))
    nodes = jax.tree.leaves_with_path(tree, lambda node: id(node) in ids)
    return [name + jax.tree_util.keystr(path) for path, node in nodes if id(node) in ids]


def aliases_in(tree: PyTree) -> tuple[int, ...]:
    """Returns, for each of `variables_in(tree)`, the position of the first reference to it."""
    first_positions: dict[int, int] = {}
    return tuple(
        first_positions.setdefault(id(variable), position)
        for position, variable in enumerate(variables_in(tree))
    )


def call_and_collect_changes(
    function: Callable[..., PyTree],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    aliases: Sequence[int],
) -> tuple[PyTree, dict[int, Variable]]:
    """Calls a function on JAX's copy of its arguments, with variables shared as in the original.

    Args:
        function: The function.
        args: The copy of its positional arguments.
        kwargs: The copy of its keyword arguments.
        aliases: `aliases_in((args, kwargs))` of the original arguments.

    Returns:
        The function's result, and the variables that it set, by their positions among all.
    """
    variables = variables_in((args, kwargs))
    if variables:
        shared = (variables[position] for position in aliases)
        args, kwargs = jax.tree.map(
            lambda node: next(shared) if _is_variable(node) else node,
            (args, kwargs),
            is_leaf=_is_variable,
        )
    leaves_before = [jax.tree.leaves(variable) for variable in variables]
    result = function(*args, **kwargs)
    changes = {}
    for position, variable in enumerate(variables):
        if list(map(id, leaves_before[position])) != list(map(id, jax.tree.leaves(variable))):
            changes[position] = variable
    return result, changes


def apply_changes(tree: PyTree, changes: Mapping[int, Variable]) -> None:
    """Sets the variables in the original arguments to the states that the function gave them."""
    if not changes:
        return
    variables = variables_in(tree)
    for position, state in changes.items():
        variables[position].update_from_state(state)


def _is_variable(node: object) -> bool:
    return isinstance(node, sys.modules["flax.nnx"].Variable)
