"""Relates a state's arrays to the names that a checkpoint gives them, table by table.

A checkpoint holds each table whole and in id order, whatever the stacking and sharding were.
Unlike `Embedding.weights`, it leaves l2 decay pending, so that a resumed run keeps every bit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import NamedSharding

from oarlock._base.types import HostArray, PyTree
from oarlock.embedding import kernels
from oarlock.embedding._embedding import Embedding
from oarlock.embedding._engine import Engine
from oarlock.embedding._layout import packed_pitch
from oarlock.embedding._row_io import rows_per_block, write_rows
from oarlock.embedding._state import State
from oarlock.embedding.kernels import row_access
from oarlock.embedding.planner import check_save_fits
from oarlock.storage.regions import Named, Region, Sharded

#: The stored name of `State.step`.
STEP = "embedding/step"
_SEED = "embedding/seed"
#: A restore moves this many blocks of rows to a device at a time.
_RESTORED_BLOCKS = 8


def stored_name(table: str, part: str) -> str:
    """The name of a table's "weights", "stamps", "clock" or "slots/NAME" in a checkpoint."""
    return f"table/{table}/{part}"


def describe(
    embedding: Embedding, replicated: NamedSharding, *, saved_dense_bytes: int | None = None
) -> State:
    """Describes an embedding's state without allocating it, for saving it or restoring into it.

    Args:
        embedding: Whose state it is.
        replicated: The sharding that puts a whole array on each of its devices.
        saved_dense_bytes: None if the state will not be saved. Otherwise, the size of the dense
            state that is saved with it, which is also copied to the host meanwhile.

    Returns:
        A state with a `Sharded` in place of each array.

    Raises:
        ValueError: If the state does not fit on its devices, or if it will be saved and the host
            has no room for the copy that a save makes.
    """
    # A state that is restored never passes through `init`, which would check this.
    embedding._check_fits()
    storages = [_describe_storage(engine, replicated) for engine in embedding._engines]
    if saved_dense_bytes is not None:
        _check_room_to_save(jax.tree.leaves(storages), saved_dense_bytes, _platform(replicated))
    clocks = [_describe_clock(engine, replicated) for engine in embedding._engines]
    # A fence is always zero, so it is not stored.
    fences = [_describe_small([], (), np.int32, replicated) for _ in storages]
    step = _describe_small([STEP], (), np.int32, replicated)
    seed = _describe_small([_SEED], (), np.uint32, replicated)
    return State(embedding._state_layout, storages, clocks, fences, step, seed)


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
        # The clock and the stamps each have a high and a low part.
        elapsed = (clock[0] - stamps[rows, :1]) + (clock[1] - stamps[rows, 1:])
        if accumulator is not None:
            elapsed = elapsed / np.sqrt(accumulator[rows].reshape(len(elapsed), -1))
        block = weights[rows].astype(np.float32)
        weights[rows] = block + block * np.expm1(-elapsed)
    return weights


def _check_room_to_save(arrays: Sequence[Sharded], dense_bytes: int, platform: str) -> None:
    """Counts what this process holds on the host during a save, and refuses if it is too much."""
    state_bytes = dense_bytes
    copy_bytes = dense_bytes
    for array in arrays:
        shard_bytes = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        shards = array.sharding.addressable_devices_indices_map(array.shape).values()
        state_bytes += len(shards) * shard_bytes
        # Devices that hold the same shard share one copy. Arrays are split along their first axis.
        copy_bytes += len({index[0].start for index in shards if index}) * shard_bytes
    check_save_fits(state_bytes if platform == "cpu" else 0, copy_bytes)


def _describe_small(
    names: Sequence[str], shape: tuple[int, ...], dtype: type[np.generic], replicated: NamedSharding
) -> PyTree:
    """Describes a replicated array that is stored once under each of `names`."""
    arrays = [Named(name, shape, np.dtype(dtype)) for name in names]
    regions = [Region(array, array.whole) for array in arrays]
    return Sharded(shape, np.dtype(dtype), replicated, lambda _: regions)


def _describe_clock(engine: Engine, replicated: NamedSharding) -> PyTree:
    """Each table stores its stack's clock, since it may be stacked otherwise when restored."""
    if not engine.stack.config.has_l2:
        return None
    names = [stored_name(table.name, "clock") for table in engine.stack.tables]
    return _describe_small(names, (2,), np.float32, replicated)


def _describe_storage(engine: Engine, replicated: NamedSharding) -> kernels.Storage:
    def describe_part(part: str, row_shape: tuple[int, ...] | None = None) -> PyTree:
        return _StackArray(engine, replicated, part, row_shape).describe()

    stack = engine.stack
    slots = {
        name: describe_part(f"slots/{name}", () if slot.per_row else None)
        for name, slot in stack.slots.items()
    }
    stamps = describe_part("stamps", (2,)) if stack.config.has_l2 else None
    return kernels.Storage(describe_part("weights"), slots, stamps)


def _platform(sharding: NamedSharding) -> str:
    return sharding.mesh.devices.flat[0].platform


@dataclass(frozen=True)
class _StackArray:
    """One of a stack's arrays, each of whose shards holds parts of several tables."""

    engine: Engine
    replicated: NamedSharding
    #: "weights", "stamps" or "slots/NAME".
    part: str
    #: The shape of what it holds for each row, or None if it holds a value for each weight.
    row_shape: tuple[int, ...] | None

    def describe(self) -> PyTree:
        """Returns a `Sharded`, inside `PackedRows` if the platform packs this array."""
        layout = self.engine.shard_layout
        is_weights = self.part == "weights"
        rows, *rest = self._shard_shape
        sharded: PyTree = Sharded(
            (layout.num_shards * rows, *rest),
            self.engine.stack.config.stored_dtype if is_weights else np.dtype(np.float32),
            self.replicated.update(spec=layout.spec),
            self._regions,
            # Padding with ones keeps an accumulator's unused columns finite.
            padding=1.0 if self.part.startswith("slots/") else 0.0,
            put=self._put,
        )
        return row_access.PackedRows(sharded, layout.width) if self._is_packed else sharded

    @property
    def _unpacked_shard_shape(self) -> tuple[int, ...]:
        layout = self.engine.shard_layout
        row_shape = (layout.width,) if self.row_shape is None else self.row_shape
        return (layout.rows, *row_shape)

    @property
    def _is_packed(self) -> bool:
        return row_access.is_packed(_platform(self.replicated), self._unpacked_shard_shape)

    @property
    def _shard_shape(self) -> tuple[int, ...]:
        shape = self._unpacked_shard_shape
        return row_access.packed_shape(shape) if self._is_packed else shape

    def _regions(self, slices: tuple[slice, ...]) -> list[Region]:
        """Lists what each table has in the shard that holds these slices of the array."""
        stack = self.engine.stack
        start = slices[0].start
        shard = 0 if start is None else start // self._shard_shape[0]
        dtype = stack.config.dtype if self.part == "weights" else np.dtype(np.float32)
        row_shape = (stack.dim,) if self.row_shape is None else self.row_shape
        pitch = packed_pitch(self.engine.shard_layout.width) if self._is_packed else None
        regions = []
        for table in stack.tables:
            array = Named(stored_name(table.name, self.part), (table.rows, *row_shape), dtype)
            first_row, ids, columns = self.engine.table_part(table, shard)
            rows = slice(first_row, first_row + len(ids))
            if self.row_shape is None:
                region = Region(array, (ids, columns), (rows, slice(len(columns))), pitch=pitch)
            else:
                # If the columns are split, every shard has the same values for whole rows.
                is_copy = columns.start > 0
                region = Region(array, (ids, *array.whole[1:]), (rows,), is_copy)
            regions.append(region)
        return regions

    def _put(self, values: HostArray, device: jax.Device) -> jax.Array:
        """Moves a restored shard to its device, into memory that is allocated as `init` does.

        On a CPU, that gives a resumed run its huge pages too.
        """
        stack = self.engine.stack
        size = rows_per_block(stack.dim, _RESTORED_BLOCKS)
        with jax.default_device(device):
            array = kernels.fill(stack.config.backends, values.shape, np.zeros((), values.dtype))
            for start in range(0, len(values), size):
                array = write_rows(array, values[start : start + size], np.int32(start))
                array.block_until_ready()
        return jax.device_put(array, device)
