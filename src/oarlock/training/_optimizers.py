"""Describes a trainer's optimizers in JSON, so that a folder is not trained on with other ones."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import optax

from oarlock._base.checks import difference
from oarlock.embedding import Embedding

#: A table's schedule is known by its values at these steps.
_STEPS = 1, 10, 100, 1000, 10_000, 100_000, 1_000_000


def describe(optimizer: Any, trained: Any, embedding: Embedding | None) -> dict[str, Any]:
    """An Optax optimizer is a pair of closures, so it is known by the numbers in its program."""

    def first_update(params: Any) -> Any:
        extra = {"value": jnp.zeros(()), "grad": params, "value_fn": lambda _: jnp.zeros(())}
        update = optax.with_extra_args_support(optimizer).update
        return update(params, optimizer.init(params), params, **extra)

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trained)
    program = jax.make_jaxpr(first_update)(shapes)
    numbers = {_rounded(abs(number)) for number in _numbers(program.jaxpr, program.consts)}
    tables = embedding.tables if embedding else {}
    return {
        "libraries": [jax.__version__, optax.__version__],
        "numbers": sorted(numbers),
        "tables": {name: _settings(table.optimizer) for name, table in tables.items()},
    }


def change(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """In words, what the old ones had that the new do not."""
    if setting := difference(old["tables"], new["tables"]):
        return f"the table optimizer {setting}"
    # Other versions of the libraries may spell the same optimizer with other numbers.
    if old["libraries"] != new["libraries"] or old["numbers"] == new["numbers"]:
        return None
    gone, added = (
        ", ".join(f"{x:g}" for x in own["numbers"] if x not in other["numbers"]) or "nothing"
        for own, other in ((old, new), (new, old))
    )
    return f"an optimizer whose settings had {gone} where this one's have {added}"


def _numbers(jaxpr: Any, constants: Any = ()) -> Iterator[float]:
    variables = [*jaxpr.outvars, *(own for equation in jaxpr.eqns for own in equation.invars)]
    literals = [own.val for own in variables if isinstance(own, jax.extend.core.Literal)]
    for value in *literals, *constants:
        if np.ndim(value) == 0 and jnp.issubdtype(jnp.result_type(value), jnp.floating):
            yield from [float(value)] if np.isfinite(float(value)) else []
    for equation in jaxpr.eqns:
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _numbers(inner)


def _settings(optimizer: Any) -> dict[str, Any]:
    def plain(value: Any) -> str:
        if callable(value):
            return str([_rounded(value(np.int32(step))) for step in _STEPS])
        return f"{value:.6g}" if isinstance(value, int | float | np.number) else str(value)

    if not dataclasses.is_dataclass(optimizer):
        return {}
    fields = {
        own.name: plain(getattr(optimizer, own.name)) for own in dataclasses.fields(optimizer)
    }
    return {"rule": type(optimizer).__name__} | fields


def _rounded(number: Any) -> float:
    return float(f"{float(number):.6g}")
