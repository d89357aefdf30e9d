"""The analysis of a whole profile, over all of its hosts.

`oarlock.profiler.Profile` is a `Summary` that can also print and write itself. The renderers take a
`Summary`, so that they need not import `Profile`.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.cost.devices import Hardware, matrix_rate
from oarlock.profiler.analysis._clock import OTHER_COPIES, OTHER_KERNELS, Clock
from oarlock.profiler.analysis._findings import findings
from oarlock.profiler.analysis._hardware import identify_device
from oarlock.profiler.analysis._operations import find_operations
from oarlock.profiler.analysis._runs import Operations
from oarlock.profiler.analysis._steps import Steps, find_steps
from oarlock.profiler.analysis._totals import SiteTotal, Totals
from oarlock.profiler.analysis.results import Breakdown, Group, Node, Op, Peaks, Step
from oarlock.profiler.analysis.sites import MATRIX_PRODUCTS
from oarlock.profiler.analysis.timeline import Row, rows_of_host
from oarlock.profiler.formats.trace import PS_PER_US, Trace

#: Hosts whose clocks differ by more than about 12 days are moved closer, so that times fit 64 bits.
_MAX_HOST_OFFSET_NS = 10**15


class _Host(NamedTuple):
    """One file's part of a profile.

    Attributes:
        offset_ps: When its trace begins, from the beginning of the earliest host's.
        prefix: What goes before the names of its devices. It is empty if there is only one host.
    """

    operations: Operations
    steps: Steps
    clock: Clock
    offset_ps: int
    prefix: str


class Summary:
    """Where the time in some traces went. Times are in microseconds.

    Args:
        path: Where the traces came from, for titles and errors.
        traces: One for each host.
        hardware: What to take the roofline from, or None for the device that the traces name.

    Attributes:
        path: As given.
        devices: The names of the devices that ran any operation.
        device_name: Their kind, such as "TPU v6 Lite" or "CPU".
        total_self_time_us: The self time of all operations, summed over the devices.
        ops: Each compiled instruction, or each kernel, with the costliest first.
        notes: Sentences about what was left out or assumed.

    Raises:
        ValueError: No operation ran on any host.
    """

    def __init__(self, path: str, traces: Sequence[Trace], hardware: Hardware | None) -> None:
        self.path = path
        self._files = [trace.file for trace in traces if trace.file is not None]
        found = [find_operations(trace) for trace in traces]
        self._hosts = _hosts_of([operations for operations in found if operations.runs])
        if not self._hosts:
            raise ValueError(
                f"No operation ran while {path} was captured. Capture while the job takes steps, "
                "and wait for their results with jax.block_until_ready before the capture ends."
            )
        self.devices = tuple(
            host.prefix + device for host in self._hosts for device in host.clock.devices
        )
        device = identify_device(self._hosts[0].operations)
        self.device_name = device.name
        self._hardware = device.hardware if hardware is None else hardware
        self._totals = Totals([(h.operations, h.steps) for h in self._hosts], self._hardware)
        self.total_self_time_us = self._totals.self_time_us
        self.ops: tuple[Op, ...] = self._totals.ops()

        notes = [note for trace in traces for note in trace.notes]
        notes += [f"Nothing ran on {each.trace.host}." for each in found if not each.runs]
        self.notes = tuple(dict.fromkeys(notes))

    @functools.cached_property
    def lines(self) -> tuple[Group, ...]:
        """The operations grouped by "file:line". Those without a source line are left out."""
        return self._totals.groups(lambda site: site.source)

    @functools.cached_property
    def framework_ops(self) -> tuple[Group, ...]:
        """The operations grouped by the framework's name for them, or else by the compiler's."""
        return self._totals.groups(lambda site: site.scope or site.name)

    @functools.cached_property
    def by_category(self) -> Node:
        """A tree with a branch for each category, such as "matmul", and operations as leaves."""
        return self._totals.tree(lambda site: [site.category])

    @functools.cached_property
    def by_program(self) -> Node:
        """A tree with a branch for each program, function and named scope."""
        return self._totals.tree(lambda site: site.scope_path)

    @functools.cached_property
    def breakdown(self) -> Breakdown:
        """What the time on the clock went to, from the first activity or step to the last."""
        return self._breakdown_of(self._time_by_part)

    @functools.cached_property
    def steps(self) -> tuple[Step, ...]:
        """The breakdown of each of the first host's steps, in order. There may be none."""
        host = self._hosts[0]
        times = host.clock.split(host.steps.start, host.steps.end)
        steps = []
        for i, count in enumerate(host.steps.counts.tolist()):
            scale = PS_PER_US * count * len(host.clock.devices)
            average = {part: float(times[part][i]) / scale for part in times}
            step = Step(
                **vars(self._breakdown_of(average)),
                number=host.steps.numbers[i],
                count=count,
                start_us=float((host.steps.start[i] + host.offset_ps) / PS_PER_US),
            )
            steps.append(step)
        return tuple(steps)

    @functools.cached_property
    def mean_step(self) -> Breakdown | None:
        """The breakdown of the average step, or None if there are no steps."""
        if not self.steps:
            return None
        counts = [step.count for step in self.steps]
        means = {}
        for field in dataclasses.fields(Breakdown):
            times = [getattr(step, field.name) for step in self.steps]
            if None not in times:
                means[field.name] = float(np.average(times, weights=counts))
        # A part that is unknown in the steps is None in the whole profile's breakdown too.
        return dataclasses.replace(self.breakdown, **means)

    @property
    def step_time_us(self) -> float | None:
        """The time of the median step, or None if there are no steps."""
        if not self.steps:
            return None
        times = [step.time_us for step in self.steps]
        counts = [step.count for step in self.steps]
        return float(np.quantile(times, 0.5, weights=counts, method="inverted_cdf"))

    @property
    def peaks(self) -> Peaks | None:
        """The limits of one device, or None if the hardware is unknown."""
        if self._hardware is None:
            return None
        dtypes = (total.site.dtype for total in self._matrix_products() if total.site.flops)
        return Peaks(
            name=self._hardware.name,
            flops_per_s=matrix_rate(self._hardware, next(dtypes, "bf16")),
            memory_bytes_per_s=self._hardware.memory_bytes_per_s,
        )

    @property
    def matrix_utilization(self) -> float | None:
        """The FLOPs of all matrix products, as a share of what the devices could do in that time.

        It is None if the hardware, or the FLOPs of any product, are unknown.
        """
        peaks = self.peaks
        if self._hardware is None or peaks is None or self.breakdown.time_us == 0:
            return None
        flops = 0
        for total in self._matrix_products():
            if total.site.flops is None:
                return None
            flops += total.occurrences * total.site.flops
        # Virtual CPU devices share the cores of their host.
        processors = len(self._hosts) if self._hardware.is_shared else len(self.devices)
        return flops / peaks.flops_per_s / processors / self.breakdown.time_us * 1e6

    @property
    def findings(self) -> tuple[str, ...]:
        """The three largest costs in words, and any other missing donation that takes time."""
        return findings(self._time_by_part, self._totals)

    @functools.cached_property
    def _time_by_part(self) -> dict[str, float]:
        """The microseconds of each part over the whole profile, averaged over the devices."""
        by_host = []
        for host in self._hosts:
            edges = np.concatenate([host.clock.span, host.steps.start, host.steps.end])
            by_host.append(host.clock.split(edges.min(keepdims=True), edges.max(keepdims=True)))
        return {
            part: float(sum(times[part][0] for times in by_host)) / PS_PER_US / len(self.devices)
            for part in by_host[0]
        }

    def _breakdown_of(self, times: Mapping[str, float]) -> Breakdown:
        """Turns the microseconds of each part that `Clock.split` gives into a breakdown."""
        knows_input_wait = any(host.clock.knows_input_wait for host in self._hosts)
        knows_compilation = any(host.clock.knows_compilation for host in self._hosts)
        return Breakdown(
            time_us=sum(times.values()),
            compute_us=times["compute"] + times[OTHER_KERNELS],
            tables_us=times["tables"],
            copies_us=times["copies"] + times[OTHER_COPIES],
            collectives_us=times["collectives"],
            input_wait_us=times["input_wait"] if knows_input_wait else None,
            compilation_us=times["compilation"] if knows_compilation else None,
            idle_us=times["idle"],
        )

    def _matrix_products(self) -> list[SiteTotal]:
        return [total for total in self._totals.by_site if total.site.category in MATRIX_PRODUCTS]


def site_totals(summary: Summary) -> Sequence[SiteTotal]:
    """The sums for each site, with the costliest first, for groupings that `Summary` lacks."""
    return summary._totals.by_site


def timeline_rows(summary: Summary) -> Iterator[Row]:
    """The rows of all hosts, with their times from the beginning of the earliest host's trace."""
    for host in summary._hosts:
        for row in rows_of_host(host.operations, is_cpu=summary.device_name == "CPU"):
            yield row._replace(process=host.prefix + row.process, start=row.start + host.offset_ps)


def _hosts_of(all_operations: Sequence[Operations]) -> list[_Host]:
    """Finds each host's steps, and lines the hosts up in time."""
    origins_ns = [operations.trace.origin_ns for operations in all_operations]
    earliest_ns = min((origin for origin in origins_ns if origin), default=0)
    hosts = []
    for operations, origin_ns in zip(all_operations, origins_ns, strict=True):
        offset_ns = min(origin_ns - earliest_ns, _MAX_HOST_OFFSET_NS) if origin_ns else 0
        prefix = f"{operations.trace.host} " if len(all_operations) > 1 else ""
        steps = find_steps(operations)
        hosts.append(_Host(operations, steps, Clock(operations), offset_ns * 1000, prefix))
    return hosts
