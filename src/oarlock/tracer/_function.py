"""`trace`, which wraps a function so that each call returns a trace beside its result.

This module handles the Python side of a call. It separates arrays from static values, finds the
instrumented `Program` for that signature, and rebuilds the result from the program's flat outputs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax

from oarlock._base.types import PyTree
from oarlock._compat import is_traced, jaxprs
from oarlock._compat.jaxprs import RuntimeValue
from oarlock.tracer import _nnx
from oarlock.tracer._arguments import (
    Static,
    is_python_number,
    leaf_names,
    positional_names,
    unwrap_static,
    wrap_static,
)
from oarlock.tracer._options import Options
from oarlock.tracer._program import Program
from oarlock.tracer._trace import Statistics, Trace, changes_between

_Result = TypeVar("_Result")


def trace(
    fn: Callable[..., _Result],
    mode: str = "nan-inf",
    *,
    statistics: Sequence[str] | None = None,
    threshold: float = 0.5,
    per_shard: bool = False,
    level: int = 3,
    include: str | None = None,
    exclude: str | None = None,
    include_primitives: str | None = None,
    exclude_primitives: str | None = None,
    op_range: tuple[int, int] | None = None,
    blame: bool = True,
) -> Callable[..., tuple[_Result, Trace]]:
    """Compiles a function so that each call also records the values inside it.

    Wrap the outermost function, and wrap it once: it compiles once for each signature. Each call
    waits for the step to end. With several processes, all of them make the call, and all get the
    same trace.

    Args:
        fn: Anything that `jax.jit` could take. If it is jitted, it keeps its shardings, donation
            and static arguments. What it sets in Flax NNX variables among its arguments is set in
            yours.
        mode: What to record of each selected tensor. "nan-inf" is whether it has a NaN or an
            infinity, "norm" its L2 norm, "max-abs" its largest magnitude, and "summary" several
            statistics. "part-tensor" is three elements from each end of each axis, and
            "full-tensor" all of it. "history" lists the norms that moved since the last call.
        statistics: For "summary", some of "norm", "min", "max", "max-abs", "mean", "variance",
            "size" and "sparsity". None gives all of them.
        threshold: For "history", by how much a norm must move to be listed.
        per_shard: Whether to give each statistic as an array with one number for each shard.
            Otherwise the shards are merged exactly.
        level: Selects tensors by their kind of operation, from 0 for none to 7 for all. Level 3
            has the arithmetic, and no reshapes or casts.
        include: A regular expression. Tensors in whose names it is found are traced, besides those
            that the other options select.
        exclude: A regular expression. Tensors in whose names it is found are not traced, unless
            they are included.
        include_primitives: Like `include`, but it must match a primitive's whole name.
        exclude_primitives: Like `exclude`, but it must match a primitive's whole name.
        op_range: The numbers of the first and the last operation to trace.
        blame: Whether to find `Trace.first_bad`, for which all tensors count, selected or not.
            This keeps a copy of the donated arguments other than tables until the call returns.

    Returns:
        A function that takes the arguments of `fn` and returns `(result, trace)`. It raises a
        ValueError if a pattern matches nothing, and a TypeError if it is called under `jit`, `grad`
        or `vmap`.

    Raises:
        TypeError: If `fn` is not callable, or an option has the wrong type.
        ValueError: If an option has a value that is not allowed.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> traced = ol.tracer.trace(lambda x: 2 * x, "norm")
        >>> result, trace = traced(jnp.array([3.0, 4.0]))
        >>> result.tolist()
        [6.0, 8.0]
        >>> trace.stats
        {'x': {'norm': 5.0}, 'mul.1': {'norm': 10.0}}
    """
    if not callable(fn):
        raise TypeError(
            f"trace takes a function, as in trace(step)(*args); got {type(fn).__name__}."
        )
    options = Options(
        mode=mode,
        statistics=statistics,
        threshold=threshold,
        per_shard=per_shard,
        level=level,
        include=include,
        exclude=exclude,
        include_primitives=include_primitives,
        exclude_primitives=exclude_primitives,
        op_range=op_range,
        blame=blame,
    )
    return TracedFunction(fn, options)


class Specialization(NamedTuple):
    """What is built once for each signature."""

    program: Program
    #: Rebuilds the function's result and the changed NNX variables from the program's outputs.
    unflatten: Callable[[Sequence[RuntimeValue]], PyTree]


class TracedFunction:
    """A function whose calls return `(result, trace)`."""

    def __init__(self, function: Callable[..., PyTree], options: Options) -> None:
        self._function = function
        self._options = options
        self._static_arguments = jaxprs.static_arguments(function)
        # Python numbers are passed as arrays, so that a new value needs no new program. That stops
        # once the function turns out to need their values.
        self._numbers_are_arrays = True
        # This jit is never run, and serves only as a cache. JAX's own key covers all that tracing
        # depends on, such as the current mesh.
        self._specializations = jax.jit(self._build_specialization, static_argnums=2)
        self._num_calls = 0
        self._last_stats: dict[str, Statistics] = {}

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Trace]:
        specialization, arrays = self.specialize(*args, **kwargs)
        outputs, trace = specialization.program(arrays, self._num_calls)
        if self._options.mode == "history":
            changes = changes_between(self._last_stats, trace.stats, self._options.threshold)
            trace = dataclasses.replace(trace, changes=changes)
            self._last_stats |= trace.stats
        self._num_calls += 1
        result, changed_variables = unwrap_static(specialization.unflatten(outputs))
        _nnx.apply_changes((args, kwargs), changed_variables)
        return result, trace

    def specialize(
        self, *args: PyTree, **kwargs: PyTree
    ) -> tuple[Specialization, list[RuntimeValue]]:
        """Returns the specialization for these arguments, and the arrays to give its program."""
        leaves = jax.tree.leaves((args, kwargs))
        if any(map(is_traced, leaves)):
            raise TypeError(
                "A traced function returns its trace to Python, so it cannot be called under jit, "
                "grad or vmap. Trace the outermost function: trace(jax.grad(f))."
            )
        try:
            return self._look_up(args, kwargs, self._numbers_are_arrays)
        except (TypeError, ValueError, IndexError):
            if not (self._numbers_are_arrays and any(map(is_python_number, leaves))):
                raise
        # The function may need a number's value, for a shape or for an `if`.
        found = self._look_up(args, kwargs, numbers_are_arrays=False)
        self._numbers_are_arrays = False
        return found

    def _look_up(
        self, args: Sequence[PyTree], kwargs: dict[str, PyTree], numbers_are_arrays: bool
    ) -> tuple[Specialization, list[RuntimeValue]]:
        def wrap(argument: PyTree, *keys: int | str) -> PyTree:
            if self._static_arguments.isdisjoint(keys):
                return wrap_static(argument, numbers_are_arrays=numbers_are_arrays)
            return Static(argument, type(argument))

        # `static_argnums` may count from either end.
        wrapped_args = [wrap(arg, i, i - len(args)) for i, arg in enumerate(args)]
        wrapped_kwargs = {name: wrap(arg, name) for name, arg in kwargs.items()}
        aliases = _nnx.aliases_in((args, kwargs))
        cached = self._specializations.eval_shape(wrapped_args, wrapped_kwargs, aliases)
        return cached.value, jax.tree.leaves((wrapped_args, wrapped_kwargs))

    def _build_specialization(
        self, args: list[PyTree], kwargs: dict[str, PyTree], aliases: tuple[int, ...]
    ) -> Static[Specialization]:
        """Traces the function to a jaxpr, and instruments that."""

        def call(args: list[PyTree], kwargs: dict[str, PyTree]) -> PyTree:
            args, kwargs = unwrap_static((args, kwargs))
            outputs = _nnx.call_and_collect_changes(self._function, args, kwargs, aliases)
            return wrap_static(outputs, numbers_are_arrays=False)

        jaxpr, outputs = jax.make_jaxpr(call, return_shape=True)(args, kwargs)

        # The names follow the order in which JAX flattens pytrees, so a dict's keys are sorted.
        named_args = zip(positional_names(self._function, len(args)), args, strict=True)
        argument_names = []
        variable_paths = []
        for name, tree in [*named_args, *sorted(kwargs.items())]:
            argument_names += leaf_names(name, tree)
            variable_paths += _nnx.variable_paths(name, tree)
        result, changed_variables = outputs
        result_names = leaf_names("result", result)
        for position, variable in sorted(changed_variables.items()):
            result_names += leaf_names(variable_paths[position], variable)

        program = Program(jaxpr, argument_names, result_names, self._options)
        unflatten = functools.partial(jax.tree.unflatten, jax.tree.structure(outputs))
        return Static(Specialization(program, unflatten))
