"""The colors on a profile's page, as numbers in the palette of `oarlock.html`."""

import zlib

from oarlock.html.charts import GRAY
from oarlock.profiler.analysis.sites import COPY, MEMORY_COPY_NAME

#: By the category of an operation, or by the part of a breakdown. What is alike in both, such as a
#: table lookup and "tables", has the same color.
_COLORS = {
    "matmul": 0,
    "convolution": 10,
    "elementwise": 2,
    "reduction": 6,
    "data movement": 9,
    "copy": 9,
    "gather": 8,
    "scatter": 7,
    "sort": 5,
    "table lookup": 1,
    "table update": 3,
    "collective": 4,
    "compute": 0,
    "tables": 1,
    "copies": 9,
    "collectives": 4,
    "input wait": 3,
    "compilation": 5,
}
_MUTED = GRAY, GRAY + 1, GRAY + 2


def color_of(name: str) -> int:
    """The color of a category or a part."""
    return _COLORS.get(name, GRAY)


def color_of_event(name: str) -> int:
    """The color of an event that is no operation.

    Most are muted, so that operations stand out, and they vary by name, so that neighbours differ.
    """
    if MEMORY_COPY_NAME.match(name):
        return _COLORS[COPY]
    muted = _MUTED[zlib.crc32(name.encode(errors="replace")) % len(_MUTED)]
    return _COLORS.get(name, muted)
