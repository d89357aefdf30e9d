"""Reads a list of Python's own text and numbers, such as a column of a request, at little cost.

A column of candidates has hundreds of values. That is too few to repay Arrow's cost for each call,
and too many to apply every rule to each.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.data.cells import Cells
from oarlock.data.spelling import are_canonical, canonical_value

_TYPES = {str, int, float, type(None)}
#: In a shorter list, it does not pay to look for repeats.
_MIN_DEDUPLICATED = 64


def plain_cells(values: Sequence[Any]) -> Cells | None:
    """Returns the values as canonical text, or None if any is of another type."""
    types = set(map(type, values))
    if not types <= _TYPES:
        return None
    if types == {str} and are_canonical(values):
        return Cells.from_list(list(values))
    # A large integer may equal a float that is spelled otherwise.
    if len(values) < _MIN_DEDUPLICATED or types >= {int, float}:
        return Cells.from_list(list(map(canonical_value, values)))
    distinct = dict.fromkeys(values)
    positions = dict(zip(distinct, range(len(distinct)), strict=True))
    codes = np.fromiter(map(positions.__getitem__, values), np.intp, len(values))
    return Cells(list(map(canonical_value, distinct)), codes)
