"""A state's arrays under the names that a checkpoint gives them, table by table.

Unlike the portable form, this leaves l2 decay pending, so that a resumed run keeps every bit.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from oarlock.embedding import kernels
from oarlock.embedding._embedding import Embedding
from oarlock.embedding._engine import BLOCK_ELEMENTS, Engine, write_rows
from oarlock.embedding._state import State
from oarlock.embedding.kernels import _lines
from oarlock.embedding.planner import check_save_fits
from oarlock.storage.regions import Named, Region, Sharded

STEP = "embedding/step"


def stored_name(table: str, part: str) -> str:
    return f"table/{table}/{part}"


def describe(
    embedding: Embedding, replicated: NamedSharding, *, saved_dense_bytes: int | None = None
) -> State:
    """A state with a `Sharded` in place of each array.

    A number for `saved_dense_bytes` says that the state will be saved, with that many bytes of
    dense state. A job is then refused if the host has no room for the copy that a save makes.
    """
    # A checkpoint is restored into this, without `init`.
    embedding._check_fits()

    def small(names: list[str], shape: tuple[int, ...], dtype: type) -> Any:
        arrays = [Named(name, shape, np.dtype(dtype)) for name in names]
        regions = [Region(array, array.whole) for array in arrays]
        return Sharded(shape, np.dtype(dtype), replicated, lambda _: regions)

    storages, clocks = [], []
    for engine in embedding._engines:
        stack, large = engine.stack, functools.partial(_large, engine, replicated)
        slots = {
            name: large(f"slots/{name}", () if slot.per_row else None)
            for name, slot in stack.slots.items()
        }
        stamps = large("stamps", (2,)) if stack.kind.has_l2 else None
        storages.append(kernels.Storage(large("weights", None), slots, stamps))
        names = [stored_name(table, "clock") for table in stack.first_rows]
        clocks.append(small(names, (2,), np.float32) if stack.kind.has_l2 else None)
    fences = [small([], (), np.int32) for _ in storages]
    step, seed = small([STEP], (), np.int32), small(["embedding/seed"], (), np.uint32)
    if saved_dense_bytes is not None:
        platform = replicated.mesh.devices.flat[0].platform
        _check_save_fits(jax.tree.leaves(storages), saved_dense_bytes, platform)
    return State(embedding._layout, storages, clocks, fences, step, seed)


def _check_save_fits(arrays: list[Sharded], dense_bytes: int, platform: str) -> None:
    """Counts what this process holds on the host during a save, and refuses if it is too much."""
    state_bytes = copy_bytes = dense_bytes
    for array in arrays:
        shard_bytes = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        shards = array.sharding.addressable_devices_indices_map(array.shape).values()
        state_bytes += len(shards) * shard_bytes
        # Devices that hold the same shard share one copy. Arrays are split along their first axis.
        copy_bytes += len({index[0].start for index in shards if index}) * shard_bytes
    is_on_host = platform == "cpu"
    check_save_fits(state_bytes if is_on_host else 0, copy_bytes)


def settled_weights(table: str, read: Callable[[str], NDArray[Any] | None]) -> NDArray[Any]:
    """What `Embedding.weights` would give. `read` gives a stored array, or None."""
    weights, stamps, clock = (read(stored_name(table, p)) for p in ("weights", "stamps", "clock"))
    assert weights is not None
    if stamps is None or clock is None:
        return weights
    accumulator = read(stored_name(table, "slots/accumulator"))
    size = max(1, BLOCK_ELEMENTS // weights.shape[1])
    for own in (slice(start, start + size) for start in range(0, len(weights), size)):
        elapsed = (clock[0] - stamps[own, :1]) + (clock[1] - stamps[own, 1:])
        if accumulator is not None:
            elapsed = elapsed / np.sqrt(accumulator[own].reshape(len(elapsed), -1))
        block = weights[own].astype(np.float32)
        weights[own] = block + block * np.expm1(-elapsed)
    return weights


def _large(
    engine: Engine, replicated: NamedSharding, part: str, row_shape: tuple[int, ...] | None
) -> Any:
    """An array with a row for each of the stack's. `row_shape` is None if that is a vector."""
    stack, (spec, shards, rows) = engine.stack, engine.shards()
    is_weights, is_vector = part == "weights", row_shape is None
    dtype = stack.kind.dtype if is_weights else np.dtype(np.float32)
    whole_row = (stack.dim,) if row_shape is None else row_shape

    platform = replicated.mesh.devices.flat[0].platform
    shape = (rows, *((engine.width,) if is_vector else whole_row))
    packed = _lines.make(platform, shape, lambda shape: jax.ShapeDtypeStruct(shape, dtype))
    shape, pitch = jax.tree.leaves(packed)[0].shape, getattr(packed, "pitch", None)

    def regions(slices: tuple[slice, ...]) -> list[Region]:
        found = []
        for table in stack.tables:
            array = Named(stored_name(table.name, part), (table.rows, *whole_row), dtype)
            first, ids, columns = engine.held(table, (slices[0].start or 0) // shape[0])
            local = slice(first, first + len(ids))
            if is_vector:
                found.append(
                    Region(array, (ids, columns), (local, slice(len(columns))), pitch=pitch)
                )
            else:
                found.append(Region(array, (ids, *array.whole[1:]), (local,), columns.start > 0))
        return found

    def put(values: NDArray[Any], device: Any) -> jax.Array:
        # As `init` allocates, so that a resumed run has its huge pages too.
        with jax.default_device(device):
            stored = kernels.fill(stack.kind.native, values.shape, np.zeros((), values.dtype))
            size = max(1, 8 * BLOCK_ELEMENTS // stack.dim)
            for start in range(0, len(values), size):
                stored = write_rows(stored, values[start : start + size], np.int32(start))
                stored.block_until_ready()
        return jax.device_put(stored, device)

    stored_dtype = np.dtype(stack.kind.stored_dtype) if is_weights else dtype
    # Padding with ones keeps an accumulator's unused columns finite.
    padding = part.startswith("slots/")
    whole = (shards * shape[0], *shape[1:])
    sharded = Sharded(whole, stored_dtype, replicated.update(spec=spec), regions, padding, put)
    return jax.tree.map(lambda _: sharded, packed)
