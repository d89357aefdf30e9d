"""The cost of any JAX function, from its arguments' shapes."""

import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax

from oarlock._base.checks import check_integer, suggest
from oarlock._base.trees import name_of
from oarlock._compat import jaxprs, operations
from oarlock.cost import devices as _hardware
from oarlock.cost._graph import Graph, Node, Value
from oarlock.cost._lowering import lower
from oarlock.cost._memory import Held, Program
from oarlock.cost._records import Array, Buffer, Cost, Op
from oarlock.cost._sharding import partition
from oarlock.cost._time import Share, cached_shares, flops_of, shares
from oarlock.cost._trace import Builder, Recorded, split_of
from oarlock.cost.devices import Hardware, check_amount
from oarlock.cost.rates import unit_seconds
from oarlock.cost.traffic import DEFAULT_SKEW

#: glibc maps a larger block afresh for every call, and the kernel then zeroes its pages.
_LARGEST_REUSED_BLOCK = 2**25
#: In bytes. XLA splits a larger kernel between a CPU's threads.
_LARGEST_UNSHARED_KERNEL = 2**16


def estimate(
    fn: Callable[..., Any],
    *args: Any,
    hardware: Hardware | str | os.PathLike[str] = "local",
    donate_argnums: int | Sequence[int] = (),
    sizes: Mapping[str, int] | None = None,
    while_trips: int | None = None,
    skew: float = DEFAULT_SKEW,
) -> Cost:
    """What `jax.jit(fn)(*args)` would cost each device. Nothing is compiled or allocated.

    Args:
        args: Pytrees of arrays or of `jax.ShapeDtypeStruct`, whose shardings count. Other leaves
            are passed as they are.
        hardware: A name, a TOML file or a `Hardware`.
        donate_argnums: As for `jax.jit`. A jitted `fn` keeps its own.
        sizes: By name, values for the sizes of `jax.export.symbolic_shape`.
        while_trips: For each while loop whose trip count the program does not show.
        skew: The exponent of Zipf's law for the ids of an `Embedding`; 0 is uniform.
    """
    traced = Traced(fn, args, donate_argnums)
    return analyse(traced, _hardware.resolve(hardware), sizes, while_trips, skew)[0]


class Traced:
    """A function of the arrays among its arguments' leaves, and its jaxpr."""

    def __init__(self, fn: Any, args: Sequence[Any], donate_argnums: int | Sequence[int]) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function, got {type(fn).__name__}.")
        positions = donate_argnums if isinstance(donate_argnums, Sequence) else [donate_argnums]
        donated = {check_integer("donate_argnums", i, 0, len(args) - 1) for i in positions}
        paths, tree = jax.tree.flatten_with_path(args)
        leaves = [leaf for _, leaf in paths]
        own = [
            i for i, leaf in enumerate(leaves) if hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        ]

        def flat(*arrays: Any) -> list[Any]:
            given = dict(zip(own, arrays, strict=True))
            results = fn(
                *jax.tree.unflatten(tree, [given.get(*each) for each in enumerate(leaves)])
            )
            return list(filter(operations.is_jax_value, jax.tree.leaves(results)))

        self.function, self.arrays = flat, [leaves[i] for i in own]
        self.names = [f"argument {name_of(paths[i][0])}" for i in own]
        for name, array in zip(self.names, self.arrays, strict=True):
            if any(isinstance(size, int) and size < 0 for size in array.shape):
                raise ValueError(
                    f"The shape {array.shape} of {name} has a negative size. For an unknown one, "
                    "use jax.export.symbolic_shape."
                )
        closed = operations.traced(flat, self.arrays)
        inner = operations.donated_arguments(closed)
        self.donated = [n for n, i in enumerate(own) if paths[i][0][0].idx in donated or n in inner]
        self.jaxpr, self.constants = operations.without_dead_code(closed)


def analyse(
    traced: Traced,
    hardware: Hardware,
    sizes: Mapping[str, int] | None = None,
    while_trips: int | None = None,
    skew: float = DEFAULT_SKEW,
    recorded: Recorded | None = None,
) -> tuple[Cost, Counter[str]]:
    """With the cost comes what it uses of each resource."""
    sizes = {name: check_integer(f"The size {name!r}", n, 1) for name, n in (sizes or {}).items()}
    if while_trips is not None:
        check_integer("while_trips", while_trips, 0, 2**63)
    check_amount("skew", skew, 10)
    builder = Builder(hardware.platform, sizes, while_trips, recorded or {})
    graph = _graph(builder, traced)
    for name in sizes.keys() - builder.symbols:
        raise ValueError(f"No shape has the size {name!r}. {suggest(name, builder.symbols)}")
    unknowns = builder.unknowns + [
        f"The size {name!r} is counted as 1. Give sizes."
        for name in sorted(builder.symbols - sizes.keys())
    ]
    devices = partition(graph)
    for each in list(graph.graphs()):
        lower(each, hardware.platform)
    program = Program(graph, hardware.platform)
    hardware = _hardware.one_of(hardware, devices)
    tally = _Tally(hardware, skew, keeps_unrun=recorded is None)
    lines = list(tally.lines(program, Fraction(1)))
    unknowns += [
        f"{op.primitive} at {op.file}:{op.line} has no rule, so only its bytes are counted."
        for op, _ in lines
        if op.flops is None
    ]

    given = [*graph.inputs, *builder.constants.values()]
    made = program.peak()
    alive = [*(Held(value, None, program.bytes(value)) for value in given), *made]
    usage: Counter[str] = Counter()
    for line in lines:
        usage.update({resource: line.op.count * n for resource, n in line.share.usage.items()})
    ops = tuple(op for op, _ in lines)
    usage["fresh"] = sum(size for size in program.blocks(made) if size > _LARGEST_REUSED_BLOCK)
    usage["call"], usage["wake"] = 1, tally.largest > _LARGEST_UNSHARED_KERNEL
    fresh_s, call_s, wake_s = (
        usage[name] * unit_seconds(hardware)[name] for name in ("fresh", "call", "wake")
    )
    stored = [v for each in graph.graphs() for n in each.nodes if not n.is_view for v in n.outputs]
    peak = sum(held.bytes for held in alive)
    cost = Cost(
        hardware=hardware,
        flops=sum(op.flops or 0 for op in ops),
        bytes_accessed=sum(op.bytes_accessed for op in ops),
        time_s=sum(op.time_s for op in ops) + fresh_s + call_s + wake_s,
        compute_time_s=sum(op.compute_time_s for op in ops),
        memory_time_s=sum(op.memory_time_s for op in ops) + fresh_s,
        exchange_time_s=sum(op.count * share.exchange_s for op, share in lines),
        peak_memory_bytes=peak,
        worst_case_memory_bytes=max(peak, sum(map(program.bytes, [*given, *stored]))),
        best_case_memory_bytes=tally.largest,
        streaming_memory_bytes=tally.largest_streamed,
        alive_at_peak=tuple(map(_buffer, sorted(alive, key=lambda held: -held.bytes))),
        ops=ops,
        unknowns=tuple(dict.fromkeys(unknowns)),
    )
    return cost, usage


def _graph(builder: Builder, traced: Traced) -> Graph:
    inputs = [builder.value(variable.aval) for variable in traced.jaxpr.invars]
    for value, name, array in zip(inputs, traced.names, traced.arrays, strict=True):
        split = split_of(getattr(array, "sharding", None))
        value.name, value.split, value.is_placed = name, split or {}, split is not None
        builder.is_split |= bool(split)
    graph = builder.graph(
        inputs, lambda: builder.inline(traced.jaxpr, inputs, jaxprs.Origin(), traced.constants)
    )
    graph.in_place = pair_donations(inputs, graph.outputs, traced.donated)
    for to, of in graph.in_place.items():
        graph.outputs[to].split = graph.outputs[to].split or dict(inputs[of].split)
    return graph


def pair_donations(
    inputs: Sequence[Any], outputs: Sequence[Any], donated: list[int]
) -> dict[int, int]:
    """As JAX does it: each output takes the first free donated input of its shape and dtype."""
    free = defaultdict(list)
    for position in reversed(donated):
        free[inputs[position].shape, inputs[position].dtype].append(position)
    return {
        position: free[output.shape, output.dtype].pop()
        for position, output in enumerate(outputs)
        if free[output.shape, output.dtype]
    }


class _Line(NamedTuple):
    op: Op
    share: Share


class _Tally:
    def __init__(self, hardware: Hardware, skew: float, keeps_unrun: bool) -> None:
        self._hardware, self._skew, self._keeps_unrun = hardware, skew, keeps_unrun
        self._numbers = itertools.count()
        self.largest = self.largest_streamed = 0

    def lines(self, program: Program, count: Fraction) -> Iterator[_Line]:
        totals: dict[Node, Share] = {node: Share() for node in program.graph.nodes}
        numbers: dict[Node, int] = {}
        bodies = {}
        is_cpu = self._hardware.platform == "cpu"
        cached = cached_shares(program.kernels, self._hardware.cache_bytes * is_cpu)
        for kernel in program.kernels:
            number, bodies[kernel.root] = next(self._numbers), program.bodies[kernel]
            for node, share in shares(kernel, self._hardware, self._skew, cached[kernel]).items():
                totals[node] = totals.get(node, Share()) + share
                numbers[node] = number if node is kernel.root else numbers.get(node, number)
            read = [program.bytes(value) for value in kernel.reads if kernel.reads[value]]
            new = [v for v in kernel.root.outputs if v not in kernel.in_place]
            if not (kernel.root.bodies or any(map(kernel.can_overwrite, kernel.reads))):
                read.append(-sum(map(program.bytes, new)))
            self.largest = max(self.largest, needs := sum(map(abs, read)))
            self.largest_streamed = max(self.largest_streamed, needs - max([0, *read]))
        for node, share in totals.items():
            yield _Line(self._op(node, share, count, numbers.get(node)), share)
            counts = node.counts
            if counts is None and node.bodies:
                times = [sum(op.time_s for op, _ in self.lines(b, count)) for b in bodies[node]]
                counts = [Fraction(i == times.index(max(times))) for i in range(len(times))]
            for body, trips in zip(bodies.get(node, ()), counts or (), strict=True):
                if trips or self._keeps_unrun:
                    yield from self.lines(body, count * trips)

    def _op(self, node: Node, share: Share, count: Fraction, kernel: int | None) -> Op:
        flops, frame = flops_of(node, self._skew), node.origin.frame
        return Op(
            node.name,
            tuple(map(_array, node.inputs)),
            tuple(map(_array, node.outputs)),
            int(count) if count.denominator == 1 else float(count),
            None if flops is None else round(flops * count),
            round(share.bytes * count),
            float(count) * share.compute_s,
            float(count) * share.memory_s,
            float(count) * share.time_s,
            kernel,
            frame.file,
            frame.line,
            node.origin.scope,
            node.origin.backward,
        )


def _array(value: Value) -> Array:
    known = value.constant
    is_plain = isinstance(known, int | float) and math.isfinite(known)
    return Array(value.symbolic or value.shape, value.dtype, known if is_plain else None)


def _buffer(held: Held) -> Buffer:
    if held.maker is None:
        return Buffer(held.value.name, _array(held.value), held.bytes)
    frame = held.maker.origin.frame
    return Buffer(held.maker.name, _array(held.value), held.bytes, frame.file, frame.line)
