"""Adds up runs by operation, by line and in trees."""

import collections
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from oarlock.cost.devices import Hardware
from oarlock.profiler._results import Group, Node, Op
from oarlock.profiler._runs import Operations
from oarlock.profiler._sites import Site, has_roof
from oarlock.profiler._steps import Steps

_K = TypeVar("_K", bound=Hashable)


@dataclass(eq=False, slots=True)
class Total:
    site: Site
    occurrences: int = 0
    total_us: float = 0.0
    self_us: float = 0.0
    per_step_us: float = 0.0


class Totals:
    def __init__(
        self, hosts: Sequence[tuple[Operations, Steps]], hardware: Hardware | None
    ) -> None:
        by_site: dict[Site, Total] = {}
        for operations, steps in hosts:
            site, start, duration, own = (
                np.concatenate([runs[i] for runs in operations.runs]) for i in range(2, 6)
            )
            per_step = own * steps.contain(start) / max(steps.counts.sum(), 1)
            columns = [None, duration / 1e6, own / 1e6, per_step / 1e6]
            sums = zip(*(np.bincount(site, column).tolist() for column in columns), strict=True)
            for key, (count, total_us, self_us, step_us) in zip(
                operations.sites, sums, strict=True
            ):
                total = by_site.setdefault(key, Total(key))
                total.occurrences += count
                total.total_us += total_us
                total.self_us += self_us
                total.per_step_us += step_us
        self.all = sorted(by_site.values(), key=lambda total: -total.self_us)
        self.self_time_us = sum(total.self_us for total in self.all)
        self._hardware, self._has_steps = hardware, all(len(steps.start) for _, steps in hosts)
        self._known: dict[tuple[Total, ...], dict[str, Any]] = {}

    def ops(self) -> tuple[Op, ...]:
        ops, cumulative = [], 0.0
        for (program_id, program, name), totals in _grouped(self.all, _operation):
            main, figures = totals[0].site, self._figures(totals)
            cumulative += figures["share"]
            limits = self._limits(totals)
            ops.append(
                Op(
                    name=name,
                    **figures,
                    program=program,
                    program_id=program_id,
                    part=main.part,
                    scope=main.scope if all(t.site.scope == main.scope for t in totals) else None,
                    source=main.source,
                    is_inferred=main.is_inferred,
                    shape=main.shape,
                    bound=limits and ("compute" if limits[0] > limits[1] else "memory"),
                    cumulative_share=min(cumulative, 1.0),
                )
            )
        return tuple(ops)

    def groups(self, name_of: Callable[[Site], str | None]) -> tuple[Group, ...]:
        """Sites with no name are left out."""
        grouped = _grouped(self.all, name_of)
        return tuple(Group(name=name, **self._figures(totals)) for name, totals in grouped if name)

    def tree(self, path_of: Callable[[Site], Sequence[str]]) -> Node:
        """Its leaves are operations."""
        paths = {total: (*path_of(total.site), _operation(total.site)) for total in self.all}
        return self._node("all", self.all, paths, 0)

    def _node(
        self, name: str, totals: Sequence[Total], paths: dict[Total, tuple[Any, ...]], depth: int
    ) -> Node:
        groups = collections.defaultdict(list)
        for total in totals:
            groups[paths[total][depth]].append(total)
        children = [
            self._node(key, own, paths, depth + 1)
            if isinstance(key, str)
            else Node(name=key[2], **self._figures(own), children=())
            for key, own in groups.items()
        ]
        children.sort(key=operator.attrgetter("self_time_us"), reverse=True)
        return Node(name=name, **self._figures(totals), children=tuple(children))

    def _figures(self, totals: Sequence[Total]) -> dict[str, Any]:
        """Most groups recur, from one view to the next and down a tree's branch."""
        if (key := tuple(totals)) not in self._known:
            self._known[key] = self._add_up(totals)
        return self._known[key]

    def _add_up(self, totals: Sequence[Total]) -> dict[str, Any]:
        categories: dict[str, float] = {}
        occurrences, total_us, self_us, per_step_us = 0, 0.0, 0.0, 0.0
        flops: int | None = 0
        moved: int | None = 0
        for total in totals:
            site, count = total.site, total.occurrences
            categories[site.category] = categories.get(site.category, 0) + total.self_us
            occurrences += count
            total_us += total.total_us
            self_us += total.self_us
            per_step_us += total.per_step_us
            flops = None if flops is None or site.flops is None else flops + count * site.flops
            moved = None if moved is None or site.bytes is None else moved + count * site.bytes
        limits = self._limits(totals)
        return {
            "category": max(categories, key=categories.__getitem__),
            "occurrences": occurrences,
            "total_time_us": total_us,
            "self_time_us": self_us,
            "share": self_us / (self.self_time_us or 1),
            "time_per_step_us": per_step_us if self._has_steps else None,
            "flops": flops,
            "bytes_accessed": moved,
            "roofline_share": limits[2] * 1e6 / self_us if limits and self_us else None,
        }

    def _limits(self, totals: Sequence[Total]) -> tuple[float, float, float] | None:
        """The least seconds for the arithmetic, for the memory traffic, and for both."""
        if self._hardware is None:
            return None
        arithmetic = memory = both = 0.0
        for total in totals:
            site = total.site
            if site.flops is None or site.bytes is None or not has_roof(site.name, site.category):
                return None
            own = (
                total.occurrences * site.flops / self._hardware._matrix_rate(site.dtype),
                total.occurrences * site.bytes / self._hardware.memory_bytes_per_s,
            )
            arithmetic, memory, both = arithmetic + own[0], memory + own[1], both + max(own)
        return (arithmetic, memory, both) if both else None


def _operation(site: Site) -> tuple[str | None, str | None, str]:
    return site.program_id, site.program, site.name


def _grouped(totals: Iterable[Total], key: Callable[[Site], _K]) -> list[tuple[_K, list[Total]]]:
    """The costliest first."""
    groups = collections.defaultdict(list)
    for total in totals:
        groups[key(total.site)].append(total)
    return sorted(groups.items(), key=lambda item: -sum([total.self_us for total in item[1]]))
