"""Evaluates a graph under JAX's tracing, and so stages it out as a new program.

On its own the interpreter reproduces the original program. A subclass instruments it by overriding
the hooks at the top of `Interpreter`, which can give each value a shadow, advance counters, and
leave records. The rest of the class rebuilds loops, branches and shard_maps so that all of those
pass through them as further operands and results.
"""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec, Sharding

from oarlock._compat import jaxprs
from oarlock._compat.jaxprs import RuntimeValue
from oarlock.tracer._graph import Body, Op, Value
from oarlock.tracer._records import Records, Tape


class Shadowed(NamedTuple):
    """What a value of the graph holds while the interpreter runs."""

    #: None for a donated table, which a replay does without.
    array: RuntimeValue
    #: The shadow: for each element that is not finite, a uint32 that says where it began. A table
    #: has one for all of it. It is None if the run follows no causes, or the value can have none.
    causes: RuntimeValue = None


class Counters(NamedTuple):
    """Scalars that pass through the whole program in order. One that is not needed is None."""

    #: A logical clock: how many loop iterations have begun.
    ticks: Array | None = None
    #: How many writes have left a NaN or an infinity in a table.
    bad_writes: Array | None = None

    def ticked(self) -> "Counters":
        """Returns the counters for a loop's next iteration."""
        return self if self.ticks is None else self._replace(ticks=self.ticks + 1)


@dataclass(eq=False)
class Activation:
    """The state of one run of a body, as a stack frame is for one call of a function.

    Attributes:
        counters: Their values at the operation that is being evaluated.
        tape: In a replay, the taped results for this iteration and this shard.
        iterations: The iteration of each enclosing loop, outermost first.
        shard: The number of this shard, counted over all enclosing shard_maps.
        records: What the body has recorded so far.
    """

    counters: Counters
    tape: Tape
    iterations: tuple[Array, ...] = ()
    shard: Array | int = 0
    records: Records = field(default_factory=Records.empty)

    def for_call(self) -> "Activation":
        """Returns the activation of a body that runs once, such as a branch."""
        return Activation(self.counters, self.tape, self.iterations, self.shard)

    def for_iteration(self, counters: Counters, tape: Tape, iteration: Array) -> "Activation":
        """Returns the activation of a loop's body."""
        return Activation(counters.ticked(), tape, (*self.iterations, iteration), self.shard)


class Outcome(NamedTuple):
    """What running a body gives."""

    results: list[Shadowed]
    counters: Counters
    records: Records


class _ScanInputs(NamedTuple):
    """What a scan slices along the first axis, or one iteration's slice of it."""

    operands: list[Shadowed]
    tape: Tape
    iteration: Array


class Interpreter:
    """Evaluates bodies. It must be used under `jax.jit`.

    Args:
        tables: The values that are embedding tables.

    Attributes:
        failures: The operations that could not be instrumented, each with the error's first line.
    """

    def __init__(self, tables: Container[Value] = ()) -> None:
        self.tables = tables
        self.failures: dict[Op, str] = {}

    def run(self, body: Body, inputs: Sequence[Shadowed], activation: Activation) -> Outcome:
        """Evaluates a body's operations in order."""
        environment = dict(zip(body.inputs, inputs, strict=True))

        def read(value: Value) -> Shadowed:
            if value not in environment:
                environment[value] = self.load_constant(value, activation)
            return environment[value]

        for op in body.ops:
            with jaxprs.context_of(op.equation):
                results = self.evaluate(op, list(map(read, op.inputs)), activation)
            environment.update(zip(op.outputs, results, strict=True))
        results = [self.cross_boundary(value, read(value)) for value in body.outputs]
        return Outcome(results, activation.counters, activation.records.packed())

    # The hooks for subclasses.

    def load_constant(self, value: Value, activation: Activation) -> Shadowed:
        """Called at the first use of a constant."""
        return Shadowed(value.constant)

    def cross_boundary(self, value: Value, content: Shadowed) -> Shadowed:
        """Called for what enters or leaves a body.

        The result must have the same structure and shapes in all branches and iterations.
        """
        return content

    def bind(self, op: Op, operands: list[Shadowed], activation: Activation) -> list[Shadowed]:
        """Evaluates an operation as a whole, without looking inside it."""
        results = jaxprs.apply(op.equation, [operand.array for operand in operands])
        return list(map(Shadowed, results))

    def evaluate(self, op: Op, operands: list[Shadowed], activation: Activation) -> list[Shadowed]:
        """Evaluates any operation: by stepping into its bodies if possible, or else by `bind`."""
        if not op.bodies or op in self.failures:
            return self.bind(op, operands, activation)
        step_into = {
            "jit": self._jit,
            "remat2": self._remat,
            "cond": self._cond,
            "scan": self._scan,
            "while": self._while,
            "shard_map": self._shard_map,
        }[op.primitive]
        try:
            outcome = step_into(op, list(map(self.cross_boundary, op.inputs, operands)), activation)
        except Exception as error:
            # JAX keeps adding parameters and types. The user's step must run even if a rule below
            # does not know them.
            self.failures[op] = first_line(error)
            return self.bind(op, operands, activation)
        activation.counters = outcome.counters
        activation.records.update(outcome.records)
        return outcome.results

    # The rules for operations with bodies.

    def _jit(self, op: Op, operands: list[Shadowed], activation: Activation) -> Outcome:
        """Inlines a jit that asks for shardings, and applies those around its body."""
        in_shardings, out_shardings = jaxprs.jit_shardings(op.equation)
        inputs = _with_shardings(operands, in_shardings)
        outcome = self.run(op.bodies[0], inputs, activation.for_call())
        return outcome._replace(results=_with_shardings(outcome.results, out_shardings))

    def _remat(self, op: Op, operands: list[Shadowed], activation: Activation) -> Outcome:
        """Inlines a recomputation, behind the barrier that keeps XLA from optimising it away."""
        arrays = lax.optimization_barrier([operand.array for operand in operands])
        inputs = [
            operand._replace(array=array) for operand, array in zip(operands, arrays, strict=True)
        ]
        return self.run(op.bodies[0], inputs, activation.for_call())

    def _cond(self, op: Op, operands: list[Shadowed], activation: Activation) -> Outcome:
        """Rebuilds a cond so that each branch also returns the others' records, as absent."""
        branch_index, *inputs = operands

        def run_branch(body: Body) -> Outcome:
            return self.run(body, inputs, activation.for_call())

        # Under jit a branch is traced only once, though it is used for its shapes and then run.
        branches = [jax.jit(functools.partial(run_branch, body)) for body in op.bodies]
        templates = [branch.eval_shape().records for branch in branches]

        def with_all_records(branch: Callable[[], Outcome]) -> Outcome:
            outcome = branch()
            records = Records.absent(templates)
            records.update(outcome.records)
            return outcome._replace(records=records)

        padded = [functools.partial(with_all_records, branch) for branch in branches]
        return jaxprs.cond_like(op.equation, branch_index.array, padded)

    def _scan(self, op: Op, operands: list[Shadowed], activation: Activation) -> Outcome:
        """Rebuilds a scan, which carries some kinds of record and stacks the others."""
        num_constants, num_carried = jaxprs.scan_counts(op.equation)
        constants = operands[:num_constants]
        initial = operands[num_constants : num_constants + num_carried]
        scanned = operands[num_constants + num_carried :]
        options = {name: op.equation.params[name] for name in ("length", "reverse", "unroll")}

        @jax.jit
        def run_iteration(carried: list[Shadowed], counters: Counters, row: _ScanInputs) -> Outcome:
            inner = activation.for_iteration(counters, row.tape, row.iteration)
            return self.run(op.bodies[0], [*constants, *carried, *row.operands], inner)

        def step(
            carry: Outcome, row: _ScanInputs
        ) -> tuple[Outcome, tuple[list[Shadowed], Records]]:
            results, counters, records = run_iteration(carry.results, carry.counters, row)
            merged = carry.records.followed_by(records.carried_by_scan())
            to_stack = results[num_carried:], records.stacked_by_scan()
            return Outcome(results[:num_carried], counters, merged), to_stack

        iterations = jnp.arange(options["length"], dtype=jnp.int32)
        rows = _ScanInputs(scanned, _tape_within(op, activation.tape), iterations)
        first_row = jax.tree.map(lambda x: x[0], rows)
        template = run_iteration.eval_shape(initial, activation.counters, first_row).records
        start = Outcome(initial, activation.counters, Records.absent([template.carried_by_scan()]))
        end, stacked = lax.scan(step, start, rows, **options)
        stacked_results, stacked_records = stacked
        end.records.update(stacked_records)
        return end._replace(results=[*end.results, *stacked_results])

    def _while(self, op: Op, operands: list[Shadowed], activation: Activation) -> Outcome:
        """Rebuilds a while loop, which carries all records. Its condition is not instrumented."""
        body, condition = op.bodies
        num_condition_constants, num_body_constants = jaxprs.while_counts(op.equation)
        num_constants = num_condition_constants + num_body_constants
        condition_constants = operands[:num_condition_constants]
        body_constants = operands[num_condition_constants:num_constants]
        initial = operands[num_constants:]
        # Under vmap the condition has one answer for each example.
        is_batched = bool(condition.outputs[0].aval.shape)

        @jax.jit
        def run_iteration(carried: list[Shadowed], counters: Counters, iteration: Array) -> Outcome:
            inner = activation.for_iteration(counters, {}, iteration)
            return self.run(body, [*body_constants, *carried], inner)

        def is_running(state: Outcome) -> Array:
            inputs = [*condition_constants, *state.results]
            return Interpreter().run(condition, inputs, Activation(Counters(), {})).results[0].array

        def step(carry: tuple[Array, Outcome]) -> tuple[Array, Outcome]:
            iteration, before = carry
            results, counters, records = run_iteration(before.results, before.counters, iteration)
            records = before.records.followed_by(records)
            if is_batched:
                # The examples that have finished keep their values.
                results = _select_examples(is_running(before), results, before.results)
            return iteration + 1, Outcome(results, counters, records)

        zero = jnp.int32(0)
        template = run_iteration.eval_shape(initial, activation.counters, zero).records
        start = Outcome(initial, activation.counters, Records.absent([template]))
        _, end = lax.while_loop(lambda carry: jnp.any(is_running(carry[1])), step, (zero, start))
        return end

    def _shard_map(self, op: Op, operands: list[Shadowed], activation: Activation) -> Outcome:
        """Rebuilds a shard_map. Its records come out with a leading axis of shards."""
        params = op.equation.params
        axes = tuple(jaxprs.manual_axes(op.equation))
        by_shard = jax.P(axes)
        replicated = jax.P()

        def specs_of(values: Sequence[Value], specs: Sequence[PartitionSpec]) -> list[Shadowed]:
            # A shadow is split as its array is. A table's is one scalar, which all shards hold.
            return [
                Shadowed(spec, replicated if value in self.tables else spec)
                for value, spec in zip(values, specs, strict=True)
            ]

        def on_shard(
            inputs: list[Shadowed],
            counters: Counters,
            tape: Tape,
            iterations: tuple[Array, ...],
            outer_shard: Array | int,
        ) -> Outcome:
            tape = jax.tree.map(lambda x: x[0], tape)
            shard = outer_shard * lax.axis_size(axes) + lax.axis_index(axes)
            outcome = self.run(op.bodies[0], inputs, Activation(counters, tape, iterations, shard))
            results = []
            for value, result in zip(op.outputs, outcome.results, strict=True):
                if value in self.tables:
                    result = result._replace(causes=lax.pmin(result.causes, axes))
                results.append(result)
            # The shards must agree again on any counter that the body has advanced.
            counters = jax.tree.map(
                lambda old, new: new if new is old else lax.pmax(new, axes),
                counters,
                outcome.counters,
            )
            records = jax.tree.map(lambda x: jnp.asarray(x)[None], outcome.records)
            return Outcome(results, counters, records)

        input_specs = specs_of(op.inputs, params["in_specs"])
        result_specs = specs_of(op.outputs, params["out_specs"])
        mapped = jax.shard_map(
            on_shard,
            mesh=params["mesh"],
            in_specs=(input_specs, replicated, by_shard, replicated, replicated),
            out_specs=Outcome(result_specs, replicated, by_shard),  # type: ignore[arg-type]
            axis_names=frozenset(axes),
            # The check serves type checking and differentiation, which have both been done.
            check_vma=False,
        )
        tape = _tape_within(op, activation.tape)
        return mapped(operands, activation.counters, tape, activation.iterations, activation.shard)


def first_line(error: Exception) -> str:
    """Returns an error's type and the first line of its message."""
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _tape_within(op: Op, tape: Tape) -> Tape:
    """Returns the part of the tape that belongs to an operation and to those nested in it."""
    return {inner.index: tape[inner.index] for inner in op.walk() if inner.index in tape}


def _with_shardings(
    contents: Sequence[Shadowed], shardings: Sequence[Sharding | None]
) -> list[Shadowed]:
    """Gives each array its sharding in the way that a jit would, which suits any type of mesh."""
    placed = []
    for content, sharding in zip(contents, shardings, strict=True):
        if sharding is not None and content.array is not None:
            identity = jax.jit(lambda x: x, out_shardings=sharding)
            content = content._replace(array=identity(content.array))
        placed.append(content)
    return placed


def _select_examples(takes_new: Array, new: list[Shadowed], old: list[Shadowed]) -> list[Shadowed]:
    """Chooses between `new` and `old` by a predicate that spans their leading axes."""

    def select(a: Array, b: Array) -> Array:
        return lax.select(lax.broadcast_in_dim(takes_new, a.shape, range(takes_new.ndim)), a, b)

    return jax.tree.map(select, new, old)
