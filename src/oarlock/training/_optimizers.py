"""Describes a trainer's optimizers in JSON, so that a folder is not trained on with other ones.

An Optax optimizer is a pair of closures, which cannot be compared. So it is known by the numbers in
its traced program, among which are its learning rate and the ends of its schedule.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr

from oarlock._base.checks import difference
from oarlock._base.types import JsonObject, PyTree
from oarlock._compat.jaxprs import all_equations
from oarlock.embedding import Embedding

#: A table's schedule is known by its values at these steps.
_SAMPLED_STEPS = (1, 10, 100, 1000, 10_000, 100_000, 1_000_000)


def traced_update(optimizer: optax.GradientTransformation, trained: PyTree) -> ClosedJaxpr:
    """The program of the optimizer's first update of parameters like `trained`."""

    def first_update(params: PyTree) -> PyTree:
        update = optax.with_extra_args_support(optimizer).update
        extra = {"value": jnp.zeros(()), "grad": params, "value_fn": lambda _: jnp.zeros(())}
        return update(params, optimizer.init(params), params, **extra)

    # A model may be all tables, and then the optimizer would have nothing to show its work on.
    if not jax.tree.leaves(trained):
        trained = np.zeros(1, np.float32)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trained)
    return jax.make_jaxpr(first_update)(shapes)


def describe(
    optimizer: optax.GradientTransformation,
    trained: PyTree,
    embedding: Embedding | None,
    clip_norm: float | None,
) -> JsonObject:
    """What a checkpoint stores of the dense optimizer, the tables' optimizers and the clip."""
    numbers = _float_constants(traced_update(optimizer, trained))
    tables = {} if embedding is None else embedding.tables
    # Many tables often share one optimizer, and sampling its schedule takes milliseconds.
    distinct = {id(table.optimizer): table.optimizer for table in tables.values()}
    settings = {identity: _settings_of(each) for identity, each in distinct.items()}
    return {
        "libraries": [jax.__version__, optax.__version__],
        "numbers": sorted({_rounded(abs(number)) for number in numbers}),
        "tables": {name: settings[id(table.optimizer)] for name, table in tables.items()},
        "clip_norm": clip_norm,
    }


def change(old: JsonObject, new: JsonObject) -> str | None:
    """In words, what the old description has that the new one does not. None if they agree."""
    table_setting = difference(old["tables"], new["tables"])
    if table_setting is not None:
        return f"the table optimizer {table_setting}"
    if old["clip_norm"] != new["clip_norm"]:
        return f"clip_norm = {old['clip_norm']}, not {new['clip_norm']}"
    # Other versions of the libraries may spell the same optimizer with other numbers.
    if old["libraries"] != new["libraries"] or old["numbers"] == new["numbers"]:
        return None
    gone = _listed(old["numbers"], without=new["numbers"])
    added = _listed(new["numbers"], without=old["numbers"])
    return f"an optimizer whose settings had {gone} where this one's have {added}"


def _listed(numbers: list[float], without: list[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers if number not in without) or "nothing"


def _float_constants(program: ClosedJaxpr) -> Iterator[float]:
    """The finite float scalars that are written into a program."""
    variables = list(program.jaxpr.outvars)
    for equation in all_equations(program):
        variables += equation.invars
    literals = [v.val for v in variables if isinstance(v, jax.extend.core.Literal)]
    for value in *literals, *program.consts:
        is_float = np.ndim(value) == 0 and jnp.issubdtype(jnp.result_type(value), jnp.floating)
        if is_float and np.isfinite(float(value)):
            yield float(value)


def _settings_of(table_optimizer: object) -> dict[str, str]:
    """A table optimizer's class and fields as text. A frozen table has none."""
    if not dataclasses.is_dataclass(table_optimizer):
        return {}
    settings = {"rule": type(table_optimizer).__name__}
    for field in dataclasses.fields(table_optimizer):
        value = getattr(table_optimizer, field.name)
        if callable(value):
            value = [_rounded(value(np.int32(step))) for step in _SAMPLED_STEPS]
        elif isinstance(value, int | float | np.number):
            value = f"{value:.6g}"
        settings[field.name] = str(value)
    return settings


def _rounded(number: float) -> float:
    """To six digits, so that float32 and float64 forms of one setting agree."""
    return float(f"{float(number):.6g}")
