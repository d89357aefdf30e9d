"""Splits a batch between devices, and lists the distinct rows that each needs. Runs on the host."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from oarlock._base.checks import check_divides
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries
from oarlock.embedding.prepare._flatten import Flat
from oarlock.embedding.prepare._packing import pack
from oarlock.embedding.sharded._placement import Home, Placement


class Routed(NamedTuple):
    """One device's bags. From `route`, every array has a first axis of devices."""

    #: Its `rows` are positions in `wanted`.
    entries: Entries
    #: The distinct rows, as their owners number them, rising within each owner. Padded with -1.
    wanted: Any
    #: [shards + 1]: where each owner's rows start in `wanted`.
    starts: Any


def split(flats: Sequence[Flat], devices: int) -> list[tuple[Flat, ...]]:
    """Each device's share of a process's features."""
    return list(zip(*(_split(flat, devices) for flat in flats), strict=True))


def route(
    stack: Stack, placement: Placement, shares: Sequence[Sequence[Flat]], size: int
) -> Routed:
    first_rows = np.array(list(stack.first_rows.values()))
    homes = np.array([placement.homes[name] for name in stack.first_rows])
    shards = placement.grid.shards

    def route_share(entries: Entries) -> Routed:
        present = entries.rows >= 0
        distinct, inverse = np.unique(entries.rows[present], return_inverse=True)
        tables = np.searchsorted(first_rows, distinct, side="right") - 1
        owners, rows = Home(*homes[tables].T).locate(distinct - first_rows[tables], shards)
        order = np.argsort(owners * placement.rows + rows, kind="stable")
        positions, wanted = np.empty_like(order), np.full(size, -1, np.int32)
        positions[order], wanted[: len(order)] = np.arange(len(order)), rows[order]
        entries.rows[present] = positions[inverse]
        starts = np.searchsorted(owners[order], np.arange(shards + 1)).astype(np.int32)
        return Routed(entries, wanted, starts)

    routed = [route_share(pack(stack, share, size)) for share in shares]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *routed)


def _split(flat: Flat, devices: int) -> list[Flat]:
    batch = flat.shape[0] if flat.shape else 1
    check_divides(
        f"Feature {flat.name!r}: a batch", batch, devices, ", padding with empty bags if need be"
    )
    shape = (batch // devices, *flat.shape[1:])
    bags = np.arange(devices + 1) * math.prod(shape)
    entries = bags if flat.lengths is None else np.append(0, np.cumsum(flat.lengths))[bags]

    def cut(array: Any, bounds: Any, device: int) -> Any:
        return None if array is None else array[bounds[device] : bounds[device + 1]]

    return [
        flat._replace(
            shape=shape,
            values=cut(flat.values, entries, device),
            blank=cut(flat.blank, entries, device),
            weights=cut(flat.weights, entries, device),
            lengths=cut(flat.lengths, bags, device),
        )
        for device in range(devices)
    ]
