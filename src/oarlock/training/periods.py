"""Periods that are given as a number of steps or as a time."""

import math
import re
from typing import NamedTuple

from oarlock._base.checks import check_integer

#: A number of steps that no run reaches.
NEVER = 2**62
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600}


class Period(NamedTuple):
    """How often something is due. One of the fields is set, and the other means never."""

    steps: int = NEVER
    seconds: float = math.inf

    @staticmethod
    def parse(what: str, value: int | str) -> "Period":
        """Read a number of steps, or a time such as "30s". An error calls the value `what`."""
        if not isinstance(value, str):
            return Period(steps=check_integer(what, value, 1))
        if value.isdecimal():
            return Period.parse(what, int(value))
        match = re.fullmatch(r"(\d+(?:\.\d+)?)([smh])", value)
        if match is None or float(match[1]) == 0:
            raise ValueError(
                f"{what} must be a number of steps, or a time such as 30s, 5m or 1h; got {value!r}."
            )
        return Period(seconds=float(match[1]) * _SECONDS_BY_UNIT[match[2]])

    def steps_left(self, step: int) -> int:
        """How many steps follow `step` until the period is next due. It is at least 1."""
        return self.steps - step % self.steps
