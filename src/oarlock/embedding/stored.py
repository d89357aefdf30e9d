"""Relates a state's arrays to the names that a checkpoint gives them, table by table.

A checkpoint holds each table whole and in id order, whatever the stacking and sharding were. A
table with keys is in the order of its slots, which no sharding changes either.
Unlike `Embedding.weights`, it leaves l2 decay pending, so that a resumed run keeps every bit.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from oarlock._base.types import HostArray, PyTree
from oarlock.embedding._building_keyed import stored_table
from oarlock.embedding._describing import describe_storage, platform_of
from oarlock.embedding._describing import stored_name as stored_name
from oarlock.embedding._embedding import Embedding
from oarlock.embedding._reading import tally
from oarlock.embedding._row_io import rows_per_block
from oarlock.embedding._stack import Stack
from oarlock.embedding._state import State
from oarlock.embedding.keyed import SHARED, KnownKeys, stored_shapes, unpacked
from oarlock.embedding.planner import check_save_fits
from oarlock.storage.checkpoints import Checkpoint, bytes_to_save
from oarlock.storage.exports import decayed
from oarlock.storage.regions import Named, Region, Sharded

#: The stored name of `State.step`.
STEP = "embedding/step"
_SEED = "embedding/seed"
#: All that can follow a table's name in the name of a stored array.
_PARTS = re.compile(
    "|".join([f"({SHARED})?(weights|stamps|slots/[^/]*)|clock|tally", *stored_shapes()])
)


def describe(
    embedding: Embedding, replicated: NamedSharding, *, saved_dense_bytes: int | None = None
) -> State:
    """Describes an embedding's state without allocating it, for saving it or restoring into it.

    Args:
        embedding: Whose state it is.
        replicated: The sharding that puts a whole array on each of its devices.
        saved_dense_bytes: None if the state will not be saved. Otherwise, the size of the dense
            state that is saved with it, which counts too.

    Returns:
        A state with a `Sharded` in place of each array.

    Raises:
        ValueError: If the state does not fit on its devices, or if it will be saved and the host
            has no room for what a save copies.
    """
    # A state that is restored never passes through `init`, which would check this.
    embedding._stacks.check_fits()
    storages = [describe_storage(engine, replicated) for engine in embedding._stacks.engines]
    if saved_dense_bytes is not None:
        _check_room_to_save(jax.tree.leaves(storages), saved_dense_bytes, platform_of(replicated))
    clocks = [_describe_clock(engine.stack, replicated) for engine in embedding._stacks.engines]
    # A fence is always zero, so it is not stored.
    fences = [_describe_small([], (), np.int32, replicated) for _ in storages]
    step = _describe_small([STEP], (), np.int32, replicated)
    seed = _describe_small([_SEED], (), np.uint32, replicated)
    return State(embedding._stacks.state_layout, storages, clocks, fences, step, seed)


def decayed_weights(table: str, read: Callable[[str], HostArray | None]) -> HostArray:
    """Returns a stored table as `Embedding.weights` would, with its pending l2 decay applied.

    Args:
        table: The table's name.
        read: Returns the stored array of a name, or None if there is none. The weights that it
            returns are changed in place.
    """
    weights = read(stored_name(table, "weights"))
    stamps = read(stored_name(table, "stamps"))
    clock = read(stored_name(table, "clock"))
    assert weights is not None
    if stamps is None or clock is None:
        return weights
    accumulator = read(stored_name(table, "slots/accumulator"))
    size = rows_per_block(weights.shape[1])
    for start in range(0, len(weights), size):
        rows = slice(start, start + size)
        rates = None if accumulator is None else accumulator[rows]
        weights[rows] = decayed(weights[rows].astype(np.float32), clock, stamps[rows], rates)
    return weights


def parts_of(table: str, names: Collection[str]) -> list[str]:
    """The parts that a table has among some stored names, such as "weights" and "slots/NAME"."""
    prefix = stored_name(table, "")
    parts = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return list(filter(_PARTS.fullmatch, parts))


def has_keys(table: str, names: Collection[str]) -> bool:
    """Whether a table among some stored names is one with keys."""
    return stored_name(table, "tally") in names


def by_key(table: str, arrays: Mapping[str, HostArray]) -> tuple[KnownKeys, dict[str, HostArray]]:
    """Returns a stored table's keys for `Embedding.init`, and its arrays in their order.

    The arrays have the names that those of a plain table have, and the shared row comes last.
    """
    parts = {part: arrays[stored_name(table, part)] for part in parts_of(table, arrays)}
    known, rows = unpacked(table, parts)
    return known, {stored_name(table, part): array for part, array in rows.items()}


def capacities(embedding: Embedding | None) -> dict[str, int]:
    """The rows of each table with keys. Its stored arrays show only how many buckets it has."""
    tables = {} if embedding is None else embedding.tables
    return {name: table.rows for name, table in tables.items() if table.keys is not None}


def enlarged(
    embedding: Embedding, checkpoint: Checkpoint, saved_capacities: Mapping[str, int]
) -> dict[str, HostArray]:
    """Reads the keyed tables that have more rows now, and returns their arrays for that capacity.

    Raises:
        ValueError: If a table has fewer rows now.
    """
    arrays: dict[str, HostArray] = {}
    for engine in embedding._stacks.engines:
        for table in engine.stack.tables:
            saved_rows = saved_capacities.get(table.name, table.rows)
            if table.keys is None or saved_rows == table.rows:
                continue
            if saved_rows > table.rows:
                raise ValueError(
                    f"Table {table.name!r} has {saved_rows:,} rows in {checkpoint.path}, but only "
                    f"{table.rows:,} now. Undo the change, or start a new folder with a WarmStart "
                    "from this one, which keeps the keys that were seen most."
                )
            names = {stored_name(table.name, p): p for p in parts_of(table.name, checkpoint.arrays)}
            parts = {names[name]: array for name, array in checkpoint.read(names).items()}
            arrays |= stored_table(engine.stack, table, *unpacked(table.name, parts))
    return arrays


def note_kinds(embedding: Embedding, state: State) -> None:
    """Has `prepare` refuse text for a table whose restored keys are integers, and the reverse."""
    for table in capacities(embedding):
        tally(embedding._stacks, state, table)


def _check_room_to_save(arrays: Sequence[Sharded], dense_bytes: int, platform: str) -> None:
    """Counts what this process holds on the host during a save, and refuses if it is too much."""
    state_bytes = dense_bytes
    # The dense state counts as one row, as it has few digests.
    distinct = [jax.ShapeDtypeStruct((1, dense_bytes), np.uint8)]
    for array in arrays:
        shard = jax.ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype)
        indices = array.sharding.addressable_devices_indices_map(array.shape).values()
        state_bytes += len(indices) * shard.size * array.dtype.itemsize
        # Devices that hold the same shard share one copy. Arrays are split along their first axis.
        distinct += [shard] * len({index[0].start for index in indices if index})
    check_save_fits(state_bytes if platform == "cpu" else 0, bytes_to_save(distinct, platform))


def _describe_small(
    names: Sequence[str], shape: tuple[int, ...], dtype: type[np.generic], replicated: NamedSharding
) -> PyTree:
    """Describes a replicated array that is stored once under each of `names`."""
    arrays = [Named(name, shape, np.dtype(dtype)) for name in names]
    regions = [Region(array, array.whole) for array in arrays]
    return Sharded(shape, np.dtype(dtype), replicated, lambda _: regions)


def _describe_clock(stack: Stack, replicated: NamedSharding) -> PyTree:
    """Each table stores its stack's clock, since it may be stacked otherwise when restored."""
    if not stack.config.has_l2:
        return None
    names = [stored_name(table.name, "clock") for table in stack.tables]
    return _describe_small(names, (2,), np.float32, replicated)
