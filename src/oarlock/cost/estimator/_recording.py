"""Runs a traced function one operation at a time, to count its loops' trips and its branches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from oarlock._compat import jaxprs
from oarlock.cost.estimator._traced import Traced

#: By the `id` of the equation of a while loop or a cond: how often each of its bodies ran, on
#: average, for each time that it was reached.
BodyCounts = Mapping[int, list[Fraction]]


def record_body_counts(traced: Traced, arrays: Sequence[jax.Array]) -> BodyCounts:
    """The counts of one call on `arrays`. A function without a while or a cond is not run."""
    recorder = _Recorder()
    if any(map(_has_dynamic_control_flow, traced.jaxpr.eqns)):
        recorder.run(traced.jaxpr, arrays)
    return {
        equation_id: [Fraction(runs, tally.reached) for runs in tally.body_runs]
        for equation_id, tally in recorder.tallies.items()
    }


def _has_dynamic_control_flow(equation: JaxprEqn) -> bool:
    """Whether it is a while loop or a cond, or a call or a scan with one inside.

    One inside anything else, such as a shard_map, cannot be followed from outside.
    """
    name = equation.primitive.name
    if name != "scan" and jaxprs.called_jaxpr(equation) is None:
        return name in ("while", "cond")
    inner_equations = (inner for jaxpr in jaxprs.inner_jaxprs(equation) for inner in jaxpr.eqns)
    return any(map(_has_dynamic_control_flow, inner_equations))


@dataclass
class _Tally:
    """How often a while loop or a cond was reached, and how often each of its bodies ran in all."""

    reached: int
    body_runs: list[int]


class _Recorder:
    """An interpreter of jaxprs that does the control flow in Python, and leaves the rest to JAX."""

    def __init__(self) -> None:
        self.tallies: dict[int, _Tally] = {}

    def run(self, closed: Jaxpr | ClosedJaxpr, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """The results of a jaxpr."""
        jaxpr, constants = jaxprs.opened(closed)
        values = dict(zip(jaxpr.constvars, constants, strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(variable: Var | Literal) -> jax.Array:
            return variable.val if isinstance(variable, Literal) else values[variable]

        for equation in jaxpr.eqns:
            results = self._run_equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _run_equation(self, equation: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        if not _has_dynamic_control_flow(equation):
            with jaxprs.context_of(equation):
                return jaxprs.apply(equation, inputs)
        match equation.primitive.name:
            case "scan":
                return self._run_scan(equation, inputs)
            case "while":
                return self._run_while(equation, inputs)
            case "cond":
                return self._run_cond(equation, inputs)
        called = jaxprs.called_jaxpr(equation)
        assert called is not None
        return self.run(called, inputs)

    def _reach(self, equation: JaxprEqn, bodies: int) -> _Tally:
        tally = self.tallies.setdefault(id(equation), _Tally(0, [0] * bodies))
        tally.reached += 1
        return tally

    def _run_cond(self, equation: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        branches = equation.params["branches"]
        index = int(inputs[0])
        self._reach(equation, len(branches)).body_runs[index] += 1
        return self.run(branches[index], inputs[1:])

    def _run_while(self, equation: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        tally = self._reach(equation, bodies=1)
        test_count, constant_count = jaxprs.while_counts(equation)
        test_constants = inputs[:test_count]
        body_constants = inputs[test_count : test_count + constant_count]
        carry = inputs[test_count + constant_count :]
        while True:
            (goes_on,) = self.run(equation.params["cond_jaxpr"], [*test_constants, *carry])
            if not jnp.any(goes_on):
                return carry
            stepped = self.run(equation.params["body_jaxpr"], [*body_constants, *carry])
            carry = [_select(goes_on, new, old) for new, old in zip(stepped, carry, strict=True)]
            tally.body_runs[0] += 1

    def _run_scan(self, equation: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        length = equation.params["length"]
        if length == 0:
            return jaxprs.apply(equation, inputs)
        constant_count, carry_count = jaxprs.scan_counts(equation)
        constants = inputs[:constant_count]
        carry = inputs[constant_count : constant_count + carry_count]
        scanned = inputs[constant_count + carry_count :]
        rows = {}
        for index in reversed(range(length)) if equation.params["reverse"] else range(length):
            slices = [array[index] for array in scanned]
            results = self.run(equation.params["jaxpr"], [*constants, *carry, *slices])
            carry = results[:carry_count]
            rows[index] = results[carry_count:]
        columns = zip(*(rows[index] for index in range(length)), strict=True)
        return [*carry, *map(jnp.stack, columns)]


def _select(goes_on: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """Under vmap each element has a test of its own, and keeps its state once that has failed."""
    if jnp.ndim(goes_on) == 0:
        return new
    return jnp.where(jnp.expand_dims(goes_on, range(goes_on.ndim, jnp.ndim(new))), new, old)
