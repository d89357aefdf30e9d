"""Trace points, by which users name the tensors that they want to see.

A point is JAX's `name` primitive, which lowers to nothing. A prefix tells the tracer's names apart
from those that a model gives to `checkpoint_name` for its own purposes.
"""

from typing import TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from oarlock._base.trees import name_of
from oarlock.tracer._graph import Value

_Tree = TypeVar("_Tree")
_PREFIX = "oarlock.tracer/"


def point(value: _Tree, name: str) -> _Tree:
    """Marks an array, or each array of a pytree, to be traced under a name of your choice.

    If a function has trace points, only they are traced, and whatever `include` adds. A point
    compiles to nothing, so it can stay in a model that is not being traced.

    Args:
        value: An array or a pytree. Leaves that are not JAX arrays are left alone.
        name: The tensor's name in a trace. The leaves of a pytree are named "name/path".

    Returns:
        `value`, unchanged.

    Raises:
        TypeError: If `name` is not a string, or is empty.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> def model(x):
        ...     hidden = ol.tracer.point(2 * x, "hidden")
        ...     return hidden.sum()
        >>> _, trace = ol.tracer.trace(model, "max-abs")(jnp.array([1.0, -3.0]))
        >>> trace.stats
        {'hidden': {'max-abs': 6.0}}
    """
    if not isinstance(name, str) or not name:
        raise TypeError(
            f"A trace point's name must be a string, as in point(x, 'x'); got {name!r}."
        )

    def mark(path: tuple[object, ...], leaf: object) -> object:
        if not isinstance(leaf, jax.Array):
            return leaf
        leaf_name = f"{name}/{name_of(path)}" if path else name
        return checkpoint_name(leaf, _PREFIX + leaf_name)

    return jax.tree.map_with_path(mark, value)


def point_name(value: Value) -> str | None:
    """Returns the name that `point` gave to a value of the graph, or None if it is no point."""
    op = value.producer
    if op is None or op.primitive != "name":
        return None
    name = op.equation.params["name"]
    if isinstance(name, str) and name.startswith(_PREFIX):
        return name.removeprefix(_PREFIX)
    return None
