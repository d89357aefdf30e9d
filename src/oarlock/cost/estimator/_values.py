"""Describes the arrays of a jaxpr as values of a graph, with a number for each symbolic size."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var
from jax.sharding import NamedSharding

from oarlock._compat.abstract_tracing import Size, evaluate, shape_of, symbols_in
from oarlock.cost.estimator._graph import MeshAxis, Split, Value


class ValueFactory:
    """Makes values, and notes which symbolic sizes it has met.

    Args:
        sizes: The number for each name in a symbolic size. A name that is missing counts as 1.
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self.symbols: set[str] = set()

    def number(self, size: Size) -> int:
        """The number that a size stands for."""
        symbols = symbols_in(size)
        if not symbols:
            return int(size)
        self.symbols |= symbols
        return evaluate(size, {name: self._sizes.get(name, 1) for name in symbols})

    def value(self, variable: Var | Literal) -> Value:
        """A new value with the type of a jaxpr's variable."""
        shape = shape_of(variable)
        value = Value(tuple(map(self.number, shape)), _dtype_name(variable))
        if any(map(symbols_in, shape)):
            value.symbolic_shape = tuple(str(size) if symbols_in(size) else size for size in shape)
        # A type names only the explicit mesh axes that split its array.
        value.split = split_of(getattr(variable.aval, "sharding", None)) or {}
        return value

    def constant(self, variable: Var | Literal, array: object) -> Value:
        """A new value for a variable that always holds `array`."""
        value = self.value(variable)
        value.name = "a constant"
        value.split = split_of(getattr(array, "sharding", None)) or {}
        value.has_fixed_split = True
        is_on_host = isinstance(array, int | float | np.generic | np.ndarray)
        if is_on_host and value.shape == () and value.bytes:
            value.constant = np.asarray(array).item()
        return value


def split_of(sharding: object) -> Split | None:
    """How a sharding splits an array, or None if it names no mesh."""
    if not isinstance(sharding, NamedSharding):
        return None
    mesh_sizes = sharding.mesh.shape
    if not mesh_sizes:
        return {}
    split = {}
    for dimension, partition in enumerate(sharding.spec.partitions):
        names = partition if isinstance(partition, tuple) else (partition,)
        axes = [MeshAxis(name, mesh_sizes[name]) for name in names if mesh_sizes.get(name, 1) > 1]
        if axes:
            split[dimension] = tuple(axes)
    return split


def _dtype_name(variable: Var | Literal) -> str:
    """A name from which `rules.bits` can tell the width. A "token" takes no memory."""
    dtype = getattr(variable.aval, "dtype", None)
    if dtype is None or dtype == jax.dtypes.float0:
        return "token"
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        return f"key{8 * dtype.itemsize}"
    return dtype.name
