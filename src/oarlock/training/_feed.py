"""Turns a user's batches into ones of a single size, on the devices, alike in every process.

A short batch is padded with copies of its own rows. Those are as harmless as the real ones: they
make no NaN, and touch no table row that the batch would not have touched.

Several processes must agree on each batch's rows, and then on the shapes of its ids. Each of those
steps has a thread that reads ahead for it, so that one round of messages serves many batches.
"""

import itertools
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
from oarlock._base.types import Json, PyTree
from oarlock.embedding import Bags, Embedding
from oarlock.embedding.structure import (
    by_feature,
    check_padded,
    like_features,
    prepare_checked,
    prepare_padded,
)
from oarlock.runtime.messages import gather_bytes
from oarlock.runtime.placing import from_local, local_positions
from oarlock.runtime.prefetching import Prefetcher, gather_each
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


class _Padded(NamedTuple):
    """The rows of a batch that this process's devices get. `DeviceBatch` explains the fields."""

    values: PyTree
    #: As the user has given them.
    ids: PyTree
    is_real: NDArray[np.bool_]
    real_rows: int
    source: PyTree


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
        counted = map(checked, batches)
        if jax.process_count() == 1:
            alone = self._in_step_with_all((pair, [pair[1]]) for pair in counted)
            return Prefetcher(map(self._prepared, self._all_padded(alone, min_rows)))

        # A source may fill the same arrays again while these are waiting.
        copied = ((jax.tree.map(np.copy, batch), rows) for batch, rows in counted)
        read = Prefetcher(itertools.chain(copied, itertools.repeat((None, None))))
        together = self._in_step_with_all(gather_each(read, lambda pair: pair[1]))
        padded = self._all_padded(together, min_rows)
        embedding = self.embedding
        if embedding is None or not self.mesh.is_multi_process:
            return Prefetcher(map(self._prepared, padded), upstream=[read])

        with_ids = Prefetcher((x, *check_padded(embedding, x.ids, x.is_real)) for x in padded)
        placed = (
            self._placed(batch, prepare_checked(embedding, ids, messages))
            for (batch, ids, _), messages in gather_each(with_ids, lambda triple: triple[2])
        )
        return Prefetcher(placed, upstream=[read, with_ids])

    def local_rows(self, batch_size: int) -> NDArray[np.intp]:
        """Which rows of a padded batch are on this process's devices."""
        by_device = np.arange(batch_size).reshape(self.mesh.size, -1)
        return by_device[local_positions(self.mesh)].ravel()

    def _all_padded(self, batches: Iterator[_HostBatch], size: int) -> Iterator[_Padded]:
        multiple = self.mesh.size * self.micro_batches
        for host in batches:
            needed = max(host.rows_by_process)
            if self.feed == "per_process":
                needed *= self.mesh.size // len(self.mesh.local_devices)
            size = math.ceil(max(size, needed) / multiple) * multiple
            yield self._padded(host, size)

    def _padded(self, host: _HostBatch, size: int) -> _Padded:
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
        return _Padded(values, ids, is_real, real_rows, host.batch if host.rows else None)

    def _prepared(self, batch: _Padded) -> DeviceBatch:
        if self.embedding is None:
            return self._placed(batch, None)
        return self._placed(batch, prepare_padded(self.embedding, batch.ids, batch.is_real))

    def _placed(self, batch: _Padded, ids: PyTree) -> DeviceBatch:
        by_device = NamedSharding(self.mesh, P(self.mesh.axis_names))
        values, is_real = from_local((batch.values, batch.is_real), by_device)
        return DeviceBatch(values, ids, is_real, batch.real_rows, batch.source)

    def _in_step_with_all(
        self, batches: Iterable[tuple[tuple[PyTree, int | None], list[Json]]]
    ) -> Iterator[_HostBatch]:
        """A batch for each step, until every process has run out.

        Each of `batches` comes with its rows, and with those of every process. A process that has
        run out has None for both its batch and its rows.
        """
        for (batch, rows), reported in batches:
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
