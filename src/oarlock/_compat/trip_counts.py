"""Reads the trip count of a while loop from its jaxprs, for the cost model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from oarlock._compat.jaxprs import opened, while_counts


class _Counter(NamedTuple):
    """A number that changes by the same amount in each trip. What is not known is None."""

    start: float | None
    step: float | None


_UNKNOWN = _Counter(None, None)


def counted_trips(equation: JaxprEqn, known: Sequence[float | None]) -> int | None:
    """The trips of a while loop that counts up or down to a constant, or else None.

    `known` has the value of each operand that is a known scalar, and None for the others.
    """
    condition, _ = opened(equation.params["cond_jaxpr"])
    if len(condition.eqns) != 1:
        return None
    (test,) = condition.eqns
    comparison = test.primitive.name
    if comparison not in ("lt", "le", "gt", "ge"):
        return None
    counters = dict(zip(condition.invars, _condition_inputs(equation, known), strict=True))
    operands = test.invars if comparison in ("lt", "le") else reversed(test.invars)
    # The loop goes on while `low` is below `high`.
    low, high = (
        _Counter(operand.val, 0)
        if isinstance(operand, Literal)
        else counters.get(operand, _UNKNOWN)
        for operand in operands
    )
    if low.start is None or low.step is None or high.start is None or high.step is None:
        return None
    closing_step = float(low.step) - float(high.step)
    if closing_step <= 0:
        return None
    steps_to_meet = (float(high.start) - float(low.start)) / closing_step
    if not math.isfinite(steps_to_meet):
        return None
    if comparison in ("lt", "gt"):
        return max(0, math.ceil(steps_to_meet))
    return max(0, math.floor(steps_to_meet) + 1)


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
        if equation.primitive.name in ("add", "sub") and equation.outvars[0] is after:
            left, right = equation.invars
            if left is before and isinstance(right, Literal) and not np.iscomplexobj(right.val):
                return float(right.val) if equation.primitive.name == "add" else -float(right.val)
    return None
