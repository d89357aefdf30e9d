"""Turns a user's batches into ones of a single size, on the devices, alike in every process.

A short batch is padded with copies of its own rows. Those are as harmless as the real ones: they
make no NaN, and touch no table row that the batch would not have touched.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from oarlock._base.batches import IDS, checked, take
from oarlock._base.types import PyTree
from oarlock.embedding import Bags, Embedding
from oarlock.embedding.structure import by_feature, like_features, prepare_padded
from oarlock.runtime.messages import gather, gather_bytes
from oarlock.runtime.placing import from_local, local_positions
from oarlock.runtime.prefetching import Prefetcher
from oarlock.storage.batches import decode_batch, encode_batch

#: Who reads what: every process all batches, each its own share, or process 0 alone.
Feed: TypeAlias = Literal["global", "per_process", "broadcast"]
FEEDS = ("global", "per_process", "broadcast")

# These are the keys that the trainer adds to a batch that is a dict.
VECTORS = "vectors"
SEQUENCE_LENGTHS = "sequence_lengths"
IS_REAL = "is_real"


@dataclass(frozen=True, eq=False)
class DeviceBatch:
    """A padded batch whose rows are split over all devices."""

    #: The user's batch, less its ids.
    values: PyTree
    #: The prepared ids, or None without an embedding.
    ids: PyTree
    #: For each row, False if it is padding.
    is_real: jax.Array
    #: The number of real rows in all processes. This field and the next stay on the host.
    real_rows: int = 0
    #: The batch as this process read it, or None if it read none.
    source: PyTree = None


jax.tree_util.register_dataclass(
    DeviceBatch, ["values", "ids", "is_real"], [], drop_fields=["real_rows", "source"]
)


class _HostBatch(NamedTuple):
    """This process's next batch, and what it has learned of the others'."""

    batch: PyTree
    #: It is 0 if the process has run out, and has only borrowed a row to pad with.
    rows: int
    rows_by_process: list[int]


@dataclass(frozen=True)
class Feeder:
    """Pads batches, prepares their ids and places them. All processes use it together."""

    mesh: Mesh
    embedding: Embedding | None
    feed: Feed
    #: Each device's number of rows is a multiple of this.
    micro_batches: int = 1

    def prefetched(self, batches: Iterable[PyTree], min_rows: int = 0) -> Prefetcher[DeviceBatch]:
        """Start to read ahead. Each batch is padded to `min_rows`, or to the largest so far."""
        if self.feed == "broadcast" and jax.process_index() != 0:
            batches = ()
        return Prefetcher(self._padded_and_placed(iter(batches), min_rows))

    def local_rows(self, batch_size: int) -> NDArray[np.intp]:
        """Which rows of a padded batch are on this process's devices."""
        by_device = np.arange(batch_size).reshape(self.mesh.size, -1)
        return by_device[local_positions(self.mesh)].ravel()

    def _padded_and_placed(self, batches: Iterator[PyTree], size: int) -> Iterator[DeviceBatch]:
        multiple = self.mesh.size * self.micro_batches
        for host in self._in_step_with_all(batches):
            needed = max(host.rows_by_process)
            if self.feed == "per_process":
                needed *= self.mesh.size // len(self.mesh.local_devices)
            size = math.ceil(max(size, needed) / multiple) * multiple
            yield self._placed(host, size)

    def _placed(self, host: _HostBatch, size: int) -> DeviceBatch:
        # These are the rows of the host's batch that the local devices get.
        wanted = self.local_rows(size)
        real_rows = max(host.rows_by_process)
        if self.feed == "per_process":
            wanted = np.arange(len(wanted))
            real_rows = sum(host.rows_by_process)
        is_real = wanted < host.rows
        batch = host.batch
        if len(wanted) != host.rows or not is_real.all():
            batch = take(batch, wanted % max(host.rows, 1))
        values, ids = split_ids(batch, self.embedding)
        if self.embedding is not None:
            ids = _within_id_limits(self.embedding, ids, is_real)
            ids = prepare_padded(self.embedding, ids, is_real)
        by_device = NamedSharding(self.mesh, P(self.mesh.axis_names))
        values, placed_mask = from_local((values, is_real), by_device)
        return DeviceBatch(values, ids, placed_mask, real_rows, host.batch if host.rows else None)

    def _in_step_with_all(self, batches: Iterator[PyTree]) -> Iterator[_HostBatch]:
        """A batch for each step, until every process has run out."""
        while True:
            batch, rows = next(map(checked, batches), (None, None))
            reported = gather(rows)
            if all(count is None for count in reported):
                return
            if self.feed == "global" and len(set(reported)) > 1:
                raise ValueError(
                    f'With feed="global" all processes must read the same batches, but their next '
                    f'have {reported} rows. If each reads its own share, pass feed="per_process".'
                )
            counts = [count or 0 for count in reported]
            if not any(counts):
                raise ValueError("A batch has no rows.")
            host = _HostBatch(batch, rows or 0, counts)
            yield host if all(counts) else self._shared_with_the_idle(host)

    def _shared_with_the_idle(self, host: _HostBatch) -> _HostBatch:
        """Processes without rows get the whole batch in a broadcast, or else a row to pad with."""
        sender = int(np.argmax(host.rows_by_process))
        is_broadcast = self.feed == "broadcast"
        message = b""
        if jax.process_index() == sender:
            sent = host.batch if is_broadcast else take(host.batch, np.arange(1))
            message = encode_batch(sent, exactly=True)
        message = gather_bytes(message)[sender]
        if host.rows:
            return host
        rows = host.rows_by_process[sender] if is_broadcast else 0
        return host._replace(batch=decode_batch(message, f"Process {sender}'s batch"), rows=rows)


def split_ids(batch: PyTree, embedding: Embedding | None) -> tuple[PyTree, PyTree]:
    """The batch without its ids, and those, which are None without an embedding."""
    for key in VECTORS, SEQUENCE_LENGTHS, IS_REAL:
        if isinstance(batch, Mapping) and key in batch:
            raise ValueError(f"The trainer sets batch[{key!r}]. Give yours another name.")
    if embedding is None:
        return batch, None
    if not isinstance(batch, Mapping) or IDS not in batch:
        raise ValueError(
            f"With an embedding, a batch is a dict that has the features' ids under {IDS!r}."
        )
    return {key: value for key, value in batch.items() if key != IDS}, batch[IDS]


def _within_id_limits(embedding: Embedding, ids: PyTree, is_real: NDArray[np.bool_]) -> PyTree:
    """The padding, which comes last, gives up the ids that `max_ids_per_batch` has no room for."""
    if is_real.all():
        return ids
    by_name = by_feature(embedding, ids, "The ids")
    features = embedding.features
    for name, bags in by_name.items():
        limit = features[name].max_ids_per_batch
        if limit is None or not isinstance(bags, Bags):
            continue
        # The real ids all stay, so that too many of them get the usual error.
        kept = max(limit, bags.lengths[is_real].sum())
        lengths = np.diff(np.minimum(np.cumsum(bags.lengths), kept), prepend=0)
        weights = None if bags.weights is None else bags.weights[:kept]
        by_name[name] = Bags(bags.values[:kept], lengths.reshape(bags.lengths.shape), weights)
    return like_features(embedding, by_name)
