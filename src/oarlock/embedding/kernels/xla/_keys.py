"""Finds and admits keys in XLA operations. `kernels/keys.py` states the rules."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock._base.arithmetic import ceil_div
from oarlock._base.types import PyTree
from oarlock.embedding._specs import MAX_KEY_COUNT
from oarlock.embedding.kernels.keys import (
    BUCKET_SLOTS,
    HIGH,
    LOW,
    PRESSURE_PER_SLOT,
    SIGHTINGS,
    STEP_BITS,
    STEP_MASK,
    TABLE,
    Admissions,
    KeyMap,
    Slots,
    TableBuckets,
    hash_keys,
    tags_of,
)
from oarlock.embedding.kernels.xla._rows import materialize

#: So many keys look through their buckets at a time, which bounds the temporaries.
_BLOCK_KEYS = 8192
#: It is past the end of any array, so a scatter drops it, and it sorts last.
_NOWHERE = np.int32(2**31 - 1)
#: The priority of a slot that no key can take.
_KEPT = np.uint32(2**32 - 1)


class _Keys(NamedTuple):
    """A key batch with each key's place in the map. Every field has a first axis of entries."""

    batch: Array
    #: The columns of the directory, for each key's table.
    table: PyTree
    #: uint32 [entries, 2].
    words: Array
    hashes: Array
    #: Its bucket in the map, or `_NOWHERE` for padding and for a key of another device.
    buckets: Array
    #: The slots that its bucket may use.
    widths: Array

    def rows_of(self, slots: Array) -> Array:
        """The row of the stack for each key's slot, which is `_NOWHERE` if it has none."""
        own = self.table.first_row + slots - self.table.first_bucket * BUCKET_SLOTS
        rows = jnp.where(slots == _NOWHERE, self.table.shared_row, own)
        return jnp.where(self.buckets == _NOWHERE, -1, rows)


def find_keys(resident: Slots, fence: Array, directory: Array, batch: Array) -> Array:
    """Returns each key's row, or its table's shared row, or -1 if it is not of this device."""
    keys = _located(directory, batch)
    return keys.rows_of(_search(resident, keys, len(batch)))


def distinct_keys(batch: Array, groups: Array) -> tuple[Array, Array, Array]:
    """Merges the entries of a key batch that have the same key, and adds up their sightings.

    Args:
        batch: The keys.
        groups: An int32 for each, which must be the same for equal keys. Keys with the highest
            int32 are dropped, as padding is.

    Returns:
        The distinct keys by rising group and then padding; their groups; and for each entry its
        position among them, or -1.
    """
    size = len(batch)
    names = (_where(batch[:, TABLE] >= 0, groups), batch[:, TABLE], batch[:, HIGH], batch[:, LOW])
    *columns, order = lax.sort((*names, jnp.arange(size, dtype=jnp.int32)), num_keys=4)
    differs = jnp.stack([column != jnp.roll(column, 1) for column in columns]).any(0)
    positions = jnp.cumsum(differs.at[0].set(True), dtype=jnp.int32) - 1
    positions = jnp.where(columns[0] == _NOWHERE, _NOWHERE, positions)
    ordered = batch[order]
    sightings = jax.ops.segment_sum(ordered[:, SIGHTINGS], positions, size, indices_are_sorted=True)
    distinct = jnp.full_like(batch, -1).at[positions].set(ordered, mode="drop")
    return (
        distinct.at[:, SIGHTINGS].set(sightings),
        jnp.full(size, _NOWHERE).at[positions].set(columns[0], mode="drop"),
        jnp.zeros(size, jnp.int32).at[order].set(jnp.where(positions < size, positions, -1)),
    )


def admit_keys(
    key_map: KeyMap, fence: Array, step: Array, directory: Array, batch: Array, found: Array
) -> Admissions:
    """Applies one step's sightings to the map, in place and after `fence`."""
    now = step.astype(jnp.uint32) & STEP_MASK
    entries = jnp.arange(len(batch), dtype=jnp.int32)
    distinct, _, positions = distinct_keys(batch, _located(directory, batch).buckets)
    keys = _located(directory, distinct)
    entry_of = (
        jnp.zeros_like(entries).at[_where(positions >= 0, positions)].set(entries, mode="drop")
    )
    sightings = distinct[:, SIGHTINGS].astype(jnp.uint32)

    is_present = keys.buckets != _NOWHERE
    has_row = is_present & (found[entry_of] != keys.table.shared_row)
    slots = found[entry_of] - keys.table.first_row + keys.table.first_bucket * BUCKET_SLOTS
    slots = _where(has_row, slots + fence)
    resident = key_map.resident
    counts = materialize(lambda: _read(resident.scores, slots) >> STEP_BITS, fence)
    scores = jnp.minimum(counts + sightings, MAX_KEY_COUNT) << STEP_BITS | now
    resident = resident._replace(scores=resident.scores.at[slots].set(scores, mode="drop"))
    key_map = key_map._replace(resident=resident)

    is_missed = is_present & ~has_row & (sightings > 0)
    plan = materialize(lambda: _plan(key_map, keys, is_missed, now), fence)
    ranked = jax.tree.map(lambda array: array[plan.order], keys)
    key_map = _applied(key_map, ranked, plan, now, fence)

    is_admitted = plan.slots != _NOWHERE
    new_rows = jnp.where(is_admitted, ranked.rows_of(plan.slots), -1)
    by_key = jnp.full_like(entries, -1).at[plan.order].set(new_rows)
    rows = jnp.where((positions >= 0) & (by_key[positions] >= 0), by_key[positions], found)
    new_ids = jnp.where(is_admitted, ranked.hashes.view(jnp.int32) ^ ranked.table.salt, -1)
    _, new_rows, new_ids = lax.sort((plan.slots, new_rows, new_ids))
    seen = ranked.batch[:, SIGHTINGS]
    missed = seen * is_missed[plan.order]
    events = jnp.stack([seen, missed, is_admitted, plan.evicts, seen * plan.overflows], axis=1)
    tables = _where(ranked.buckets != _NOWHERE, ranked.batch[:, TABLE])
    return Admissions(
        key_map, rows, new_rows, new_ids, jax.ops.segment_sum(events, tables, len(directory))
    )


class _Plan(NamedTuple):
    """What becomes of the distinct keys, which it lists by bucket and then by rank."""

    order: Array
    counts: Array
    #: The slot that each gets, the waiting place that it had, and the one that it gets if it had
    #: none. Each may be `_NOWHERE`.
    slots: Array
    old_places: Array
    new_places: Array
    evicts: Array
    overflows: Array
    #: For the last key of each bucket, the bucket, its new counters, and whether it is halved.
    buckets: Array
    counters: Array
    halves: Array


def _plan(key_map: KeyMap, keys: _Keys, is_missed: Array, now: Array) -> _Plan:
    size = len(is_missed)
    entries = jnp.arange(size, dtype=jnp.int32)
    places = _search(key_map.waiting, keys, jnp.sum(keys.buckets != _NOWHERE))
    counts = _read(key_map.waiting.scores, places) + keys.batch[:, SIGHTINGS].astype(jnp.uint32)
    counts = jnp.minimum(counts, MAX_KEY_COUNT)
    ranking = (_where(is_missed, keys.buckets), ~counts, keys.words[:, 1], keys.words[:, 0])
    buckets, *_, order = lax.sort((*ranking, entries), num_keys=4)
    counts, places, widths = counts[order], places[order], keys.widths[order]
    is_missed = buckets != _NOWHERE
    firsts = lax.cummax(jnp.where(buckets != jnp.roll(buckets, 1), entries, 0))

    def so_far(terms: Array) -> Array:
        """Sums the terms of a key and of those before it in its bucket."""
        sums = jnp.cumsum(terms, dtype=jnp.uint32)
        return sums - (sums - terms)[firsts]

    def victim(buckets: Array, widths: Array, ranks: Array) -> tuple[Array, Array]:
        scores = _in_buckets(key_map.resident.scores, buckets)
        age = (now - scores) & STEP_MASK
        priorities = jnp.where(age == 0, _KEPT, (scores | STEP_MASK) - age)
        priorities = jnp.where(_in_buckets(key_map.resident.tags, buckets) == 0, 0, priorities)
        columns = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        priorities = jnp.where(columns < widths[:, None], priorities, _KEPT)
        chosen = jnp.arange(len(ranks)), jnp.minimum(ranks, BUCKET_SLOTS - 1)
        priorities, columns = lax.sort_key_val(priorities, columns)
        return jnp.where(ranks < BUCKET_SLOTS, priorities[chosen], _KEPT), columns[chosen]

    priorities, columns = _in_blocks(victim, is_missed.sum(), buckets, widths, entries - firsts)
    qualifies = is_missed & (counts >= keys.table.min_count[order].astype(jnp.uint32))
    wins = qualifies & ((counts << STEP_BITS | STEP_MASK) > priorities)
    overflows = qualifies & (priorities != 0)

    joined, pressure = _read(key_map.buckets, buckets).T
    joins = is_missed & ~wins & (places == _NOWHERE)
    joins &= so_far(joins) <= BUCKET_SLOTS
    joined += so_far(joins)
    pressure += so_far(counts * (overflows & (counts > 1)))
    halves = pressure >= (PRESSURE_PER_SLOT * widths).astype(jnp.uint32)
    is_last = is_missed & (buckets != jnp.roll(buckets, -1).at[-1].set(_NOWHERE))
    first_slots = buckets * BUCKET_SLOTS
    return _Plan(
        order,
        counts,
        slots=_where(wins, first_slots + columns),
        old_places=_where(is_missed, places),
        new_places=_where(joins, first_slots + ((joined - 1) % BUCKET_SLOTS).astype(jnp.int32)),
        evicts=wins & overflows,
        overflows=overflows,
        buckets=_where(is_last, buckets),
        counters=jnp.stack([joined, jnp.where(halves, 0, pressure)], axis=1),
        halves=is_last & halves,
    )


def _applied(key_map: KeyMap, keys: _Keys, plan: _Plan, now: Array, fence: Array) -> KeyMap:
    def written(slots: Slots, where: Array, values: Slots) -> Slots:
        return jax.tree.map(lambda old, new: old.at[where].set(new, mode="drop"), slots, values)

    admitted = Slots(tags_of(keys.hashes), keys.words, plan.counts << STEP_BITS | now)
    resident = written(key_map.resident, plan.slots, admitted)
    waits = plan.slots == _NOWHERE
    stays = Slots(admitted.tags * waits, keys.words * waits[:, None], plan.counts * waits)
    waiting = written(key_map.waiting, plan.old_places, stays)
    waiting = written(waiting, plan.new_places, stays)

    due = jnp.sort(_where(plan.halves, plan.buckets))

    def halve(number: Array, scores: Array) -> Array:
        first = due[number] * BUCKET_SLOTS

        def halved() -> Array:
            old = lax.dynamic_slice_in_dim(scores, first, BUCKET_SLOTS)
            counts = old >> STEP_BITS
            return jnp.maximum(counts >> 1, jnp.minimum(counts, 2)) << STEP_BITS | old & STEP_MASK

        return lax.dynamic_update_slice_in_dim(scores, materialize(halved, fence), first, 0)

    scores = lax.fori_loop(jnp.int32(0), plan.halves.sum(dtype=jnp.int32), halve, resident.scores)
    counters = key_map.buckets.at[plan.buckets].set(plan.counters, mode="drop")
    return KeyMap(resident._replace(scores=scores), waiting, counters)


def _located(directory: Array, batch: Array) -> _Keys:
    table = TableBuckets._make(directory.at[batch[:, TABLE]].get(mode="clip").T)
    words = lax.bitcast_convert_type(batch[:, :TABLE], jnp.uint32)
    hashes = hash_keys(words[:, LOW], words[:, HIGH])
    buckets = (hashes % jnp.uint32(table.buckets)).astype(jnp.int32)
    widths = table.capacity // table.buckets + (buckets < table.capacity % table.buckets)
    buckets -= table.skipped_buckets
    is_here = (buckets >= 0) & (buckets < table.slots_here // BUCKET_SLOTS)
    buckets = _where(is_here & (batch[:, TABLE] >= 0), table.first_bucket + buckets)
    return _Keys(batch, table, words, hashes, buckets, widths)


def _search(slots: Slots, keys: _Keys, count: Array | int) -> Array:
    """Returns the slot of each of the first `count` keys, or `_NOWHERE`."""

    def search(buckets: Array, words: Array) -> Array:
        matches = (_in_buckets(slots.keys, buckets) == words[:, None]).all(-1)
        matches &= _in_buckets(slots.tags, buckets) != 0
        found = buckets * BUCKET_SLOTS + matches.argmax(1).astype(jnp.int32)
        return _where(matches.any(1) & (buckets != _NOWHERE), found)

    return _in_blocks(search, count, keys.buckets, keys.words)


def _in_blocks(function: Callable[..., PyTree], count: Array | int, *arrays: Array) -> PyTree:
    """Returns `function(*arrays)`, of which only the first `count` rows are sure to be computed."""
    size = len(arrays[0])
    if size <= _BLOCK_KEYS:
        return function(*arrays)

    def run(block: Array, results: PyTree) -> PyTree:
        # The last block steps back to fit.
        start = jnp.minimum(block * _BLOCK_KEYS, size - _BLOCK_KEYS)
        parts = function(*(lax.dynamic_slice_in_dim(x, start, _BLOCK_KEYS) for x in arrays))
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            parts,
        )

    results = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays))
    return lax.fori_loop(jnp.int32(0), jnp.int32(ceil_div(count, _BLOCK_KEYS)), run, results)  # type: ignore[arg-type]


def _in_buckets(array: Array, buckets: Array) -> Array:
    """Returns the [buckets, BUCKET_SLOTS, ...] rows of these buckets."""
    first_slots = jnp.minimum(buckets, len(array) // BUCKET_SLOTS - 1) * BUCKET_SLOTS
    return jax.vmap(lambda first: lax.dynamic_slice_in_dim(array, first, BUCKET_SLOTS))(first_slots)


def _read(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="fill", fill_value=0)


def _where(condition: Array, indices: Array) -> Array:
    return jnp.where(condition, indices, _NOWHERE)
