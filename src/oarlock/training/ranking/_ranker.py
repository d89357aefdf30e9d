"""The ready model on the trainer: vectors for each view of a column, under a DeepFM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from oarlock.data._schema import Schema
from oarlock.data._views import UNKNOWN
from oarlock.embedding import Embedding, Feature, Table
from oarlock.models._deepfm import DeepFM
from oarlock.optim import Adagrad
from oarlock.serving._ready import TABLE
from oarlock.training._metrics import BinaryMetrics
from oarlock.training._trainer import Trainer
from oarlock.training.ranking._config import Config


@dataclass(frozen=True)
class Examples:
    ids: NDArray[np.int32]
    labels: NDArray[np.bool_]


class Batches(Sequence[Any]):
    """Equal in size to within a row, so that no row weighs more for being in a short one.

    With a `seed` they are shuffled, and `unknown_rate` of the ids are hidden. Each follows from its
    position alone, so a resumed run starts at once, and the process count makes no difference.
    """

    def __init__(
        self,
        schema: Schema,
        examples: Examples,
        size: int,
        seed: Sequence[int] = (),
        unknown_rate: float = 0,
    ) -> None:
        self._schema, self._examples = schema, examples
        self._seed, self._unknown_rate = seed, unknown_rate
        rows = len(examples.labels)
        order = np.random.default_rng(seed).permutation(rows) if seed else np.arange(rows)
        self._rows = np.array_split(order, -(-rows // size))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: Any) -> Any:
        rows = self._rows[position]
        ids = self._examples.ids[rows]
        if self._unknown_rate:
            # This trains the unknown rows, and keeps the model from leaning on any one column.
            rng = np.random.default_rng([*self._seed, position + 1])
            ids[rng.random(ids.shape, np.float32) < self._unknown_rate] = UNKNOWN
        labels = self._examples.labels[rows].astype(np.float32)
        return {"ids": ids + self._schema.first_rows[:-1], "labels": labels}


def trainer_for(
    schema: Schema, config: Config, positive_rate: float, mesh: Mesh, **options: Any
) -> Trainer:
    assert config.batch_size is not None and config.l2 is not None
    # The loss is a batch's mean, so one row's gradient shrinks with the batch.
    start = (0.1 / config.batch_size) ** 2
    table = Table(
        TABLE,
        rows=int(schema.first_rows[-1]),
        dim=config.dim + 1,
        optimizer=Adagrad(
            config.table_learning_rate, initial_accumulator_value=start, l2=config.l2
        ),
        initializer=jax.nn.initializers.normal(0.01),
    )

    @jax.jit
    def dense(seed: Array, base_logit: Array) -> DeepFM:
        key = jax.random.fold_in(jax.random.key(seed), 2)
        return DeepFM(key, len(schema.views), config.dim, config.hidden, base_logit)

    return Trainer(
        _loss,
        dense(np.uint32(config.seed), np.log(positive_rate / (1 - positive_rate))),
        optax.adam(config.dense_learning_rate),
        embedding=Embedding(Feature(table), mesh),
        seed=config.seed,
        metrics=BinaryMetrics,
        steps_per_loop="0.5s",
        **options,
    )


def _loss(dense: DeepFM, batch: dict[str, Array], key: Array | None) -> Any:
    logits = dense(batch["vectors"])
    return optax.sigmoid_binary_cross_entropy(logits, batch["labels"]), (logits, batch["labels"])
