"""Turns a user's batches into ones of a single size, on the devices, alike in every process."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from oarlock._base import batches as _rows
from oarlock._base.batches import IDS
from oarlock.embedding import Bags, Embedding
from oarlock.embedding.structure import by_feature, like_features
from oarlock.parallel import Infeed
from oarlock.runtime.messages import gather, gather_bytes
from oarlock.runtime.placing import from_local, local_positions

FEEDS = ("global", "per_process", "broadcast")
#: What the trainer adds to a batch that is a dict.
ADDED = VECTORS, SEQUENCE_LENGTHS, IS_REAL = "vectors", "sequence_lengths", "is_real"


@dataclass(frozen=True, eq=False)
class Fed:
    #: The user's batch, less its ids.
    values: Any
    ids: Any
    #: False for padding, which repeats real rows so that it is as harmless as they are.
    is_real: jax.Array
    #: The batch as this process read it, to be saved if its step fails. It stays on the host.
    source: Any = None


jax.tree_util.register_dataclass(Fed, ["values", "ids", "is_real"], [], drop_fields=["source"])


class _Placed(Infeed):
    def _place(self, batch: Fed) -> Fed:
        return batch


@dataclass(frozen=True)
class Feeder:
    mesh: Mesh
    embedding: Embedding | None
    feed: str
    #: Each device's rows are a multiple of this.
    multiple: int = 1

    def infeed(self, batches: Iterable[Any], size: int = 0) -> Infeed:
        """Batches of at least `size` rows."""
        if self.feed == "broadcast" and jax.process_index():
            batches = ()
        return _Placed(self._placed(iter(batches), size))

    def own_rows(self, size: int) -> NDArray[np.intp]:
        """Which of a batch's rows are on this process's devices."""
        return np.arange(size).reshape(self.mesh.size, -1)[local_positions(self.mesh)].ravel()

    def _placed(self, batches: Iterator[Any], size: int) -> Iterator[Fed]:
        is_share = self.feed == "per_process"
        by_device = NamedSharding(self.mesh, P(self.mesh.axis_names))
        unit = self.mesh.size * self.multiple
        for batch, rows, most in self._agreed(batches):
            source = batch if rows else None
            needed = most * (self.mesh.size // len(self.mesh.local_devices) if is_share else 1)
            size = -(-max(size, needed) // unit) * unit
            wanted = self.own_rows(size)
            wanted = np.arange(len(wanted)) if is_share else wanted
            if len(wanted) != rows or wanted[-1] >= rows:
                batch = _rows.take(batch, wanted % max(rows, 1))
            values, ids = split_ids(batch, self.embedding)
            values, is_real = from_local((values, wanted < rows), by_device)
            if self.embedding is not None:
                ids = self.embedding.prepare(_within_limits(self.embedding, ids, wanted < rows))
            yield Fed(values, ids, is_real, source)

    def _agreed(self, batches: Iterator[Any]) -> Iterator[tuple[Any, int, int]]:
        """This process's batch, its real rows, and the most that any has; until all have ended."""
        while True:
            batch, rows = next(map(_rows.checked, batches), (None, None))
            counts = gather(rows)
            if all(count is None for count in counts):
                return
            if self.feed == "global" and len(set(counts)) > 1:
                raise ValueError(
                    f'With feed="global" all processes must read the same batches, but their next '
                    f'have {counts} rows. If each reads its own share, pass feed="per_process".'
                )
            counts = [count or 0 for count in counts]
            if not any(counts):
                raise ValueError("A batch has no rows.")
            if not all(counts):
                # A process without rows still takes part, so it borrows one to pad with.
                giver, is_whole = int(np.argmax(counts)), self.feed == "broadcast"
                given = b""
                if jax.process_index() == giver:
                    given = _rows.to_bytes(batch if is_whole else _rows.take(batch, np.arange(1)))
                given = gather_bytes(given)[giver]
                if not rows:
                    batch, rows = _rows.from_bytes(given), counts[giver] if is_whole else 0
            yield batch, rows or 0, max(counts)


def split_ids(batch: Any, embedding: Embedding | None) -> tuple[Any, Any]:
    """The batch without its ids, and those."""
    if isinstance(batch, Mapping) and (taken := [key for key in ADDED if key in batch]):
        raise ValueError(f"The trainer sets batch[{taken[0]!r}]. Give yours another name.")
    if embedding is None:
        return batch, None
    if not isinstance(batch, Mapping) or IDS not in batch:
        raise ValueError(
            f"With an embedding, a batch is a dict that has the features' ids under {IDS!r}."
        )
    return {key: value for key, value in batch.items() if key != IDS}, batch[IDS]


def _within_limits(embedding: Embedding, ids: Any, is_real: NDArray[np.bool_]) -> Any:
    """Padding comes last, and gives up the ids that `max_ids_per_batch` has no room for."""
    if is_real.all():
        return ids
    given = by_feature(embedding, ids, "The ids")
    for name, bags in given.items():
        limit = embedding.features[name].max_ids_per_batch
        if limit is not None and isinstance(bags, Bags):
            room = max(limit, bags.lengths[is_real].sum())
            lengths = np.diff(np.minimum(np.cumsum(bags.lengths), room), prepend=0)
            weights = None if bags.weights is None else bags.weights[:room]
            given[name] = Bags(bags.values[:room], lengths.reshape(bags.lengths.shape), weights)
    return like_features(embedding, given)


def of_epoch(data: Any, epoch: int) -> Iterable[Any]:
    """The batches of `data`, which is a function of the epoch or the batches themselves."""
    batches = data(epoch) if callable(data) else data
    if isinstance(batches, Mapping | np.ndarray | jax.Array) or not isinstance(batches, Iterable):
        raise TypeError(
            f"The data must be an iterable of batches, got {type(batches).__name__}. "
            "Put a single batch in a list."
        )
    return batches
