"""Periods that are given as a number of steps or as a time."""

import math
import re
from typing import NamedTuple

from oarlock._base.checks import check_integer

_UNITS = {"s": 1, "m": 60, "h": 3600}
NEVER = 2**62


class Period(NamedTuple):
    steps: int = NEVER
    seconds: float = math.inf

    @staticmethod
    def parse(what: str, value: int | str) -> "Period":
        if not isinstance(value, str):
            return Period(steps=check_integer(what, value, 1))
        if value.isdecimal():
            return Period.parse(what, int(value))
        match = re.fullmatch(r"(\d+(?:\.\d+)?)([smh])", value)
        if not match or not float(match[1]):
            raise ValueError(
                f"{what} must be a number of steps, or a time such as 30s, 5m or 1h; got {value!r}."
            )
        return Period(seconds=float(match[1]) * _UNITS[match[2]])

    def steps_left(self, step: int) -> int:
        """Until the next multiple."""
        return self.steps - step % self.steps
