"""Has each stack's features packed together, and moves the batch to the devices."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from oarlock._base.types import Json, PyTree
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Feature
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries
from oarlock.embedding.prepare._buffer import join
from oarlock.embedding.prepare._features import FeatureIds
from oarlock.embedding.prepare._ids import FeatureShape, Ids
from oarlock.embedding.prepare._packing import KeyedEntries
from oarlock.embedding.prepare._processes import agree_on_shapes, describe_share
from oarlock.runtime.messages import gather
from oarlock.runtime.placing import from_local


class _OfFeature(Protocol):
    @property
    def feature(self) -> Feature: ...


_Item = TypeVar("_Item", bound=_OfFeature)


class JoinedBatch(NamedTuple):
    """A packed batch for one device, in one buffer on the host."""

    #: The `packed`, `lengths` and `counts` of `Ids`, with a span for each array.
    spans: PyTree
    buffer: NDArray[np.int32]
    features: tuple[tuple[FeatureShape, ...], ...]


class Packer(Protocol):
    """The part of an engine that packs a stack's ids, in whatever form its lookup takes."""

    stack: Stack

    def count_entries(self, features: Sequence[FeatureIds]) -> int:
        """Returns the least `size` that `pack` can take for this process's share of a batch."""

    def pack(self, features: Sequence[FeatureIds], size: int) -> PyTree:
        """Returns host arrays with room for `size` entries on each of this process's devices.

        On a mesh of several devices, every array has a first axis of those devices.
        """

    def route_traced(self, entries: Entries) -> PyTree:
        """Turns one device's traced bags into its part of what `pack` returns."""


def describe_batch(packers: Sequence[Packer], features: list[FeatureIds]) -> Json:
    """Returns what the other processes must know of this one's share of a batch."""
    return describe_share(features, _count_entries(packers, features))


def _count_entries(packers: Sequence[Packer], features: list[FeatureIds]) -> list[int]:
    by_stack = zip(packers, group_by_stack(packers, features), strict=True)
    return [packer.count_entries(group) if group else 0 for packer, group in by_stack]


def prepare_batch(
    packers: Sequence[Packer],
    mesh: TableMesh | None,
    features: list[FeatureIds],
    layout: str,
    described: Sequence[Json] = (),
) -> Ids:
    """Packs this process's share of a batch, and places it. All processes call it together.

    Args:
        packers: One for each stack.
        mesh: Where the batch goes, or None for the default device.
        features: The checked ids of each feature that is in the batch.
        layout: The digest by which the `Embedding` will recognise the result.
        described: Every process's `describe_batch`, if those have been exchanged already.
    """
    processes = 1 if mesh is None else mesh.num_devices // mesh.num_local_devices
    if processes > 1:
        described = described or gather(describe_batch(packers, features))
        features, sizes = agree_on_shapes(features, described)
    else:
        sizes = _count_entries(packers, features)
    by_stack = group_by_stack(packers, features)

    packed = [
        packer.pack(group, size) if group else None
        for packer, group, size in zip(packers, by_stack, sizes, strict=True)
    ]
    lengths = {
        ids.name: ids.sequence_lengths for ids in features if ids.sequence_lengths is not None
    }
    counts = np.array(
        [(ids.invalid_count, ids.truncated_count) for group in by_stack for ids in group], np.int32
    )
    shapes = tuple(tuple(_global_shape(ids, processes) for ids in group) for group in by_stack)

    if mesh is None or mesh.num_devices == 1:
        return _place_on_one_device((packed, lengths, counts), shapes, mesh, layout)
    # Sequence lengths divide between devices as their bags do, unless `output_shape` has regrouped
    # the bags.
    lengths_divide = processes > 1 or all(len(x) % mesh.num_devices == 0 for x in lengths.values())
    return Ids(
        from_local(packed, mesh.batch_sharding),
        from_local(lengths, mesh.batch_sharding if lengths_divide else mesh.replicated),
        from_local(counts, mesh.replicated),
        None,
        shapes,
        layout,
    )


def place_joined(batch: JoinedBatch, mesh: TableMesh | None, layout: str) -> Ids:
    """Moves a batch to the only device of a mesh, or to the default device."""
    packed, lengths, counts = batch.spans
    buffer = from_local(batch.buffer, None if mesh is None else mesh.replicated)
    return Ids(packed, lengths, counts, buffer, batch.features, layout)


def _place_on_one_device(
    arrays: PyTree,
    shapes: tuple[tuple[FeatureShape, ...], ...],
    mesh: TableMesh | None,
    layout: str,
) -> Ids:
    """Keys stay out of the buffer, as copying them in and out costs more than a transfer does."""
    packed, lengths, counts = arrays
    keys = {index: x.keys for index, x in enumerate(packed) if isinstance(x, KeyedEntries)}
    others = [x._replace(keys=None) if index in keys else x for index, x in enumerate(packed)]
    ids = place_joined(JoinedBatch(*join((others, lengths, counts)), shapes), mesh, layout)
    for index, array in keys.items():
        placed = from_local(array, None if mesh is None else mesh.replicated)
        ids.packed[index] = ids.packed[index]._replace(keys=placed)
    return ids


def group_by_stack(packers: Sequence[Packer], features: Sequence[_Item]) -> list[list[_Item]]:
    """Returns, for each stack, those of the features that read it."""
    groups = []
    for packer in packers:
        tables = packer.stack.first_rows
        groups.append([ids for ids in features if ids.feature.table.name in tables])
    return groups


def _global_shape(ids: FeatureIds, processes: int) -> FeatureShape:
    """Describes a feature's vectors when the shares of all processes are joined."""
    shape = (ids.shape[0] * processes, *ids.shape[1:]) if ids.shape else ()
    return FeatureShape(ids.name, ids.feature.table.name, shape)
