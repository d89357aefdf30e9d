"""Turns a trained model, and the evidence behind it, into the prior of further training.

A weight's *precision* is that of its penalty plus the curvature of the loss of all the rows that
have trained it. New rows should move it by their gradient over that precision. So a user with a
thousand clicks hardly moves for one more, a new user moves freely, and an absent one not at all.

Adagrad takes just such steps if each accumulator starts at the square of the precision, in the
right units, and there is no `l2`. Where the new rows outweigh the old, their gradients soon outgrow
that start, and it goes on as plain Adagrad, which is stable for any data.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from oarlock._base.trees import by_name
from oarlock._base.types import HostArray, PyTree
from oarlock.data.cells import Integers
from oarlock.data.record_store import RecordStore
from oarlock.embedding.stored import STEP, stored_name
from oarlock.fitting._parent import Parent
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.ingest import NEW_ROW, old_rows
from oarlock.models.ranking.architecture import Architecture
from oarlock.models.ranking.layout import pool
from oarlock.models.ranking.model import ReadyModel
from oarlock.models.ranking.network import Network
from oarlock.models.schema import CATEGORICAL, CROSSES, ITEM_WEIGHTS, POSITIONS, UNKNOWN_ID, Schema
from oarlock.runtime.messages import first_of
from oarlock.training import WarmStart

# Each weight is moved as if it alone had to explain the new rows, so weights that say the same
# overshoot together. These factors on the precision make up for that. They were chosen by the loss
# on later periods, which changes little within a factor of three of each.
_DAMPING_OF_TABLES = 2.0
_DAMPING_OF_NUMERIC = 100.0
_DAMPING_OF_OTHERS = 10.0
#: The curvature is measured on this many rows, with this many random projections.
_PROBE_ROWS = 512
_PROJECTIONS = 8


class _Curvatures(NamedTuple):
    """What one row of data adds to the precision of the weights that it trains, as plain JSON."""

    #: By the name of each dense array, the mean over its weights.
    params: dict[str, float]
    #: By table, a number for each column of its rows: once, or for each of the crosses.
    tables: dict[str, list[list[float]]]


def warm_start(parent: Parent, ranker: Ranker, rows: RecordStore) -> WarmStart:
    """Returns the weights and optimizer state from which `ranker` updates the parent on `rows`.

    All processes call this together.
    """
    model = parent.model
    schema = ranker.schema
    settings = ranker.settings
    sources = old_rows(model.schema, schema)
    past = parent.evidence.carried_over(sources, rows.rows)
    tables = {name: _grow_table(model, name, sources[name], schema) for name in sources}
    network = model.network.shifted(parent.logit_shift(ranker.config))
    if schema.prior_stds != model.schema.prior_stds:
        network, tables = rescale(network, tables, model.architecture, schema)
    # One process measures, since the last bits may differ between two kinds of CPU.
    curvatures = _Curvatures(*first_of(lambda: _measure_curvatures(network, tables, ranker, rows)))
    # Without a penalty, a new row's first step would divide by 0.
    penalty = max(1.0, settings.l2 * (past.summary.rows + rows.rows))

    arrays: dict[str, PyTree] = {STEP: np.int32(0), "optimizer/step": np.int32(0)}
    for name, values in by_name({"params": network}).items():
        damping = _DAMPING_OF_NUMERIC if name.endswith("curves") else _DAMPING_OF_OTHERS
        precision = damping * (penalty + past.summary.rows * curvatures.params[name])
        accumulator = ranker.accumulator_for(precision, settings.dense_learning_rate)
        arrays[name] = values
        slot = name.replace("params", "optimizer/slots/accumulator", 1)
        arrays[slot] = np.full(values.shape, accumulator, np.float32)
    for name, values in tables.items():
        precisions = _spread_to_rows(schema, name, np.array(curvatures.tables[name], np.float32))
        precisions *= _DAMPING_OF_TABLES * past.counts[name][:, None]
        precisions += penalty
        arrays[f"table/{name}"] = values
        slot = stored_name(name, "slots/accumulator")
        arrays[slot] = ranker.accumulator_for(precisions, settings.table_learning_rate)
    return WarmStart(arrays, with_optimizer_state=True)


def rescale(
    network: Network, tables: Mapping[str, HostArray], architecture: Architecture, schema: Schema
) -> tuple[Network, dict[str, HostArray]]:
    """Returns a network and tables that predict the same under the schema's priors."""
    spec = architecture.network_spec(schema)
    scales = zip(network.spec.column_scales(), spec.column_scales(), strict=True)
    factors = [old / new for old, new in scales]
    scaled = dict(tables)
    first_field = 0
    for given in spec.inputs:
        # The prior of a list feature is not measured, so it has not changed.
        if given.weights is None:
            scaled[given.table] = tables[given.table] * factors[first_field]
        first_field += given.fields
    curves = np.asarray(network.curves)
    curves = curves * np.reshape(factors[first_field:], (*curves.shape[:2], 1)).astype(np.float32)
    weights = jax.tree.leaves(eqx.tree_at(lambda old: old.curves, network, curves))
    rescaled = jax.tree.unflatten(jax.tree.structure(architecture.network_shapes(schema)), weights)
    return rescaled, scaled


def _grow_table(model: ReadyModel, table: str, sources: Integers, schema: Schema) -> HostArray:
    """A new value starts from the unknown row, which is what the model has made of it so far."""
    starts = model.schema.cross_offsets[:-1] if table == CROSSES else np.zeros(1, int)
    unknown = _spread_to_rows(schema, table, starts + UNKNOWN_ID)
    stack, rows = model.layout.places[table]
    return model.tables[stack].take(rows.start + np.where(sources == NEW_ROW, unknown, sources))


def _spread_to_rows(schema: Schema, table: str, values: HostArray) -> HostArray:
    """Repeats a table's one value for all its rows, or each cross's value for its own."""
    counts = np.diff(schema.cross_offsets) if table == CROSSES else schema.table_sizes[table]
    return np.repeat(values, counts, axis=0)


def _measure_curvatures(
    network: Network, tables: Mapping[str, HostArray], ranker: Ranker, rows: RecordStore
) -> _Curvatures:
    inputs = network.spec.inputs
    batch = ranker.shuffled(rows, _PROBE_ROWS, epoch=0, convert=dict)[0]
    # With one shape for all data, the program comes from the compilation cache.
    batch = jax.tree.map(lambda x: x[np.arange(_PROBE_ROWS) % len(x)], batch)
    # Only the batch's rows are stacked, since `Layout.stacked` would copy the whole tables.
    by_stack: dict[str, list[HostArray]] = {}
    for given in inputs:
        ids = batch[CATEGORICAL][:, given.ids]
        by_stack.setdefault(given.stack, []).append(tables[given.table][ids])
    vectors = {stack: np.concatenate(parts, axis=1) for stack, parts in by_stack.items()}
    if CROSSES in tables:
        vectors[CROSSES] = tables[CROSSES][batch[CROSSES]]
    measured = _gauss_newton_diagonal(
        network, vectors, batch[ITEM_WEIGHTS], batch[POSITIONS], ranker.schema.head.loss_curvature
    )
    of_params, of_ids = jax.device_get(measured)

    of_tables = {name: [[0.0] * values.shape[1]] for name, values in tables.items()}
    starts = dict.fromkeys(by_stack, 0)
    for given in inputs:
        own = slice(starts[given.stack], starts[given.stack] + len(given.ids))
        starts[given.stack] = own.stop
        # A list's curvature is for a whole item, and not for the share that each has of its list.
        share = 1.0
        if given.weights is not None:
            share = max(np.square(batch[ITEM_WEIGHTS][:, given.weights]).mean(0).sum(), 1e-6)
        of_tables[given.table] = [(of_ids[given.stack][own].sum(0) / share).tolist()]
    if CROSSES in tables:
        of_tables[CROSSES] = of_ids[CROSSES].tolist()
    named = by_name({"params": of_params})
    return _Curvatures({name: float(value) for name, value in named.items()}, of_tables)


@jax.jit(static_argnums=4)
def _gauss_newton_diagonal(
    network: Network,
    vectors: dict[str, jax.Array],
    item_weights: jax.Array,
    positions: jax.Array,
    loss_curvature: Callable[[jax.Array], jax.Array],
) -> tuple[Network, dict[str, jax.Array]]:
    """Estimates the diagonal of the loss's Gauss-Newton matrix for one row, which needs no labels.

    Returns:
        The mean over each of the network's arrays, and by stack an array of shape [ids, width].
    """

    def forward(network: Network, vectors: dict[str, jax.Array]) -> jax.Array:
        return network.from_stacked(pool(network.spec.inputs, vectors, item_weights), positions)

    outputs, backward = jax.vjp(forward, network, vectors)
    scales = jnp.sqrt(loss_curvature(outputs))

    def squared_gradients(signs: jax.Array) -> tuple[Network, dict[str, jax.Array]]:
        of_network, of_vectors = jax.tree.map(jnp.square, backward(signs * scales))
        means = jax.tree.map(lambda x: x.sum() / max(x.size, 1) / _PROBE_ROWS, of_network)
        return means, {name: squares.mean(0) for name, squares in of_vectors.items()}

    # With random signs, the square of a sum over rows is on average the sum of their squares.
    rng = np.random.default_rng(0)
    signs = rng.choice(np.array([-1, 1], np.float32), (_PROJECTIONS, *outputs.shape))
    return jax.tree.map(lambda x: x.mean(0), jax.lax.map(squared_gradients, signs))
