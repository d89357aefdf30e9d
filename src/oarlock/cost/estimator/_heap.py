"""Packs temporary buffers into one block, as XLA does. The gaps that remain take memory too."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

#: Only this many of the largest buffers are placed, since the work grows with the square of their
#: number.
_MAX_PLACED = 1000


class LiveRange(NamedTuple):
    """The size of a buffer, and the positions of the first and the last kernel that need it."""

    bytes: int
    first: int
    last: int


def packed_bytes(buffers: Iterable[LiveRange]) -> int:
    """The size of a block that holds all of the buffers, each at a fixed offset.

    The largest is placed first, and the longest-lived of equals. Each goes into the smallest gap
    that stays open for all of its life, or else on top.
    """
    by_priority = sorted(buffers, key=lambda buffer: (-buffer.bytes, buffer.first - buffer.last))
    # The buffers that have a place, with their offsets, lowest first.
    placed: list[tuple[int, LiveRange]] = []
    for buffer in by_priority[:_MAX_PLACED]:
        top = 0
        # The size and the offset of each gap that is large enough.
        gaps = []
        for offset, other in placed:
            if other.first <= buffer.last and buffer.first <= other.last:
                if offset - top >= buffer.bytes:
                    gaps.append((offset - top, top))
                top = max(top, offset + other.bytes)
        _, chosen_offset = min(gaps, default=(0, top))
        bisect.insort(placed, (chosen_offset, buffer))
    return max((offset + buffer.bytes for offset, buffer in placed), default=0)
