"""Adds up the runs of operations: by site first, and then into operations, groups and trees."""

import collections
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict, TypeVar

import numpy as np

from oarlock.cost.devices import Hardware, matrix_rate
from oarlock.profiler.analysis._call_tree import CallTree
from oarlock.profiler.analysis._runs import Operations
from oarlock.profiler.analysis._steps import Steps
from oarlock.profiler.analysis.results import Group, Node, Op
from oarlock.profiler.analysis.sites import Site, has_roofline
from oarlock.profiler.formats.trace import PS_PER_US

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(eq=False, slots=True)
class SiteTotal:
    """The sums over all runs of one site, on all hosts. It is hashed by identity."""

    site: Site
    occurrences: int = 0
    self_us: float = 0.0
    per_step_us: float = 0.0


class _OpKey(NamedTuple):
    """What the sites of one operation have in common."""

    program_id: str | None
    program: str | None
    name: str

    @staticmethod
    def of(site: Site) -> "_OpKey":
        return _OpKey(site.program_id, site.program, site.name)


class _Figures(TypedDict):
    """The fields of a `Group`, apart from its name."""

    category: str
    occurrences: int
    total_time_us: float
    self_time_us: float
    share: float
    time_per_step_us: float | None
    flops: int | None
    bytes_accessed: int | None
    roofline_share: float | None


class _LeastTimes(NamedTuple):
    """The least time in which the hardware could do the work of some operations.

    Attributes:
        arithmetic_s: For their FLOPs alone.
        memory_s: For their bytes alone.
        overall_s: With each operation held to whichever of the two takes it longer.
    """

    arithmetic_s: float
    memory_s: float
    overall_s: float


class Totals:
    """The time and the work of a profile's operations, in any grouping.

    Args:
        hosts: The operations and the steps of each host.
        hardware: What the roofline is taken from, if it is known.

    Attributes:
        by_site: The total of each site, with the costliest first.
        self_time_us: The self time of all operations.
    """

    def __init__(
        self, hosts: Sequence[tuple[Operations, Steps]], hardware: Hardware | None
    ) -> None:
        self._hardware = hardware
        self._has_steps = all(len(steps.start) > 0 for _, steps in hosts)
        self._call_tree = CallTree([operations for operations, _ in hosts])
        self._figures_cache: dict[tuple[SiteTotal, ...], _Figures] = {}
        totals: dict[Site, SiteTotal] = {}
        for operations, steps in hosts:
            of_host = [totals.setdefault(site, SiteTotal(site)) for site in operations.sites]
            _add_runs(of_host, operations, steps)
        self.by_site = sorted(totals.values(), key=lambda total: -total.self_us)
        self.self_time_us = sum(total.self_us for total in self.by_site)

    def ops(self) -> tuple[Op, ...]:
        """A row for each instruction or kernel, with the costliest first."""
        ops = []
        cumulative_share = 0.0
        for key, totals in _group_by(self.by_site, _OpKey.of):
            site = totals[0].site
            figures = self._figures(totals)
            cumulative_share += figures["share"]
            has_one_scope = all(total.site.scope == site.scope for total in totals)
            ops.append(
                Op(
                    name=key.name,
                    **figures,
                    program=key.program,
                    program_id=key.program_id,
                    part=site.part,
                    scope=site.scope if has_one_scope else None,
                    source=site.source,
                    is_inferred=site.is_inferred,
                    shape=site.shape,
                    bound=self._bound(totals),
                    cumulative_share=min(cumulative_share, 1.0),
                    undonated_argument=site.undonated_argument,
                )
            )
        return tuple(ops)

    def groups(self, name_of: Callable[[Site], str | None]) -> tuple[Group, ...]:
        """A row for each name, with the costliest first. Sites that get no name are left out."""
        grouped = _group_by(self.by_site, name_of)
        return tuple(Group(name=name, **self._figures(totals)) for name, totals in grouped if name)

    def tree(self, path_of: Callable[[Site], Sequence[str]]) -> Node:
        """A tree whose leaves are operations. `path_of` names the branches that lead to each."""
        paths: dict[SiteTotal, Sequence[str | _OpKey]]
        paths = {total: (*path_of(total.site), _OpKey.of(total.site)) for total in self.by_site}
        return self._branch("all", self.by_site, paths, depth=0)

    def _branch(
        self,
        name: str,
        totals: Sequence[SiteTotal],
        paths: Mapping[SiteTotal, Sequence[str | _OpKey]],
        depth: int,
    ) -> Node:
        """The node for sites whose paths are equal up to `depth`."""
        by_next_key = collections.defaultdict(list)
        for total in totals:
            by_next_key[paths[total][depth]].append(total)
        children = []
        for key, members in by_next_key.items():
            if isinstance(key, _OpKey):
                children.append(Node(name=key.name, **self._figures(members), children=()))
            else:
                children.append(self._branch(key, members, paths, depth + 1))
        children.sort(key=operator.attrgetter("self_time_us"), reverse=True)
        return Node(name=name, **self._figures(totals), children=tuple(children))

    def _figures(self, totals: Sequence[SiteTotal]) -> _Figures:
        # Most groups recur, from one view to the next and down the branches of a tree.
        key = tuple(totals)
        figures = self._figures_cache.get(key)
        if figures is None:
            figures = self._figures_cache[key] = self._add_up(totals)
        return figures

    def _add_up(self, totals: Sequence[SiteTotal]) -> _Figures:
        time_by_category: dict[str, float] = collections.defaultdict(float)
        occurrences = 0
        self_us = per_step_us = 0.0
        flops: int | None = 0
        bytes_accessed: int | None = 0
        for total in totals:
            time_by_category[total.site.category] += total.self_us
            occurrences += total.occurrences
            self_us += total.self_us
            per_step_us += total.per_step_us
            flops = _add_work(flops, total.site.flops, total.occurrences)
            bytes_accessed = _add_work(bytes_accessed, total.site.bytes, total.occurrences)
        time_within = self._call_tree.time_within([total.site for total in totals])
        least = self._least_times(totals)
        return {
            "category": max(time_by_category, key=time_by_category.__getitem__),
            "occurrences": occurrences,
            "total_time_us": self_us + time_within / PS_PER_US,
            "self_time_us": self_us,
            "share": self_us / self.self_time_us if self.self_time_us else 0.0,
            "time_per_step_us": per_step_us if self._has_steps else None,
            "flops": flops,
            "bytes_accessed": bytes_accessed,
            "roofline_share": least.overall_s * 1e6 / self_us if least and self_us else None,
        }

    def _bound(self, totals: Sequence[SiteTotal]) -> str | None:
        least = self._least_times(totals)
        if least is None:
            return None
        return "compute" if least.arithmetic_s > least.memory_s else "memory"

    def _least_times(self, totals: Sequence[SiteTotal]) -> _LeastTimes | None:
        """It returns None unless the hardware and all of the work are known, and there is some."""
        hardware = self._hardware
        if hardware is None:
            return None
        arithmetic_s = memory_s = overall_s = 0.0
        for total in totals:
            site = total.site
            if site.flops is None or site.bytes is None:
                return None
            if not has_roofline(site.name, site.category):
                return None
            flops_s = total.occurrences * site.flops / matrix_rate(hardware, site.dtype)
            bytes_s = total.occurrences * site.bytes / hardware.memory_bytes_per_s
            arithmetic_s += flops_s
            memory_s += bytes_s
            overall_s += max(flops_s, bytes_s)
        return _LeastTimes(arithmetic_s, memory_s, overall_s) if overall_s else None


def _add_runs(totals: Sequence[SiteTotal], operations: Operations, steps: Steps) -> None:
    """Adds one host's runs to the totals, which are in the order of that host's sites."""
    site = np.concatenate([runs.site for runs in operations.runs])
    start = np.concatenate([runs.start for runs in operations.runs])
    self_time = np.concatenate([runs.self_time for runs in operations.runs])
    time_per_step = np.where(steps.contain(start), self_time, 0) / max(steps.counts.sum(), 1)

    occurrences = np.bincount(site).tolist()
    self_us = np.bincount(site, self_time / PS_PER_US).tolist()
    per_step_us = np.bincount(site, time_per_step / PS_PER_US).tolist()
    for i, total in enumerate(totals):
        total.occurrences += occurrences[i]
        total.self_us += self_us[i]
        total.per_step_us += per_step_us[i]


def _add_work(so_far: int | None, per_run: int | None, runs: int) -> int | None:
    """Adds to a count of FLOPs or bytes. One unknown term makes the whole sum unknown."""
    if so_far is None or per_run is None:
        return None
    return so_far + runs * per_run


def _group_by(
    totals: Iterable[SiteTotal], key_of: Callable[[Site], _Key]
) -> list[tuple[_Key, list[SiteTotal]]]:
    """Each key with its sites' totals, with the costliest group first."""
    groups = collections.defaultdict(list)
    for total in totals:
        groups[key_of(total.site)].append(total)
    return sorted(groups.items(), key=lambda item: -sum([total.self_us for total in item[1]]))
