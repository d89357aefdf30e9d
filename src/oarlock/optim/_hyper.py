"""Hyper-parameters: numbers or schedules, and the ranges that they must lie in."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from oarlock._compat import is_traced

#: A number, or a function from the 0-based step to a number.
Scalar: TypeAlias = float | Callable[[jax.Array], Any]
#: `c` for [-c, c], or (lower, upper) where None leaves that side open.
Bounds: TypeAlias = Scalar | tuple[Scalar | None, Scalar | None]


@dataclass(frozen=True)
class Range:
    description: str
    holds: Callable[[float], bool]
    schedulable: bool = True


ANY = Range("a finite number", lambda x: True)
NON_NEGATIVE = Range("at least 0", lambda x: x >= 0)
NON_POSITIVE = Range("at most 0", lambda x: x <= 0)
POSITIVE = Range("above 0", lambda x: x > 0)
FRACTION = Range("in [0, 1]", lambda x: 0 <= x <= 1)
BELOW_ONE = Range("in [0, 1)", lambda x: 0 <= x < 1)
# XLA flushes smaller float32 values to zero, and the first step would then be 0/0.
INITIAL = Range("above 0 (at least 1e-37)", lambda x: x >= 1e-37, schedulable=False)


def checked(what: str, value: Any, allowed: Range) -> Any:
    """`value` as a Python float, or unchanged if it is a schedule or a traced scalar."""
    if callable(value):
        if not allowed.schedulable:
            raise TypeError(f"{what} is used once, so it takes a number and not a schedule.")
        return value
    if is_traced(value):
        return value
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if isinstance(value, bool) or not is_scalar:
        raise TypeError(f"{what} must be a number or a function of the step, got {value!r}.")
    if not (math.isfinite(value) and allowed.holds(float(value))):
        raise ValueError(f"{what} must be {allowed.description}, got {value}.")
    return float(value)


def checked_bounds(what: str, bounds: Any) -> Any:
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list):
        return checked(what, bounds, POSITIVE)
    if len(bounds) != 2:
        raise ValueError(f"{what} must be a number or a (lower, upper) pair, got {bounds!r}.")
    lower, upper = (None if side is None else checked(what, side, ANY) for side in bounds)
    if isinstance(lower, float) and isinstance(upper, float) and lower > upper:
        raise ValueError(f"{what} has its lower bound {lower} above its upper bound {upper}.")
    return lower, upper


def value_at(what: str, value: Any, step: jax.Array) -> Any:
    if not callable(value):
        return value
    result = jnp.asarray(value(step))
    if result.shape != ():
        raise ValueError(f"The schedule for {what} must give a scalar, got shape {result.shape}.")
    return result.astype(jnp.promote_types(result.dtype, jnp.float32))


def bounds_at(what: str, bounds: Any, step: jax.Array) -> tuple[Any, Any]:
    """(lower, upper) at `step`, with infinity for an open side."""
    if bounds is None:
        return -math.inf, math.inf
    if not isinstance(bounds, tuple):
        limit = value_at(what, bounds, step)
        return -limit, limit
    lower, upper = (value_at(what, side, step) for side in bounds)
    return -math.inf if lower is None else lower, math.inf if upper is None else upper
