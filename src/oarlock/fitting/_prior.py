"""Turns a trained model, and the evidence behind it, into the prior of further training.

A weight's *precision* is that of its penalty plus the curvature of the loss of all the rows that
have trained it. New rows should move it by their gradient over that precision. So a user with a
thousand clicks hardly moves for one more, a new user moves freely, and an absent one not at all.

Adagrad takes just such steps if each accumulator starts at the square of the precision, in the
right units, and there is no `l2`. Where the new rows outweigh the old, their gradients soon outgrow
that start, and it goes on as plain Adagrad, which is stable for any data.
"""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from oarlock._base.trees import by_name
from oarlock.data._piles import Piles
from oarlock.embedding.stored import STEP, stored_name
from oarlock.fitting._evidence import Evidence
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.ingest._growth import NEW, row_sources
from oarlock.models.ranking._design import CROSSES, VIEWS, Design
from oarlock.models.ranking._ready import ReadyModel
from oarlock.models.schema._schema import Schema
from oarlock.runtime.messages import first_of
from oarlock.training import WarmStart

#: Each weight is moved as if it alone had to explain the new rows, so weights that say the same
#: overshoot together. These factors on the precision make up for that. They were chosen by the loss
#: on later periods, which changes little within a factor of three of each.
_CAUTION_OF_TABLES, _CAUTION_OF_CURVES, _CAUTION_OF_OTHERS = 2.0, 100.0, 10.0
#: The curvature is measured on this many rows, with this many random projections.
_ROWS, _PROJECTIONS = 512, 8


def warm_start(model: ReadyModel, evidence: Evidence, ranker: Ranker, rows: Piles) -> WarmStart:
    """The start of an update of `model` on `rows`. All processes call this together."""
    schema, config = ranker.schema, ranker.config
    sources = row_sources(model.schema, schema)
    past = evidence.carried(sources, rows.rows)
    tables = {name: _grown_table(model, name, own, schema) for name, own in sources.items()}
    network = _for_rate(model, config.negative_rate or 1.0)
    if schema.spreads != model.schema.spreads:
        network, tables[VIEWS] = _rescaled(network, tables[VIEWS], model._design, schema)
    params = by_name({"params": network})
    # One process measures, since the last bits may differ between two kinds of CPU.
    of_params, of_tables = first_of(lambda: _curvatures(network, tables, ranker, rows))
    # Without a penalty, a new row's first step would divide by 0.
    penalty = max(1.0, config.l2 * (past.notes.rows + rows.rows))

    arrays: dict[str, Any] = {STEP: np.int32(0), "optimizer/step": np.int32(0), **params}
    for name, values in params.items():
        caution = _CAUTION_OF_CURVES if name.endswith("curves") else _CAUTION_OF_OTHERS
        precision = caution * (penalty + past.notes.rows * of_params[name])
        start = ranker.accumulator_for(precision, config.dense_learning_rate)
        slot = name.replace("params", "optimizer/slots/accumulator", 1)
        arrays[slot] = np.full(values.shape, start, np.float32)
    for name, values in tables.items():
        precisions = _by_row(schema, name, np.array(of_tables[name], np.float32), len(values))
        precisions *= _CAUTION_OF_TABLES * past.counts[name][:, None]
        precisions += penalty
        arrays[f"table/{name}"] = values
        arrays[stored_name(name, "slots/accumulator")] = ranker.accumulator_for(
            precisions, config.table_learning_rate
        )
    return WarmStart(arrays, with_optimizer_state=True)


def _grown_table(model: ReadyModel, name: str, sources: NDArray[Any], schema: Schema) -> Any:
    """A new value starts from the unknown row, which is what the model has made of it so far."""
    if name == VIEWS:
        unknown = _by_row(schema, name, model.schema.first_rows, len(sources))
    else:
        unknown = _by_row(schema, name, model.schema.first_cross_rows, len(sources))
    return model._tables[name].take(np.where(sources == NEW, unknown, sources))


def _for_rate(model: ReadyModel, negative_rate: float) -> Any:
    """The network, with its odds moved to suit rows whose negatives are kept at that rate."""
    return model._dense.shifted(np.log(model._design.negative_rate / negative_rate))


def _rescaled(network: Any, views: Any, design: Design, schema: Schema) -> tuple[Any, Any]:
    """The network and the table of views that predict the same under the schema's spreads."""
    shape = design.shape(schema)
    factors = network.shape.scales_by_column() / shape.scales_by_column()
    # A bag's spread is not measured, so it has not changed.
    of_views = np.ones((len(schema.views), factors.shape[1]), np.float32)
    of_views[: schema.singles] = factors[: schema.singles]
    curves = np.asarray(network.curves) * factors[shape.fields - shape.curves :, :, None]
    weights = jax.tree.leaves(eqx.tree_at(lambda own: own.curves, network, curves))
    template = jax.eval_shape(lambda: design.network(jax.random.key(0), schema))
    rescaled = jax.tree.unflatten(jax.tree.structure(template), weights)
    return rescaled, views * _by_row(schema, VIEWS, of_views, len(views))


def _by_row(schema: Schema, table: str, values: NDArray[Any], rows: int) -> NDArray[Any]:
    """From a value for each view or cross, to one for each row of the table."""
    result = np.zeros((rows, *values.shape[1:]), values.dtype)
    starts = schema.first_rows if table == VIEWS else schema.first_cross_rows
    parts: list[Any] = schema.views if table == VIEWS else schema.crosses
    for start, part, value in zip(starts, parts, values, strict=False):
        result[start : start + part.rows] = value
    return result


def _curvatures(
    network: Any, tables: Mapping[str, Any], ranker: Ranker, rows: Piles
) -> tuple[dict[str, float], dict[str, Any]]:
    """What one row of data adds to the precision of the weights that it trains, as plain JSON.

    Returns:
        By name, the mean over each dense array. And by table, a row for each view or cross.
    """
    schema = ranker.schema
    batch = ranker.batches(rows, _ROWS, (ranker.config.seed, 0))[0]
    batch = jax.tree.map(lambda x: x[np.arange(_ROWS) % len(x)], batch)
    inputs = {name: batch[name] for name in ("weights", "positions")}
    vectors = {name: tables[name][ids] for name, ids in batch["ids"].items()}
    measured = _squared_gradients(network, vectors, inputs, schema.label.task)
    of_params, of_slots = jax.device_get(measured)
    occupancy = np.append(np.ones(schema.singles), np.square(batch["weights"]).mean(0))
    ends = np.cumsum([view.slots or 1 for view in schema.views], dtype=int)
    of_views = [
        (of_slots[VIEWS][own].sum(0) / max(occupancy[own].sum(), 1e-6)).tolist()
        for own in map(slice, [0, *ends], ends)
    ]
    of_tables = {VIEWS: of_views or of_slots[VIEWS].tolist()}
    if schema.crosses:
        of_tables[CROSSES] = of_slots[CROSSES].tolist()
    return {name: float(x) for name, x in by_name({"params": of_params}).items()}, of_tables


@jax.jit(static_argnums=3)
def _squared_gradients(network: Any, vectors: Any, inputs: Any, task: str) -> Any:
    """The diagonal of the loss's Gauss-Newton matrix for one row, which needs no labels."""
    outputs, backward = jax.vjp(lambda own, x: own(inputs | {"vectors": x}), network, vectors)
    if task == "regression":
        curvatures = jnp.full_like(outputs, 0.25)
    else:
        chances = jax.nn.sigmoid(outputs) if task == "binary" else jax.nn.softmax(outputs)
        curvatures = chances * (1 - chances)

    def squared(signs: Array) -> Any:
        of_network, of_vectors = jax.tree.map(jnp.square, backward(signs * jnp.sqrt(curvatures)))
        by_slot = {name: own.mean(0) for name, own in of_vectors.items()}
        return jax.tree.map(lambda x: x.sum() / max(x.size, 1) / _ROWS, of_network), by_slot

    # With random signs, the square of a sum over rows is on average the sum of their squares.
    rng = np.random.default_rng(0)
    signs = rng.choice(np.array([-1, 1], np.float32), (_PROJECTIONS, *outputs.shape))
    return jax.tree.map(lambda x: x.mean(0), jax.lax.map(squared, signs))
