"""Splits a batch between devices, and lists the distinct rows that each needs. Runs on the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from oarlock._base.checks import check_divides
from oarlock._base.types import HostArray
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries
from oarlock.embedding.prepare import FeatureIds, pack_entries
from oarlock.embedding.sharded._placement import Placement, TableLocation


class RoutedEntries(NamedTuple):
    """One device's bags, and the rows that they need. In a batch, each array has a device axis."""

    #: The bags. Their `rows` are positions in `distinct_rows`.
    entries: Entries
    #: int32 [entries]: rows within their shard, by shard and then rising. It is padded with -1.
    distinct_rows: Array
    #: int32 [shards + 1]: where the rows of each shard start in `distinct_rows`.
    shard_offsets: Array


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
    first_rows = np.array(list(stack.first_rows.values()))
    locations = np.array([placement.locations[table] for table in stack.first_rows])
    num_shards = placement.mesh.num_shards

    def route_share(entries: Entries) -> tuple[Entries, HostArray, HostArray]:
        stack_rows = np.asarray(entries.rows)
        is_present = stack_rows >= 0
        distinct, inverse = np.unique(stack_rows[is_present], return_inverse=True)
        tables = np.searchsorted(first_rows, distinct, side="right") - 1
        # One location with an array in each field locates the ids of all tables at once.
        location = TableLocation(*locations[tables].T)
        shards, rows = location.locate(distinct - first_rows[tables], num_shards)

        order = np.argsort(shards * placement.rows + rows, kind="stable")
        distinct_rows = np.full(size, -1, np.int32)
        distinct_rows[: len(order)] = rows[order]
        shard_offsets = np.searchsorted(shards[order], np.arange(num_shards + 1)).astype(np.int32)

        positions = np.empty_like(order)
        positions[order] = np.arange(len(order))
        # This rewrites `entries.rows` in place.
        stack_rows[is_present] = positions[inverse]
        return entries, distinct_rows, shard_offsets

    routed = [route_share(pack_entries(stack, share, size)) for share in shares]
    return RoutedEntries(*jax.tree.map(lambda *arrays: np.stack(arrays), *routed))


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


def _split_feature(ids: FeatureIds, devices: int) -> list[FeatureIds]:
    batch = ids.shape[0] if ids.shape else 1
    check_divides(
        f"Feature {ids.name!r}: a batch", batch, devices, ", padding with empty bags if need be"
    )
    shape = (batch // devices, *ids.shape[1:])
    bag_bounds = np.arange(devices + 1) * math.prod(shape)
    if ids.lengths is None:
        entry_bounds = bag_bounds
    else:
        entry_bounds = np.append(0, np.cumsum(ids.lengths))[bag_bounds]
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
            )
        )
    return shares
