"""How tables and ids are laid out. The engine follows these rules, and the planner uses them."""

import heapq
import math
from collections.abc import Sequence

from oarlock._base.tpu import LANES, WIDEST_UNCOPIED

#: The share of a padded list of ids that is not padding, on average over its bucket sizes.
USUAL_FILL = 0.85


def padded(count: int) -> int:
    """Powers of two from 1,024, and also their midpoints once padding starts to cost."""
    size = max(1024, 1 << (count - 1).bit_length())
    return size * 3 // 4 if size > 2**16 and count <= size * 3 // 4 else size


def capacity_for(expected: float, size: int) -> int:
    """Five deviations above the rows that an owner can expect from one device."""
    return min(size, math.ceil(expected + 5 * math.sqrt(expected)) + 1)


def owners_for(rows: Sequence[int], shards: int) -> list[int]:
    """A shard for each whole table: the largest goes first, each to the emptiest."""
    used, owners = [(0, shard) for shard in range(min(shards, len(rows)))], [0] * len(rows)
    for table in sorted(range(len(rows)), key=lambda table: -rows[table]):
        held, owners[table] = used[0]
        heapq.heapreplace(used, (held + rows[table], owners[table]))
    return owners


def pitch(width: int) -> int:
    """The lanes that a packed row takes."""
    return LANES // 2 if width <= LANES // 2 else -(-width // LANES) * LANES


def stored_width(width: int, platform: str) -> int:
    if platform != "tpu":
        return width
    if width > WIDEST_UNCOPIED:
        return pitch(width)
    return -(-width // 8) * 8 if width > 4 else 1 << (width - 1).bit_length()
