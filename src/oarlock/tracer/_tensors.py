"""Describes a graph's values as users see them: as tensors, each with a name and a level."""

from dataclasses import dataclass

from oarlock._compat import jaxprs
from oarlock.tracer._analysis import Analysis
from oarlock.tracer._graph import Op, Value, users_of
from oarlock.tracer._points import point_name

#: The primitives that each level adds. The lower its level, the likelier an operation is to make a
#: NaN or an infinity.
_PRIMITIVES_BY_LEVEL = {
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
_LEVELS = {name: level for level, names in _PRIMITIVES_BY_LEVEL.items() for name in names.split()}
#: The level of the arguments, and of every primitive that is not listed.
_DEFAULT_LEVEL = 2


@dataclass(frozen=True, kw_only=True)
class Tensor:
    """An argument of a traced function or a result of one of its operations.

    `Trace.tensors` lists all of them, whether they were traced or not.

    Attributes:
        name: Its key in `Trace.stats` and `Trace.values`. An argument is named by its path, as in
            "batch['x']", and a trace point by its name. Any other is named by its scope, primitive
            and number, as in "backward/head/div.6".
        op: Its operation's number in program order, to which `op_range` refers. The arguments take
            the first numbers.
        primitive: The name of JAX's primitive, or "argument". A table kernel is a "lookup", an
            "update" or a "fill".
        shape: Its shape. Inside a shard_map this is the shape of one shard.
        dtype: The name of its element type.
        file: The source file of the innermost line of your own that made it, or "" for an argument.
        line: The number of that line, or 0 for an argument.
        scope: The names from `jax.named_scope`, joined by slashes.
        backward: Whether it is computed only for a derivative.
        level: The lowest `level` that selects it, from 1 to 7.
        consumers: The numbers of the operations that take it.
        is_traced: Whether it was selected.
        reason: Why it was or was not selected.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> _, trace = ol.tracer.trace(lambda x: jnp.exp(x).reshape(2, 2))(jnp.ones(4))
        >>> for tensor in trace.tensors:
        ...     print(tensor.name, tensor.is_traced, tensor.reason)
        x True its level is 2
        exp.1 True its level is 1
        reshape.2 False its level, 6, is above 3
    """

    name: str
    op: int
    primitive: str
    shape: tuple[int, ...]
    dtype: str
    file: str
    line: int
    scope: str
    backward: bool
    level: int
    consumers: tuple[int, ...]
    is_traced: bool = False
    reason: str = ""


def primitive_label(op: Op) -> str:
    """Returns the primitive's name as users see it. Table kernels are named for what they do."""
    if op.primitive != jaxprs.KERNEL:
        return op.primitive
    if jaxprs.written_rows(op.equation) is not None:
        return "update"
    return "lookup" if jaxprs.table_operands(op.equation) else "fill"


def describe_tensors(analysis: Analysis) -> dict[Value, Tensor]:
    """Describes the arguments and the results of all simple operations, in program order."""
    graph = analysis.graph
    numbers = {value: number for number, value in enumerate(graph.arguments)}
    for op in graph.ops:
        if not op.bodies:
            numbers.update(dict.fromkeys(op.outputs, op.index))

    # Of the trace points that have one name, the first keeps it, and the others get a number.
    first_points: dict[str | None, Value] = {}
    for value in numbers:
        first_points.setdefault(point_name(value), value)

    tensors = {}
    for value, number in numbers.items():
        producer = value.producer
        origin = jaxprs.Origin() if producer is None else producer.origin
        primitive = "argument" if producer is None else primitive_label(producer)
        backward = producer is not None and analysis.is_backward(producer)
        name = value.name or point_name(value)
        if name is None:
            name = _numbered(_path(backward, origin.scope, primitive), number, value)
        elif first_points.get(name, value) is not value:
            name = _numbered(name, number, value)
        tensors[value] = Tensor(
            name=name,
            op=number,
            primitive=primitive,
            shape=tuple(getattr(value.aval, "shape", ())),
            dtype=str(getattr(value.aval, "dtype", value.aval)),
            file=origin.frame.file,
            line=origin.frame.line,
            scope=origin.scope,
            backward=backward,
            level=_LEVELS.get(primitive, _DEFAULT_LEVEL),
            consumers=tuple(user.index for user in users_of(value)),
        )
    return tensors


def _path(backward: bool, scope: str, primitive: str) -> str:
    path = f"{scope}/{primitive}" if scope else primitive
    return f"backward/{path}" if backward else path


def _numbered(name: str, number: int, value: Value) -> str:
    """Appends the operation's number, and the result's position if the operation has several."""
    op = value.producer
    if op is not None and len(op.outputs) > 1:
        return f"{name}.{number}:{op.outputs.index(value)}"
    return f"{name}.{number}"
