"""Decides which of a program's tensors are traced, and gives the reason for each decision."""

import dataclasses
import re

from oarlock._base.checks import matching
from oarlock._compat import jaxprs
from oarlock.tracer._analysis import Analysis
from oarlock.tracer._graph import Op, Value
from oarlock.tracer._options import Options
from oarlock.tracer._points import point_name
from oarlock.tracer._tensors import Tensor, describe_tensors


def select_tensors(analysis: Analysis, options: Options) -> dict[Value, Tensor]:
    """Returns every tensor in program order, with its `is_traced` and `reason` filled in.

    Raises:
        ValueError: If one of the options' patterns matches nothing.
    """
    tensors = describe_tensors(analysis)
    names = [tensor.name for tensor in tensors.values()]
    primitives = sorted({tensor.primitive for tensor in tensors.values()})
    included_names = _match_names("include", options.include, names)
    excluded_names = _match_names("exclude", options.exclude, names)
    included_ops = _match_primitives("include_primitives", options.include_primitives, primitives)
    excluded_ops = _match_primitives("exclude_primitives", options.exclude_primitives, primitives)
    has_points = any(map(point_name, tensors))

    def decide(value: Value, tensor: Tensor) -> tuple[bool, str]:
        """Returns whether a tensor is traced, and why. The first rule that applies decides."""
        is_point = point_name(value) is not None
        obstacle = _why_untraceable(analysis, value)
        if obstacle is not None:
            return False, obstacle
        if value not in analysis.live and not is_point:
            return False, "no result depends on it"
        if tensor.name in included_names or tensor.primitive in included_ops:
            return True, "included"
        if has_points and not is_point:
            return False, "not a trace point"
        if options.op_range is not None:
            first, last = options.op_range
            if not first <= tensor.op <= last:
                return False, "outside op_range"
        if tensor.level > options.level and not is_point:
            return False, f"its level, {tensor.level}, is above {options.level}"
        if tensor.name in excluded_names or tensor.primitive in excluded_ops:
            return False, "excluded"
        return True, "a trace point" if is_point else f"its level is {tensor.level}"

    decided = {}
    for value, tensor in tensors.items():
        is_traced, reason = decide(value, tensor)
        decided[value] = dataclasses.replace(tensor, is_traced=is_traced, reason=reason)
    return decided


def _why_untraceable(analysis: Analysis, value: Value) -> str | None:
    """Returns why no option can select a value, or None if one can."""
    op = value.producer
    if value in analysis.tables:
        return "a table, which is never read whole"
    if not value.is_numeric:
        return "not numbers"
    if not value.aval.size or (op is not None and op.primitive in jaxprs.UNINITIALIZED):
        return "empty"
    if op is not None and _is_in_while_condition(op):
        return "in a while loop's condition"
    return None


def _is_in_while_condition(op: Op) -> bool:
    for outer in op.enclosing():
        if outer.primitive == "while":
            # The condition's operations are numbered after the body's.
            _, condition = outer.bodies
            if condition.ops and op.index >= condition.ops[0].index:
                return True
    return False


def _match_names(option: str, pattern: str | None, names: list[str]) -> set[str]:
    """Returns the names in which the pattern is found anywhere."""
    return set() if pattern is None else matching(f"{option} pattern", pattern, names)


def _match_primitives(option: str, pattern: str | None, primitives: list[str]) -> set[str]:
    """Returns the primitives that the pattern matches as a whole."""
    if pattern is None:
        return set()
    found = {primitive for primitive in primitives if re.fullmatch(pattern, primitive)}
    if not found:
        raise ValueError(
            f"{option} {pattern!r} matches none of the function's primitives, which are "
            f"{', '.join(primitives)}."
        )
    return found
