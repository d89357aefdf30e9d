"""Describes tables, and what a training step asks of them, in the numbers that their cost needs."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oarlock._base.checks import suggest
from oarlock.cost.traffic import Popularity, Traffic
from oarlock.embedding import kernels
from oarlock.embedding._specs import Feature, Table
from oarlock.embedding._stack import Stack, distinct_tables, stack_tables
from oarlock.optim.tables import is_elementwise

#: The float32 values in which a row with l2 records how far it has decayed.
STAMP_VALUES = 2
#: The map of a keyed table takes 26 bytes for each row, which is about so many float32 values.
_KEY_MAP_VALUES = 7


@dataclass(frozen=True)
class TableTraits:
    """What the tables of a stack have in common."""

    dim: int
    #: The bytes of one weight.
    weight_bytes: int = 4
    #: The optimizer's float32 slots with a value for each weight.
    full_slots: int = 0
    #: The float32 values that are kept for each row: per-row slots, stamps, and any key map.
    per_row_values: int = 0
    is_trained: bool = True
    #: With l2, a lookup reads the slots and stamps too.
    has_l2: bool = False
    updates_idle_rows: bool = False
    #: Whether a CPU runs it with the C++ kernels.
    is_native: bool = True
    #: Whether its optimizer is known to work on a part of a row, which "columns" needs.
    is_elementwise: bool = True
    #: Tells apart tables that agree in all of the above but are in different stacks.
    stack_index: int | None = None

    def row_bytes(self, width: int) -> int:
        """The bytes of `width` columns of a row, with their optimizer state."""
        return width * (self.weight_bytes + 4 * self.full_slots) + 4 * self.per_row_values


class Demand(NamedTuple):
    """What an average example asks of a table, through one feature or all of them."""

    #: The vectors that it gets.
    bags: float
    #: The rows that those are made of.
    ids: float
    #: The ids that come in bags of any length. A stack pads the total of these.
    ragged_ids: float = 0
    #: The entries that the other ids take, with the padding of sequences.
    fixed_entries: float = 0
    #: The entries that `max_ids_per_batch` sets aside. This is per device, not per example.
    reserved_entries: int = 0


@dataclass(frozen=True, eq=False)
class TableWorkload:
    """A table, and what a step asks of it."""

    name: str
    rows: int
    traits: TableTraits
    demand: Demand
    #: How unevenly its ids occur, from which follows how many in a batch are distinct.
    popularity: Popularity
    #: None leaves it to the planner.
    sharding: str | None


def loads(features: Mapping[str, Feature], traffic: Traffic, native: bool) -> list[TableWorkload]:
    """Returns the workload of each of the features' tables, in the order of their names.

    Args:
        features: By name.
        traffic: What a step does.
        native: Whether a CPU would use the C++ kernels.

    Raises:
        TypeError: If `traffic` is not a `Traffic`.
        ValueError: If it names an unknown feature or table, or counts more ids than a table has.
    """
    if not isinstance(traffic, Traffic):
        raise TypeError(f"traffic must be an oarlock.cost.Traffic, got {type(traffic).__name__}.")
    tables = {table.name: table for table in distinct_tables(features)}
    _check_names("feature", {*traffic.ids_per_example, *traffic.vectors_per_example}, features)
    _check_names("table", traffic.id_counts, tables)

    demands: dict[str, list[Demand]] = {name: [] for name in tables}
    for name, feature in features.items():
        demands[feature.table.name].append(_feature_demand(name, feature, traffic))
    workloads = []
    for index, stack in enumerate(stack_tables(tables.values())):
        traits = _traits(stack, index, native)
        for table in stack.tables:
            demand = _total(demands[table.name])
            popularity = _popularity(table, traffic)
            sharding = "rows" if stack.is_keyed else table.sharding
            workloads.append(
                TableWorkload(table.name, table.rows, traits, demand, popularity, sharding)
            )
    return sorted(workloads, key=lambda workload: workload.name)


def _check_names(what: str, names: Collection[str], known: Collection[str]) -> None:
    for name in sorted(names, key=str):
        if name not in known:
            raise ValueError(f"The traffic names no {what}: {name!r}. {suggest(name, known)}")


def _feature_demand(name: str, feature: Feature, traffic: Traffic) -> Demand:
    ids = traffic.ids_per_example.get(name)
    length = feature.max_sequence_length
    if length:
        return Demand(length, length if ids is None else min(ids, length), fixed_entries=length)
    reserved = feature.max_ids_per_batch
    if reserved is not None:
        ids = reserved / traffic.batch_size if ids is None else ids
        return Demand(1, ids, reserved_entries=reserved)

    bags: float = 1
    if name in traffic.vectors_per_example:
        bags = traffic.vectors_per_example[name]
    elif feature.output_shape is not None:
        bags = max(1, math.prod(feature.output_shape) / traffic.batch_size)
    if ids is None or ids == bags:
        return Demand(bags, bags, fixed_entries=bags)
    return Demand(bags, ids, ragged_ids=ids)


def _total(demands: Sequence[Demand]) -> Demand:
    return Demand(
        bags=float(sum(demand.bags for demand in demands)),
        ids=float(sum(demand.ids for demand in demands)),
        ragged_ids=float(sum(demand.ragged_ids for demand in demands)),
        fixed_entries=float(sum(demand.fixed_entries for demand in demands)),
        reserved_entries=int(sum(demand.reserved_entries for demand in demands)),
    )


def _traits(stack: Stack, index: int, native: bool) -> TableTraits:
    config = stack.config
    weight_bytes = config.dtype.itemsize
    key_values = _KEY_MAP_VALUES if stack.is_keyed else 0
    if config.optimizer is None:
        return TableTraits(
            stack.dim,
            weight_bytes,
            per_row_values=key_values,
            is_trained=False,
            is_native=native,
            stack_index=index,
        )
    per_row_slots = len([slot for slot in stack.slots.values() if slot.per_row])
    return TableTraits(
        stack.dim,
        weight_bytes,
        full_slots=len(stack.slots) - per_row_slots,
        per_row_values=per_row_slots + (STAMP_VALUES if config.has_l2 else 0) + key_values,
        has_l2=config.has_l2,
        updates_idle_rows=config.updates_idle_rows,
        is_native=native and kernels.has_native_update("cpu", config.optimizer),
        is_elementwise=is_elementwise(config.optimizer),
        stack_index=index,
    )


def _popularity(table: Table, traffic: Traffic) -> Popularity:
    counts = np.asarray(traffic.id_counts.get(table.name, ()))
    if len(counts) > table.rows:
        raise ValueError(
            f"Table {table.name!r} has {table.rows:,} rows, but {len(counts):,} id_counts."
        )
    return Popularity.counted(counts) if counts.any() else Popularity.zipf(table.rows, traffic.skew)
