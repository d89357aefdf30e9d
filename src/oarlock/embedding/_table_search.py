"""Searches a table where it lies: each shard finds its best rows, and their lists are merged."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from numpy.typing import DTypeLike

from oarlock._base.keys import KEY_TYPES, KINDS
from oarlock._base.types import HostArray, PyTree
from oarlock.embedding import kernels
from oarlock.embedding._engine import Engine
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Table
from oarlock.embedding._top_k import NO_ID, Candidates, search
from oarlock.embedding.kernels import StackConfig, Storage, row_access
from oarlock.embedding.kernels.keys import BUCKET_SLOTS, KeyMap
from oarlock.embedding.keyed import KeyedEngine


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FoundKeys:
    """The keys that a search has found, as a pytree, since JAX has no 64-bit integers by default.

    `np.asarray` turns it into an array of the type that `Embedding.keys` gives.

    Attributes:
        words: uint32 [..., k, 3]: each key's low and high half, and its position in `KINDS`.
    """

    words: Array

    @staticmethod
    def of(halves: Array, kind: Array, is_found: Array) -> "FoundKeys":
        """Takes [..., k, 2] halves. A place without a key gets -1, which has all bits set."""
        halves = jnp.where(is_found[..., None], halves, np.uint32(2**32 - 1))
        kinds = jnp.broadcast_to(jnp.asarray(kind, jnp.uint32), (*is_found.shape, 1))
        return FoundKeys(jnp.concatenate([halves, kinds], -1))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape[:-1]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        words = np.asarray(self.words)
        kind = KINDS[words[..., 2].max(initial=0)]
        keys = np.ascontiguousarray(words[..., :2]).view(KEY_TYPES[kind])[..., 0]
        return keys if dtype is None else keys.astype(dtype)

    def tolist(self) -> PyTree:
        return np.asarray(self).tolist()


jax.export.register_pytree_node_serialization(
    FoundKeys,
    serialized_name="oarlock.FoundKeys",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def search_table(
    engine: Engine | KeyedEngine,
    mesh: TableMesh | None,
    table: Table,
    k: int,
    storage: PyTree,
    clock: Array | None,
    queries: Array,
) -> tuple[Array, Array | FoundKeys]:
    """Does the work of `Embedding.top_k`. `mesh` is None on a single device."""
    spec, num_shards, _, _ = engine.shard_layout
    axis = mesh.axis if mesh is not None and num_shards > 1 else None

    def on_shard(storage: PyTree, clock: Array | None, queries: Array) -> tuple[Array, Array]:
        if isinstance(engine, KeyedEngine):
            return _merged(axis, *_among_keys(engine, table, k, storage, clock, queries))
        return _among_ids(engine, axis, table, k, storage, clock, queries)

    # A keyed stack's tallies are not split over the shards, so they stay outside.
    arrays = storage[:2] if isinstance(engine, KeyedEngine) else storage
    if mesh is None:
        scores, ids = on_shard(arrays, clock, queries)
    else:
        scores, ids = mesh.on_each_device(on_shard, (spec, P(), P()), P(), arrays, clock, queries)
    if not isinstance(engine, KeyedEngine):
        return scores, ids
    # A table's last counters say which kinds of key it has had, and the last of those counts.
    has_had = storage.tallies[engine.layout.positions[table.name], -len(KINDS) :].any(1)
    kind = jnp.where(has_had, jnp.arange(len(KINDS)), 0).max()
    return scores, FoundKeys.of(ids, kind, scores != -jnp.inf)


def _among_ids(
    engine: Engine,
    axis: str | None,
    table: Table,
    k: int,
    storage: Storage,
    clock: Array | None,
    queries: Array,
) -> tuple[Array, Array]:
    _, num_shards, _, width = engine.shard_layout
    parts = [engine.table_part(table, shard) for shard in range(num_shards)]
    fullest = max(parts, key=lambda part: len(part.ids))
    rows = _rows_of(engine.stack.config, storage, clock, fullest.first_row, len(fullest.ids))
    if axis is None:
        return search(rows, queries, k)
    shard = lax.axis_index(axis)
    if any(len(part.columns) < table.dim for part in parts):
        padding = [(0, 0)] * (queries.ndim - 1) + [(0, num_shards * width - table.dim)]
        own = lax.dynamic_slice_in_dim(jnp.pad(queries, padding), shard * width, width, -1)
        return search(rows._replace(summed=lambda scores: lax.psum(scores, axis)), own, k)
    first_id, count = jnp.array([(x.ids.start, len(x.ids)) for x in parts], jnp.int32)[shard]
    scores, positions = search(rows._replace(is_used=lambda x: x < count), queries, k)
    ids = jnp.where(positions == NO_ID, NO_ID, first_id + positions * fullest.ids.step)
    return _merged(axis, scores, ids)


def _among_keys(
    engine: KeyedEngine,
    table: Table,
    k: int,
    arrays: tuple[Storage, KeyMap],
    clock: Array | None,
    queries: Array,
) -> tuple[Array, Array]:
    place = engine.layout.place_of(table.name)
    storage, key_map = arrays
    tags, keys, _ = key_map.resident
    first_slot = place.first_bucket * BUCKET_SLOTS
    rows = _rows_of(engine.stack.config, storage, clock, place.first_row, place.slots_here)
    rows = rows._replace(is_used=lambda slots: row_access.gather(tags, first_slot + slots) != 0)
    scores, slots = search(rows, queries, k)
    return scores, row_access.gather(keys, first_slot + slots)


def _rows_of(
    config: StackConfig, storage: Storage, clock: Array | None, first_row: int, count: int
) -> Candidates:
    """A range of a shard's rows, with their pending l2 decay applied."""

    def read_range(first: Array, size: int) -> Array:
        block = row_access.map_arrays(
            lambda array: row_access.read_range(array, first_row + first, size), storage
        )
        return kernels.current_weights(config, block, clock)

    def gather(positions: Array) -> Array:
        gathered = kernels.gather_rows(storage, first_row + positions)
        return kernels.current_weights(config, gathered, clock)

    is_plain = isinstance(storage.weights, Array) and config.dtype == np.float32 and clock is None
    return Candidates(count, read_range, gather, is_plain and count == len(storage.weights))


def _merged(axis: str | None, scores: Array, ids: Array) -> tuple[Array, Array]:
    """The best of all shards' [..., k] scores, with their ids or the halves of their keys."""
    if axis is None:
        return scores, ids
    last = scores.ndim - 1
    all_scores, all_ids = lax.all_gather((scores, ids), axis, axis=last, tiled=True)
    best, places = lax.top_k(all_scores, scores.shape[last])
    places = places if ids.ndim == scores.ndim else places[..., None]
    return best, jnp.take_along_axis(all_ids, places, last)
