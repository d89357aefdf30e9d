"""Arithmetic on intervals of time that may overlap. Each is an entry in two arrays of integers."""

import heapq
from typing import NamedTuple

import numpy as np

from oarlock.profiler.formats.trace import Ints, Mask


class IntervalSet(NamedTuple):
    """A set of moments, as intervals that are in order and have gaps between them.

    Example:
        >>> import numpy as np
        >>> from oarlock.profiler.analysis.intervals import IntervalSet
        >>> busy = IntervalSet.of(np.array([0, 2, 8]), np.array([4, 5, 9]))
        >>> busy.start.tolist(), busy.end.tolist()
        ([0, 8], [5, 9])
        >>> busy.overlap(np.array([3]), np.array([10])).tolist()
        [3]
    """

    start: Ints
    end: Ints

    @staticmethod
    def of(start: Ints, end: Ints) -> "IntervalSet":
        """The moments that are in any of some intervals, which may be in any order."""
        order = np.argsort(start, kind="stable")
        start = start[order]
        latest_end = np.maximum.accumulate(end[order])
        follows_gap = np.ones(len(start), bool)
        follows_gap[1:] = start[1:] > latest_end[:-1]
        precedes_gap = np.append(follows_gap[1:], follows_gap[:1])
        return IntervalSet(start[follows_gap], latest_end[precedes_gap])

    @property
    def is_empty(self) -> bool:
        return len(self.start) == 0

    def union(self, other: "IntervalSet") -> "IntervalSet":
        """The moments that are in either set."""
        return IntervalSet.of(np.append(self.start, other.start), np.append(self.end, other.end))

    def overlap(self, start: Ints, end: Ints) -> Ints:
        """How much of each of some other intervals is in this set."""
        if self.is_empty:
            return np.zeros_like(start)
        cumulative_length = np.cumsum(self.end - self.start)

        def length_before(time: Ints) -> Ints:
            last_begun = np.searchsorted(self.start, time, "right") - 1
            still_to_come = np.maximum(self.end[last_begun] - time, 0)
            return np.where(last_begun < 0, 0, cumulative_length[last_begun] - still_to_come)

        return length_before(end) - length_before(start)


def parents(start: Ints, duration: Ints, can_enclose: Mask | None = None) -> Ints:
    """The index of the innermost interval around each interval, or -1 if there is none.

    The intervals must be sorted by start, and then with the longer first. If `can_enclose` is
    given, only the intervals that it marks can be parents.
    """
    parent = np.full(len(start), -1)
    end = start + duration
    if not (start[1:] < np.maximum.accumulate(end)[:-1]).any():
        return parent
    ends = end.tolist()
    enclosing: list[int] = []
    # An interval is placed by its middle, since rounding may push its end past its parent's.
    for index, middle in enumerate((start + duration // 2).tolist()):
        while enclosing and ends[enclosing[-1]] <= middle:
            enclosing.pop()
        if enclosing:
            parent[index] = enclosing[-1]
        if can_enclose is None or can_enclose[index]:
            enclosing.append(index)
    return parent


def subtract_children(time: Ints, parent: Ints) -> Ints:
    """Each interval's time less that of its children, given the result of `parents`."""
    remaining = time.copy()
    has_parent = parent >= 0
    np.subtract.at(remaining, parent[has_parent], time[has_parent])
    return np.maximum(remaining, 0)


def lanes(start: Ints, end: Ints) -> Ints:
    """Lays out intervals, which are sorted by start, each in the lowest free lane."""
    busy_until: list[tuple[int, int]] = []
    free_lanes: list[int] = []
    chosen = []
    for begins, ends in zip(start.tolist(), end.tolist(), strict=True):
        while busy_until and busy_until[0][0] <= begins:
            _, freed = heapq.heappop(busy_until)
            heapq.heappush(free_lanes, freed)
        lane = heapq.heappop(free_lanes) if free_lanes else len(busy_until)
        heapq.heappush(busy_until, (ends, lane))
        chosen.append(lane)
    return np.array(chosen, np.int64)


def nesting_lanes(start: Ints, end: Ints) -> Ints:
    """Like `lanes`, but intervals that nest properly share lane 0. The others get lanes from 1.

    The intervals must be sorted by start, and then with the longer first.
    """
    enclosing_ends: list[int] = []
    crossing = []
    for index, (begins, ends) in enumerate(zip(start.tolist(), end.tolist(), strict=True)):
        while enclosing_ends and enclosing_ends[-1] <= begins:
            enclosing_ends.pop()
        if enclosing_ends and enclosing_ends[-1] < ends:
            crossing.append(index)
        else:
            enclosing_ends.append(ends)
    chosen = np.zeros_like(start)
    chosen[crossing] = lanes(start[crossing], end[crossing]) + 1
    return chosen
