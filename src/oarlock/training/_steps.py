"""The compiled programs: a loop of training steps, an evaluation step, and a prediction."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import NamedSharding

from oarlock._base.trees import name_of
from oarlock.embedding import Embedding
from oarlock.parallel._loops import over_batches
from oarlock.parallel._precision import cast
from oarlock.training._feed import IS_REAL, SEQUENCE_LENGTHS, VECTORS, Fed
from oarlock.training._state import TrainState


class Report(NamedTuple):
    """Each with a first axis of steps."""

    loss_sum: Any
    rows: Any
    is_finite: Any
    #: The loss function's outputs and which of their rows are real, if they are wanted.
    outputs: Any = None


class Steps:
    def __init__(
        self,
        loss: Callable[..., Any],
        static: Any,
        mask: Any,
        optimizer: Any,
        embedding: Embedding | None,
        *,
        micro_batches: int,
        bfloat16: bool,
        skip_non_finite: bool,
        shardings: TrainState,
        replicated: NamedSharding,
    ) -> None:
        self._loss, self._static, self._mask = loss, static, mask
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._embedding = embedding
        self._micro_batches, self._bfloat16 = micro_batches, bfloat16
        self._all_gradients = self._gradients if micro_batches == 1 else self._accumulated
        self._skip_non_finite = skip_non_finite
        self.train = jax.jit(
            self._train, static_argnums=3, donate_argnums=0, out_shardings=(shardings, replicated)
        )
        self.step = jax.jit(
            self._single, static_argnums=4, donate_argnums=0, out_shardings=(shardings, replicated)
        )
        self.evaluate = jax.jit(self._evaluate, out_shardings=replicated)
        self.predict = jax.jit(self._predict, static_argnums=0, out_shardings=replicated)

    def apply(self, function: Callable[..., Any], params: Any, batch: Any) -> Any:
        """A prediction function's result, for the arrays of the parameters."""
        result = function(
            eqx.combine(self._narrow_params(params), self._static), self._narrow_batch(batch)
        )
        _check_rows("The predictions", result, jax.tree.leaves(batch)[0].shape[0])
        return self._widen(result)

    def _train(
        self, state: TrainState, batches: list[Fed], count: Array, with_outputs: bool
    ) -> tuple[TrainState, tuple[Array, Report]]:
        """Up to `count` steps, the last of which may be one that was not finite."""

        @jax.jit
        def step(state: TrainState, fed: Fed) -> tuple[TrainState, Report]:
            state, report = self._step(state, fed)
            return state, report if with_outputs else report._replace(outputs=None)

        def body(carry: Any, fed: Fed) -> Any:
            state, reports, position, _ = carry
            state, report = step(state, fed)
            reports = jax.tree.map(lambda rows, row: rows.at[position].set(row), reports, report)
            return state, reports, position + 1, report.is_finite | self._skip_non_finite

        shapes = step.eval_shape(state, batches[0])[1]
        reports = jax.tree.map(lambda x: jnp.zeros((len(batches), *x.shape), x.dtype), shapes)
        start = state, reports, jnp.int32(0), jnp.bool_(True)
        used, (state, reports, *_) = over_batches(lambda c: c[-1], body, start, batches, count)
        return state, (used, reports)

    def _single(
        self, state: TrainState, batch: Any, ids: Any, is_real: Array, with_outputs: bool
    ) -> tuple[TrainState, tuple[Array, Report]]:
        """Like `_train` on one batch, without a loop. The tracer shows these parameters' names."""
        state, report = self._step(state, Fed(batch, ids, is_real))
        report = report if with_outputs else report._replace(outputs=None)
        return state, (jnp.int32(1), jax.tree.map(lambda x: x[None], report))

    def checked(
        self,
        params: Any,
        tables: Any,
        batch: Any,
        ids: Any,
        is_real: Array,
        key: Array,
        step: Array,
    ) -> dict[str, Any]:
        """What must be finite for a step to be applied. It changes nothing."""
        fed = Fed(batch, ids, is_real)
        given = self._batch(TrainState(params, None, step, key, tables), fed)
        rows, key = is_real.sum(dtype=jnp.int32), jax.random.fold_in(key, step)
        loss_sum, grads, vector_grads, _, changed = self._all_gradients(
            params, given, is_real, rows, key
        )
        found = {"loss": loss_sum, "gradients": grads, "vector gradients": vector_grads}
        return found | {"params": _where_changed(changed, params, self._mask)}

    def _step(self, state: TrainState, fed: Fed) -> tuple[TrainState, Report]:
        key = jax.random.fold_in(state.key, state.step)
        batch, rows = self._batch(state, fed), fed.is_real.sum(dtype=jnp.int32)
        loss_sum, grads, vector_grads, outputs, params = self._all_gradients(
            state.params, batch, fed.is_real, rows, key
        )
        changed = _where_changed(params, state.params, self._mask)
        is_finite = _is_finite(loss_sum, (grads, vector_grads), changed)

        def update(state: TrainState) -> TrainState:
            trained, others = eqx.partition(params, self._mask)

            def value_fn(trained: Any) -> Array:
                losses = self._call(eqx.combine(trained, others), batch, fed.is_real, key)[0]
                return jnp.where(fed.is_real, losses, 0).sum() / rows

            # For line searches, and for schedules that watch the loss.
            extra = {"value": loss_sum / rows, "grad": grads, "value_fn": value_fn}
            with jax.named_scope("optimizer"):
                updates, optimizer = self._optimizer.update(
                    grads, state.optimizer, trained, **extra
                )
                updated = eqx.combine(optax.apply_updates(trained, updates), others)
            optimizer = jax.tree.map(_like, optimizer, state.optimizer)
            tables = self._embedding and self._embedding.update(state.tables, fed.ids, vector_grads)
            return state._replace(params=updated, optimizer=optimizer, tables=tables)

        # A branch, since selecting between the old and the new state would copy every table.
        state = lax.cond(is_finite, update, lambda state: state, state)
        state = state._replace(step=state.step + (is_finite | self._skip_non_finite))
        return state, Report(loss_sum, rows, is_finite, (outputs, fed.is_real))

    def _gradients(self, params: Any, batch: Any, is_real: Array, rows: Array, key: Array) -> Any:
        """The summed loss, the mean's gradients for parameters and vectors, outputs, parameters."""
        trained, others = eqx.partition(params, self._mask)

        def mean_loss(trained: Any, vectors: Any) -> Any:
            own = batch if vectors is None else {**batch, VECTORS: vectors}
            losses, outputs, changed = self._call(eqx.combine(trained, others), own, is_real, key)
            total = jnp.where(is_real, losses, 0).sum()
            return total / rows, (total, outputs, changed)

        vectors = self._embedding and batch[VECTORS]
        grads, (total, outputs, changed) = jax.grad(mean_loss, (0, 1), True)(trained, vectors)
        return total, *grads, outputs, params if changed is None else changed

    def _accumulated(self, params: Any, batch: Any, is_real: Array, rows: Array, key: Array) -> Any:
        count = self._micro_batches
        _check_rows("With micro_batches, the vectors", batch, len(is_real))

        # Dealing rows out in turn leaves each on its device.
        def split(x: Array) -> Array:
            return x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1)

        def join(x: Array) -> Array:
            return lax.collapse(x.swapaxes(0, 1), 0, 2)

        def add(carry: Any, part: Any) -> Any:
            (batch, is_real), key = part
            *sums, vector_grads, outputs, params = self._gradients(
                carry[1], batch, is_real, rows, key
            )
            return (jax.tree.map(jnp.add, carry[0], sums), params), (vector_grads, outputs)

        zeros = [
            jnp.float32(0),
            jax.tree.map(jnp.zeros_like, eqx.filter(params, self._mask)),
        ]
        parts = jax.tree.map(split, (batch, is_real)), jax.random.split(key, count)
        (sums, params), by_row = lax.scan(add, (zeros, params), parts)
        return *sums, *jax.tree.map(join, by_row), params

    def _evaluate(self, state: TrainState, fed: Fed) -> tuple[Any, Array]:
        losses, outputs, _ = self._call(state.params, self._batch(state, fed), fed.is_real, None)
        return (losses, outputs), fed.is_real

    def _predict(self, function: Callable[..., Any], state: TrainState, fed: Fed) -> Any:
        return self.apply(function, state.params, self._batch(state, fed)), fed.is_real

    def _batch(self, state: TrainState, fed: Fed) -> Any:
        """What the user's function gets."""
        if not isinstance(fed.values, Mapping):
            return fed.values
        batch = {**fed.values, IS_REAL: fed.is_real}
        if self._embedding is not None:
            batch[VECTORS] = self._embedding.lookup(state.tables, fed.ids)
            batch[SEQUENCE_LENGTHS] = fed.ids.sequence_lengths
        return batch

    def _call(self, params: Any, batch: Any, is_real: Array, key: Array | None) -> Any:
        """Each row's loss, the outputs, and the parameters if the loss function changed them."""
        given = self._narrow_params(params)
        model = eqx.combine(given, self._static)
        result = self._loss(model, self._narrow_batch(batch), key)
        result = result if isinstance(result, tuple) else (result,)
        losses, outputs, changed = (*result, None, None)[:3]
        if len(result) > 3 or getattr(losses, "shape", None) != is_real.shape:
            raise ValueError(
                f"The loss function must return a loss for each of the batch's {len(is_real)} "
                "rows, alone or as (losses, outputs) or (losses, outputs, params); got shapes "
                f"{jax.tree.map(jnp.shape, result[:2])}. The trainer takes the mean."
            )
        _check_rows("The outputs", outputs, len(is_real))
        if changed is None and key is not None and _was_changed_in_place(model, given):
            changed = model
        if changed is not None:
            changed = eqx.filter(changed, eqx.is_array)
            if len({jax.tree.structure(changed), jax.tree.structure(params)}) > 1:
                raise ValueError("The loss function returned params of another structure.")
            changed = jax.tree.map_with_path(_merged, changed, given, params, self._mask)
        return jnp.asarray(losses, jnp.float32), self._widen(outputs), changed

    def _narrow(self, tree: Any) -> Any:
        return cast(tree, jnp.float32, jnp.bfloat16) if self._bfloat16 else tree

    def _narrow_params(self, params: Any) -> Any:
        """Running statistics stay as they are, since their small updates would round away."""
        trained, others = eqx.partition(params, self._mask)
        return eqx.combine(self._narrow(trained), others)

    def _narrow_batch(self, batch: Any) -> Any:
        return (
            batch if self._embedding is None else {**batch, VECTORS: self._narrow(batch[VECTORS])}
        )

    def _widen(self, tree: Any) -> Any:
        return cast(tree, jnp.bfloat16, jnp.float32) if self._bfloat16 else tree


def _was_changed_in_place(model: Any, given: Any) -> bool:
    """As a Flax NNX module is when it counts its random streams or updates batch statistics."""
    now, before = jax.tree.leaves(eqx.filter(model, eqx.is_array)), jax.tree.leaves(given)
    return len(now) == len(before) and any(a is not b for a, b in zip(now, before, strict=True))


def _merged(path: Any, new: Array, given: Array, master: Array, is_trained: bool) -> Array:
    if is_trained and new is not given:
        raise ValueError(
            f"The loss function changes 'params/{name_of(path)}', which the optimizer would train "
            'too. Give the Trainer a pattern for such names, as in untrained="/(mean|var)/".'
        )
    return master if is_trained else _like(new, master)


def _like(new: Any, old: Array) -> Array:
    return new if getattr(new, "dtype", None) == old.dtype else jnp.asarray(new, old.dtype)


def _where_changed(new: Any, old: Any, mask: Any) -> Any:
    """The untrained arrays that the loss function has set, less what never was finite."""

    def of(new: Array, old: Array, is_trained: bool) -> Array | None:
        is_set = not is_trained and new is not old and eqx.is_inexact_array(new)
        return jnp.where(jnp.isfinite(old), new, 0) if is_set else None

    return jax.tree.map(of, new, old, mask)


@jax.named_scope("checks")
def _is_finite(loss_sum: Array, grads: Any, changed: Any) -> Array:
    # Squares, because a gradient whose square overflows ruins most optimizers' state.
    is_finite = jnp.isfinite(sum(map(_sum_of_squares, jax.tree.leaves(grads)), loss_sum))
    for array in jax.tree.leaves(changed):
        is_finite &= jnp.isfinite(array).all()
    return is_finite


def _sum_of_squares(x: Array) -> Array:
    return jnp.square(jnp.abs(x).astype(jnp.float32)).sum()


def _check_rows(what: str, tree: Any, rows: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.shape(leaf)[:1] != (rows,):
            raise ValueError(
                f"{what}{jax.tree_util.keystr(path)} have shape {jnp.shape(leaf)}, but need a "
                f"first axis of the batch's {rows} rows."
            )
