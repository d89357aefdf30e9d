"""Builds a keyed stack's arrays for `Embedding.init`, from the user's keys and values."""

import math
import warnings
from collections.abc import Mapping

import jax
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.sharding import Mesh, NamedSharding

from oarlock._base.id_checks import integers_or_text
from oarlock._base.keys import key_bits, kind_of
from oarlock._base.types import HostArray
from oarlock._compat import first_device
from oarlock.embedding._building import GivenValues, as_table_type
from oarlock.embedding._describing import describe_storage, stored_name
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels.keys import STEP_BITS, STEP_MASK
from oarlock.embedding.keyed import KeyedEngine, KeyedStorage, KnownKeys, Tally, packed
from oarlock.storage.checkpoints import from_host

#: Up to this load, a bucket of a table overflows too seldom to matter.
_SAFE_LOAD = 0.55


def known_keys(table: Table, keys: npt.ArrayLike | KnownKeys, step: int) -> KnownKeys:
    """Checks the keys that `init` is given for a table. They count as seen in the step before."""
    what = f"keys[{table.name!r}]"
    if table.keys is None:
        raise ValueError(f"{what}: that table takes row numbers. Give it keys=oarlock.Keys().")
    if isinstance(keys, KnownKeys):
        return keys
    array = integers_or_text(what, keys)
    if array.ndim != 1:
        raise ValueError(f"{what} must have one axis, got shape {array.shape}.")
    bits = key_bits(what, array)
    distinct, counts = np.unique(bits, return_counts=True)
    if len(distinct) < len(bits):
        first, second = np.flatnonzero(bits == distinct[counts.argmax()])[:2]
        raise ValueError(f"{what} has the same key at the positions {first} and {second}.")
    # A count of 2 keeps a key safe from those that are seen only once.
    score = max(2, table.keys.min_count) << STEP_BITS | (step - 1) & STEP_MASK
    return KnownKeys.new(bits, score, Tally.new(table.name, kind_of(array), len(bits)))


def build_keyed_storage(
    engine: KeyedEngine, mesh: TableMesh | None, seed: Array, given: GivenValues
) -> KeyedStorage:
    """Allocates a keyed stack's arrays. Tables that are given keys are put together on the host."""
    stack = engine.stack
    arrays: dict[str, HostArray] = {}
    for table in stack.tables:
        known = given.keys.get(table.name)
        if known is None:
            continue
        keys = known.resident.keys
        weights = given.weights.get(table.name)
        if weights is None:
            weights = (
                engine.initial_rows(seed, table, keys) if len(keys) else np.zeros((0, table.dim))
            )
        rows = {"weights": as_table_type(table, weights, stack.config.dtype)}
        for name, values in given.slots_of(table).items():
            rows[f"slots/{name}"] = as_table_type(table, values, np.float32)
        arrays |= stored_table(stack, table, known, rows)
    if not arrays:
        return engine.empty()
    replicated = (
        NamedSharding(Mesh([first_device()], "x"), jax.P()) if mesh is None else mesh.replicated
    )
    layout, structure = jax.tree.flatten(describe_storage(engine, replicated))
    leaves = from_host(layout, arrays)
    return jax.tree.unflatten(
        structure, leaves if mesh else [x.addressable_data(0) for x in leaves]
    )


def stored_table(
    stack: Stack, table: Table, known: KnownKeys, rows: Mapping[str, HostArray]
) -> dict[str, HostArray]:
    """Returns a table's arrays by their names in a checkpoint. The arguments are for `packed`.

    Keys that have no room are dropped with a warning if the table was trained, as it would soon
    have evicted them. Keys that the user has listed must all fit.
    """
    fresh = {f"slots/{name}": slot.initial_value for name, slot in stack.slots.items()}
    parts, dropped = packed(table, known, rows, fresh)
    if dropped:
        count = len(known.resident.keys)
        problem = (
            f"Table {table.name!r}: {table.rows:,} rows have no room for {dropped:,} of its "
            f"{count:,} keys, since each key can only have a row of the bucket that it hashes to."
        )
        way_out = f"With rows={max(math.ceil(count / _SAFE_LOAD), table.rows + 1)} all should fit."
        if not known.tally.counts["sightings"]:
            raise ValueError(f"{problem} {way_out}")
        warnings.warn(f"{problem} Those seen least are evicted. {way_out}", stacklevel=1)
    return {stored_name(table.name, part): array for part, array in parts.items()}
