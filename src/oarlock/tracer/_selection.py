"""Names a program's tensors, and decides which of them are traced."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from oarlock._base.checks import matching
from oarlock._base.trees import name_of
from oarlock._compat import jaxprs
from oarlock.tracer._facts import Facts
from oarlock.tracer._graph import Op, Value, users_of
from oarlock.tracer._options import Options

_T = TypeVar("_T")
_POINT = "oarlock.tracer/"
_UNLISTED_LEVEL = 2
_BY_LEVEL = {
    1: """mul div dot_general conv_general_dilated exp log log1p pow sqrt rsqrt select_n reduce_prod
          lookup""",
    3: "add add_any reduce_sum cumsum psum psum_invariant reduce_scatter",
    4: "pad",
    5: "concatenate stack unstack split slice dynamic_slice dynamic_update_slice",
    6: """all_gather all_gather_invariant all_to_all broadcast_in_dim convert_element_type copy
          device_put gather name optimization_barrier ppermute pvary reshape reshard rev
          sharding_constraint squeeze stop_gradient tile transpose""",
    7: "iota axis_index",
}
_LEVELS = {name: level for level, names in _BY_LEVEL.items() for name in names.split()}


@dataclass(frozen=True, kw_only=True)
class Tensor:
    """An argument or an operation's result, and why it is or is not traced."""

    name: str
    #: Its operation's number in program order, which `op_range` refers to.
    op: int
    primitive: str
    #: Inside a shard_map, one shard's.
    shape: tuple[int, ...]
    dtype: str
    file: str
    line: int
    scope: str
    backward: bool
    level: int
    #: The numbers of the operations that take it.
    consumers: tuple[int, ...]
    is_traced: bool = False
    reason: str = ""


def point(value: _T, name: str) -> _T:
    """Mark an array, or each of a pytree's, to be traced under `name`. It compiles to nothing.

    If a function has trace points, only they are traced, and whatever `include` adds.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(
            f"A trace point's name must be a string, as in point(x, 'x'); got {name!r}."
        )

    def mark(path: Any, leaf: Any) -> Any:
        own = f"{_POINT}{name}/{name_of(path)}" if path else _POINT + name
        return checkpoint_name(leaf, own) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map_with_path(mark, value)


def primitive_of(op: Op) -> str:
    if op.primitive != jaxprs.KERNEL:
        return op.primitive
    if jaxprs.written_rows(op.equation) is not None:
        return "update"
    return "lookup" if jaxprs.table_operands(op.equation) else "fill"


def described(facts: Facts) -> dict[Value, Tensor]:
    """Every tensor in program order, before any selection."""
    graph = facts.graph
    numbered = [*enumerate(graph.arguments)]
    numbered += [(op.index, value) for op in graph.ops if not op.bodies for value in op.outputs]
    tensors: dict[Value, Tensor] = {}
    # A name that the user gave belongs to the first trace point that has it.
    owners = {_point_name(value): value for _, value in reversed(numbered)}
    for index, value in numbered:
        op = value.maker
        origin = op.origin if op else jaxprs.Origin()
        primitive = primitive_of(op) if op else "argument"
        backward = op is not None and facts.is_backward(op)
        name = value.name or _point_name(value)
        if name is None or owners.get(name, value) is not value:
            parts = ["backward" * backward, origin.scope, primitive] if name is None else [name]
            name = f"{'/'.join(filter(None, parts))}.{index}"
            name += f":{op.outputs.index(value)}" if op and len(op.outputs) > 1 else ""
        tensors[value] = Tensor(
            name=name,
            op=index,
            primitive=primitive,
            shape=tuple(getattr(value.aval, "shape", ())),
            dtype=str(getattr(value.aval, "dtype", value.aval)),
            file=origin.frame.file,
            line=origin.frame.line,
            scope=origin.scope,
            backward=backward,
            level=_LEVELS.get(primitive, _UNLISTED_LEVEL),
            consumers=tuple(user.index for user in users_of(value)),
        )
    return tensors


def selected(facts: Facts, options: Options) -> dict[Value, Tensor]:
    tensors = described(facts)
    names = [tensor.name for tensor in tensors.values()]
    primitives = sorted({tensor.primitive for tensor in tensors.values()})
    included = _named("include", options.include, names)
    excluded = _named("exclude", options.exclude, names)
    included_kinds = _of_kind("include_primitives", options.include_primitives, primitives)
    excluded_kinds = _of_kind("exclude_primitives", options.exclude_primitives, primitives)
    has_points = any(map(_point_name, tensors))
    first, last = options.op_range or (0, len(facts.graph.arguments) + len(facts.graph.ops))

    def decide(value: Value, tensor: Tensor) -> tuple[bool, str]:
        """The first rule that applies."""
        is_point = _point_name(value) is not None
        if reason := _why_never(facts, value):
            return False, reason
        if value not in facts.live and not is_point:
            return False, "no result depends on it"
        if tensor.name in included or tensor.primitive in included_kinds:
            return True, "included"
        if has_points and not is_point:
            return False, "not a trace point"
        if not first <= tensor.op <= last:
            return False, "outside op_range"
        if tensor.level > options.level and not is_point:
            return False, f"its level, {tensor.level}, is above {options.level}"
        if tensor.name in excluded or tensor.primitive in excluded_kinds:
            return False, "excluded"
        return True, "a trace point" if is_point else f"its level is {tensor.level}"

    decisions = {value: decide(value, tensor) for value, tensor in tensors.items()}
    return {
        value: dataclasses.replace(tensors[value], is_traced=is_traced, reason=reason)
        for value, (is_traced, reason) in decisions.items()
    }


def _why_never(facts: Facts, value: Value) -> str | None:
    aval, op = value.aval, value.maker
    if value in facts.tables:
        return "a table, which is never read whole"
    if not value.is_numbers:
        return "not numbers"
    if not aval.size or (op is not None and op.primitive in jaxprs.UNINITIALIZED):
        return "empty"
    tests = [o.bodies[1].ops for o in op.enclosing() if o.primitive == "while"] if op else []
    if op and any(test and op.index >= test[0].index for test in tests):
        return "in a while loop's condition"
    return None


def _point_name(value: Value) -> str | None:
    op = value.maker
    name = op.equation.params["name"] if op and op.primitive == "name" else None
    return name.removeprefix(_POINT) if isinstance(name, str) and name.startswith(_POINT) else None


def _named(option: str, pattern: str | None, names: list[str]) -> set[str]:
    return set() if pattern is None else matching(f"{option} pattern", pattern, names)


def _of_kind(option: str, pattern: str | None, primitives: list[str]) -> set[str]:
    found = set() if pattern is None else set(filter(re.compile(pattern).fullmatch, primitives))
    if pattern is not None and not found:
        raise ValueError(
            f"{option} {pattern!r} matches none of the function's primitives, which are "
            f"{', '.join(primitives)}."
        )
    return found
