"""Traces a user's function into the flat form that the estimator works on."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Protocol, TypeAlias

import jax

from oarlock._base.checks import check_integer
from oarlock._base.trees import name_of
from oarlock._base.types import HostArray, PyTree
from oarlock._compat import abstract_tracing

#: A leaf of an argument that is traced. Any other leaf is passed to the function as it is.
ArrayArgument: TypeAlias = jax.Array | jax.ShapeDtypeStruct | HostArray


class Traced:
    """A function with its arguments flattened, and its jaxpr.

    Attributes:
        function: The function of just `arrays`, which returns the flat list of its array results.
        arrays: The leaves of the arguments that have a shape and a dtype.
        names: What reports call each of `arrays`, such as "argument 0/weights".
        argnums: For each of `arrays`, the position of the argument that it is a leaf of.
        donated: The positions in `arrays` of those that are donated.
        jaxpr: The closed jaxpr of `function`, without dead code.
    """

    def __init__(
        self, fn: Callable[..., object], args: Sequence[PyTree], donate_argnums: int | Sequence[int]
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function, got {type(fn).__name__}.")
        if not isinstance(donate_argnums, Sequence):
            donate_argnums = [donate_argnums]
        donated_argnums = {
            check_integer("donate_argnums", argnum, 0, len(args) - 1) for argnum in donate_argnums
        }
        paths_and_leaves, structure = jax.tree.flatten_with_path(args)
        leaves = [leaf for _, leaf in paths_and_leaves]
        array_indices = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]
        paths = [paths_and_leaves[index][0] for index in array_indices]

        def function(*arrays: jax.Array) -> list[jax.Array]:
            filled = list(leaves)
            for index, array in zip(array_indices, arrays, strict=True):
                filled[index] = array
            results = fn(*jax.tree.unflatten(structure, filled))
            return list(filter(abstract_tracing.is_jax_value, jax.tree.leaves(results)))

        self.function = function
        self.arrays: list[ArrayArgument] = [leaves[index] for index in array_indices]
        self.names = [f"argument {name_of(path)}" for path in paths]
        for name, array in zip(self.names, self.arrays, strict=True):
            _check_shape(name, array)
        closed = abstract_tracing.trace(function, self.arrays)
        self.jaxpr = abstract_tracing.without_dead_code(closed)
        self.argnums: list[int] = [path[0].idx for path in paths]
        donated = self._leaves_of(donated_argnums)
        # JAX ignores the donations of a jitted function that is called by another.
        if _is_jitted(fn):
            donated |= abstract_tracing.donated_arguments(closed)
        self.donated = sorted(donated)

    def donating(self, argnums: Collection[int]) -> "Traced":
        """The same function, with these arguments donated too."""
        other = copy.copy(self)
        other.donated = sorted(self._leaves_of(argnums).union(self.donated))
        return other

    def _leaves_of(self, argnums: Collection[int]) -> set[int]:
        return {position for position, argnum in enumerate(self.argnums) if argnum in argnums}


class _Typed(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Hashable: ...


def pair_donations(
    inputs: Sequence[_Typed], outputs: Sequence[_Typed], donated: Sequence[int]
) -> dict[int, int]:
    """The position of each output that reuses a donated input's memory, with that of the input.

    As in JAX, each output takes the first unused donated input that has its shape and dtype.
    """
    unused = defaultdict(list)
    for position in reversed(donated):
        unused[inputs[position].shape, inputs[position].dtype].append(position)
    pairs = {}
    for position, output in enumerate(outputs):
        candidates = unused[output.shape, output.dtype]
        if candidates:
            pairs[position] = candidates.pop()
    return pairs


def _is_jitted(fn: Callable[..., object]) -> bool:
    """Whether it comes from `jax.jit`, or from a library's version of that."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return hasattr(fn, "lower")


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _check_shape(name: str, array: ArrayArgument) -> None:
    if any(isinstance(size, int) and size < 0 for size in array.shape):
        raise ValueError(
            f"The shape {array.shape} of {name} has a negative size. For an unknown one, "
            "use jax.export.symbolic_shape."
        )
