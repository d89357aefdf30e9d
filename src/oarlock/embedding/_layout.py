"""The sizes of tables, batches and exchanges.

The engines allocate by these rules and the planner prices by them, so that the two agree.
"""

import heapq
import math
from collections.abc import Sequence

from oarlock._base.arithmetic import ceil_div
from oarlock._base.tpu import LANES, WIDEST_UNCOPIED

#: The share of a padded list of ids that is not padding, on average over the padded sizes.
USUAL_FILL = 0.85

_MIN_PADDED_SIZE = 1024
#: Above this size, padding to the next power of two costs more than another compilation does.
_FINER_PADDING_ABOVE = 2**16
#: A TPU pads the second to last axis of a tile to a multiple of this.
_SUBLANES = 8


def padded_size(ids: int) -> int:
    """The size that a list of ids is padded to, so that batches share a few compiled shapes.

    It is a power of two from 1,024 up or, for long lists, the midpoint between two of those.
    """
    size = max(_MIN_PADDED_SIZE, 1 << (ids - 1).bit_length())
    midpoint = size * 3 // 4
    return midpoint if size > _FINER_PADDING_ABOVE and ids <= midpoint else size


def exchange_capacity(expected_rows: float, size: int) -> int:
    """How many rows a device sends to one shard in a round, out of a list of `size` rows.

    It is five standard deviations above the expected count, so that one round is usually enough.
    """
    return min(size, math.ceil(expected_rows + 5 * math.sqrt(expected_rows)) + 1)


def assign_to_shards(table_rows: Sequence[int], shards: int) -> list[int]:
    """Returns a shard for each whole table. The largest goes first, each to the emptiest shard."""
    # A heap of (rows so far, shard).
    heap = [(0, shard) for shard in range(min(shards, len(table_rows)))]
    assigned = [0] * len(table_rows)
    for table in sorted(range(len(table_rows)), key=lambda table: -table_rows[table]):
        rows, shard = heap[0]
        assigned[table] = shard
        heapq.heapreplace(heap, (rows + table_rows[table], shard))
    return assigned


def packed_pitch(width: int) -> int:
    """The lanes that a row takes when it is packed for a TPU: 64, or a multiple of 128."""
    return LANES // 2 if width <= LANES // 2 else ceil_div(width, LANES) * LANES


def stored_width(width: int, platform: str) -> int:
    """The values that a row takes up in a device's memory, with its padding."""
    if platform != "tpu":
        return width
    if width > WIDEST_UNCOPIED:
        return packed_pitch(width)
    # The compiler stores a narrow table transposed, so its width is padded like a count of rows.
    if width > _SUBLANES // 2:
        return ceil_div(width, _SUBLANES) * _SUBLANES
    return 1 << (width - 1).bit_length()
