"""Reads one table of a state, by the table's name: its rows, its keys, or its best matches."""

import jax
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from oarlock._base.checks import check_integer
from oarlock._base.id_checks import integers, integers_or_text, invalid_ids
from oarlock._base.keys import check_same_kind, key_bits, kind_of
from oarlock._base.types import HostArray, PyTree
from oarlock.embedding._stack_set import StackSet
from oarlock.embedding._state import State
from oarlock.embedding._table_search import FoundKeys, search_table
from oarlock.embedding._top_k import checked_queries
from oarlock.embedding.kernels.keys import EVENTS
from oarlock.embedding.keyed import KeyedEngine, Tally


def rows(
    stacks: StackSet, state: State, name: str, ids: npt.ArrayLike | None, *, slots: bool
) -> PyTree:
    """Does the work of `Embedding.weights`, or with `slots` that of `Embedding.slots`."""
    stacks.check_state(state)
    table = stacks.table(name)
    index = stacks.index_of(name)
    engine = stacks.engines[index]
    storage = state.storages[index]
    clock = state.clocks[index]
    if isinstance(engine, KeyedEngine):
        ids = keys(stacks, state, name) if ids is None else integers_or_text("ids", ids)
        check_same_kind("ids", name, tally(stacks, state, name).kind, kind_of(ids))
        values = engine.read(storage, clock, table, key_bits("ids", ids.ravel()), slots=slots)
    elif ids is None:
        return engine.read(storage, clock, table, None, slots=slots)
    else:
        ids = integers("ids", ids)
        is_invalid = invalid_ids("ids", ids, name, table.rows, "zero")
        if is_invalid is not None:
            first = ids[is_invalid].flat[0]
            raise ValueError(f"Table {name!r} has {table.rows} rows, so it has no id {first}.")
        values = engine.read(storage, clock, table, ids.astype(np.int32).ravel(), slots=slots)
    return jax.tree.map(lambda array: array.reshape((*ids.shape, *array.shape[1:])), values)


def top_k(
    stacks: StackSet, state: State, table: str, queries: ArrayLike, k: int
) -> tuple[Array, Array | FoundKeys]:
    """Does the work of `Embedding.top_k`."""
    stacks.check_state(state)
    index = stacks.index_of(table)
    return search_table(
        stacks.engines[index],
        stacks.mesh if stacks.mesh is not None and stacks.mesh.num_devices > 1 else None,
        stacks.tables[table],
        check_integer("k", k, 1),
        state.storages[index],
        state.clocks[index],
        checked_queries(queries, stacks.tables[table].dim),
    )


def keys(stacks: StackSet, state: State, table: str) -> HostArray:
    """Does the work of `Embedding.keys`."""
    index, engine = _keyed_engine(stacks, state, table)
    counted = tally(stacks, state, table)
    bits = engine.keys(state.storages[index], stacks.tables[table])
    # Sorting fingerprints by their field would take many times as long.
    return counted.typed(np.sort(bits)) if counted.kind == "text" else np.sort(counted.typed(bits))


def key_counts(stacks: StackSet, state: State, table: str) -> dict[str, int]:
    """Does the work of `Embedding.key_counts`."""
    counts = tally(stacks, state, table).counts
    with_a_row = counts["admissions"] - counts["evictions"]
    return {"keys": with_a_row} | {event: counts[event] for event in EVENTS}


def tally(stacks: StackSet, state: State, table: str) -> Tally:
    """Reads a keyed table's counters. From then on, `prepare` insists on the kind of its keys."""
    index, engine = _keyed_engine(stacks, state, table)
    counted = engine.tally(state.storages[index], stacks.tables[table])
    stacks.preparer.note_kind("This state", table, counted.kind)
    return counted


def _keyed_engine(stacks: StackSet, state: State, table: str) -> tuple[int, KeyedEngine]:
    stacks.check_state(state)
    index = stacks.index_of(table)
    engine = stacks.engines[index]
    if not isinstance(engine, KeyedEngine):
        raise ValueError(f"Table {table!r} takes row numbers, and has no keys.")
    return index, engine
