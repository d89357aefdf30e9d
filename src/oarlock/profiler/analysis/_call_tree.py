"""Which operations ran within which, so that a group's total time counts nothing twice.

A loop's total time includes its body's. So the total of a group that has both is not the sum of its
members' totals. It is the self time of all that ran in the group or within it, each counted once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from oarlock.profiler.analysis._runs import Operations, Runs
from oarlock.profiler.analysis.sites import ProgramKey, Site


@dataclass(eq=False, slots=True)
class _Call:
    """All runs of one site that have the same chain of operations around them.

    Calls are laid out along one axis, as in a flame graph. Each is as wide as its total time, and
    lies within its parent. So `start` is no time on the clock. The unit is picoseconds.
    """

    self_time: int = 0
    total_time: int = 0
    start: int = 0
    children: dict[Site, "_Call"] = field(default_factory=dict)


class CallTree:
    """The nesting of the operations of all hosts."""

    def __init__(self, hosts: Sequence[Operations]) -> None:
        self._root = _Call()
        #: Every call, each after its parent.
        self._calls = [self._root]
        self._calls_of_site: dict[Site, list[_Call]] = {}
        #: The sites that have any operation within them.
        self._enclosing_sites: set[Site] = set()
        if not any(_has_nesting(operations) for operations in hosts):
            return
        for operations in hosts:
            by_name = {(site.program_key, site.name): site for site in operations.sites}
            for runs in operations.runs:
                if runs.parent is None:
                    self._add_as_in_program(runs, operations.sites, by_name)
                else:
                    self._add_as_timed(runs, operations.sites)
        self._lay_out()

    def time_within(self, sites: Sequence[Site]) -> int:
        """The self time of the other operations that ran within any of these, in picoseconds."""
        if not self._enclosing_sites or self._enclosing_sites.isdisjoint(sites):
            return 0
        calls = [call for site in sites for call in self._calls_of_site[site]]
        covered = covered_until = 0
        for call in sorted(calls, key=lambda call: call.start):
            end = call.start + call.total_time
            covered += max(end - max(call.start, covered_until), 0)
            covered_until = max(covered_until, end)
        return covered - sum(call.self_time for call in calls)

    def _add_as_in_program(
        self, runs: Runs, sites: Sequence[Site], by_name: dict[tuple[ProgramKey, str], Site]
    ) -> None:
        """Puts each site within the instructions that are around it in its program."""
        time_by_site = np.bincount(runs.site, runs.self_time)
        for index in np.flatnonzero(np.bincount(runs.site)).tolist():
            site = sites[index]
            call = self._root
            for name in site.enclosing:
                # A loop has no event if it began before the capture.
                if (site.program_key, name) in by_name:
                    call = self._child(call, by_name[site.program_key, name])
            self._child(call, site).self_time += int(time_by_site[index])

    def _add_as_timed(self, runs: Runs, sites: Sequence[Site]) -> None:
        """Puts each run within its `parent`, which comes before it."""
        assert runs.parent is not None
        call_of_run: list[_Call] = []
        columns = runs.site.tolist(), runs.parent.tolist(), runs.self_time.tolist()
        for index, parent, self_time in zip(*columns, strict=True):
            call = self._child(self._root if parent < 0 else call_of_run[parent], sites[index])
            call.self_time += self_time
            call_of_run.append(call)

    def _child(self, parent: _Call, site: Site) -> _Call:
        child = parent.children.get(site)
        if child is None:
            child = parent.children[site] = _Call()
            self._calls.append(child)
            self._calls_of_site.setdefault(site, []).append(child)
        return child

    def _lay_out(self) -> None:
        for call in reversed(self._calls):
            call.total_time = call.self_time + sum(c.total_time for c in call.children.values())
        for call in self._calls:
            position = call.start
            for site, child in call.children.items():
                child.start = position
                position += child.total_time
                if child.children:
                    self._enclosing_sites.add(site)


def _has_nesting(operations: Operations) -> bool:
    in_time = any(runs.parent is not None for runs in operations.runs)
    return in_time or any(site.enclosing for site in operations.sites)
