"""Puts a ready ranking model on the `Trainer`: its tables, loss, optimizers and batches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from oarlock._base.arithmetic import ceil_div
from oarlock._base.batches import IDS
from oarlock._base.trees import name_of
from oarlock._base.types import PyTree
from oarlock.cost import Traffic
from oarlock.data.cells import Floats
from oarlock.data.record_store import Records, RecordStore
from oarlock.data.shuffling import Batches, Boundaries
from oarlock.embedding import Embedding, Feature
from oarlock.fitting._tables import Tables
from oarlock.fitting.config import Config, Hyperparameters
from oarlock.fitting.ingest import FOLD, LABEL, WEIGHT, Drift
from oarlock.fitting.ingest.splits import out_of_fold_mean
from oarlock.models.evaluation import Evaluator
from oarlock.models.ranking.architecture import Architecture
from oarlock.models.ranking.network import Network
from oarlock.models.schema import (
    CATEGORICAL,
    CROSSES,
    ITEM_WEIGHTS,
    POSITIONS,
    UNKNOWN_ID,
    Encoded,
    Schema,
)
from oarlock.optim import Adagrad
from oarlock.runtime.batching import LARGEST
from oarlock.training import Trainer

#: The fields of stored records, with the features' ids moved under `IDS`.
Batch: TypeAlias = dict[str, PyTree]
#: In a retrain, the field of a validation row that has the previous model's outputs.
PREVIOUS_OUTPUTS = "previous"

#: The key under which the trainer adds the looked-up rows to a batch.
_VECTORS = "vectors"
#: At the full learning rate, weight decay would shrink an MLP's first layer by e in one epoch, or
#: in this many steps if an epoch has fewer.
_MIN_DECAY_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Ranker:
    """The recipe for training one ranking model on one set of rows.

    Attributes:
        schema: The model's.
        config: The settings, all worked out.
        rows: The number of training rows.
        first_step: Where the optimizers' counts start.
        drift: What training prepares the model for in later rows.
        is_update: Whether it starts from a model, whose evidence then replaces the penalties.
        has_stacked_tables: Whether it resumes a run of format version 2.
    """

    schema: Schema
    config: Config
    rows: int
    first_step: int = 0
    drift: Drift = dataclasses.field(default_factory=Drift)
    is_update: bool = False
    has_stacked_tables: bool = False

    @functools.cached_property
    def settings(self) -> Hyperparameters:
        return self.config.hyperparameters()

    @functools.cached_property
    def architecture(self) -> Architecture:
        return self.config.architecture()

    @functools.cached_property
    def tables(self) -> Tables:
        return Tables(self.architecture.layout(self.schema), self.has_stacked_tables)

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(self.rows, self.settings.batch_size)

    @property
    def total_steps(self) -> int:
        return self.settings.epochs * self.steps_per_epoch

    def trainer(self, mesh: Mesh, constant: list[float] | None = None, **options: Any) -> Trainer:
        """Builds the trainer, with further `options`. Validation compares it with `constant`."""
        # This comes first, as it checks that the job fits in memory.
        embedding = self.embedding(mesh)
        network = jax.jit(self.init_network)(np.uint32(self.settings.seed), self._initial_bias())
        return Trainer(
            self.loss,
            network,
            self.dense_optimizer,
            embedding=embedding,
            seed=self.settings.seed,
            metrics=functools.partial(Evaluator, self.schema.head, constant),
            steps_per_loop="0.5s",
            # The command says for itself where a run is.
            quiet=True,
            pad_batches=True,
            **options,
        )

    # The tables

    def embedding(self, mesh: Mesh) -> Embedding:
        return Embedding(self.features(), mesh, traffic=self.traffic())

    def features(self) -> dict[str, Feature]:
        settings = self.settings
        members = self.architecture.members
        # The loss is a mean over rows and members, so one row's gradient shrinks with both.
        optimizer = Adagrad(
            self._linear_decay(settings.table_learning_rate),
            initial_accumulator_value=(0.1 / settings.batch_size / members) ** 2,
            l2=0 if self.is_update else settings.l2 / members,
        )
        return self.tables.features(optimizer)

    def traffic(self) -> Traffic:
        """Describes a step to the planner. It is told that every list is as long as can be."""
        inputs = self.tables.layout.inputs
        lists = [given for given in inputs if given.weights is not None]
        return Traffic(
            batch_size=self.settings.batch_size,
            ids_per_example={given.name: len(given.ids) for given in lists if given.fields == 1},
            vectors_per_example=self._unpooled_lengths(),
            dense=self._dense_step,
        )

    # The batches

    def epochs(self, store: RecordStore) -> Callable[[int], Sequence[Batch]]:
        """Returns the trainer's data: a function from an epoch to its batches."""
        return lambda epoch: self.shuffled(store, self.settings.batch_size, epoch, self._with_ids)

    def shuffled(
        self, store: RecordStore, size: int, epoch: int, convert: Callable[[Encoded], Batch]
    ) -> Sequence[Batch]:
        """Returns shuffled batches of `size` rows at most, with some of their values hidden."""
        seed = self.settings.seed, epoch

        def finish(records: Records, position: int) -> Batch:
            encoded = _unpack(records)
            self._augment(encoded, seed, position)
            return convert(encoded)

        return Batches(store, Boundaries.even(store.rows, size), finish, seed)

    def validation_batches(self, store: RecordStore) -> Sequence[Batch]:
        boundaries = Boundaries.even(store.rows, LARGEST)
        return Batches(store, boundaries, lambda records, _: self.as_batch(records))

    def as_batch(self, records: Records) -> Batch:
        """Turns stored rows into a batch for the trainer, as they are."""
        return self._with_ids(_unpack(records))

    def _with_ids(self, encoded: Encoded) -> Batch:
        looked_up = CATEGORICAL, CROSSES, ITEM_WEIGHTS
        others = {name: values for name, values in encoded.items() if name not in looked_up}
        return others | {IDS: self.tables.ids(encoded)}

    def _augment(self, encoded: Encoded, seed: Sequence[int], position: int) -> None:
        """Changes a batch in place. The noise follows from its position, so a run can resume."""
        schema = self.schema
        if self.settings.unknown_rate:
            # This trains the unknown rows, and keeps the model from leaning on any one column.
            ids = encoded[CATEGORICAL][:, : schema.num_single]
            draws = np.random.default_rng([*seed, position + 1]).random(ids.shape, np.float32)
            np.copyto(ids, UNKNOWN_ID, where=draws < self.settings.unknown_rate)
        if self.drift != Drift():
            rng = np.random.default_rng([*seed, 5, position])
            self.drift.hide(schema, encoded, rng)
            # An update's rows all lie at the end of a trend, which is where they belong.
            if not self.is_update:
                self.drift.blur(schema, encoded, rng)

    # The network, its loss and its optimizer

    def init_network(self, seed: Array, bias: Array) -> Network:
        # The trainer's own keys have a first word of 0, so these are apart from them.
        key = jax.random.wrap_key_data(jnp.array([2, seed], jnp.uint32), impl="threefry2x32")
        return Network(key, self.architecture.network_spec(self.schema), bias)

    def loss(self, network: Network, batch: Batch, key: Array | None) -> PyTree:
        """Is the trainer's loss function, which gets a key in training and None in evaluation."""
        if key is None:
            return self._validation_loss(network, batch)
        return self._training_loss(network, batch)

    def _training_loss(self, network: Network, batch: Batch) -> Array:
        """Returns each row's loss, as a mean over the members. None learns from its own fold."""
        losses = self.schema.head.loss(
            network(batch[_VECTORS], batch[POSITIONS]), batch[LABEL][:, None]
        )
        is_held_out = batch[FOLD][:, None] == jnp.arange(losses.shape[1])[None]
        # Those losses still count in the logged figure, which would otherwise be too low.
        losses = jnp.where(is_held_out, jax.lax.stop_gradient(losses), losses)
        return batch[WEIGHT] * losses.mean(1)

    def _validation_loss(self, network: Network, batch: Batch) -> tuple[Array, tuple[Array, ...]]:
        """Returns each row's loss, and the arguments of `Evaluator.update`."""
        head = self.schema.head
        labels = batch[LABEL]
        weights = batch[WEIGHT]
        outputs = out_of_fold_mean(network(batch[_VECTORS], batch[POSITIONS]), batch[FOLD])
        losses = head.loss(outputs, labels)
        if PREVIOUS_OUTPUTS not in batch:
            return weights * losses, (outputs, labels, weights)
        previous = batch[PREVIOUS_OUTPUTS]
        gains = head.loss(previous, labels) - losses
        return weights * losses, (outputs, labels, weights, previous, gains)

    @functools.cached_property
    def dense_optimizer(self) -> optax.GradientTransformation:
        rate = self.settings.dense_learning_rate
        if self.is_update:
            return Adagrad(self._linear_decay(rate))
        weight_decay = 1 / (rate * max(self.steps_per_epoch, _MIN_DECAY_STEPS))
        # The numeric features' weights get the same penalty as the tables' rows.
        penalty = self.settings.l2 / self.architecture.members
        return optax.chain(
            optax.add_decayed_weights(penalty, mask=_names_ending_in("curves")),
            optax.adamw(
                self._linear_decay(rate),
                weight_decay=weight_decay,
                mask=_names_ending_in("weights/0"),
            ),
        )

    def accumulator_for(self, precision: Floats | float, learning_rate: float) -> Floats:
        """Returns Adagrad's start for weights that all epochs move by gradient / `precision`.

        That gradient is of the sum of the rows' losses, while a step takes the mean over a batch
        and the members, at a rate that falls to 0.
        """
        steps = self.total_steps
        summed_rates = self.settings.epochs * learning_rate * (steps + 1) / (2 * steps)
        terms_in_mean = self.rows / self.steps_per_epoch * self.architecture.members
        return np.square(precision * np.float32(summed_rates / terms_in_mean))

    def _linear_decay(self, rate: float) -> optax.Schedule:
        """Returns a schedule that falls from `rate` to 0, which averages the steps' noise away."""
        return optax.linear_schedule(rate, 0, self.total_steps, self.first_step)

    def _initial_bias(self) -> Floats:
        """Returns the outputs that predict the schema's constant, or 0 if it has none."""
        constant = self.schema.constant
        bias = 0.0 if constant is None else self.schema.head.initial_bias(constant, self.rows)
        return np.asarray(bias, np.float32)

    # A step in shapes, for the planner

    def _unpooled_lengths(self) -> dict[str, int]:
        lengths = {x.name: x.fields for x in self.tables.layout.inputs if x.fields > 1}
        if self.schema.crosses:
            lengths[CROSSES] = len(self.schema.crosses)
        return lengths

    def _dense_step(self, rows: int) -> tuple[PyTree, ...]:
        """Returns a training step without its lookups, followed by the shapes of its arguments."""
        schema = self.schema

        def floats(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *shape), jnp.float32)

        def loss(network: Network, vectors: dict[str, Array], batch: Batch) -> Array:
            return self._training_loss(network, batch | {_VECTORS: vectors}).mean()

        num_labels = len(schema.head.parts)
        lengths = self._unpooled_lengths()
        vectors = {
            name: floats(lengths.get(name, 1), feature.table.dim)
            for name, feature in self.features().items()
        }
        batch = {
            POSITIONS: floats(len(schema.numeric)),
            LABEL: floats(num_labels) if num_labels > 1 else floats(),
            WEIGHT: floats(),
            FOLD: floats(),
        }
        network = self.architecture.network_shapes(schema)
        return dense_step(loss, self.dense_optimizer, network, vectors, batch)


def dense_step(
    loss: Callable[[PyTree, PyTree, PyTree], Array],
    optimizer: optax.GradientTransformation,
    params: PyTree,
    vectors: PyTree,
    batch: PyTree,
) -> tuple[PyTree, ...]:
    """Returns what `Traffic.dense` gives, for `loss(params, vectors, batch)` on those shapes."""

    def step(params: PyTree, state: PyTree, vectors: PyTree, batch: PyTree) -> PyTree:
        gradients, vector_gradients = jax.grad(loss, (0, 1))(params, vectors, batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, vector_gradients

    return step, params, jax.eval_shape(optimizer.init, params), vectors, batch


def _unpack(records: Records) -> Encoded:
    """Returns a copy of each field of some stored rows."""
    return {name: np.array(records[name], order="C") for name in records.dtype.names or ()}


def _names_ending_in(suffix: str) -> Callable[[PyTree], PyTree]:
    """Returns an Optax mask that picks parameters by their stored names."""
    return functools.partial(jax.tree.map_with_path, lambda path, _: name_of(path).endswith(suffix))
