"""Orders the points of a box into a ring, so that a ring collective takes one hop at each step.

This is a Hamiltonian cycle of a grid graph, and the same cycle as TensorFlow's device assignment
takes.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def ring(sizes: Sequence[int]) -> NDArray[np.int64]:
    """Lists the points of a box so that each is next to the one before, and the last to the first.

    A line, or a box with an odd side longer than 1, gets no ring. Its points are simply counted
    off, with x fastest.

    Args:
        sizes: The box's sizes along x, y and z.

    Returns:
        The coordinates, of shape [points, 3], starting from the origin.
    """
    long_axes = [axis for axis, size in enumerate(sizes) if size > 1]
    if len(long_axes) < 2 or any(sizes[axis] % 2 for axis in long_axes):
        return np.array([point[::-1] for point in np.ndindex(*sizes[::-1])])

    plane = _plane_without_origin(sizes[long_axes[0]], sizes[long_axes[1]])
    if len(long_axes) == 2:
        points = np.zeros((1 + len(plane), 3), np.int64)
        points[1:, long_axes] = plane
        return points

    # Climb through the planes, each in the opposite direction to the last. Then return to the start
    # through their origins, which were left out.
    depth = sizes[2]
    path = [(0, 0, 0)]
    for z in range(depth):
        path += [(x, y, z) for x, y in (plane[::-1] if z % 2 else plane)]
    path += [(0, 0, z) for z in range(depth - 1, 0, -1)]
    return np.array(path)


def _plane_without_origin(width: int, height: int) -> list[tuple[int, int]]:
    """Snakes up through all columns but the first, and comes back down the first."""
    columns = range(1, width)
    path = []
    for y in range(height):
        path += [(x, y) for x in (columns[::-1] if y % 2 else columns)]
    return path + [(0, y) for y in range(height - 1, 0, -1)]
