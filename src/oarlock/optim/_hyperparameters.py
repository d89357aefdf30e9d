"""Hyperparameters, which are numbers or schedules: their checks, and their value at a step."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oarlock._compat import is_traced

#: A number, or a schedule: a function from the 0-based step to a number.
Scalar: TypeAlias = float | Callable[[Array], ArrayLike]
#: `c` for the range [-c, c], or (lower, upper), where None leaves that side open.
Bounds: TypeAlias = Scalar | tuple[Scalar | None, Scalar | None]
#: An optimizer's fields at one step, as attributes, with every schedule evaluated. It also has
#: `step`, and whatever values the optimizer derives from its fields.
Hyper: TypeAlias = SimpleNamespace


@dataclass(frozen=True)
class Range:
    """The values that a hyperparameter may take."""

    #: Completes the sentence "It must be ...".
    description: str
    contains: Callable[[float], bool]
    allows_schedule: bool = True


FINITE = Range("a finite number", lambda x: True)
NON_NEGATIVE = Range("at least 0", lambda x: x >= 0)
NON_POSITIVE = Range("at most 0", lambda x: x <= 0)
POSITIVE = Range("above 0", lambda x: x > 0)
FRACTION = Range("in [0, 1]", lambda x: 0 <= x <= 1)
BELOW_ONE = Range("in [0, 1)", lambda x: 0 <= x < 1)
# XLA flushes smaller float32 values to zero, and the first step would then be 0/0.
INITIAL_ACCUMULATOR = Range("above 0 (at least 1e-37)", lambda x: x >= 1e-37, allows_schedule=False)


def checked(what: str, value: Scalar, allowed: Range) -> Scalar:
    """Returns a number as a Python float, and a schedule or a traced scalar as it is.

    Raises:
        TypeError: If `value` is none of these. The message calls it `what`.
        ValueError: If a number is not finite or lies outside `allowed`.
    """
    if callable(value):
        if not allowed.allows_schedule:
            raise TypeError(f"{what} is used once, so it takes a number and not a schedule.")
        return value
    if is_traced(value):
        return value
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if isinstance(value, bool) or not is_scalar:
        raise TypeError(f"{what} must be a number or a function of the step, got {value!r}.")
    if not (math.isfinite(value) and allowed.contains(float(value))):
        raise ValueError(f"{what} must be {allowed.description}, got {value}.")
    return float(value)


def checked_bounds(what: str, bounds: Bounds | None) -> Bounds | None:
    """Like `checked`, for the limits of a clip. A pair comes back as a tuple."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list):
        return checked(what, bounds, POSITIVE)
    if len(bounds) != 2:
        raise ValueError(f"{what} must be a number or a (lower, upper) pair, got {bounds!r}.")
    lower, upper = (None if side is None else checked(what, side, FINITE) for side in bounds)
    if isinstance(lower, float) and isinstance(upper, float) and lower > upper:
        raise ValueError(f"{what} has its lower bound {lower} above its upper bound {upper}.")
    return lower, upper


def is_constant(value: object, constant: float) -> bool:
    """Whether a hyperparameter is known to equal `constant` at every step."""
    return isinstance(value, float) and value == constant


def value_at(what: str, value: Scalar, step: Array) -> Array | float:
    """Evaluates a schedule at `step`, in at least float32. Anything else is returned as it is."""
    if not callable(value):
        return value
    result = jnp.asarray(value(step))
    if result.shape != ():
        raise ValueError(f"The schedule for {what} must give a scalar, got shape {result.shape}.")
    return result.astype(jnp.promote_types(result.dtype, jnp.float32))


def bounds_at(what: str, bounds: Bounds | None, step: Array) -> tuple[Array | float, Array | float]:
    """Returns (lower, upper) at `step`, with an infinity for an open side."""
    if bounds is None:
        return -math.inf, math.inf
    if not isinstance(bounds, tuple):
        limit = value_at(what, bounds, step)
        return -limit, limit
    lower, upper = bounds
    return (
        -math.inf if lower is None else value_at(what, lower, step),
        math.inf if upper is None else value_at(what, upper, step),
    )
