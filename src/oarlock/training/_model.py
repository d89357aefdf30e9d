"""Calls the user's functions with what the trainer promises, and checks what they return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from oarlock._base.trees import cast, name_of
from oarlock._base.types import KeyPath, PyTree
from oarlock.embedding import Embedding
from oarlock.embedding.structure import by_feature
from oarlock.training._feed import IS_REAL, SEQUENCE_LENGTHS, VECTORS, DeviceBatch
from oarlock.training._searching import IN_TRAINING, TOP_K, Search

#: It takes the parameters, a batch, and a random key or None.
LossFunction: TypeAlias = Callable[[PyTree, PyTree, Array | None], PyTree]
#: It takes the parameters and a batch.
PredictionFunction: TypeAlias = Callable[[PyTree, PyTree], PyTree]


#: By feature name, which positions of its sequences hold an id.
SEQUENCE_MASKS = "sequence_masks"
_RECORD_KEYS = {"split", "step", "epoch", "loss", "rows", "skipped_steps", "rows_per_s"}


@dataclass(frozen=True, eq=False)
class Loss:
    """What a loss function returns in place of its losses, to weight them or log more figures.

    The trainer minimises `sum(weights * values) / sum(weights)` over the whole batch, whatever its
    micro-batches, devices and padding. With a mask as the weights, every token counts alike.

    Attributes:
        values: [rows, ...], such as a loss for each token.
        weights: Numbers of at least 0, in the shape of `values`. None gives each a weight of 1.
        logged: By name, more arrays of that shape. Their weighted means join "loss" in the logs and
            in the result of an evaluation.

    Example:
        >>> import numpy as np, optax, oarlock as ol
        >>> def loss(w, batch, key):
        ...     errors = batch["y"] - w
        ...     return ol.training.Loss(errors**2, batch["mask"], logged={"error": errors})
        >>> batch = {"y": np.float32([[1, 1], [4, 9]]), "mask": np.float32([[1, 1], [1, 0]])}
        >>> ol.Trainer(loss, np.zeros(()), optax.sgd(0.5)).evaluate([batch])
        {'rows': 2, 'loss': 6.0, 'error': 2.0}
    """

    values: Array
    weights: Array | None = None
    logged: Mapping[str, Array] = field(default_factory=dict)


class Tallies(NamedTuple):
    """The sums that a `Loss` adds to the losses', for each row or for a whole batch."""

    weight: Array
    logged: dict[str, Array]


class Losses(NamedTuple):
    """What the loss function has given for a batch."""

    #: float32, with shape [rows].
    by_row: Array
    outputs: PyTree
    #: The parameters' arrays, with any changes to those that are not trained.
    params: PyTree
    #: None unless the function has given a `Loss`. Then `by_row` has weighted sums.
    tallies: Tallies | None


@dataclass(frozen=True, eq=False)
class Model:
    """The parts of the user's model that no step changes.

    Its methods take `params` as the state has them: the user's pytree with only its arrays.
    """

    loss: LossFunction
    #: The rest of the user's pytree, such as its functions and Python numbers.
    static: PyTree
    #: For each array, whether the optimizer trains it.
    is_trained: PyTree
    embedding: Embedding | None
    bfloat16: bool
    #: Takes the place of `loss` in evaluation.
    evaluation: PredictionFunction | None = None

    def inputs(self, tables: PyTree, batch: DeviceBatch) -> PyTree:
        """The batch as the user's functions get it, with vectors in place of ids."""
        if not isinstance(batch.values, Mapping):
            return batch.values
        inputs = {**batch.values, IS_REAL: batch.is_real}
        if self.embedding is not None:
            inputs[VECTORS] = self.embedding.lookup(tables, batch.ids)
            inputs[SEQUENCE_LENGTHS] = batch.ids.sequence_lengths
        return inputs

    def losses(
        self, params: PyTree, inputs: PyTree, key: Array | None, search: Search = IN_TRAINING
    ) -> Losses:
        """Call the loss function, or any evaluation function. `key` is None in evaluation."""
        given = self._in_compute_dtype(params)
        user_params = eqx.combine(given, self.static)
        batch = self._users_batch(inputs, search)
        if key is None and self.evaluation is not None:
            result = self.evaluation(user_params, batch)
        else:
            result = self.loss(user_params, batch, key)
        if not isinstance(result, tuple):
            result = (result,)
        by_row, outputs, changed = (*result, None, None)[:3]
        rows = _rows_of(inputs)
        tallies = None
        if isinstance(by_row, Loss):
            by_row, tallies = _summed_by_row(by_row, rows)
        if len(result) > 3 or getattr(by_row, "shape", None) != (rows,):
            raise ValueError(
                f"The loss function must return a loss for each of the batch's {rows} "
                "rows, alone or as (losses, outputs) or (losses, outputs, params); got shapes "
                f"{jax.tree.map(jnp.shape, result[:2])}. The trainer takes the mean."
            )
        check_rows("The outputs", outputs, rows)
        if changed is None and key is not None and _was_changed_in_place(user_params, given):
            changed = user_params
        if changed is not None:
            params = self._with_changes(params, given, eqx.filter(changed, eqx.is_array))
        return Losses(jnp.asarray(by_row, jnp.float32), self._in_float32(outputs), params, tallies)

    def predictions(
        self, function: PredictionFunction, params: PyTree, inputs: PyTree, search: Search
    ) -> PyTree:
        """Call a prediction function."""
        user_params = eqx.combine(self._in_compute_dtype(params), self.static)
        result = function(user_params, self._users_batch(inputs, search))
        check_rows("The predictions", result, _rows_of(inputs))
        return self._in_float32(result)

    def _with_changes(self, params: PyTree, given: PyTree, changed: PyTree) -> PyTree:
        """`params` with what the loss function, which got them as `given`, has changed."""
        if jax.tree.structure(changed) != jax.tree.structure(params):  # type: ignore[operator]
            raise ValueError("The loss function returned params of another structure.")

        def merge(path: KeyPath, old: Array, given: Array, new: Array, is_trained: bool) -> Array:
            if not is_trained:
                return with_dtype_of(new, old)
            if new is not given:
                raise ValueError(
                    f"The loss function changes 'params/{name_of(path)}', which the optimizer "
                    "would train too. Give the Trainer a pattern for such names, as in "
                    'untrained="/(mean|var)/".'
                )
            return old

        return jax.tree.map_with_path(merge, params, given, changed, self.is_trained)

    def _in_compute_dtype(self, params: PyTree) -> PyTree:
        if not self.bfloat16:
            return params
        # Running statistics stay as they are, since their small updates would round away.
        trained, others = eqx.partition(params, self.is_trained)
        return eqx.combine(cast(trained, jnp.float32, jnp.bfloat16), others)

    def _users_batch(self, inputs: PyTree, search: Search) -> PyTree:
        """Adds the masks and the search, unless the user's batch has values of those names."""
        if self.embedding is None:
            return inputs
        vectors = inputs[VECTORS]
        by_name = by_feature(self.embedding, vectors, "The vectors")
        masks = {}
        for name, lengths in inputs[SEQUENCE_LENGTHS].items():
            if self.embedding.features[name].output_shape is None:
                places = jnp.arange(by_name[name].shape[-2])
                masks[name] = jnp.expand_dims(places, range(lengths.ndim)) < lengths[..., None]
        if self.bfloat16:
            vectors = cast(vectors, jnp.float32, jnp.bfloat16)
        return {SEQUENCE_MASKS: masks, TOP_K: search, **inputs, VECTORS: vectors}

    def _in_float32(self, results: PyTree) -> PyTree:
        return cast(results, jnp.bfloat16, jnp.float32) if self.bfloat16 else results


def with_dtype_of(new: Array, old: Array) -> Array:
    """`new` in the dtype of `old`, since a state must keep its types from step to step."""
    return new if getattr(new, "dtype", None) == old.dtype else jnp.asarray(new, old.dtype)


def check_rows(what: str, tree: PyTree, rows: int) -> None:
    """Refuse a pytree in which some array lacks a first axis of `rows`."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.shape(leaf)[:1] != (rows,):
            raise ValueError(
                f"{what}{jax.tree_util.keystr(path)} have shape {jnp.shape(leaf)}, but need a "
                f"first axis of the batch's {rows} rows."
            )


def _summed_by_row(loss: Loss, rows: int) -> tuple[Array, Tallies]:
    shape = jnp.shape(loss.values)
    weights = jnp.ones(shape) if loss.weights is None else loss.weights
    weights = jax.lax.stop_gradient(jnp.asarray(weights, jnp.float32))
    check_rows("The Loss's values", loss.values, rows)
    for name, array in [("weights", weights), *loss.logged.items()]:
        if name in _RECORD_KEYS:
            raise ValueError(f"The trainer logs {name!r} itself. Give yours another name.")
        if jnp.shape(array) != shape:
            raise ValueError(
                f"The Loss's {name!r} must have the shape of its values, {shape}, but has "
                f"{jnp.shape(array)}. Broadcast a single number with jnp.full."
            )
    within_rows = tuple(range(1, len(shape)))

    def summed(values: Array) -> Array:
        return (jnp.where(weights == 0, 0, values).astype(jnp.float32) * weights).sum(within_rows)

    logged = {name: summed(values) for name, values in loss.logged.items()}
    return summed(loss.values), Tallies(weights.sum(within_rows), logged)


def _rows_of(inputs: PyTree) -> int:
    # A feature's output_shape can give its vectors another first axis, so the mask comes first.
    leaf = inputs[IS_REAL] if isinstance(inputs, Mapping) else jax.tree.leaves(inputs)[0]
    return leaf.shape[0]


def _was_changed_in_place(user_params: PyTree, given: PyTree) -> bool:
    """A Flax NNX module does this when it counts its random streams or updates statistics."""
    now = jax.tree.leaves(eqx.filter(user_params, eqx.is_array))
    before = jax.tree.leaves(given)
    return len(now) == len(before) and any(a is not b for a, b in zip(now, before, strict=True))
