"""The interpreter that adds the tracer's operations to a program.

It has four kinds of instrumentation, and a run switches on those that it needs:

- Recording: each value is offered to a recorder, which may take its statistics or its elements.
- Checking writes: the rows that are written to a table are read back and tested for NaNs and
  infinities, since the table as a whole is too large to test.
- Following causes: each value gets a shadow that says where its NaNs and infinities began.
- Taping: the results of operations that cannot be run twice are saved. A replay reads them from
  the tape and skips those operations, as a record-and-replay debugger does with system calls.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock._compat import elements, jaxprs
from oarlock._compat.jaxprs import RuntimeValue
from oarlock.tracer._analysis import Analysis
from oarlock.tracer._causes import CauseTracker
from oarlock.tracer._graph import Body, Op, Value
from oarlock.tracer._interpreter import (
    Activation,
    Counters,
    Interpreter,
    Outcome,
    Shadowed,
    first_line,
)
from oarlock.tracer._records import Record, Records, Tape, TapeEntry
from oarlock.tracer._statistics import has_non_finite
from oarlock.tracer._tables import partial_writes

#: Is shown a value and its array, and may add to the records.
RecordHook: TypeAlias = Callable[[Value, Array, Records], None]

_EMBEDDING_FOLDER = str(Path(__file__).parent.parent / "embedding")


class InstrumentedInterpreter(Interpreter):
    """Stages out one instrumented run of a program.

    Args:
        analysis: The program's graph and its analyses.
        record: Is called for each argument and for each result of a simple operation.
        check_writes: Whether to count the writes that leave a NaN or an infinity in a table.
        tracker: Computes the shadows, or None to follow no causes.
        taped: The operations whose results go on the tape, or in a replay come from it.
    """

    def __init__(
        self,
        analysis: Analysis,
        *,
        record: RecordHook = lambda value, array, records: None,
        check_writes: bool = False,
        tracker: CauseTracker | None = None,
        taped: Collection[Op] = (),
    ) -> None:
        super().__init__(analysis.tables)
        self._graph = analysis.graph
        self._record = record
        self._checks_writes = check_writes and bool(analysis.tables)
        self._tracker = tracker
        self._taped = taped
        self._is_replay = False

    def run_program(self, arguments: Sequence[RuntimeValue], tape: Tape | None = None) -> Outcome:
        """Evaluates the whole graph. With the tape of an earlier run, this is a replay of it."""
        self._is_replay = tape is not None
        zero = jnp.int32(0)
        counters = Counters(
            ticks=None if self._tracker is None else zero,
            bad_writes=zero if self._checks_writes else None,
        )
        activation = Activation(counters, {} if tape is None else tape)
        inputs = []
        for value, array in zip(self._graph.arguments, arguments, strict=True):
            self._record(value, array, activation.records)
            inputs.append(self._shadow_input(value, array, activation))
        return self.run(self._graph.body, inputs, activation)

    def load_constant(self, value: Value, activation: Activation) -> Shadowed:
        return self._shadow_input(value, value.constant, activation)

    def cross_boundary(self, value: Value, content: Shadowed) -> Shadowed:
        if self._tracker is None:
            return content
        return content._replace(causes=self._tracker.materialize(value, content))

    def evaluate(self, op: Op, operands: list[Shadowed], activation: Activation) -> list[Shadowed]:
        if op not in self._taped:
            return super().evaluate(op, operands, activation)
        if self._is_replay:
            arrays, wrote_non_finite = activation.tape[op.index].content
            return self._shadow_results(op, operands, arrays, wrote_non_finite, activation)

        writes_before = activation.counters.bad_writes
        results = super().evaluate(op, operands, activation)
        writes_after = activation.counters.bad_writes
        arrays = [
            result.array if value.is_array and value not in self.tables else None
            for value, result in zip(op.outputs, results, strict=True)
        ]
        wrote_non_finite = None
        if writes_after is not writes_before:
            assert writes_before is not None and writes_after is not None
            wrote_non_finite = writes_after > writes_before
        activation.records.tape[op.index] = Record(np.True_, TapeEntry(arrays, wrote_non_finite))
        return results

    def bind(self, op: Op, operands: list[Shadowed], activation: Activation) -> list[Shadowed]:
        arrays = [operand.array for operand in operands]
        bad_writes = activation.counters.bad_writes
        if bad_writes is not None and self._writes_to_table(op):
            results, wrote_non_finite = _checked_write(op, arrays, bad_writes)
            bad_writes = bad_writes + wrote_non_finite
            activation.counters = activation.counters._replace(bad_writes=bad_writes)
        else:
            results = jaxprs.apply(op.equation, arrays)
            wrote_non_finite = None
        for value, array in zip(op.outputs, results, strict=True):
            self._record(value, array, activation.records)
        return self._shadow_results(op, operands, results, wrote_non_finite, activation)

    def _writes_to_table(self, op: Op) -> bool:
        return any(target in self.tables for target, _ in partial_writes(op))

    def _shadow_input(self, value: Value, array: RuntimeValue, activation: Activation) -> Shadowed:
        if self._tracker is None:
            return Shadowed(array)
        return Shadowed(array, self._tracker.of_input(value, array, activation))

    def _shadow_results(
        self,
        op: Op,
        operands: list[Shadowed],
        results: list[RuntimeValue],
        wrote_non_finite: Array | None,
        activation: Activation,
    ) -> list[Shadowed]:
        """Pairs each of an operation's results with its causes."""
        has_tables = any(value in self.tables for value in (*op.inputs, *op.outputs))
        has_floats = op.primitive in elements.REFERENCES or any(v.is_inexact for v in op.outputs)
        if self._tracker is None or not (has_tables or has_floats):
            return list(map(Shadowed, results))
        if not has_tables:
            try:
                causes = self._tracker.by_element(op, operands, results, activation)
                return list(map(Shadowed, results, causes))
            except Exception as error:
                # The rule for tables is coarse, but it suits any operation.
                self.failures[op] = first_line(error)
        causes = self._tracker.by_array(op, operands, results, wrote_non_finite, activation)
        return list(map(Shadowed, results, causes))


def unrepeatable_ops(analysis: Analysis, body: Body, donated: Collection[Value]) -> list[Op]:
    """Returns the operations that a replay must take from the tape.

    These are the operations with effects, and those that need a table which the step has consumed.

    Args:
        analysis: The program's graph and its analyses.
        body: Where to look, with all that is nested in it.
        donated: The arguments that are donated.
    """
    found = []
    for op in body.ops:
        needs_table = any(analysis.tables.get(v) in donated for v in (*op.inputs, *op.outputs))
        if op.bodies and not (needs_table and _is_exchange_loop(op)):
            for inner in op.bodies:
                found += unrepeatable_ops(analysis, inner, donated)
        elif needs_table or jaxprs.has_effects(op.equation):
            found.append(op)
    return found


def _is_exchange_loop(op: Op) -> bool:
    """Returns whether this is the loop in which the shards of a table exchange ids in rounds.

    The number of rounds is not known in advance, so the tape takes that loop as one operation.
    """
    frames = op.origin.frames
    return op.primitive == "while" and bool(frames) and frames[0].file.startswith(_EMBEDDING_FOLDER)


def _checked_write(
    op: Op, operands: list[RuntimeValue], bad_writes: Array
) -> tuple[list[Array], Array]:
    """Runs a write to a table. Returns its results, and whether it wrote a NaN or an infinity."""
    equation = op.equation
    if op.primitive == "dynamic_update_slice":
        return jaxprs.apply(equation, operands), has_non_finite(operands[1])

    # The tables come first. The next operand is a kernel's fence or a scatter's indices.
    tables = operands[: len(op.outputs)]
    first, *others = operands[len(op.outputs) :]
    # XLA copies a table unless each read of it comes before the next write. This zero depends on
    # the checks so far, so adding it to an operand makes the write wait for their reads.
    zero = jnp.minimum(bad_writes, 0).astype(first.dtype)
    arguments = [first + zero, *others]
    updated = jaxprs.apply(equation, [*tables, *arguments])

    read_back: Callable[..., object] | None = jaxprs.written_rows(equation)
    if read_back is None:
        read_back = functools.partial(elements.scattered_elements, equation)
    return updated, has_non_finite(read_back(*updated, *arguments))
