"""The instrumented form of a function for one signature: compiled once, and called for each step.

The compiled step returns the function's results, the records that the options ask for, and a
verdict on whether anything is not finite. It also returns what a replay would need. That stays on
the devices, and is used only if the verdict is bad.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Sharding

from oarlock._compat import jaxprs
from oarlock._compat.jaxprs import OpenOrClosed, RuntimeValue
from oarlock.runtime.placing import to_host
from oarlock.tracer._analysis import Analysis
from oarlock.tracer._blame import Blame, Findings
from oarlock.tracer._first_bad import FirstBad
from oarlock.tracer._graph import Graph, Op, Value
from oarlock.tracer._instrumentation import InstrumentedInterpreter, unrepeatable_ops
from oarlock.tracer._interpreter import Outcome, first_line
from oarlock.tracer._options import Options
from oarlock.tracer._recorder import Recorder, ShardGrids
from oarlock.tracer._records import Records, Tape
from oarlock.tracer._selection import select_tensors
from oarlock.tracer._statistics import has_non_finite
from oarlock.tracer._tensors import Tensor
from oarlock.tracer._trace import Trace

_UNKNOWN = FirstBad(kind="unknown")


class _Verdict(NamedTuple):
    """Whether a step needs a diagnosis. A check that is not made gives None."""

    has_bad_result: Array | None
    #: How many writes have left a NaN or an infinity in a table.
    bad_writes: Array | None


class _Evidence(NamedTuple):
    """What a diagnosis needs from the step."""

    #: Copies of the donated arguments that are not tables, by position.
    copies: dict[int, Array]
    tape: Tape
    #: Only a step that cannot be replayed has these, in place of the copies and the tape.
    findings: Findings | None


class _StepOutput(NamedTuple):
    results: list[RuntimeValue]
    records: Records
    verdict: _Verdict
    evidence: _Evidence


class _Listing(NamedTuple):
    """The parts of a `Trace` that are the same for every step, until another operation fails."""

    num_failures: int
    tensors: tuple[Tensor, ...]
    untraced: tuple[str, ...]


class Program:
    """An instrumented program.

    Args:
        jaxpr: The function's jaxpr.
        argument_names: A name for each of its inputs.
        result_names: A name for each of its outputs.
        options: What to record.

    Attributes:
        compiled: The jitted step. It takes the shard grids or None, and then the arguments.
    """

    def __init__(
        self,
        jaxpr: OpenOrClosed,
        argument_names: Sequence[str],
        result_names: Sequence[str],
        options: Options,
    ) -> None:
        graph = Graph(jaxpr, argument_names)
        self._analysis = Analysis(graph)
        self._options = options
        self._tensors = select_tensors(self._analysis, options)
        self._recorder = Recorder(self._analysis, self._tensors, options)
        self._grids_by_shardings: dict[tuple[Sharding | None, ...], ShardGrids] = {}
        self._failures: dict[Op, str] = {}
        self._cached_listing: _Listing | None = None

        self._donated = _donated_positions(jaxpr)
        unrepeatable = []
        if options.blame:
            donated = {graph.arguments[position] for position in self._donated}
            unrepeatable = unrepeatable_ops(self._analysis, graph.body, donated)
        # A tape has no room for a loop of unknown length.
        self._can_replay = not any(map(_is_in_while_loop, unrepeatable))
        self._taped = set(unrepeatable) if self._can_replay else set()
        self._blame = Blame(self._analysis, self._taped, result_names, self._failures)

        # The function's own jit is inlined, so this one takes over what that one asked for.
        in_shardings, out_shardings = _requested_shardings(graph)
        self.compiled = jax.jit(
            self._traced_step,
            static_argnums=0,
            donate_argnums=[position + 1 for position in self._donated],
            in_shardings=tuple(in_shardings),
            out_shardings=_StepOutput(out_shardings, None, None, None),  # type: ignore[arg-type]
            compiler_options=_compiler_options(jaxpr),
        )

    def __call__(
        self, arguments: Sequence[RuntimeValue], step: int
    ) -> tuple[list[RuntimeValue], Trace]:
        """Runs one step and waits for it. Returns its flat results and its trace."""
        output = self.compiled(self._shard_grids(arguments), *arguments)
        records, verdict = jax.tree.map(to_host, (output.records, output.verdict))
        first_bad = None
        if verdict.has_bad_result or verdict.bad_writes:
            first_bad = self._diagnose(arguments, output.evidence)
        # A bad write may never reach a result, but a bad result must be reported.
        if first_bad is None and verdict.has_bad_result:
            first_bad = _UNKNOWN
        listing = self._listing()
        trace = Trace(
            mode=self._options.mode,
            step=step,
            first_bad=first_bad,
            stats=self._recorder.read_statistics(records),
            values=self._recorder.read_elements(records),
            tensors=listing.tensors,
            untraced=listing.untraced,
        )
        return output.results, trace

    def _shard_grids(self, arguments: Sequence[RuntimeValue]) -> ShardGrids | None:
        """Returns how each traced tensor is split, if statistics are wanted by shard.

        Only the compiler knows that. So a program that returns every traced tensor is compiled,
        once for each placement of the arguments, and never run.
        """
        options = self._options
        if not (options.per_shard and options.recorded_statistics and jax.device_count() > 1):
            return None
        key = tuple(getattr(argument, "sharding", None) for argument in arguments)
        if key not in self._grids_by_shardings:
            interpreter = InstrumentedInterpreter(self._analysis, record=self._recorder.keep)
            probe = jax.jit(lambda *arguments: interpreter.run_program(arguments).records)
            lowered = probe.lower(*arguments)
            shardings = lowered.compile().output_shardings
            self._grids_by_shardings[key] = self._recorder.shard_grids(lowered.out_info, shardings)
        return self._grids_by_shardings[key]

    def _traced_step(self, grids: ShardGrids | None, *arguments: RuntimeValue) -> _StepOutput:
        """Stages out the instrumented step."""
        blames = self._options.blame
        tracker = None if self._can_replay else self._blame.tracker_for_all_sites()
        interpreter = InstrumentedInterpreter(
            self._analysis,
            record=functools.partial(self._recorder.record, grids),
            check_writes=blames,
            tracker=tracker,
            taped=self._taped,
        )
        outcome = interpreter.run_program(arguments)
        self._failures.update(interpreter.failures)

        verdict = _Verdict(None, None)
        if blames:
            verdict = _Verdict(self._has_bad_result(outcome), outcome.counters.bad_writes)
        copies = self._copy_donated(arguments) if blames and self._can_replay else {}
        findings = None if tracker is None else self._blame.findings(tracker, outcome)
        return _StepOutput(
            results=[result.array for result in outcome.results],
            records=outcome.records._replace(tape={}, events={}),
            verdict=verdict,
            evidence=_Evidence(copies, outcome.records.tape, findings),
        )

    def _has_bad_result(self, outcome: Outcome) -> Array:
        """Returns whether any result other than a table holds a NaN or an infinity."""
        arrays = []
        for value, result in zip(self._analysis.graph.body.outputs, outcome.results, strict=True):
            if not value.is_inexact or value in self._analysis.tables:
                continue
            array = result.array
            if value.is_argument:
                # An infinity that is only handed back, such as a mask, does no harm.
                array = jnp.where(jnp.isinf(array), 0, array)
            arrays.append(array)
        return has_non_finite(arrays)

    def _copy_donated(self, arguments: Sequence[RuntimeValue]) -> dict[int, Array]:
        """Copies the arguments that the step consumes and a replay needs, which tables are not."""
        values = self._analysis.graph.arguments
        return {
            position: jnp.copy(arguments[position])
            for position in self._donated
            if values[position] not in self._analysis.tables
        }

    def _diagnose(self, arguments: Sequence[RuntimeValue], evidence: _Evidence) -> FirstBad | None:
        if evidence.findings is not None:
            return self._blame.diagnose(evidence.findings)
        intact = list(arguments)
        for position in self._donated:
            intact[position] = evidence.copies.get(position)
        try:
            return self._blame.diagnose_by_replay(intact, evidence.tape)
        except Exception as error:
            # A replay needs more memory than the step did, and the caller must get the result.
            warnings.warn(f"The tracer's replay failed. {first_line(error)}", stacklevel=4)
            return _UNKNOWN

    def _listing(self) -> _Listing:
        """Lists the tensors, and the operations that the tracer could not step into."""
        num_failures = len(self._failures)
        if self._cached_listing is None or self._cached_listing.num_failures != num_failures:
            tensors = [self._unless_unreached(*pair) for pair in self._tensors.items()]
            untraced = [
                f"{op.primitive}.{op.index} at {op.origin.frame.file}:{op.origin.frame.line}: "
                + self._failures.get(op, "the tracer has no rule for it")
                for op in self._analysis.graph.ops
                if op in self._failures or _hides_tensors(op)
            ]
            self._cached_listing = _Listing(num_failures, tuple(tensors), tuple(untraced))
        return self._cached_listing

    def _unless_unreached(self, value: Value, tensor: Tensor) -> Tensor:
        """Marks a tensor as not traced if it lies inside an operation that had to run whole."""
        if value.producer is None or not self._failures:
            return tensor
        for outer in value.producer.enclosing():
            if outer in self._failures:
                reason = f"in {outer.primitive}.{outer.index}, which could not be entered"
                return dataclasses.replace(tensor, is_traced=False, reason=reason)
        return tensor


def _is_in_while_loop(op: Op) -> bool:
    return any(outer.primitive == "while" for outer in op.enclosing())


def _hides_tensors(op: Op) -> bool:
    """Returns whether an operation has an inner jaxpr over arrays that is not in the graph."""
    if op.bodies or jaxprs.has_portable_form(op.equation):
        return False
    # The function of a scatter or a reduction combines two scalars, and so hides no tensor.
    inputs = [variable for jaxpr in jaxprs.inner_jaxprs(op.equation) for variable in jaxpr.invars]
    return any(getattr(variable.aval, "shape", ()) for variable in inputs)


def _donated_positions(program: OpenOrClosed) -> list[int]:
    """Returns the positions of the arguments that the function itself would consume."""
    jaxpr, _ = jaxprs.opened(program)
    # Operands are compared by identity, because literals among them cannot be hashed.
    donated = {id(v) for equation in jaxpr.eqns for v in jaxprs.donated_operands(equation)}
    return [position for position, variable in enumerate(jaxpr.invars) if id(variable) in donated]


def _compiler_options(program: OpenOrClosed) -> dict[str, object]:
    """Returns the compiler options of the jits at the program's top level."""
    options: dict[str, object] = {}
    for equation in jaxprs.opened(program)[0].eqns:
        options |= jaxprs.compiler_options(equation)
    return options


def _requested_shardings(graph: Graph) -> tuple[list[Sharding | None], list[Sharding | None]]:
    """Returns the shardings that the top-level jits ask of the arguments and of the results."""
    of_inputs: dict[Value, Sharding | None] = {}
    of_outputs: dict[Value, Sharding | None] = {}
    # In reverse, so that the first jit to take an argument decides its sharding.
    for op in reversed(graph.body.ops):
        in_shardings, out_shardings = jaxprs.jit_shardings(op.equation)
        of_inputs.update(zip(op.inputs, in_shardings, strict=False))
        of_outputs.update(zip(op.outputs, out_shardings, strict=False))
    return list(map(of_inputs.get, graph.arguments)), list(map(of_outputs.get, graph.body.outputs))
