"""Keeps an exponential moving average of a run's weights, for evaluation and export.

The average lies in the run's state, so checkpoints have it, but the compiled steps never see it.
A program of its own updates it between two steps.
"""

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock._base.checks import check_integer
from oarlock._base.types import PyTree
from oarlock.embedding import Embedding, averaging
from oarlock.training._state import Average, TrainState
from oarlock.training.periods import Period

#: By default there are this many updates within the 1 / (1 - decay) steps that an average spans.
_UPDATES_PER_SPAN = 10


@dataclass(frozen=True)
class Averaging:
    """Makes a `Trainer` evaluate, predict and export with a moving average of the weights.

    The average covers the trained parameters and the trained tables. Training itself is unchanged.
    An update reads each table whole, so it is made only every so many steps, and then counts the
    present weights for all the steps since the last update. Evaluation counts the steps since the
    last update in the same way. The initial weights have no share in the average.

    Attributes:
        decay: The factor by which the share of earlier weights falls at each step, above 0 and
            below 1. The average spans about `1 / (1 - decay)` steps.
        every: The steps between two updates. None is a tenth of that span.

    Raises:
        ValueError: If `decay` or `every` is out of range.

    Example:
        The weight is 1 after the first step and 2 after the second, which counts twice as much:

        >>> import numpy as np, optax, oarlock as ol
        >>> loss = lambda w, x, key: -w * x
        >>> averaging = ol.training.Averaging(decay=0.5)
        >>> trainer = ol.Trainer(loss, np.zeros(()), optax.sgd(1.0), averaging=averaging)
        >>> trainer.train([np.ones(8)], epochs=2)
        >>> with trainer.best_weights():
        ...     round(float(trainer.params), 3)
        1.667
    """

    decay: float = 0.999
    _: KW_ONLY
    every: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.decay, numbers.Real) and 0 < self.decay < 1):
            raise ValueError(f"decay must be a number above 0 and below 1, got {self.decay!r}.")
        every = self.every
        if every is None:
            every = max(1, round(1 / (1 - self.decay) / _UPDATES_PER_SPAN))
        object.__setattr__(self, "every", check_integer("every", every, 1))


class _Weights(NamedTuple):
    """The arrays that take the place of a state's trained ones."""

    params: PyTree
    storages: PyTree


class Averager:
    """The compiled programs that update a run's average and that turn it into weights.

    Attributes:
        period: The steps between two updates.
    """

    def __init__(
        self,
        settings: Averaging,
        is_trained: PyTree,
        embedding: Embedding | None,
        shardings: TrainState,
    ) -> None:
        assert settings.every is not None
        self.period = Period(settings.every)
        self._log_decay = math.log(settings.decay)
        self._is_trained = is_trained
        self._embedding = embedding
        self._compiled_move = jax.jit(self._move, donate_argnums=0, out_shardings=shardings.average)
        storages = embedding and averaging.without_slots(embedding, shardings.tables)
        self._compiled_weights = jax.jit(
            self._weights,
            out_shardings=_Weights(eqx.filter(shardings.params, is_trained), storages),
        )

    def updated(self, state: TrainState, step: int) -> TrainState:
        """Call once for each `step` that ends a period. It consumes the state's average."""
        share = self._share(self.period.steps, step)
        average = self._compiled_move(state.average, state.params, state.tables, share)
        return state._replace(average=average)

    def applied(self, state: TrainState, step: int) -> TrainState:
        """Returns a state without an average, whose weights are the average up to `step`."""
        share = self._share(step % self.period.steps, step)
        weights = self._compiled_weights(state.average, state.params, state.tables, share)
        tables = self._embedding and averaging.with_storages(state.tables, weights.storages)
        params = eqx.combine(weights.params, state.params)
        return state._replace(params=params, tables=tables, average=None)

    def _share(self, latest_steps: int, step: int) -> np.float32:
        """The share that so many of the latest steps have in the average of all `step`."""
        if step == 0:
            return np.float32(1)
        latest, total = np.expm1(self._log_decay * np.array([latest_steps, step]))
        return np.float32(latest / total)

    def _move(self, average: Average, params: PyTree, tables: PyTree, share: Array) -> Average:
        def move(old: Array, values: Array) -> Array:
            return averaging.moved_towards(old, values.astype(old.dtype), share.astype(old.dtype))

        dense = jax.tree.map(move, average.params, eqx.filter(params, self._is_trained))
        if self._embedding is None:
            return Average(dense)
        return Average(dense, averaging.moved(self._embedding, average.tables, tables, share))

    def _weights(self, average: Average, params: PyTree, tables: PyTree, share: Array) -> _Weights:
        average = self._move(average, params, tables, share)
        trained = eqx.filter(params, self._is_trained)
        dense = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), average.params, trained)
        if self._embedding is None:
            return _Weights(dense, None)
        return _Weights(dense, averaging.as_storages(self._embedding, average.tables, tables))
