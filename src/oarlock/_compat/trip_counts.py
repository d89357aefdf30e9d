"""Reads the trip count of a while loop from its jaxprs, for the cost model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from oarlock._compat.jaxprs import opened, while_counts


class _Counter(NamedTuple):
    """A number that changes by the same amount in each trip. What is not known is None."""

    start: float | None
    step: float | None


def counted_trips(equation: JaxprEqn, known: Sequence[float | None]) -> int | None:
    """The trips of a while loop that counts in constant steps up to a constant, or else None.

    `known` has the value of each operand that is a known scalar, and None for the others.
    """
    condition, _ = opened(equation.params["cond_jaxpr"])
    if len(condition.eqns) != 1:
        return None
    (test,) = condition.eqns
    if test.primitive.name not in ("lt", "le"):
        return None
    counters = dict(zip(condition.invars, _condition_inputs(equation, known), strict=True))
    counter, limit = (
        _Counter(operand.val, 0) if isinstance(operand, Literal) else counters.get(operand)
        for operand in test.invars
    )
    if counter is None or counter.start is None or counter.step is None or counter.step <= 0:
        return None
    if limit is None or limit.start is None or limit.step != 0:
        return None
    steps_to_limit = (float(limit.start) - float(counter.start)) / float(counter.step)
    if not math.isfinite(steps_to_limit):
        return None
    if test.primitive.name == "lt":
        return max(0, math.ceil(steps_to_limit))
    return max(0, math.floor(steps_to_limit) + 1)


def _condition_inputs(equation: JaxprEqn, known: Sequence[float | None]) -> list[_Counter]:
    """What the condition gets: its own constants, and then the values that the loop carries."""
    condition_constants, body_constants = while_counts(equation)
    body, _ = opened(equation.params["body_jaxpr"])
    starts = known[condition_constants + body_constants :]
    carried = zip(starts, body.invars[body_constants:], body.outvars, strict=True)
    return [
        *(_Counter(value, 0) for value in known[:condition_constants]),
        *(_Counter(start, _step(body, before, after)) for start, before, after in carried),
    ]


def _step(body: Jaxpr, before: Var, after: Var | Literal) -> float | None:
    """The constant that the body adds to a carried value, if that is all that it does to it."""
    if after is before:
        return 0
    for equation in body.eqns:
        if equation.primitive.name == "add" and equation.outvars[0] is after:
            left, right = equation.invars
            if left is before and isinstance(right, Literal):
                return right.val
    return None
