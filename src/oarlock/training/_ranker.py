"""The ready model as a whole: vectors for each view of a column, under a DeepFM."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from oarlock.data._schema import Schema
from oarlock.embedding import Embedding, Feature, Table
from oarlock.embedding._ids import Ids
from oarlock.embedding._state import State
from oarlock.models._deepfm import DeepFM
from oarlock.optim import Adagrad
from oarlock.training._config import Config

_SCORING_BATCH = 4096
_TABLE = "views"


class Parameters(NamedTuple):
    tables: State
    dense: DeepFM


class Ranker:
    """Holds the compiled steps. `trainable=False` leaves out the optimizers' state."""

    def __init__(self, schema: Schema, config: Config, trainable: bool) -> None:
        self._config = config
        self._dense_optimizer = optax.adam(config.dense_learning_rate)
        self._rows = {f"table/{view.kind}:{view.column}": view.rows for view in schema.views}
        # The views share one table, so that nothing is compiled or called once per column.
        self._first_rows = np.cumsum([0, *self._rows.values()])
        table = Table(
            _TABLE,
            rows=self._first_rows[-1],
            dim=config.dim + 1,
            optimizer=_table_optimizer(config) if trainable else None,
            initializer=jax.nn.initializers.normal(0.01),
        )
        self._embedding = Embedding(Feature(table))
        self._compiled_step = jax.jit(self._step, donate_argnums=(0, 1))
        self._compiled_logits = jax.jit(self._logits)

    def init(self, positive_rate: float) -> tuple[Parameters, Any]:
        """New parameters, and the dense optimizer's state."""
        table_key, dense_key = jax.random.split(jax.random.key(np.uint32(self._config.seed)))
        base_logit = float(np.log(positive_rate / (1 - positive_rate)))
        dense = jax.jit(self._dense)(dense_key, base_logit)
        return Parameters(self._embedding.init(table_key), dense), self._dense_optimizer.init(dense)

    def step(
        self, parameters: Parameters, moments: Any, ids: NDArray[np.int32], labels: NDArray[Any]
    ) -> tuple[Parameters, Any, Array]:
        """Train on at most one batch of rows, consuming the arguments. Gives the summed loss."""
        size = self._config.batch_size
        assert size is not None
        prepared = self._prepare(ids, size)
        targets = np.pad(labels.astype(np.float32), (0, size - len(labels)), constant_values=-1)
        return self._compiled_step(parameters, moments, prepared, targets)

    def logits(self, parameters: Parameters, ids: NDArray[np.int32]) -> NDArray[np.float32]:
        # One batch shape, so that a row's score does not depend on the file that it is in.
        batches = (ids[i : i + _SCORING_BATCH] for i in range(0, len(ids), _SCORING_BATCH))
        logits = [
            np.asarray(self._compiled_logits(parameters, self._prepare(batch, _SCORING_BATCH)))
            for batch in batches
        ]
        return np.concatenate(logits)[: len(ids)]

    def to_arrays(self, parameters: Parameters) -> dict[str, NDArray[np.float32]]:
        weights = np.asarray(self._embedding.weights(parameters.tables, _TABLE))
        arrays = dict(zip(self._rows, np.split(weights, self._first_rows[1:-1]), strict=True))
        return {name: np.asarray(x) for name, x in (arrays | _by_name(parameters.dense)).items()}

    def from_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> Parameters:
        key = jax.random.key(0)
        template = jax.eval_shape(self._dense, key, 0.0)
        shapes = {name: (rows, self._config.dim + 1) for name, rows in self._rows.items()}
        shapes |= {name: leaf.shape for name, leaf in _by_name(template).items()}
        if shapes != {name: array.shape for name, array in arrays.items()}:
            raise ValueError("its weights do not have the shapes that its config and schema give")
        weights = {_TABLE: np.concatenate([arrays[name] for name in self._rows])}
        leaves = [jnp.asarray(arrays[name]) for name in _by_name(template)]
        dense = jax.tree.unflatten(jax.tree.structure(template), leaves)
        return Parameters(self._embedding.init(key, weights=weights), dense)

    def _dense(self, key: Array, base_logit: float) -> DeepFM:
        return DeepFM(key, len(self._rows), self._config.dim, self._config.hidden, base_logit)

    def _prepare(self, ids: NDArray[np.int32], size: int) -> Ids:
        return self._embedding.prepare(
            np.pad(ids, ((0, size - len(ids)), (0, 0))) + self._first_rows[:-1]
        )

    def _logits(self, parameters: Parameters, ids: Ids) -> Array:
        return parameters.dense(self._embedding.lookup(parameters.tables, ids))

    def _step(
        self, parameters: Parameters, moments: Any, ids: Ids, targets: Array
    ) -> tuple[Parameters, Any, Array]:
        def mean_loss(dense: DeepFM, vectors: Array) -> Array:
            losses = optax.sigmoid_binary_cross_entropy(dense(vectors), targets)
            # Padding rows have the target -1. Adagrad ignores their zero gradients.
            return jnp.where(targets < 0, 0, losses).mean()

        vectors = self._embedding.lookup(parameters.tables, ids)
        loss, grads = jax.value_and_grad(mean_loss, (0, 1))(parameters.dense, vectors)
        updates, moments = self._dense_optimizer.update(grads[0], moments)
        tables = self._embedding.update(parameters.tables, ids, grads[1])
        dense = optax.apply_updates(parameters.dense, updates)
        return Parameters(tables, dense), moments, loss * len(targets)


def _table_optimizer(config: Config) -> Adagrad:
    assert config.batch_size is not None and config.l2 is not None
    # The loss is a batch's mean, so one row's gradient shrinks with the batch.
    start = (0.1 / config.batch_size) ** 2
    return Adagrad(config.table_learning_rate, initial_accumulator_value=start, l2=config.l2)


def _by_name(dense: DeepFM) -> dict[str, Any]:
    return {
        f"dense/{jax.tree_util.keystr(path, simple=True, separator='/')}": leaf
        for path, leaf in jax.tree.leaves_with_path(dense)
    }
