"""Keeps a float32 average of the trained tables' weights, which is stacked and sharded as they are.

The *averages* of an embedding are a list with an array for each stack, or None for a frozen one.
A trainer decides when they move, and by how much.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from oarlock._base.types import PyTree
from oarlock.embedding import kernels
from oarlock.embedding._describing import describe_storage
from oarlock.embedding._embedding import Embedding
from oarlock.embedding._engine import Engine
from oarlock.embedding._state import State
from oarlock.embedding.kernels import Storage, row_access
from oarlock.embedding.kernels.row_access import StoredArray
from oarlock.embedding.keyed import KeyedEngine
from oarlock.storage.regions import Named, Region, Sharded, Slices

Averages = list[StoredArray | None]


def moved_towards(average: Array, values: Array, share: Array) -> Array:
    """Moves an average by `share` of its distance from `values`. An infinity stays as it is."""
    return jnp.where(average == values, average, average + share * (values - average))


def describe(embedding: Embedding, replicated: NamedSharding) -> list[PyTree]:
    """Describes the averages for a checkpoint, which names each table's "table/NAME/average".

    Raises:
        ValueError: If a trained table has keys.
    """
    for engine in embedding._stacks.engines:
        stack = engine.stack
        if stack.is_keyed and stack.config.optimizer is not None:
            raise ValueError(
                f"Table {stack.name!r} has keys, so its weights cannot be averaged: a row that "
                "passes to another key would mix the two. Leave `averaging` out, and let the "
                "learning rate fall to zero at the end instead."
            )
    return [
        None
        if engine.stack.config.optimizer is None
        else jax.tree.map(_as_average, describe_storage(engine, replicated).weights)
        for engine in embedding._stacks.engines
    ]


def moved(embedding: Embedding, averages: Averages, state: State, share: Array) -> Averages:
    """Under `jit`, moves each average by `share` of its distance from the present weights."""
    results: Averages = []
    stacks = zip(embedding._stacks.engines, averages, state.storages, state.clocks, strict=True)
    for engine, average, storage, clock in stacks:
        if average is None:
            results.append(None)
            continue
        move = functools.partial(_moved_shard, engine)
        arguments = average, storage, clock, share
        if embedding._stacks.mesh is None:
            results.append(move(*arguments))
        else:
            spec = engine.shard_layout.spec
            in_specs = spec, spec, jax.P(), jax.P()
            results.append(embedding._stacks.mesh.on_each_device(move, in_specs, spec, *arguments))
    return results


def as_storages(embedding: Embedding, averages: Averages, state: State) -> list[Storage | None]:
    """Under `jit`, turns each average into a stack's weights, with no l2 decay pending."""
    storages: list[Storage | None] = []
    stacks = zip(embedding._stacks.engines, averages, state.storages, state.clocks, strict=True)
    for engine, average, storage, clock in stacks:
        if average is None:
            storages.append(None)
            continue
        weights = jax.tree.map(functools.partial(_as_stored, engine.stack.config), average)
        stamps = None if clock is None else jnp.broadcast_to(clock, storage.stamps.shape)
        storages.append(Storage(weights, {}, stamps))
    return storages


def without_slots(embedding: Embedding, state: State) -> list[Storage | None]:
    """Returns the parts of a state, or of its shardings, that `as_storages` gives."""
    return [
        None if engine.stack.config.optimizer is None else storage._replace(slots={})
        for engine, storage in zip(embedding._stacks.engines, state.storages, strict=True)
    ]


def with_storages(state: State, storages: list[Storage | None]) -> State:
    """Returns a state with the result of `as_storages`. It shares all else with `state`."""
    merged = [
        old if new is None else new._replace(slots=old.slots)
        for old, new in zip(state.storages, storages, strict=True)
    ]
    return State(state.layout, merged, state.clocks, list(state.fences), state.step, state.seed)


def _moved_shard(
    engine: Engine | KeyedEngine,
    average: StoredArray,
    storage: Storage,
    clock: Array | None,
    share: Array,
) -> StoredArray:
    first = jnp.int32(0)

    def unpacked(array: StoredArray) -> Array:
        return row_access.read_range(array, first, engine.shard_layout.rows)

    rows = row_access.map_arrays(unpacked, storage)
    weights = kernels.current_weights(engine.stack.config, rows, clock)
    return row_access.write_range(average, first, moved_towards(unpacked(average), weights, share))


def _as_stored(config: kernels.StackConfig, values: Array) -> Array:
    return lax.bitcast_convert_type(values.astype(config.dtype), config.stored_dtype)


def _as_average(weights: Sharded) -> Sharded:
    float32 = np.dtype(np.float32)

    def renamed(array: Named) -> Named:
        return Named(array.name.removesuffix("weights") + "average", array.shape, float32)

    def regions(slices: Slices) -> list[Region]:
        return [region._replace(array=renamed(region.array)) for region in weights.regions(slices)]

    return dataclasses.replace(weights, dtype=float32, regions=regions)
