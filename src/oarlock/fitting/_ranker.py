"""A ready model on the trainer: its tables, its loss, its optimizers and its batches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from oarlock._base.trees import name_of
from oarlock.cost import Traffic
from oarlock.data._piles import Batches, Piles
from oarlock.embedding import Embedding, Feature, Table
from oarlock.fitting.ingest._drift import Drift
from oarlock.models._heads import losses
from oarlock.models.ranking._design import CROSSES, VIEWS, Design, ids_of
from oarlock.models.schema._labels import Binary, Quantity
from oarlock.models.schema._schema import Schema
from oarlock.optim import Adagrad
from oarlock.serving._measures import Measures, mean_of_judges
from oarlock.training import Trainer

#: How often the weights that read the vectors would shrink by e in an epoch at the full rate.
_DECAYS_PER_EPOCH = 1.0


def design_of(config: Any) -> Design:
    sizes = config.dim, config.hidden, config.members
    return Design(config.model, *sizes, config.negative_rate or 1.0)


@dataclasses.dataclass(frozen=True)
class Ranker:
    schema: Schema
    #: A resolved `Config`.
    config: Any
    rows: int
    #: Where the optimizers' counts start, in a retrain of format version 2.
    first_step: int = 0
    drift: Drift = dataclasses.field(default_factory=Drift)
    #: Whether it starts from a model, whose evidence then takes the place of the penalties.
    is_update: bool = False

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.config.batch_size)

    def trainer(self, mesh: Mesh, constant: list[float] | None = None, **options: Any) -> Trainer:
        """`constant` is what the validation figures stand beside."""
        # First, as it checks that the job fits.
        embedding = self.embedding(mesh)
        return Trainer(
            self._loss,
            jax.jit(self._network)(np.uint32(self.config.seed), np.float32(self._initial_bias())),
            self._optimizer,
            embedding=embedding,
            seed=self.config.seed,
            metrics=functools.partial(Measures, self.schema.label, constant),
            steps_per_loop="0.5s",
            # The command says for itself where a run is.
            quiet=True,
            pad_batches=True,
            **options,
        )

    def accumulator_for(self, precision: Any, learning_rate: float) -> Any:
        """Adagrad's start for weights that all epochs together move by gradient / `precision`.

        That gradient is of the sum of the rows' losses, while a step takes the mean over a batch
        and the members, at a rate that falls to 0.
        """
        steps = self.config.epochs * self.steps_per_epoch
        rates = self.config.epochs * learning_rate * (steps + 1) / (2 * steps)
        terms = self.rows / self.steps_per_epoch * self.config.members
        return np.square(precision * np.float32(rates / terms))

    def embedding(self, mesh: Mesh) -> Embedding:
        return Embedding(self.features(), mesh, traffic=self.traffic())

    def features(self) -> dict[str, Feature]:
        config = self.config
        # The loss is a mean over rows and members, so one row's gradient shrinks with both.
        optimizer = Adagrad(
            self._falling(config.table_learning_rate),
            initial_accumulator_value=(0.1 / config.batch_size / config.members) ** 2,
            l2=0 if self.is_update else config.l2 / config.members,
        )
        initializer = jax.nn.initializers.normal(0.01)
        return {
            name: Feature(Table(name, rows, width, optimizer, initializer=initializer))
            for name, (rows, width) in design_of(config).tables(self.schema).items()
        }

    def traffic(self) -> Traffic:
        widths = self._widths()
        ids = {name: widths[name] for name in design_of(self.config).tables(self.schema)}
        return Traffic(
            batch_size=self.config.batch_size, vectors_per_example=ids, dense=self._dense_step
        )

    def epochs(self, piles: Piles) -> Callable[[int], Batches]:
        """The batches to train on in each epoch."""
        return lambda epoch: self.batches(piles, self.config.batch_size, (self.config.seed, epoch))

    def batches(self, piles: Piles, size: int, seed: Sequence[int] = ()) -> Batches:
        """With a `seed` they are for training: shuffled, and with some ids hidden."""
        rate, singles = self.config.unknown_rate if seed else 0, self.schema.singles

        def finish(records: Any, position: int) -> dict[str, Any]:
            batch = {name: np.array(records[name], order="C") for name in records.dtype.names}
            if rate:
                # This trains the unknown rows, and keeps the model from leaning on any one column.
                rng = np.random.default_rng([*seed, position + 1])
                is_hidden = rng.random((len(records), singles), np.float32) < rate
                np.copyto(batch[VIEWS][:, :singles], self.schema.unknown_rows, where=is_hidden)
            if seed and self.drift != Drift():
                rng = np.random.default_rng([*seed, 5, position])
                self.drift.hide(self.schema, batch, rng)
                # An update's rows all lie at the end of a trend, which is where they belong.
                if not self.is_update:
                    self.drift.blur(batch, rng)
            ids = ids_of(batch)
            return {k: v for k, v in batch.items() if k not in (VIEWS, CROSSES)} | {"ids": ids}

        return Batches(piles, size, finish, seed)

    def _initial_bias(self) -> Any:
        """The outputs of the constant. A quantity is encoded about its mean."""
        label, shares = self.schema.label, self.schema.constant
        if shares is None or isinstance(label, Quantity):
            return 0.0
        logs = np.log(np.maximum(shares, 0.1 / self.rows))
        return logs[1] - logs[0] if isinstance(label, Binary) else logs

    def _network(self, seed: Array, base: Array) -> Any:
        # Apart from the trainer's own keys, whose first word is 0.
        key = jax.random.wrap_key_data(jnp.array([2, seed], jnp.uint32), impl="threefry2x32")
        return design_of(self.config).network(key, self.schema, base)

    def _loss(self, network: Any, batch: dict[str, Any], key: Array | None) -> Any:
        outputs, labels, weights = network(batch), batch["label"], batch["weight"]
        task, folds = self.schema.label.task, batch["fold"]
        if key is not None:
            is_held_out = folds[:, None] == jnp.arange(outputs.shape[1])[None]
            return weights * (losses(task, outputs, labels[:, None]) * ~is_held_out).mean(1)
        outputs = mean_of_judges(outputs, folds)
        own = losses(task, outputs, labels)
        if "previous" not in batch:
            return weights * own, (outputs, labels, weights)
        gains = losses(task, batch["previous"], labels) - own
        return weights * own, (outputs, labels, weights, batch["previous"], gains)

    @functools.cached_property
    def _optimizer(self) -> Any:
        config, rate = self.config, self.config.dense_learning_rate
        if self.is_update:
            return Adagrad(self._falling(rate))
        if self.schema.spreads is None:
            return optax.adam(rate)

        def named(*endings: str) -> Any:
            return functools.partial(
                jax.tree.map_with_path, lambda path, _: name_of(path).endswith(endings)
            )

        decay = _DECAYS_PER_EPOCH / (rate * max(self.steps_per_epoch, 100))
        return optax.chain(
            optax.add_decayed_weights(config.l2 / config.members, named("curves")),
            optax.adamw(self._falling(rate), weight_decay=decay, mask=named("weights/0")),
        )

    def _falling(self, rate: float) -> Any:
        """In a line to nothing at the last step, which averages the noise of the steps away."""
        if self.schema.spreads is None and not self.is_update:
            return rate
        steps = self.config.epochs * self.steps_per_epoch
        return optax.linear_schedule(rate, 0, steps, self.first_step)

    def _widths(self) -> dict[str, int]:
        slots = sum(slots for _, slots in self.schema.bags)
        ids = {VIEWS: max(self.schema.singles + slots, 1), CROSSES: len(self.schema.crosses)}
        return ids | {"weights": slots, "positions": len(self.schema.curves)}

    def _dense_step(self, rows: int) -> tuple[Any, ...]:
        """In shapes, for the planner."""

        def step(network: Any, state: Any, vectors: Any, batch: Any) -> Any:
            def loss(network: Any, vectors: Any) -> Array:
                return self._loss(network, batch | {"vectors": vectors}, jnp.zeros(())).mean()

            grads, vector_grads = jax.grad(loss, (0, 1))(network, vectors)
            updates, state = self._optimizer.update(grads, state, network)
            return optax.apply_updates(network, updates), state, vector_grads

        def floats(*shape: int) -> Any:
            return jax.ShapeDtypeStruct((rows, *shape), jnp.float32)

        widths, tables = self._widths(), design_of(self.config).tables(self.schema)
        network = jax.eval_shape(self._network, np.uint32(0), np.float32(0))
        vectors = {name: floats(widths[name], width) for name, (_, width) in tables.items()}
        batch = {name: floats(widths[name]) for name in ("weights", "positions")}
        batch |= {name: floats() for name in ("label", "weight", "fold")}
        return step, network, jax.eval_shape(self._optimizer.init, network), vectors, batch
