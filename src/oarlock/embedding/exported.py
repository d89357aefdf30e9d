"""Features as an export describes them, and their lookup in NumPy.

An exported model keeps its tables outside its compiled program, so that they can be mapped from
disk. These lookups run on the host, and give what `Embedding.lookup` would.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from numpy.typing import NDArray

from oarlock._base.bags import Bags, starts_of
from oarlock._base.keys import KINDS, Kind, check_same_kind
from oarlock._base.types import HostArray, JsonObject
from oarlock.embedding._embedding import Embedding
from oarlock.embedding._reading import tally
from oarlock.embedding._specs import Feature
from oarlock.embedding._stack import quantization_levels
from oarlock.embedding._state import State
from oarlock.embedding._table_search import FoundKeys
from oarlock.embedding._top_k import top_k
from oarlock.embedding.kernels import Levels
from oarlock.embedding.keyed import KeyedStorage
from oarlock.embedding.prepare import FeatureIds, bag_scales, check_feature_ids
from oarlock.runtime.placing import to_host
from oarlock.storage.exports import Rows


def describe(embedding: Embedding, state: State, feature: Feature) -> JsonObject:
    """Returns what an export stores of a feature. The keys are part of the export format."""
    table = feature.table
    quantization = table.quantization
    return {
        "table": table.name,
        "kind": None if table.keys is None else tally(embedding._stacks, state, table.name).kind,
        "quantization": None if quantization is None else vars(quantization),
        "combiner": feature.combiner,
        "max_sequence_length": int(feature.max_sequence_length),
        "keep": feature.keep,
        "on_invalid": feature.on_invalid,
    }


def rows_of(
    embedding: Embedding, state: State, table: str, *, int8: bool, is_version: bool
) -> Rows:
    """Copies a table for an export. All processes call this together.

    Args:
        embedding: Whose table it is.
        state: Its values.
        table: Its name.
        int8: Whether to round it to 8 bits.
        is_version: Whether the export is one of several versions. Any l2 decay then stays pending,
            as it would change every row, unless what it depends on would outweigh 8-bit rows.
    """
    keys = ids = None
    if embedding.tables[table].keys is not None:
        keys = np.sort(embedding.keys(state, table).view(np.uint64))
        # The first number that is no key reads the shared row.
        unknown = np.count_nonzero(keys == np.arange(len(keys), dtype=np.uint64))
        ids = tally(embedding._stacks, state, table).typed(np.append(keys, np.uint64(unknown)))
    index = embedding._stacks.index_of(table)
    clock = state.clocks[index]
    slots = embedding._stacks.engines[index].stack.slots.values()
    if clock is None or not is_version or (int8 and not all(slot.per_row for slot in slots)):
        rows = Rows(np.asarray(embedding.weights(state, table, ids)), keys=keys)
    else:
        exposed = _with_decay_as_slots(state, index)
        parts = jax.device_get(embedding.slots(exposed, table, ids))
        stamps = np.stack([parts["high"], parts["low"]], axis=1)
        values = np.asarray(embedding.weights(exposed, table, ids))
        rows = Rows(values, None, keys, to_host(clock), stamps, parts.get("accumulator"))
    return rows.as_int8() if int8 else rows


def arrays_to_search(embedding: Embedding, state: State, table: str) -> dict[str, HostArray]:
    """Copies a table that an exported function searches. All processes call this together."""
    arrays = {"weights": np.asarray(embedding.weights(state, table), np.float32)}
    if embedding.tables[table].keys is None:
        return arrays
    return arrays | {
        "keys": embedding.keys(state, table).view(np.uint32).reshape(-1, 2),
        "kind": np.array(
            KINDS.index(tally(embedding._stacks, state, table).kind or KINDS[0]), np.uint32
        ),
    }


def search(
    arrays: Mapping[str, jax.Array], queries: jax.Array, k: int
) -> tuple[jax.Array, jax.Array | FoundKeys]:
    """Does what `Embedding.top_k` does, with what `arrays_to_search` has given."""
    scores, ids = top_k(arrays["weights"], queries, k)
    if "keys" not in arrays:
        return scores, ids
    return scores, FoundKeys.of(jnp.asarray(arrays["keys"])[ids], arrays["kind"], ids >= 0)


def _with_decay_as_slots(state: State, index: int) -> State:
    """A state in which a stack's weights read as they are stored, and its stamps as two slots."""
    storages, clocks = list(state.storages), list(state.clocks)
    storage = storages[index]
    rows = storage.rows if isinstance(storage, KeyedStorage) else storage
    high, low = jax.jit(lambda stamps: (stamps[:, 0], stamps[:, 1]))(rows.stamps)
    rows = rows._replace(slots=rows.slots | {"high": high, "low": low}, stamps=None)
    storages[index] = storage._replace(rows=rows) if isinstance(storage, KeyedStorage) else rows
    clocks[index] = None
    return State(state.layout, storages, clocks, state.fences, state.step, state.seed)


def dense_inputs(
    batch: Mapping[str, npt.ArrayLike | Bags],
    features: Mapping[str, Feature],
    tables: Mapping[str, Rows],
    kinds: Mapping[str, Kind | None],
) -> tuple[dict[str, NDArray[np.float32]], dict[str, NDArray[np.int32]]]:
    """Looks features up in an export's tables.

    Args:
        batch: By feature name, the ids. They get the checks of `Embedding.prepare`.
        features: The features to look up, by name.
        tables: By table name, the stored rows.
        kinds: By feature name, the kind of its table's keys, if that has any.

    Returns:
        By feature name, the vectors of every feature, and the lengths of those that are sequences.
    """
    vectors = {}
    sequence_lengths = {}
    for name, feature in features.items():
        ids = check_feature_ids(name, feature, batch[name])
        check_same_kind(f"Feature {name!r}", feature.table.name, kinds[name], ids.kind)
        vectors[name] = _look_up(ids, tables[feature.table.name])
        if ids.sequence_lengths is not None:
            sequence_lengths[name] = ids.sequence_lengths
    return vectors, sequence_lengths


def _look_up(ids: FeatureIds, stored: Rows) -> NDArray[np.float32]:
    table = ids.feature.table
    rows = stored.take(
        ids.values.astype(np.intp) if table.keys is None else stored.ids_of(ids.values)
    )
    levels = quantization_levels(table)
    if levels is not None:
        rows = _quantize(rows, levels)
    if ids.is_skipped is not None:
        rows[ids.is_skipped] = 0
    if ids.lengths is not None:
        rows = _pool(rows, ids.lengths, ids.weights, ids.feature.combiner)
    return rows.reshape(*ids.shape, table.dim)


def _quantize(rows: NDArray[np.float32], levels: Levels) -> NDArray[np.float32]:
    """Rounds each value to the nearest level. Halves go up."""
    spacing = np.float32(levels.spacing)
    level = np.floor((np.clip(rows, levels.lower, levels.upper) - levels.lower) / spacing + 0.5)
    return level * spacing + levels.lower


def _pool(
    rows: NDArray[np.float32],
    lengths: NDArray[np.int64],
    weights: NDArray[np.float32] | None,
    combiner: str,
) -> NDArray[np.float32]:
    pooled = np.zeros((len(lengths), rows.shape[1]), np.float32)
    terms = rows if weights is None else rows * weights[:, None]
    # `reduceat` would give an empty bag the next bag's first row.
    has_ids = lengths > 0
    pooled[has_ids] = np.add.reduceat(terms, starts_of(lengths)[has_ids])
    if combiner != "sum":
        pooled *= bag_scales(combiner, lengths, weights)[:, None]
    return pooled
