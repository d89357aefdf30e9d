"""Orders the points of a box so that each is next to the one before, and the last to the first."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def ring(sizes: Sequence[int]) -> NDArray[np.int64]:
    """[points, 3] for an (x, y, z) box. A line, or an odd side, is counted with x fastest."""
    long_axes = [axis for axis, size in enumerate(sizes) if size > 1]
    if len(long_axes) < 2 or any(sizes[axis] % 2 for axis in long_axes):
        return np.array([point[::-1] for point in np.ndindex(*sizes[::-1])])
    plane = _sweep(sizes[long_axes[0]], sizes[long_axes[1]])
    if len(long_axes) == 2:
        points = np.zeros((1 + len(plane), 3), np.int64)
        points[1:, long_axes] = plane
        return points
    out = [(x, y, z) for z in range(sizes[2]) for x, y in (plane[::-1] if z % 2 else plane)]
    home = [(0, 0, z) for z in range(sizes[2] - 1, 0, -1)]
    return np.array([(0, 0, 0), *out, *home])


def _sweep(width: int, height: int) -> list[tuple[int, int]]:
    """A plane less its origin: snake through all columns but the first, and come home down it."""
    columns = range(1, width)
    snake = [(a, b) for b in range(height) for a in (columns[::-1] if b % 2 else columns)]
    return snake + [(0, b) for b in range(height - 1, 0, -1)]
