"""The lookup and the update of a training step, which go through the stacks one by one."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oarlock._base.types import PyTree
from oarlock.embedding._gradients import GradientBatch, gradient_batches, segments_of
from oarlock.embedding._specs import Unset
from oarlock.embedding._stack import Stack
from oarlock.embedding._stack_set import StackSet
from oarlock.embedding._state import State, advance_clock
from oarlock.embedding.keyed import KeyedEngine
from oarlock.embedding.prepare import Ids
from oarlock.optim.tables import hyper_at, next_step


class _MicroBatch(NamedTuple):
    ids: Ids
    #: By feature name.
    grads: dict[str, ArrayLike | None]


def lookup(stacks: StackSet, state: State, ids: Ids) -> PyTree:
    """Does the work of `Embedding.lookup`."""
    stacks.check_state(state)
    stacks.checked_ids(ids)
    if ids.stacked_shape:
        raise ValueError(
            f"lookup takes one batch, but these ids stack {ids.stacked_shape} of them. "
            "Use lax.scan."
        )
    vectors: dict[str, Array] = {}
    for index, engine in enumerate(stacks.engines):
        features = ids.features[index]
        if not features:
            continue
        with jax.named_scope(f"lookup_{engine.stack.name}"):
            arrays, fence = engine.lookup(
                segments_of(engine.stack, features),
                tuple(feature.shape for feature in features),
                state.storages[index],
                state.lookup_context(index),
                ids.of_stack(index),
            )
        state.record_read(index, fence)
        for feature, array in zip(features, arrays, strict=True):
            vectors[feature.name] = array
    return stacks.feature_tree.unflatten(vectors)


def update(stacks: StackSet, state: State, ids: Ids | Sequence[Ids], grads: PyTree) -> State:
    """Does the work of `Embedding.update`."""
    stacks.check_state(state)
    micro_batches = _micro_batches(stacks, ids, grads)
    storages = list(state.storages)
    clocks = list(state.clocks)
    for index, engine in enumerate(stacks.engines):
        config = engine.stack.config
        if config.optimizer is None:
            continue
        batches = _gradient_batches(engine.stack, index, micro_batches)
        if batches or config.updates_idle_rows:
            context = state.update_context(index)
            with jax.named_scope(f"update_{engine.stack.name}"):
                if isinstance(engine, KeyedEngine):
                    updated: PyTree = engine.update(storages[index], context, batches, state.seed)
                else:
                    updated = engine.update(storages[index], context, batches)
            storages[index] = updated
        clock = clocks[index]
        if clock is not None:
            h = hyper_at(config.optimizer, state.step)
            clocks[index] = advance_clock(clock, h.l2 * h.learning_rate)
    step = next_step(state.step)
    return State(stacks.state_layout, storages, clocks, list(state.fences), step, state.seed)


def gradient_norm(stacks: StackSet, ids: Ids | Sequence[Ids], grads: PyTree) -> Array:
    """Does the work of `Embedding.gradient_norm`."""
    micro_batches = _micro_batches(stacks, ids, grads)
    total = jnp.zeros((), jnp.float32)
    for index, engine in enumerate(stacks.engines):
        if engine.stack.config.optimizer is None:
            continue
        batches = _gradient_batches(engine.stack, index, micro_batches)
        if batches:
            with jax.named_scope(f"gradient_norm_{engine.stack.name}"):
                total += engine.squared_gradient_norm(batches)
    return jnp.sqrt(total)


def _micro_batches(stacks: StackSet, ids: Ids | Sequence[Ids], grads: PyTree) -> list[_MicroBatch]:
    """Checks the arguments of `update`, and names each gradient after its feature."""
    for table in stacks.tables.values():
        if table.optimizer is Unset.UNSET:
            raise ValueError(
                f"Table {table.name!r} has no optimizer. Give it one, such as "
                "optimizer=oarlock.optim.Adagrad(0.05), or freeze it with optimizer=None."
            )
    if not isinstance(ids, list | tuple):
        return [_micro_batch(stacks, ids, grads)]
    if not isinstance(grads, list | tuple) or len(grads) != len(ids):
        raise ValueError(f"{len(ids)} micro-batches of ids need a list of as many gradients.")
    return [_micro_batch(stacks, *pair) for pair in zip(ids, grads, strict=True)]


def _micro_batch(stacks: StackSet, ids: object, grads: PyTree) -> _MicroBatch:
    checked = stacks.checked_ids(ids)
    by_feature = stacks.feature_tree.flatten("The gradients", grads)
    prepared = set(checked.feature_names)
    for name, grad in by_feature.items():
        if grad is not None and name not in prepared:
            raise ValueError(f"Feature {name!r} has a gradient but is not in the ids.")
    return _MicroBatch(checked, by_feature)


def _gradient_batches(
    stack: Stack, index: int, micro_batches: Sequence[_MicroBatch]
) -> list[GradientBatch]:
    """Returns the part of each micro-batch that belongs to a stack, which has this position."""
    return [batch for part in micro_batches for batch in gradient_batches(stack, index, *part)]
