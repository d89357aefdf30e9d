"""Turns a trained model, and the evidence behind it, into the prior of further training.

A weight's *precision* is that of its penalty plus the curvature of the loss of all the rows that
have trained it. New rows should move it by their gradient over that precision. So a user with a
thousand clicks hardly moves for one more, a new user moves freely, and an absent one not at all.

Adagrad takes just such steps if each accumulator starts at the square of the precision, in the
right units, and there is no `l2`. Where the new rows outweigh the old, their gradients soon outgrow
that start, and it goes on as plain Adagrad, which is stable for any data.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from oarlock._base.batches import IDS
from oarlock._base.trees import by_name
from oarlock._base.types import HostArray, PyTree
from oarlock.data.cells import Floats, Integers
from oarlock.data.record_store import RecordStore
from oarlock.embedding.stored import STEP, stored_name
from oarlock.fitting._parent import Parent
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.ingest import NEW_ROW, old_rows
from oarlock.models.ranking.architecture import Architecture
from oarlock.models.ranking.model import ReadyModel
from oarlock.models.ranking.network import VECTORS, Network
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
    #: By table, for each feature or cross, a number for each column of its rows.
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
        network, tables[CATEGORICAL] = rescale(
            network, tables[CATEGORICAL], model.architecture, schema
        )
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
    network: Network, table: HostArray, architecture: Architecture, schema: Schema
) -> tuple[Network, HostArray]:
    """Returns a network and a categorical table that predict the same under the schema's priors."""
    spec = architecture.network_spec(schema)
    factors = network.spec.column_scales() / spec.column_scales()
    # The prior of a list feature is not measured, so it has not changed.
    feature_factors = np.ones((len(schema.categorical), factors.shape[1]), np.float32)
    feature_factors[: schema.num_single] = factors[: schema.num_single]
    curves = np.asarray(network.curves) * factors[spec.num_fields - spec.num_numeric :, :, None]
    weights = jax.tree.leaves(eqx.tree_at(lambda old: old.curves, network, curves))
    rescaled = jax.tree.unflatten(jax.tree.structure(architecture.network_shapes(schema)), weights)
    return rescaled, table * _spread_to_rows(schema, CATEGORICAL, feature_factors)


def _grow_table(model: ReadyModel, table: str, sources: Integers, schema: Schema) -> HostArray:
    """A new value starts from the unknown row, which is what the model has made of it so far."""
    unknown = np.array([rows.start + UNKNOWN_ID for rows in model.schema.row_ranges(table)], int)
    starting_rows = np.where(sources == NEW_ROW, _spread_to_rows(schema, table, unknown), sources)
    return model.tables[table].take(starting_rows)


def _spread_to_rows(schema: Schema, table: str, values: HostArray) -> HostArray:
    """Repeats a value of each feature, or of each cross, for all of its rows in the table."""
    result = np.zeros((schema.table_sizes[table], *values.shape[1:]), values.dtype)
    for number, rows in enumerate(schema.row_ranges(table)):
        result[rows] = values[number]
    return result


def _measure_curvatures(
    network: Network, tables: Mapping[str, HostArray], ranker: Ranker, rows: RecordStore
) -> _Curvatures:
    schema = ranker.schema
    batch = ranker.training_batches(rows, _PROBE_ROWS, epoch=0)[0]
    # With one shape for all data, the program comes from the compilation cache.
    batch = jax.tree.map(lambda x: x[np.arange(_PROBE_ROWS) % len(x)], batch)
    inputs = {name: batch[name] for name in (ITEM_WEIGHTS, POSITIONS)}
    vectors = {name: tables[name][ids] for name, ids in batch[IDS].items()}
    measured = _gauss_newton_diagonal(network, vectors, inputs, schema.head.loss_curvature)
    of_params, of_ids = jax.device_get(measured)

    # A list's curvature is for a whole item, and not for the share that each has of its list.
    item_shares = np.square(batch[ITEM_WEIGHTS]).mean(0)
    shares = np.append(np.ones(schema.num_single), item_shares)
    of_features: list[Floats] = []
    for start, end in pairwise(np.cumsum([0, *schema.id_widths])):
        total_share = max(shares[start:end].sum(), 1e-6)
        of_features.append(of_ids[CATEGORICAL][start:end].sum(0) / total_share)
    # A model of numbers alone has no features here, but still has a table of one row.
    of_tables = {CATEGORICAL: np.array(of_features or of_ids[CATEGORICAL]).tolist()}
    if schema.crosses:
        of_tables[CROSSES] = of_ids[CROSSES].tolist()
    named = by_name({"params": of_params})
    return _Curvatures({name: float(value) for name, value in named.items()}, of_tables)


@jax.jit(static_argnums=3)
def _gauss_newton_diagonal(
    network: Network,
    vectors: dict[str, jax.Array],
    inputs: dict[str, jax.Array],
    loss_curvature: Callable[[jax.Array], jax.Array],
) -> tuple[Network, dict[str, jax.Array]]:
    """Estimates the diagonal of the loss's Gauss-Newton matrix for one row, which needs no labels.

    Returns:
        The mean over each of the network's arrays, and by table an array of shape [ids, width].
    """

    def forward(network: Network, vectors: dict[str, jax.Array]) -> jax.Array:
        return network(inputs | {VECTORS: vectors})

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
