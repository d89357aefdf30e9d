"""Moves a state between its devices and a checkpoint's pieces."""

import concurrent.futures
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.storage.checkpoints._disk import aligned_like
from oarlock.storage.checkpoints._format import Checkpoint, Piece
from oarlock.storage.regions import Named, Region, Sharded

_PIECE_BYTES = 2**25


def named_arrays(layout: Sequence[Sharded]) -> dict[str, Named]:
    first_shards = (leaf.regions((slice(None),) * len(leaf.shape)) for leaf in layout)
    return {region.array.name: region.array for regions in first_shards for region in regions}


class Snapshots:
    """Makes host copies of what this process has to write, each in place of the one before."""

    def __init__(self, layout: Sequence[Sharded]) -> None:
        self._layout = layout
        #: Kept, because touching new memory takes several times as long as the copy.
        self._buffers: dict[int, NDArray[Any]] = {}

    def take(self, leaves: Sequence[jax.Array]) -> list[Piece]:
        """Training may go on once this returns."""
        shards = [
            (sharded, shard)
            for sharded, leaf in zip(self._layout, leaves, strict=True)
            for shard in leaf.addressable_shards
            if shard.replica_id == 0
        ]
        for _, shard in shards:
            shard.data.copy_to_host_async()
        pieces: list[Piece] = []
        for sharded, shard in shards:
            values = np.asarray(shard.data)
            regions = [region for region in sharded.regions(shard.index) if not region.is_copy]
            pieces += [piece for region in regions for piece in _cut(region, region.view(values))]
        if all(shard.device.platform != "cpu" for _, shard in shards):
            return pieces
        # These are views of the state itself.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return list(pool.map(self._copy, range(len(pieces)), pieces))

    def _copy(self, position: int, piece: Piece) -> Piece:
        if position not in self._buffers:
            self._buffers[position] = aligned_like(piece.values)
        np.copyto(self._buffers[position], piece.values)
        return piece._replace(values=self._buffers[position])


def restore(layout: Sequence[Sharded], checkpoint: Checkpoint) -> Iterator[jax.Array]:
    """Reads and checks everything at once, and then makes each array when it is asked for."""
    _check_fits(named_arrays(layout), checkpoint)
    buffers: list[dict[Any, NDArray[Any]]] = []
    targets, twins = [], []
    for sharded in layout:
        by_slices: dict[str, NDArray[Any]] = {}
        buffers.append({})
        for device, slices in sharded.sharding.addressable_devices_indices_map(
            sharded.shape
        ).items():
            assert slices is not None
            if repr(slices) not in by_slices:
                shape = sharded.sharding.shard_shape(sharded.shape)
                by_slices[repr(slices)] = buffer = np.full(shape, sharded.padding, sharded.dtype)
                regions = sharded.regions(slices)
                own = [Piece(r.array, r.where, r.view(buffer)) for r in regions]
                if not any(region.local for region in regions):
                    # Several names for one value, as tables that share a clock have.
                    own[1:] = [twin._replace(values=twin.values.copy()) for twin in own[1:]]
                    twins += [(own[0], twin) for twin in own[1:]]
                targets += own
            buffers[-1][device] = by_slices[repr(slices)]
    checkpoint.read_into(targets)
    for first, twin in twins:
        if not np.array_equal(first.values, twin.values):
            raise ValueError(
                f"{checkpoint.path} has other values for {first.array.name!r} and "
                f"{twin.array.name!r}, whose tables now share an optimizer. {_WAY_OUT}"
            )
    return map(_assemble, layout, buffers)


_WAY_OUT = "Undo the change, or start a new folder with a WarmStart from this one."


def _assemble(sharded: Sharded, buffers: dict[Any, NDArray[Any]]) -> jax.Array:
    # Each buffer is let go as soon as its device has a copy.
    shards = [sharded.put(buffers.pop(device), device) for device in list(buffers)]
    return jax.make_array_from_single_device_arrays(sharded.shape, sharded.sharding, shards)


def _check_fits(arrays: dict[str, Named], checkpoint: Checkpoint) -> None:
    def describe(array: Named | None) -> str:
        return "absent" if array is None else f"{array.dtype}{list(array.shape)}"

    for name in {**arrays, **checkpoint.arrays}:
        if (saved := checkpoint.arrays.get(name)) != (now := arrays.get(name)):
            raise ValueError(
                f"{name!r} is {describe(saved)} in {checkpoint.path}, but {describe(now)} now. "
                + _WAY_OUT
            )


def _cut(region: Region, values: NDArray[Any]) -> Iterator[Piece]:
    if not values.ndim:
        yield Piece(region.array, (), values)
    elif values.size:
        rows = max(1, _PIECE_BYTES // values[:1].nbytes)
        for own in (slice(start, start + rows) for start in range(0, len(values), rows)):
            yield Piece(region.array, (region.where[0][own], *region.where[1:]), values[own])
