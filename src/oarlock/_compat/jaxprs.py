"""Reads and evaluates jaxprs, for the tracer and the cost model.

A jaxpr's attributes and the names of its equations' parameters are undocumented, and differ
between versions of JAX. The functions here give them stable names. Equations are told apart by
`equation.primitive.name`.
"""

import contextlib
import functools
import importlib.util
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeGuard, TypeVar

import jax
from jax.extend import core, source_info_util
from jax.sharding import Sharding

_T = TypeVar("_T")

Equation: TypeAlias = core.JaxprEqn
#: A closed jaxpr carries the values of its constants, and an open one does not.
OpenOrClosed: TypeAlias = core.Jaxpr | core.ClosedJaxpr
#: What a primitive takes or gives: an array, a Python scalar, a `jax.Ref` or a token. JAX has no
#: common type for these.
RuntimeValue: TypeAlias = Any

#: The primitive of a table kernel. Its parameter "portable" is a jaxpr of the XLA version.
KERNEL = "oarlock_kernel"
#: Primitives whose results hold whatever was in memory.
UNINITIALIZED = ("empty", "empty2")

#: Primitives that run one jaxpr once on their operands, and the parameter that holds the jaxpr.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
#: A user would rather see their own line that called one of these packages than a line inside it.
_LIBRARIES = (
    "oarlock",
    "flax",
    "equinox",
    "optax",
    "haiku",
    "keras",
    "chex",
    "jaxtyping",
    "wadler_lindig",
)


# The structure of a jaxpr.


def opened(jaxpr: OpenOrClosed) -> tuple[Any, list[RuntimeValue]]:
    """Returns the object with `constvars`, `invars`, `eqns` and `outvars`, and the constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def is_literal(variable: object) -> TypeGuard[core.Literal]:
    """Returns whether an operand is a constant, which has a `val` and cannot be hashed."""
    return isinstance(variable, core.Literal)


def inner_jaxprs(equation: Equation) -> list[core.Jaxpr]:
    """Returns every jaxpr among an equation's parameters, opened."""
    found = []
    for parameter in equation.params.values():
        for item in parameter if isinstance(parameter, tuple | list) else [parameter]:
            if isinstance(item, (core.Jaxpr, core.ClosedJaxpr)):
                found.append(opened(item)[0])
    return found


def called_jaxpr(equation: Equation) -> Any | None:
    """Returns the body of a jit, a remat, a custom derivative or the like, and otherwise None."""
    parameter = _CALLS.get(equation.primitive.name)
    return None if parameter is None else equation.params.get(parameter)


def bodies_of(equation: Equation) -> list[OpenOrClosed]:
    """Returns the jaxprs of a loop, a branch or a shard_map. A while loop's condition is last."""
    params = equation.params
    if equation.primitive.name == "while":
        return [params["body_jaxpr"], params["cond_jaxpr"]]
    return list(params["branches"]) if "branches" in params else [params["jaxpr"]]


def all_equations(jaxpr: OpenOrClosed) -> Iterator[Equation]:
    """Yields the equations in program order, each before those that are nested in it."""
    for equation in opened(jaxpr)[0].eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


# The parameters of particular primitives.


def scan_counts(equation: Equation) -> tuple[int, int]:
    """Returns how many of a scan's operands are constants, and how many after those are carried."""
    if "ft_in" in equation.params:
        constants, carried, _ = equation.params["ft_in"].unpack()
        return len(constants), len(carried)
    return equation.params["num_consts"], equation.params["num_carry"]


def while_counts(equation: Equation) -> tuple[int, int]:
    """Returns how many constants a while loop's condition has, and how many its body has.

    The loop's operands are those two groups of constants and then the carried values.
    """
    return equation.params["cond_nconsts"], equation.params["body_nconsts"]


def manual_axes(equation: Equation) -> dict[str, int]:
    """Returns the sizes of the mesh axes that a shard_map splits, by name, in the mesh's order."""
    mesh = equation.params["mesh"]
    manual = equation.params["newly_manual_axes"]
    return {name: size for name, size in mesh.shape.items() if name in manual}


def jit_shardings(equation: Equation) -> tuple[list[Sharding | None], list[Sharding | None]]:
    """Returns the shardings that a jit asks of its operands, and those it asks of its results.

    An entry is None where the jit leaves the choice open. For any other primitive both lists are
    empty.
    """
    if equation.primitive.name != "jit":
        return [], []

    def requested(parameter: str) -> list[Sharding | None]:
        shardings = equation.params.get(parameter, ())
        return [sharding if isinstance(sharding, Sharding) else None for sharding in shardings]

    return requested("in_shardings"), requested("out_shardings")


def donated_operands(equation: Equation) -> list[core.Var | core.Literal]:
    """Returns the operands whose buffers a jit may reuse."""
    flags = equation.params.get("donated_invars", ())
    pairs = zip(equation.invars, flags, strict=False)
    return [operand for operand, is_donated in pairs if is_donated]


def compiler_options(equation: Equation) -> dict[str, object]:
    """Returns the `compiler_options` that a jit was given."""
    return dict(equation.params.get("compiler_options_kvs", ()))


def static_arguments(function: Callable[..., object]) -> set[int | str]:
    """Returns the positions and names that a jitted function takes as static."""
    info = getattr(function, "_jit_info", None)
    return {*info.static_argnums, *info.static_argnames} if info else set()


def is_recomputation(equation: Equation) -> bool:
    """Returns whether this is a remat that a barrier keeps apart from the original computation."""
    if equation.primitive.name != "remat2":
        return False
    params = equation.params
    return params["differentiated"] and any(jax.tree.leaves(params["prevent_cse"]))


def has_effects(equation: Equation) -> bool:
    """Returns whether running it twice could be seen, as with a callback but not a collective."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


# Oarlock's own primitives.


def has_portable_form(equation: Equation) -> bool:
    """Returns whether this is a table kernel or a fused function. Both have a "portable" jaxpr."""
    return "portable" in equation.params


def table_operands(equation: Equation) -> int:
    """Returns how many of a kernel's first operands are arrays of its tables.

    The operand after them is the fence, a scalar that orders reads and writes.
    """
    shapes = (getattr(operand.aval, "shape", ()) for operand in equation.invars)
    return next(position for position, shape in enumerate(shapes) if not shape)


def written_rows(equation: Equation) -> Callable[..., list[jax.Array]] | None:
    """Returns a function that reads the rows which an update kernel wrote, and otherwise None.

    The function takes the kernel's operands, with the updated tables in place of the old ones.
    """
    return equation.params.get("written") if equation.primitive.name == KERNEL else None


# Evaluating equations.


@contextlib.contextmanager
def context_of(equation: Equation) -> Iterator[None]:
    """Gives whatever is traced meanwhile the equation's mesh, settings, source line and scope."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        yield


def apply(equation: Equation, operands: Sequence[RuntimeValue]) -> list[RuntimeValue]:
    """Returns an equation's results for the given operands. Call it within `context_of`.

    An enclosing shard_map must have `check_vma=False`, because the primitives that exist only for
    that check are replaced here by their plain forms.
    """
    primitive = equation.primitive
    params = equation.params
    if primitive.name == "pvary":
        return list(operands)
    if primitive.name == "psum_invariant":
        return jax.lax.psum(list(operands), params["axes"])
    if primitive.name == "all_gather_invariant":
        options = {"axis": params["all_gather_dimension"], "tiled": params["tiled"]}
        return jax.lax.all_gather(list(operands), params["axis_name"], **options)
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def cond_like(equation: Equation, index: jax.Array, branches: Sequence[Callable[[], _T]]) -> _T:
    """Rebuilds a `cond` with other branches. A choice by platform is still made when lowering."""
    platforms = equation.params.get("branches_platforms")
    if not platforms:
        return jax.lax.switch(index, branches)
    by_platform = {}
    for names, branch in zip(platforms, branches, strict=True):
        for name in names or ["default"]:
            by_platform[name] = branch
    return jax.lax.platform_dependent(**by_platform)


# Source locations.


class Frame(NamedTuple):
    """One entry of a Python call stack."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Origin:
    """Where an equation came from. An operation of the backward pass has its forward line.

    Attributes:
        frames: The call stack, innermost first, without the frames of JAX, the standard library
            and the tracer.
        scopes: The names from `jax.named_scope`, outermost first.
        backward: Whether it belongs to a backward pass.
        differentiated: Whether it was traced under `jvp` or `grad`, for the value or for the
            derivative.
    """

    frames: tuple[Frame, ...] = ()
    scopes: tuple[str, ...] = ()
    backward: bool = False
    differentiated: bool = False

    @property
    def frame(self) -> Frame:
        """The innermost line that the user wrote, or failing that the innermost of a library."""
        libraries = _package_folders(*_LIBRARIES)
        for frame in self.frames:
            if not frame.file.startswith(libraries):
                return frame
        return self.frames[0] if self.frames else Frame("", 0, "")

    @property
    def scope(self) -> str:
        """The scopes as one path, such as "encoder/attention"."""
        return "/".join(self.scopes)


def origin_of(equation: Equation, outer: Origin | None = None) -> Origin:
    """Returns where an equation came from.

    Args:
        equation: Any equation.
        outer: The origin of the equation that encloses it. JAX records only the part of the stack
            and of the scopes that lies inside the enclosing one.
    """
    if outer is None:
        outer = Origin()
    stack = equation.source_info.name_stack.stack
    scopes = [entry.name for entry in stack if type(entry).__name__ == "Scope"]
    transforms = [entry.name for entry in stack if type(entry).__name__ != "Scope"]
    return Origin(
        frames=(*_frames_of(equation), *outer.frames),
        scopes=(*outer.scopes, *scopes),
        backward=outer.backward or "transpose" in transforms,
        differentiated=outer.differentiated or "jvp" in transforms,
    )


def _frames_of(equation: Equation) -> list[Frame]:
    traceback = equation.source_info.traceback
    if traceback is None:
        return []
    return [
        Frame(code.co_filename, traceback.code_addr2line(code, offset), code.co_name)
        for code, offset in zip(*traceback.raw_frames(), strict=True)
        if not _is_hidden(code.co_filename)
    ]


@functools.cache
def _is_hidden(file: str) -> bool:
    """Returns whether a source file belongs to JAX, the standard library or the tracer."""
    # Installed packages may lie inside the standard library's folder.
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    tracer = os.path.join(*_package_folders("oarlock"), "tracer", "")
    return is_standard or file.startswith((*_package_folders("jax"), tracer, "<frozen "))


@functools.cache
def _package_folders(*packages: str) -> tuple[str, ...]:
    """Returns the folders of those packages that are installed, each with a final separator."""
    specs = map(importlib.util.find_spec, packages)
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)
