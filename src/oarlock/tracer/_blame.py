"""Finds out why a step's result is not finite, by replaying the step with shadow arrays.

A healthy step should not pay for shadows, so they are computed only afterwards. A *replay* runs
the program again on the same arguments, with the results of whatever cannot be repeated read from
the step's tape. A diagnosis takes up to three of them:

1. The first finds the earliest cause that reaches a result. Its stamp names a site and a shard.
2. The second is focused on that stamp, like a conditional breakpoint. It records the operands and
   the loop iterations there, and finds the element.
3. If that element is an infinity, a third finds the first NaN that follows. It reuses the first
   one's compiled program.

A step that cannot be replayed carries the shadows itself, with every site watched.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock._base.types import HostArray
from oarlock._compat.elements import UNMARKED
from oarlock._compat.jaxprs import RuntimeValue
from oarlock.runtime.placing import to_host
from oarlock.tracer._analysis import Analysis
from oarlock.tracer._causes import CauseTracker
from oarlock.tracer._first_bad import FirstBad, Operand
from oarlock.tracer._graph import Op, Value, users_of
from oarlock.tracer._instrumentation import InstrumentedInterpreter
from oarlock.tracer._interpreter import Outcome
from oarlock.tracer._records import Event, OperandSummary, Record, Tape
from oarlock.tracer._sites import ELSEWHERE, STAMP_BITS, Site, Sites
from oarlock.tracer._tensors import primitive_label


class Findings(NamedTuple):
    """What a run with shadows returns."""

    #: The least cause in each of the program's results, or UNMARKED for a result that is finite.
    causes: Array
    #: The events of the watched sites, by their numbers.
    events: dict[int, Record[Event]]


class Blame:
    """Diagnoses the bad results of one program. With several processes, all must call it together.

    Args:
        analysis: The program's graph and its analyses.
        taped: The operations whose results a replay takes from the tape.
        result_names: A name for each of the program's results.
        failures: Receives the operations that a replay could not instrument, with the reasons.
    """

    def __init__(
        self,
        analysis: Analysis,
        taped: Collection[Op],
        result_names: Sequence[str],
        failures: dict[Op, str],
    ) -> None:
        self._analysis = analysis
        self._taped = taped
        self._result_names = result_names
        self._failures = failures
        self._sites = Sites(analysis)
        self._compiled_replay = jax.jit(self._replay, static_argnums=0)

    def tracker_for_all_sites(self) -> CauseTracker:
        """Returns the tracker for a step that cannot be replayed, and so must watch every site."""
        return CauseTracker(self._analysis, self._sites, watched=self._sites.all)

    def findings(self, tracker: CauseTracker, outcome: Outcome) -> Findings:
        """Reduces the outcome of a run with shadows to its findings, within that run's program."""
        results = self._analysis.graph.body.outputs
        causes = list(map(tracker.earliest, results, outcome.results))
        return Findings(jnp.array(causes, jnp.uint32), outcome.records.events)

    def diagnose(self, findings: Findings) -> FirstBad | None:
        """Returns the diagnosis of a step that watched every site, or None if nothing did harm."""
        causes = to_host(findings.causes)
        stamp = _earliest_stamp(causes)
        if stamp is None:
            return None
        return self._describe(stamp, causes, findings.events, position=int(ELSEWHERE))

    def diagnose_by_replay(self, arguments: Sequence[RuntimeValue], tape: Tape) -> FirstBad | None:
        """Replays a step, and returns its diagnosis, or None if nothing did harm.

        Args:
            arguments: The step's arguments, with None for each table that was donated.
            tape: The tape that the step recorded.
        """

        def replay(site: Site | None = None, stamp: int = 0, nans_only: bool = False) -> Findings:
            return self._compiled_replay(
                site, arguments, tape, np.uint32(stamp), np.bool_(nans_only)
            )

        causes = to_host(replay().causes)
        stamp = _earliest_stamp(causes)
        if stamp is None:
            return None

        site, _ = self._sites.decode(stamp)
        focused = replay(site, stamp)
        position = int(to_host(focused.causes).min() & STAMP_BITS)
        first_bad = self._describe(stamp, causes, focused.events, position)

        if first_bad.value is not None and math.isinf(first_bad.value):
            first_nan = self._source_line(replay(nans_only=True))
            first_bad = dataclasses.replace(first_bad, first_nan=first_nan)
        return first_bad

    def _replay(
        self,
        site: Site | None,
        arguments: Sequence[RuntimeValue],
        tape: Tape,
        stamp: Array,
        nans_only: Array,
    ) -> Findings:
        """Stages out a replay, which is focused on `stamp` if there is a `site`."""
        tracker = CauseTracker(
            self._analysis,
            self._sites,
            watched=[] if site is None else [site],
            focus=None if site is None else stamp,
            nans_only=nans_only,
        )
        interpreter = InstrumentedInterpreter(
            self._analysis, check_writes=True, tracker=tracker, taped=self._taped
        )
        outcome = interpreter.run_program(arguments, tape)
        self._failures.update(interpreter.failures)
        return self.findings(tracker, outcome)

    def _describe(
        self, stamp: int, causes: HostArray, events: Mapping[int, Record[Event]], position: int
    ) -> FirstBad:
        """Puts together all that is known about the cause with the given stamp.

        Args:
            stamp: The earliest cause's stamp.
            causes: The least cause in each of the program's results.
            events: The events of a run that watched the stamp's site.
            position: The flat position of the element at fault, or ELSEWHERE if it is not known.
        """
        site, shard = self._sites.decode(stamp)
        pairs = zip(self._result_names, causes, strict=True)
        bad_results = tuple(name for name, cause in pairs if cause != UNMARKED)
        first_bad = FirstBad(kind=site.kind, input=site.value.name, results=bad_results)
        first_bad = self._with_location(first_bad, site)
        record = events.get(self._sites.numbers[site])
        if record is not None:
            first_bad = _with_event(first_bad, site, record, stamp, shard, position)
        if site.value.mesh_axes():
            first_bad = dataclasses.replace(first_bad, shard=shard)
        return first_bad

    def _with_location(self, first_bad: FirstBad, site: Site) -> FirstBad:
        """Adds the operation to blame and its source line, and the name of a table that it read."""
        op = _op_to_blame(site)
        if op is None:
            return first_bad
        first_bad = dataclasses.replace(
            first_bad,
            file=op.origin.frame.file,
            line=op.origin.frame.line,
            scope=op.origin.scope,
            primitive=primitive_label(op),
            backward=self._analysis.is_backward(op),
        )
        if site.kind != "table":
            return first_bad
        tables = self._analysis.tables
        table = next(tables[operand] for operand in op.inputs if operand in tables)
        # To the user, the loop in which a sharded table's rows are exchanged is just a lookup.
        primitive = "lookup" if op.bodies else first_bad.primitive
        return dataclasses.replace(first_bad, input=table.name, primitive=primitive)

    def _source_line(self, findings: Findings) -> str | None:
        """Returns the "file:line" of a run's earliest cause, if it has one."""
        stamp = _earliest_stamp(to_host(findings.causes))
        if stamp is None:
            return None
        site, _ = self._sites.decode(stamp)
        op = _op_to_blame(site)
        return None if op is None else f"{op.origin.frame.file}:{op.origin.frame.line}"


def _earliest_stamp(causes: HostArray) -> int | None:
    earliest = causes.min(initial=UNMARKED)
    return None if earliest == UNMARKED else int(earliest & STAMP_BITS)


def _op_to_blame(site: Site) -> Op | None:
    """Returns the operation that made or read the bad value, or else the first that takes it."""
    if site.kind in ("made", "table"):
        return site.value.producer
    users = users_of(site.value)
    op = users[0] if users else site.value.producer
    # A constant is cast and broadcast before the operation that the user wrote takes it.
    while op is not None and op.primitive in ("convert_element_type", "broadcast_in_dim"):
        users = users_of(op.outputs[0])
        if not users or users[0].origin.frame != op.origin.frame:
            break
        op = users[0]
    return op


def _with_event(
    first_bad: FirstBad, site: Site, record: Record[Event], stamp: int, shard: int, position: int
) -> FirstBad:
    """Adds what the site recorded on the given shard, if its event is the one with this stamp."""
    # A record has one leading axis for each shard_map around its site.
    num_shard_axes = record.is_present.ndim

    def of_shard(array: Array) -> HostArray:
        return to_host(array).reshape(-1, *array.shape[num_shard_axes:])[shard]

    is_present, event = jax.tree.map(of_shard, record)
    if not is_present or event.stamp != stamp:
        return first_bad

    producer = site.value.producer
    pairs = zip([] if producer is None else producer.inputs, event.operands, strict=False)
    first_bad = dataclasses.replace(
        first_bad,
        iterations=tuple(map(int, event.iterations)),
        operands=tuple(_operand(value, summary) for value, summary in pairs if summary is not None),
        value=None if event.sample is None else float(event.sample),
    )
    if record.content.array is None or position >= ELSEWHERE:
        return first_bad

    index = tuple(map(int, np.unravel_index(position, site.value.aval.shape)))
    element = event.array[index]
    return dataclasses.replace(
        first_bad,
        index=index,
        value=float(abs(element) if element.imag else element.real),
        shard=None if num_shard_axes else _shard_holding(record.content.array, index),
    )


def _shard_holding(array: Array, index: tuple[int, ...]) -> int | None:
    """Returns the shard in which the compiler has put an element, or None if there is only one."""
    shard_shape = array.sharding.shard_shape(array.shape)
    if shard_shape == array.shape:
        return None
    grid = np.floor_divide(array.shape, shard_shape)
    return int(np.ravel_multi_index(tuple(np.floor_divide(index, shard_shape)), grid))


def _operand(value: Value, summary: OperandSummary) -> Operand:
    has_finite = summary.min <= summary.max
    return Operand(
        shape=value.aval.shape,
        dtype=str(value.aval.dtype),
        min=float(summary.min) if has_finite else None,
        max=float(summary.max) if has_finite else None,
        nans=int(summary.nans),
        infs=int(summary.infs),
        zeros=int(summary.zeros),
    )
