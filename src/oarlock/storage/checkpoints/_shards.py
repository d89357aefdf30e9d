"""Moves a state between the shards on its devices and the pieces of a checkpoint.

A state is given here as its *layout*: a `Sharded` for each of its device arrays, in order.
"""

from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from oarlock._base.types import HostArray
from oarlock.storage.checkpoints._format import Checkpoint, Piece
from oarlock.storage.regions import Named, Region, Sharded, Slices

#: A larger region is cut into several pieces, so that no reader has to hold much at once.
_PIECE_BYTES = 2**25
_WAY_OUT = "Undo the change, or start a new folder with a WarmStart from this one."


def named_arrays(layout: Sequence[Sharded]) -> dict[str, Named]:
    """The arrays that a checkpoint of this state has, by name."""
    arrays = {}
    for sharded in layout:
        # Every shard lists every stored array, if need be with an empty region.
        for region in sharded.regions((slice(None),) * len(sharded.shape)):
            arrays[region.array.name] = region.array
    return arrays


def pieces_of(layout: Sequence[Sharded], arrays: Sequence[jax.Array]) -> list[Piece]:
    """This process's pieces of a state. On a CPU they are views, which the next step overwrites."""
    shards = [
        (sharded, shard)
        for sharded, array in zip(layout, arrays, strict=True)
        for shard in array.addressable_shards
        if shard.replica_id == 0
    ]
    for _, shard in shards:
        shard.data.copy_to_host_async()
    pieces: list[Piece] = []
    for sharded, shard in shards:
        values = np.asarray(shard.data)
        for region in sharded.regions(shard.index):
            if not region.is_copy:
                pieces += _cut_into_pieces(region, region.view(values))
    return pieces


def restore(
    layout: Sequence[Sharded], checkpoint: Checkpoint, replaced: Mapping[str, HostArray]
) -> Iterator[jax.Array]:
    """The state's device arrays, in order.

    Everything is read and checked before this returns, but an array goes to its devices only when
    it is asked for. So the caller can let go of its old state in between.

    Args:
        layout: Describes the state.
        checkpoint: Where its values come from.
        replaced: Whole arrays by name, which stand in for those of the checkpoint.

    Raises:
        ValueError: The checkpoint has other arrays than the layout, or is damaged.
    """
    _check_same_arrays(named_arrays(layout), checkpoint, replaced)
    buffers = _ShardBuffers()
    shards_by_array = [buffers.allocate(sharded) for sharded in layout]
    checkpoint.read_into(buffers.fill_from(replaced))
    for first, other in buffers.must_agree:
        if not np.array_equal(first.values, other.values):
            raise ValueError(
                f"{checkpoint.path} has other values for {first.array.name!r} and "
                f"{other.array.name!r}, whose tables now share an optimizer. {_WAY_OUT}"
            )
    return map(_put_on_devices, layout, shards_by_array)


def from_host(layout: Sequence[Sharded], arrays: Mapping[str, HostArray]) -> list[jax.Array]:
    """The state's device arrays, from whole arrays by name. Any that is left out is padding."""
    buffers = _ShardBuffers()
    shards_by_array = [buffers.allocate(sharded) for sharded in layout]
    buffers.fill_from(arrays)
    return list(map(_put_on_devices, layout, shards_by_array))


class _ShardBuffers:
    """Allocates host memory for this process's shards, and lists what has to be read into it."""

    def __init__(self) -> None:
        self.targets: list[Piece] = []
        #: Pairs of stored arrays that become one device array, such as two tables' clocks.
        self.must_agree: list[tuple[Piece, Piece]] = []

    def allocate(self, sharded: Sharded) -> dict[jax.Device, HostArray]:
        """A buffer for each local device. Devices that hold the same shard share one."""
        by_device = {}
        by_shard: dict[str, HostArray] = {}
        slices_by_device = sharded.sharding.addressable_devices_indices_map(sharded.shape)
        for device, slices in slices_by_device.items():
            assert slices is not None
            # Slices cannot be hashed before Python 3.12.
            key = repr(slices)
            if key not in by_shard:
                by_shard[key] = self._allocate_shard(sharded, slices)
            by_device[device] = by_shard[key]
        return by_device

    def fill_from(self, arrays: Mapping[str, HostArray]) -> list[Piece]:
        """Fill in the targets that are parts of these whole arrays, and hand the others over."""
        others = []
        while self.targets:
            target = self.targets.pop()
            if target.array.name not in arrays:
                others.append(target)
                continue
            slices = tuple(slice(axis.start, axis.stop, axis.step) for axis in target.where)
            target.values[...] = arrays[target.array.name][slices]
        return others

    def _allocate_shard(self, sharded: Sharded, slices: Slices) -> HostArray:
        shape = sharded.sharding.shard_shape(sharded.shape)
        buffer = np.full(shape, sharded.padding, sharded.dtype)
        regions = sharded.regions(slices)
        targets = [Piece(region.array, region.where, region.view(buffer)) for region in regions]
        if not any(region.local for region in regions):
            # Each region fills the whole shard, so all but the first are read only to compare.
            targets[1:] = [other._replace(values=other.values.copy()) for other in targets[1:]]
            self.must_agree += [(targets[0], other) for other in targets[1:]]
        self.targets += targets
        return buffer


def _put_on_devices(sharded: Sharded, buffers: dict[jax.Device, HostArray]) -> jax.Array:
    # Each buffer is let go as soon as its device has a copy.
    shards = [sharded.put(buffers.pop(device), device) for device in list(buffers)]
    return jax.make_array_from_single_device_arrays(sharded.shape, sharded.sharding, shards)


def _check_same_arrays(
    arrays: dict[str, Named], checkpoint: Checkpoint, replaced: Mapping[str, HostArray]
) -> None:
    def describe(array: Named | None) -> str:
        return "absent" if array is None else f"{array.dtype}{list(array.shape)}"

    for name in {**arrays, **checkpoint.arrays}:
        saved = checkpoint.arrays.get(name)
        if name in replaced:
            saved = Named(name, replaced[name].shape, replaced[name].dtype)
        wanted = arrays.get(name)
        if saved != wanted:
            raise ValueError(
                f"{name!r} is {describe(saved)} in {checkpoint.path}, but {describe(wanted)} now. "
                + _WAY_OUT
            )


def _cut_into_pieces(region: Region, values: HostArray) -> Iterator[Piece]:
    if not values.ndim:
        yield Piece(region.array, (), values)
    elif values.size:
        rows_per_piece = max(1, _PIECE_BYTES // values[:1].nbytes)
        for start in range(0, len(values), rows_per_piece):
            rows = slice(start, start + rows_per_piece)
            yield Piece(region.array, (region.where[0][rows], *region.where[1:]), values[rows])
