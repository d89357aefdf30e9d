"""A function's traced form for one signature: compiled once, and replayed when it goes wrong."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock._compat import jaxprs
from oarlock.runtime.placing import to_host
from oarlock.tracer._blame import Blame, Findings
from oarlock.tracer._facts import Facts
from oarlock.tracer._first_bad import FirstBad
from oarlock.tracer._graph import Graph, Op, Value
from oarlock.tracer._interpreter import Outcome, summary
from oarlock.tracer._options import Options
from oarlock.tracer._recording import Grids, Recording
from oarlock.tracer._records import Note, Records
from oarlock.tracer._results import Trace
from oarlock.tracer._selection import Tensor, selected
from oarlock.tracer._statistics import has_non_finite
from oarlock.tracer._watcher import Watcher, unrepeatable


class Evidence(NamedTuple):
    """What stays on the devices, in case the result is bad."""

    #: Of the donated arguments that are not tables, by position.
    copies: dict[int, Any]
    tape: dict[int, Note]
    findings: Findings | None


class Program:
    def __init__(
        self, jaxpr: Any, arguments: Sequence[str], results: Sequence[str], options: Options
    ) -> None:
        graph = Graph(jaxpr, arguments)
        self._facts, self._options = Facts(graph), options
        self._tensors = selected(self._facts, options)
        self._recording = Recording(self._facts, self._tensors, options)
        self._grids: dict[Any, Grids] = {}
        self._failures: dict[Op, str] = {}
        self._listed: tuple[int, tuple[Tensor, ...], tuple[str, ...]] | None = None

        self._donated = _donated(jaxpr)
        consumed = {graph.arguments[i] for i in self._donated}
        taped = unrepeatable(self._facts, graph.body, consumed) if options.blame else []
        # A tape has no room for a loop of unknown length.
        self._can_replay = not any(o.primitive == "while" for op in taped for o in op.enclosing())
        self._taped = set(taped) if self._can_replay else set()
        self._blame = Blame(self._facts, self._taped, results, self._failures)

        given, wanted = _shardings(graph)
        equations = jaxprs.opened(jaxpr)[0].eqns
        self.compiled = jax.jit(
            self._run,
            static_argnums=0,
            donate_argnums=[i + 1 for i in self._donated],
            in_shardings=tuple(given),
            out_shardings=(wanted, None, None, None),
            compiler_options={
                k: v for e in equations for k, v in jaxprs.compiler_options(e).items()
            },
        )

    def __call__(self, arrays: Sequence[Any], step: int) -> tuple[list[Any], Trace]:
        results, records, flags, evidence = self.compiled(self.grids(arrays), *arrays)
        records, (is_bad, bad_writes) = jax.tree.map(to_host, (records, flags))
        first_bad = None
        if is_bad or bad_writes:
            first_bad = self._first_bad(arrays, evidence) or (_UNKNOWN if is_bad else None)
        tensors, untraced = self._listing()
        return results, Trace(
            mode=self._options.mode,
            step=step,
            first_bad=first_bad,
            stats=self._recording.statistics(records),
            values=self._recording.elements(records),
            tensors=tensors,
            untraced=untraced,
        )

    def grids(self, arrays: Sequence[Any]) -> Grids | None:
        """Only the compiler knows how it splits tensors, so it is asked once."""
        if not (self._options.per_shard and self._options.recorded and jax.device_count() > 1):
            return None
        key = tuple(getattr(array, "sharding", None) for array in arrays)
        if key not in self._grids:
            watcher = Watcher(self._facts, record=self._recording.keep)
            lowered = jax.jit(lambda *arrays: watcher.watch(arrays).records).lower(*arrays)
            shardings = lowered.compile().output_shardings
            self._grids[key] = self._recording.grids(lowered.out_info, shardings)
        return self._grids[key]

    def _run(self, grids: Grids | None, *arrays: Any) -> tuple[list[Any], Records, Any, Any]:
        blames = self._options.blame
        causes = self._blame.everywhere() if blames and not self._can_replay else None
        record = functools.partial(self._recording.record, grids)
        watcher = Watcher(
            self._facts, record=record, checks_writes=blames, causes=causes, taped=self._taped
        )
        outcome = watcher.watch(arrays)
        self._failures.update(watcher.failures)
        arguments, tables = self._facts.graph.arguments, self._facts.tables
        kept = [i for i in self._donated if blames and not causes and arguments[i] not in tables]
        return (
            [item.array for item in outcome.items],
            outcome.records._replace(tape={}, events={}),
            (self._is_bad(outcome), outcome.counters.bad_writes) if blames else (None, None),
            Evidence(
                {i: jnp.copy(arrays[i]) for i in kept},
                outcome.records.tape,
                None if causes is None else self._blame.findings(causes, outcome),
            ),
        )

    def _is_bad(self, outcome: Outcome) -> Any:
        pairs = zip(self._facts.graph.body.outputs, outcome.items, strict=True)
        return has_non_finite(
            [
                # An infinity that is only handed back, such as a mask, is no result.
                item.array
                if value.name is None
                else jnp.where(jnp.isinf(item.array), 0, item.array)
                for value, item in pairs
                if value.is_inexact and value not in self._facts.tables
            ]
        )

    def _first_bad(self, arrays: Sequence[Any], evidence: Evidence) -> FirstBad | None:
        if evidence.findings is not None:
            return self._blame.first_bad(evidence.findings)
        intact = [evidence.copies.get(i) if i in self._donated else x for i, x in enumerate(arrays)]
        try:
            return self._blame.by_replay(intact, evidence.tape)
        except Exception as error:
            # A replay needs more memory than the step did, and the caller must get the result.
            warnings.warn(f"The tracer's replay failed. {summary(error)}", stacklevel=4)
            return _UNKNOWN

    def _listing(self) -> tuple[tuple[Tensor, ...], tuple[str, ...]]:
        """The tensors, and the operations that were not entered."""
        if self._listed is None or self._listed[0] != len(self._failures):
            tensors = tuple(map(self._if_reached, self._tensors, self._tensors.values()))
            untraced = tuple(
                f"{op.primitive}.{op.index} at {op.origin.frame.file}:{op.origin.frame.line}: "
                + self._failures.get(op, "the tracer has no rule for it")
                for op in self._facts.graph.ops
                if op in self._failures or _is_opaque(op)
            )
            self._listed = len(self._failures), tensors, untraced
        return self._listed[1:]

    def _if_reached(self, value: Value, tensor: Tensor) -> Tensor:
        for outer in value.maker.enclosing() if value.maker and self._failures else ():
            if outer in self._failures:
                reason = f"in {outer.primitive}.{outer.index}, which could not be entered"
                return dataclasses.replace(tensor, is_traced=False, reason=reason)
        return tensor


_UNKNOWN = FirstBad(kind="unknown")


def _is_opaque(op: Op) -> bool:
    # The function of a scatter or a reduction combines two numbers, and has no tensors.
    inner = () if op.bodies or jaxprs.is_ours(op.equation) else jaxprs.inner_jaxprs(op.equation)
    return any(getattr(v.aval, "shape", ()) for jaxpr in inner for v in jaxpr.invars)


def _donated(closed: Any) -> list[int]:
    """The positions of the arguments that the function itself would consume."""
    jaxpr = jaxprs.opened(closed)[0]
    donated = {id(v) for equation in jaxpr.eqns for v in jaxprs.donated_operands(equation)}
    return [i for i, variable in enumerate(jaxpr.invars) if id(variable) in donated]


def _shardings(graph: Graph) -> tuple[list[Any], list[Any]]:
    """What the function's own jit asks of the arguments and of the results."""
    given: dict[Value, Any] = {}
    wanted: dict[Value, Any] = {}
    for op in reversed(graph.body.ops):
        before, after = jaxprs.jit_shardings(op.equation)
        given.update(zip(op.inputs, before, strict=False))
        wanted.update(zip(op.outputs, after, strict=False))
    return list(map(given.get, graph.arguments)), list(map(wanted.get, graph.body.outputs))
