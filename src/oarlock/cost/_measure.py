"""The cost of a function as it runs here."""

import dataclasses
import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from oarlock._base.checks import check_integer
from oarlock._compat import jaxprs
from oarlock.cost import devices
from oarlock.cost._records import Cost
from oarlock.cost.devices import Hardware
from oarlock.cost.estimator import Traced, analyse, pair_donations
from oarlock.cost.traffic import DEFAULT_SKEW


def measure(
    fn: Callable[..., Any],
    *args: Any,
    hardware: Hardware | str | os.PathLike[str] = "local",
    donate_argnums: int | Sequence[int] = (),
    skew: float = DEFAULT_SKEW,
    repeats: int = 10,
) -> Cost:
    """As `estimate`, with the median time of `repeats` runs and the compiler's peak memory.

    `ops` has only the operations that ran, as often as they did; their own times are estimates
    for `hardware`. A `jax.ShapeDtypeStruct` stands for zeros. Donated arguments are copied first,
    and each run then gets the results of the last in their place, as in a training loop.
    """
    check_integer("repeats", repeats, 1)
    traced, resolved = Traced(fn, args, donate_argnums), devices.resolve(hardware)
    arrays = list(map(_concrete, traced.names, traced.arrays))
    recorder = _Recorder()
    if any(map(_depends_on_values, traced.jaxpr.eqns)):
        recorder.run(traced.jaxpr, arrays, traced.constants)
    cost = analyse(traced, resolved, skew=skew, recorded=recorder.counts())[0]
    runner = Runner(traced, arrays)
    time_s, peak = statistics.median(runner.seconds(repeats)), runner.peak_bytes()
    return dataclasses.replace(cost, time_s=time_s, peak_memory_bytes=peak, measured=True)


class Runner:
    """A compiled function, with its own copies of the arguments that it consumes."""

    def __init__(self, traced: Traced, arrays: Sequence[Any]) -> None:
        donated = traced.donated
        self._compiled = jax.jit(traced.function, donate_argnums=donated).lower(*arrays).compile()
        self._pairs = pair_donations(arrays, self._compiled.out_info, donated)
        self._unpaired = {i: arrays[i] for i in donated if i not in self._pairs.values()}
        self._arrays = [jnp.copy(x) if i in donated else x for i, x in enumerate(arrays)]

    def seconds(self, runs: int) -> list[float]:
        """Of each run, after one to warm up."""
        return [self._run() for _ in range(runs + 1)][1:]

    def peak_bytes(self) -> int:
        sizes: Any = self._compiled.memory_analysis()
        kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return kept + sizes.temp_size_in_bytes

    def _run(self) -> float:
        jax.block_until_ready(self._arrays)
        start = time.perf_counter()
        results = jax.block_until_ready(self._compiled(*self._arrays))
        seconds = time.perf_counter() - start
        for to, of in self._pairs.items():
            self._arrays[of] = jax.device_put(results[to], self._compiled.input_shardings[0][of])
        for of, array in self._unpaired.items():
            self._arrays[of] = jnp.copy(array)
        return seconds


def _concrete(name: str, array: Any) -> jax.Array:
    if not isinstance(array, jax.ShapeDtypeStruct):
        return jnp.asarray(array)
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise ValueError(f"To run, {name} needs numbers for its shape, not {array.shape}.")
    return jnp.zeros(array.shape, array.dtype, device=array.sharding)


def _depends_on_values(equation: Any) -> bool:
    """Whether it is or holds a while or a cond that can be followed from outside."""
    name = equation.primitive.name
    if name != "scan" and jaxprs.called_jaxpr(equation) is None:
        return name in ("while", "cond")
    return any(_depends_on_values(e) for inner in jaxprs.inner_jaxprs(equation) for e in inner.eqns)


class _Recorder:
    """Runs a jaxpr one operation at a time, to count its loops' trips and its branches."""

    def __init__(self) -> None:
        self._runs: dict[Any, Counter[int | None]] = defaultdict(Counter)

    def counts(self) -> dict[int, list[Fraction]]:
        return {
            key: [Fraction(runs[body], runs[None]) for body in range(bodies)]
            for (key, bodies), runs in self._runs.items()
        }

    def run(self, closed: Any, inputs: Sequence[Any], constants: Any = None) -> list[Any]:
        jaxpr, own = jaxprs.opened(closed)
        given = [*(constants or own), *inputs]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(variables: Any) -> list[Any]:
            return [v.val if jaxprs.is_literal(v) else values[v] for v in variables]

        for equation in jaxpr.eqns:
            results = self._apply(equation, read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, inputs: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if not _depends_on_values(equation):
            with jaxprs.context_of(equation):
                return jaxprs.apply(equation, inputs)
        if name == "scan":
            return self._scan(equation, inputs)
        if name not in ("while", "cond"):
            return self.run(jaxprs.called_jaxpr(equation), inputs)
        runs = self._runs[id(equation), len(params.get("branches", [None]))]
        runs[None] += 1
        if name == "cond":
            runs[branch := int(inputs[0])] += 1
            return self.run(params["branches"][branch], inputs[1:])
        tests, constants = jaxprs.while_counts(equation)
        carried = inputs[tests + constants :]
        # Under vmap each element has its own test, and keeps its state once that fails.
        while jnp.any(going := self.run(params["cond_jaxpr"], [*inputs[:tests], *carried])[0]):
            stepped = self.run(params["body_jaxpr"], [*inputs[tests : tests + constants], *carried])
            carried = [_where(going, new, old) for new, old in zip(stepped, carried, strict=True)]
            runs[0] += 1
        return carried

    def _scan(self, equation: Any, inputs: list[Any]) -> list[Any]:
        constants, count = jaxprs.scan_counts(equation)
        carried, sliced = inputs[constants : constants + count], inputs[constants + count :]
        order, rows = -1 if equation.params["reverse"] else 1, []
        for step in range(equation.params["length"])[::order]:
            given = [*inputs[:constants], *carried, *(x[step] for x in sliced)]
            results = self.run(equation.params["jaxpr"], given)
            carried = results[:count]
            rows.append(results[count:])
        if not rows:
            return jaxprs.apply(equation, inputs)
        return [*carried, *(jnp.stack(column[::order]) for column in zip(*rows, strict=True))]


def _where(going: Any, new: Any, old: Any) -> Any:
    if not jnp.ndim(going):
        return new
    return jnp.where(jnp.expand_dims(going, range(going.ndim, jnp.ndim(new))), new, old)
