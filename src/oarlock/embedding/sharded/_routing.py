"""Splits a batch between devices, and lists the distinct rows that each needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries
from oarlock.embedding.kernels.base import BatchArray
from oarlock.embedding.kernels.cpu import library
from oarlock.embedding.prepare import FeatureIds, pack_entries, share_shape
from oarlock.embedding.sharded._placement import Placement, TableLocation


class RoutedEntries(NamedTuple):
    """One device's bags, and the rows that they need. In a batch, each array has a device axis."""

    #: The bags. Their `rows` are positions in `distinct_rows`.
    entries: Entries
    #: int32 [entries]: rows within their shard, by shard and then rising. It is padded with -1.
    distinct_rows: BatchArray
    #: int32 [shards + 1]: where the rows of each shard start in `distinct_rows`.
    shard_offsets: BatchArray


def split_by_device(features: Sequence[FeatureIds], devices: int) -> list[tuple[FeatureIds, ...]]:
    """Returns each device's share of every feature, cut along the first axis of its vectors.

    Raises:
        ValueError: If that axis does not divide between the devices.
    """
    return list(zip(*(_split_feature(ids, devices) for ids in features), strict=True))


def route(
    stack: Stack, placement: Placement, shares: Sequence[Sequence[FeatureIds]], size: int
) -> RoutedEntries:
    """Packs each device's share into `size` entries, and stacks the results along a first axis."""
    tables = _table_locations(stack, placement)
    num_shards = placement.mesh.num_shards
    packed = [pack_entries(stack, share, size) for share in shares]
    entries = jax.tree.map(lambda *arrays: np.stack(arrays), *packed)
    distinct_rows = np.empty((len(shares), size), np.int32)
    shard_offsets = np.empty((len(shares), num_shards + 1), np.int32)
    native = library.load().route
    for arrays in zip(entries.rows, distinct_rows, shard_offsets, strict=True):
        if native is None:
            _route_share(tables, placement, *arrays)
            continue
        addresses = [array.ctypes.data for array in arrays]
        if not native(tables.ctypes.data, len(tables), stack.rows, num_shards, size, *addresses):
            raise MemoryError(f"There is no memory left to route {size:,} ids.")
    return RoutedEntries(entries, distinct_rows, shard_offsets)


def route_traced(stack: Stack, placement: Placement, entries: Entries) -> RoutedEntries:
    """Like `route`, for one device's traced bags inside `shard_map`."""
    tables = jnp.asarray(_table_locations(stack, placement), jnp.int32)
    num_shards = placement.mesh.num_shards
    stack_rows = jnp.asarray(entries.rows)
    if not len(stack_rows):
        # An exchange needs room for one row.
        stack_rows = jnp.full(1, -1, jnp.int32)
    size = len(stack_rows)
    table = jnp.searchsorted(tables[:, 0], stack_rows, side="right", method="compare_all") - 1
    first_stack_rows, *location = tables[table].T
    shards, rows = TableLocation._make(location).locate(stack_rows - first_stack_rows, num_shards)
    # Padding sorts after the last shard.
    shards = jnp.where(stack_rows < 0, num_shards, shards)
    shards, rows, order = lax.sort((shards, rows, jnp.arange(size, dtype=jnp.int32)), num_keys=2)

    is_present = shards < num_shards
    differs = (jnp.diff(shards, prepend=-1) != 0) | (jnp.diff(rows, prepend=-1) != 0)
    is_first = is_present & differs
    rows_before = jnp.cumsum(jnp.pad(is_first, (1, 0)), dtype=jnp.int32)
    positions = rows_before[1:] - 1
    padding = jnp.full(size, -1, jnp.int32)
    routed = RoutedEntries(
        entries._replace(rows=padding.at[order].set(jnp.where(is_present, positions, -1))),
        padding.at[jnp.where(is_first, positions, size)].set(rows, mode="drop"),
        rows_before[jnp.searchsorted(shards, jnp.arange(num_shards + 1, dtype=jnp.int32))],
    )
    return jax.tree.map(lambda array: array[None], routed)


def ids_read(routed: RoutedEntries, placement: Placement, table: Table) -> NDArray[np.int64]:
    """Undoes `route`: lists the distinct ids of a table that any device's share reads."""
    rows = np.asarray(routed.distinct_rows, np.int64)
    shard_ends = np.asarray(routed.shard_offsets)[..., None, 1:]
    shards = np.count_nonzero(np.arange(rows.shape[-1])[:, None] >= shard_ends, axis=-1)
    first_row, first_shard, stride = placement.locations[table.name]
    first_ids = (shards - first_shard) % placement.mesh.num_shards
    ids = (rows - first_row) * stride + first_ids
    # The rows of other tables, and the padding, fall outside the table or its shards.
    return np.unique(ids[(ids >= 0) & (ids < table.rows) & (first_ids < stride)])


def _table_locations(stack: Stack, placement: Placement) -> NDArray[np.int64]:
    """Returns [tables, 4]: each table's first row in the stack, and then its `TableLocation`."""
    return np.array(
        [(first_row, *placement.locations[table]) for table, first_row in stack.first_rows.items()],
        np.int64,
    )


def _route_share(
    tables: NDArray[np.int64],
    placement: Placement,
    stack_rows: NDArray[np.int32],
    distinct_rows: NDArray[np.int32],
    shard_offsets: NDArray[np.int32],
) -> None:
    """Fills in the last two arrays for one device, and turns `stack_rows` into positions.

    kernels/cpu/route.h does the same, where it is installed.
    """
    num_shards = placement.mesh.num_shards
    is_present = stack_rows >= 0
    distinct, inverse = np.unique(stack_rows[is_present], return_inverse=True)
    table = np.searchsorted(tables[:, 0], distinct, side="right") - 1
    # One location with an array in each field locates the ids of all tables at once.
    first_stack_rows, *location = tables[table].T
    shards, rows = TableLocation._make(location).locate(distinct - first_stack_rows, num_shards)

    order = np.argsort(shards * placement.rows + rows, kind="stable")
    distinct_rows[: len(order)] = rows[order]
    distinct_rows[len(order) :] = -1
    shard_offsets[:] = np.searchsorted(shards[order], np.arange(num_shards + 1))

    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    stack_rows[is_present] = positions[inverse]


def _split_feature(ids: FeatureIds, devices: int) -> list[FeatureIds]:
    shape = share_shape(ids.name, ids.shape, devices)
    bag_bounds = np.arange(devices + 1) * math.prod(shape)
    if ids.lengths is None:
        entry_bounds = bag_bounds
    else:
        entry_bounds = np.append(np.int64(0), np.cumsum(ids.lengths))[bag_bounds]
    shares = []
    for device in range(devices):
        bags = slice(bag_bounds[device], bag_bounds[device + 1])
        entries = slice(entry_bounds[device], entry_bounds[device + 1])
        shares.append(
            ids._replace(
                shape=shape,
                values=ids.values[entries],
                is_skipped=None if ids.is_skipped is None else ids.is_skipped[entries],
                weights=None if ids.weights is None else ids.weights[entries],
                lengths=None if ids.lengths is None else ids.lengths[bags],
                sightings=None if ids.sightings is None else max(0, ids.sightings - entries.start),
            )
        )
    return shares
