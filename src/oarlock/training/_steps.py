"""The compiled programs: a loop of training steps, an evaluation step, and a prediction."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import NamedSharding

from oarlock._base.types import PyTree
from oarlock.runtime.device_loops import over_batches
from oarlock.training._feed import DeviceBatch
from oarlock.training._gradients import Gradients, as_divisor, gradients, sum_of_squares
from oarlock.training._model import Losses, Model, PredictionFunction, Tallies, with_dtype_of
from oarlock.training._padding import PaddingPolicy, RealRows
from oarlock.training._searching import Search, in_tables, stand_in
from oarlock.training._state import TrainState


class StepSettings(NamedTuple):
    """The `Trainer`'s arguments of these names."""

    micro_batches: int
    clip_norm: float | None
    skip_non_finite: bool
    pad_batches: bool | None


class Variant(NamedTuple):
    """What a training program is compiled for, besides its arguments' shapes."""

    #: Whether the host wants the loss function's outputs.
    with_outputs: bool = False
    #: The number of real rows to cut each batch to, or None to leave the padding in.
    cut_to: int | None = None


class StepReport(NamedTuple):
    """What a step tells the host. From a program, each array has a first axis of steps."""

    loss_sum: Array
    real_rows: Array
    is_finite: Array
    #: With `with_outputs`, the loss function's outputs, and the mask of their real rows.
    outputs: PyTree = None
    is_real: Array | None = None
    tallies: Tallies | None = None


class _LoopCarry(NamedTuple):
    state: TrainState
    reports: StepReport
    position: Array
    goes_on: Array


class Steps:
    """Compiles the programs of one trainer.

    Attributes:
        train: `train(state, batches, count, variant)` takes up to `count` steps, and stops after
            one that is not finite. It consumes the state, and gives the new one, the number of
            steps, and their reports.
        train_one: The same for one batch, which is given in its parts. It has no loop, so the
            tracer can record it.
    """

    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation,
        settings: StepSettings,
        shardings: TrainState,
        replicated: NamedSharding,
    ) -> None:
        self.model = model
        self.settings = settings
        self.padding = PaddingPolicy(settings.pad_batches)
        self._platform = replicated.mesh.devices.flat[0].platform
        self._optimizer = optax.with_extra_args_support(optimizer)
        consuming_state = functools.partial(
            jax.jit, donate_argnums=0, out_shardings=(shardings, replicated, replicated)
        )
        # The profiler knows a trainer's loop by the name of this function.
        self.train = consuming_state(self._train, static_argnums=3)
        self.train_one = consuming_state(self._train_one, static_argnums=4)
        self._compiled_evaluate = jax.jit(
            self._evaluate, static_argnums=2, out_shardings=replicated
        )
        self._compiled_predict = jax.jit(
            self._predict, static_argnums=(0, 3), out_shardings=replicated
        )
        self._inputs = jax.jit(model.inputs)

    def training_cut(self, state: TrainState, batch: DeviceBatch) -> int | None:
        """The `Variant.cut_to` that keeps this batch's padding from changing a training step."""

        def losses(state: TrainState, inputs: PyTree) -> Losses:
            return self.model.losses(state.params, inputs, state.key)

        return self._cut_for("train", losses, state, batch)

    def evaluate(self, state: TrainState, batch: DeviceBatch) -> tuple[PyTree, Array]:
        """Each row's loss, outputs and tallies, as a triple, and the mask of the real rows."""
        search = stand_in(self._search(state))

        def losses(state: TrainState, inputs: PyTree) -> Losses:
            return self.model.losses(state.params, inputs, None, search)

        return self._compiled_evaluate(state, batch, self._cut_for("test", losses, state, batch))

    def predict(
        self, function: PredictionFunction, state: TrainState, batch: DeviceBatch
    ) -> tuple[PyTree, Array]:
        """The function's results, and the mask of the real rows."""
        search = stand_in(self._search(state))

        def predictions(state: TrainState, inputs: PyTree) -> PyTree:
            return self.model.predictions(function, state.params, inputs, search)

        cut_to = self._cut_for(function, predictions, state, batch)
        return self._compiled_predict(function, state, batch, cut_to)

    def must_be_finite(
        self, state: TrainState, batch: DeviceBatch, cut_to: int | None
    ) -> dict[str, PyTree]:
        """What a step checks before it is applied, by name. This changes nothing."""
        result = self._gradients(state, batch, RealRows(batch.is_real, cut_to))[0]
        return {
            "loss": result.loss_sum,
            "gradients": result.dense,
            "vector gradients": result.vectors,
            "params": self._changed_arrays(result.params, state.params),
        }

    def _search(self, state: TrainState) -> Search:
        return in_tables(self.model.embedding, state.tables)

    def _cut_for(
        self,
        purpose: Hashable,
        function: Callable[[TrainState, PyTree], PyTree],
        state: TrainState,
        batch: DeviceBatch,
    ) -> int | None:
        if batch.real_rows == len(batch.is_real) or self.padding.pad_batches:
            return None
        inputs = self._inputs.eval_shape(state.tables, batch)
        if self.padding.is_harmless(purpose, function, state._replace(tables=None), inputs):
            return None
        self.padding.note_cut(batch.real_rows)
        return batch.real_rows

    def _train(
        self, state: TrainState, batches: list[DeviceBatch], count: Array, variant: Variant
    ) -> tuple[TrainState, Array, StepReport]:
        # Under jit, the step is traced only once, for its shapes and for the loop.
        @jax.jit
        def step(state: TrainState, batch: DeviceBatch) -> tuple[TrainState, StepReport]:
            return self._step(state, batch, variant)

        def body(carry: _LoopCarry, batch: DeviceBatch) -> _LoopCarry:
            state, report = step(carry.state, batch)
            reports = jax.tree.map(
                lambda so_far, new: so_far.at[carry.position].set(new), carry.reports, report
            )
            goes_on = report.is_finite | self.settings.skip_non_finite
            return _LoopCarry(state, reports, carry.position + 1, goes_on)

        _, shapes = step.eval_shape(state, batches[0])
        reports = jax.tree.map(lambda x: jnp.zeros((len(batches), *x.shape), x.dtype), shapes)
        start = _LoopCarry(state, reports, jnp.int32(0), jnp.bool_(True))
        taken, end = over_batches(lambda carry: carry.goes_on, body, start, batches, count)
        return end.state, taken, end.reports

    # The tracer shows the names of this method's parameters to the user.
    def _train_one(
        self, state: TrainState, batch: PyTree, ids: PyTree, is_real: Array, variant: Variant
    ) -> tuple[TrainState, Array, StepReport]:
        state, report = self._step(state, DeviceBatch(batch, ids, is_real), variant)
        return state, jnp.int32(1), jax.tree.map(lambda x: x[None], report)

    def _step(
        self, state: TrainState, batch: DeviceBatch, variant: Variant
    ) -> tuple[TrainState, StepReport]:
        real_rows = batch.is_real.sum(dtype=jnp.int32)
        result, mean_loss = self._gradients(state, batch, RealRows(batch.is_real, variant.cut_to))
        is_finite = _is_finite(result, self._changed_arrays(result.params, state.params))

        def update(state: TrainState) -> TrainState:
            return self._updated(state, batch, result, mean_loss, real_rows)

        state = _applied_if(is_finite, update, state, self._platform)
        has_counted = is_finite | self.settings.skip_non_finite
        state = state._replace(step=jnp.where(has_counted, state.step + 1, state.step))
        report = StepReport(result.loss_sum, real_rows, is_finite, tallies=result.tallies)
        if variant.with_outputs:
            report = report._replace(outputs=result.outputs, is_real=batch.is_real)
        return state, report

    def _gradients(
        self, state: TrainState, batch: DeviceBatch, rows: RealRows
    ) -> tuple[Gradients, Callable[[PyTree], Array]]:
        """The gradients, and the mean loss as a function of the parameters for a line search."""
        key = jax.random.fold_in(state.key, state.step)
        inputs, is_real = rows.select((self.model.inputs(state.tables, batch), batch.is_real))

        def mean_loss(params: PyTree) -> Array:
            losses = self.model.losses(params, inputs, key)
            if losses.tallies is None:
                return losses.by_row.mean(where=is_real)
            weight = losses.tallies.weight.sum(where=is_real)
            return losses.by_row.sum(where=is_real) / as_divisor(weight)

        with rows.explained():
            result = gradients(
                self.model, state.params, inputs, is_real, key, self.settings.micro_batches
            )
        vectors, outputs = rows.pad((result.vectors, result.outputs))
        return result._replace(vectors=vectors, outputs=outputs), mean_loss

    def _updated(
        self,
        state: TrainState,
        batch: DeviceBatch,
        result: Gradients,
        mean_loss: Callable[[PyTree], Array],
        real_rows: Array,
    ) -> TrainState:
        """The state after both the dense optimizer and the tables' have taken their step."""
        dense_grads, vector_grads = self._clipped(result, batch)
        trained, others = eqx.partition(result.params, self.model.is_trained)
        weight = real_rows if result.tallies is None else as_divisor(result.tallies.weight)
        with jax.named_scope("optimizer"):
            updates, optimizer_state = self._optimizer.update(
                dense_grads,
                state.optimizer,
                trained,
                # Line searches need these, and so do schedules that watch the loss.
                value=result.loss_sum / weight,
                grad=dense_grads,
                value_fn=lambda trained: mean_loss(eqx.combine(trained, others)),
            )
            params = eqx.combine(optax.apply_updates(trained, updates), others)
        optimizer_state = jax.tree.map(with_dtype_of, optimizer_state, state.optimizer)
        tables = None
        if self.model.embedding is not None:
            tables = self.model.embedding.update(state.tables, batch.ids, vector_grads)
        return state._replace(params=params, optimizer=optimizer_state, tables=tables)

    def _clipped(self, result: Gradients, batch: DeviceBatch) -> tuple[PyTree, PyTree]:
        """The dense and the vectors' gradients, scaled alike so that their norm is in bounds."""
        limit = self.settings.clip_norm
        if limit is None:
            return result.dense, result.vectors
        with jax.named_scope("clipping"):
            square = sum_of_squares(result.dense)
            if self.model.embedding is not None:
                square += self.model.embedding.gradient_norm(batch.ids, result.vectors) ** 2
            scale = limit / jnp.maximum(jnp.sqrt(square), limit)
            both = (result.dense, result.vectors)
            return jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), both)

    def _changed_arrays(self, new: PyTree, old: PyTree) -> PyTree:
        """The untrained floats that the loss function has set, with 0 for what never was finite."""

        def changed(new: Array, old: Array, is_trained: bool) -> Array | None:
            if is_trained or new is old or not eqx.is_inexact_array(new):
                return None
            return jnp.where(jnp.isfinite(old), new, 0)

        return jax.tree.map(changed, new, old, self.model.is_trained)

    def _evaluate(
        self, state: TrainState, batch: DeviceBatch, cut_to: int | None
    ) -> tuple[PyTree, Array]:
        rows = RealRows(batch.is_real, cut_to)
        inputs = rows.select(self.model.inputs(state.tables, batch))
        with rows.explained():
            losses = self.model.losses(state.params, inputs, None, self._search(state))
        return rows.pad((losses.by_row, losses.outputs, losses.tallies)), batch.is_real

    def _predict(
        self,
        function: PredictionFunction,
        state: TrainState,
        batch: DeviceBatch,
        cut_to: int | None,
    ) -> tuple[PyTree, Array]:
        rows = RealRows(batch.is_real, cut_to)
        inputs = rows.select(self.model.inputs(state.tables, batch))
        with rows.explained():
            results = self.model.predictions(function, state.params, inputs, self._search(state))
        return rows.pad(results), batch.is_real


def _applied_if(
    condition: Array, update: Callable[[TrainState], TrainState], state: TrainState, platform: str
) -> TrainState:
    """`update(state)` or else `state`. Selecting between the two would copy every table."""
    if platform != "gpu":
        return lax.cond(condition, update, lambda state: state, state)

    # A GPU's compiler copies them around a branch too, but not around a loop of one step or none.
    def run_once(carry: tuple[Array, TrainState]) -> tuple[Array, TrainState]:
        return jnp.bool_(False), update(carry[1])

    _, state = lax.while_loop(lambda carry: carry[0], run_once, (condition, state))
    return state


@jax.named_scope("checks")
def _is_finite(result: Gradients, changed_arrays: PyTree) -> Array:
    # The squares are checked, because a gradient whose square overflows ruins most optimizers.
    is_finite = jnp.isfinite(result.loss_sum + sum_of_squares((result.dense, result.vectors)))
    for array in jax.tree.leaves(changed_arrays):
        is_finite &= jnp.isfinite(array).all()
    return is_finite
