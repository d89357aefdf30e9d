"""Takes a traced function through the estimator's passes, and gathers the results in a `Cost`."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from oarlock._base.checks import check_integer
from oarlock.cost._checks import check_amount
from oarlock.cost._hardware import Hardware, per_device
from oarlock.cost._results import Buffer, Cost
from oarlock.cost.estimator._accounting import Accountant, Entry, describe_array
from oarlock.cost.estimator._builder import BuiltGraph, build_graph
from oarlock.cost.estimator._donations import missed_donation, updated_inputs
from oarlock.cost.estimator._graph import Graph, Value
from oarlock.cost.estimator._lowering import lower
from oarlock.cost.estimator._memory import Allocation, allocations_at_peak, fresh_bytes
from oarlock.cost.estimator._partitioning import partition
from oarlock.cost.estimator._program import Program
from oarlock.cost.estimator._recording import BodyCounts
from oarlock.cost.estimator._traced import Traced
from oarlock.cost.rates import unit_seconds
from oarlock.cost.traffic import DEFAULT_SKEW, MAX_SKEW

#: In bytes. XLA divides a kernel that reads and writes more than this between a CPU's threads.
_LARGEST_SINGLE_THREADED_KERNEL = 2**16


class Analysis(NamedTuple):
    cost: Cost
    #: The units of each resource that one call uses. Calibration fits the prices to these.
    usage: dict[str, float]


def analyse(
    traced: Traced,
    hardware: Hardware,
    sizes: Mapping[str, int] | None = None,
    while_trips: int | None = None,
    skew: float = DEFAULT_SKEW,
    recorded: BodyCounts | None = None,
    checks_donations: bool = False,
) -> Analysis:
    """What one call of a traced function costs each device.

    Args:
        traced: The function. It is left as it is, so it can be analysed again.
        hardware: The kind of device. Their number follows from the function's shardings.
        sizes: The numbers for symbolic sizes, by name.
        while_trips: The trips of each while loop whose count the program does not show.
        skew: The exponent of Zipf's law for the ids of table kernels.
        recorded: How often loops and branches ran in a real call. If it is given, operations that
            did not run are left out.
        checks_donations: Whether to fill in `Cost.missed_donations`, which can take a second
            analysis.
    """
    sizes = {name: check_integer(f"The size {name!r}", n, 1) for name, n in (sizes or {}).items()}
    if while_trips is not None:
        check_integer("while_trips", while_trips, 0, 2**63)
    check_amount("skew", skew, MAX_SKEW)

    built = build_graph(traced, hardware.platform, sizes, while_trips, recorded or {})
    # This comes first, since the passes rewrite the graph.
    updated = updated_inputs(built.graph) if checks_donations else []
    cost, usage = _analyse_graph(built, hardware, skew, lists_unrun=recorded is None)

    def cost_of(other: Traced) -> Cost:
        return analyse(other, hardware, sizes, while_trips, skew, recorded).cost

    missed = missed_donation(traced, updated, cost, cost_of)
    if missed is not None:
        cost = dataclasses.replace(cost, missed_donations=(missed,))
    return Analysis(cost, usage)


def _analyse_graph(
    built: BuiltGraph, hardware: Hardware, skew: float, lists_unrun: bool
) -> Analysis:
    graph = built.graph
    device = per_device(hardware, partition(graph))
    for each in list(graph.graphs()):
        lower(each, device.platform)
    program = Program(graph, device.platform)

    accountant = Accountant(device, skew, lists_unrun)
    entries = list(accountant.entries(program, Fraction(1)))
    ops = tuple(entry.op for entry in entries)

    given = [*graph.inputs, *built.constants]
    allocated = allocations_at_peak(program)
    alive = [*(Allocation(value, None, program.stored_bytes(value)) for value in given), *allocated]
    alive.sort(key=lambda allocation: allocation.bytes, reverse=True)
    peak_bytes = sum(allocation.bytes for allocation in alive)
    all_bytes = sum(map(program.stored_bytes, [*given, *_all_results(graph)]))

    # These are paid once for each call, and belong to no operation.
    wakes_threads = accountant.largest_kernel_bytes > _LARGEST_SINGLE_THREADED_KERNEL
    call_usage = {
        "fresh": fresh_bytes(program, allocated),
        "call": 1,
        "wake": 1 if wakes_threads else 0,
    }
    call_s = {name: units * unit_seconds(device)[name] for name, units in call_usage.items()}

    cost = Cost(
        hardware=device,
        flops=sum(op.flops or 0 for op in ops),
        bytes_accessed=sum(op.bytes_accessed for op in ops),
        time_s=sum(op.time_s for op in ops) + sum(call_s.values()),
        compute_time_s=sum(op.compute_time_s for op in ops),
        memory_time_s=sum(op.memory_time_s for op in ops) + call_s["fresh"],
        exchange_time_s=sum(entry.op.count * entry.cost.exchange_s for entry in entries),
        peak_memory_bytes=peak_bytes,
        worst_case_memory_bytes=max(peak_bytes, all_bytes),
        best_case_memory_bytes=accountant.largest_kernel_bytes,
        streaming_memory_bytes=accountant.largest_streamed_bytes,
        alive_at_peak=tuple(map(_describe_buffer, alive)),
        ops=ops,
        unknowns=tuple(dict.fromkeys(_unknowns(entries, built.guessed_sizes))),
    )
    return Analysis(cost, _total_usage(entries) | call_usage)


def _all_results(graph: Graph) -> list[Value]:
    """Every array that would be stored if nothing were fused."""
    nodes = [node for each in graph.graphs() for node in each.nodes]
    return [value for node in nodes if not node.is_view for value in node.outputs]


def _total_usage(entries: Sequence[Entry]) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for entry in entries:
        for resource, units in entry.cost.usage.items():
            total[resource] += entry.op.count * units
    return dict(total)


def _unknowns(entries: Sequence[Entry], guessed_sizes: Sequence[str]) -> Iterator[str]:
    """A sentence for each thing that had to be guessed or left out."""
    for node, op, _ in entries:
        if node.has_guessed_trips:
            yield f"The while loop at {op.file}:{op.line} is counted once. Give while_trips."
    for name in guessed_sizes:
        yield f"The size {name!r} is counted as 1. Give sizes."
    for _, op, _ in entries:
        if op.flops is None:
            source = f"{op.file}:{op.line}"
            yield f"{op.primitive} at {source} has no rule, so only its bytes are counted."


def _describe_buffer(allocation: Allocation) -> Buffer:
    array = describe_array(allocation.value)
    if allocation.producer is None:
        return Buffer(allocation.value.name, array, allocation.bytes)
    frame = allocation.producer.origin.frame
    return Buffer(allocation.producer.name, array, allocation.bytes, frame.file, frame.line)
