"""Prices a choice of shardings for tables that are alike enough to share stacks."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from oarlock.cost.devices import Hardware
from oarlock.embedding._layout import assign_to_shards, exchange_capacity
from oarlock.embedding.planner._stack_cost import Cost, Counts, StackEstimate, total_cost
from oarlock.embedding.planner._workload import TableWorkload

_ROWS = Counts._fields.index("rows")


class TableGroup:
    """Tables with the same traits. Those of them with the same strategy share a stack.

    A table's sharding therefore affects the cost of the others in its group, and of no other.

    Args:
        workloads: The tables.
        hardware: One device.
        batch: The examples of one device.
        devices: How many share the batch.
        shards: How many of those share the tables. The others hold copies.
    """

    def __init__(
        self,
        workloads: Sequence[TableWorkload],
        hardware: Hardware,
        batch: int,
        devices: int,
        shards: int,
    ) -> None:
        self.workloads = workloads
        self._traits = workloads[0].traits
        self._hardware = hardware
        self._devices = devices
        self._shards = shards
        # It has a row for each table, and a column for each field of `Counts`. Integers add up to
        # the same on every machine, so that all processes choose the same plan.
        self._counts = np.array([_count(table, batch, devices) for table in workloads], np.int64)

    def cost(self, shardings: Sequence[str]) -> Cost:
        """Returns the cost of the group, given a sharding for each of `workloads`."""
        if self._devices == 1:
            return self._estimate(self._counts).on_one_device()
        chosen = np.array(shardings)
        replicated = self._counts[chosen == "replicated"]
        by_columns = self._counts[chosen == "columns"]
        by_rows = self._counts[chosen == "rows"]
        whole = self._counts[chosen == "table"]
        costs = []
        if len(replicated):
            costs.append(self._estimate(replicated).replicated())
        if len(by_columns):
            costs.append(self._estimate(by_columns).by_columns())
        if len(by_rows) or len(whole):
            costs.append(self._cost_by_rows(by_rows, whole))
        return total_cost(costs)

    def _estimate(self, tables: NDArray[np.int64]) -> StackEstimate:
        counts = Counts(*tables.sum(0).tolist())
        return StackEstimate(self._traits, counts, self._hardware, self._devices, self._shards)

    def _cost_by_rows(self, split: NDArray[np.int64], whole: NDArray[np.int64]) -> Cost:
        """Prices the stack that has the tables which are split by rows, and the whole ones."""
        shards = self._shards
        whole_by_shard = np.zeros((shards if len(whole) else 1, len(Counts._fields)), np.int64)
        np.add.at(whole_by_shard, assign_to_shards(whole[:, _ROWS].tolist(), shards), whole)
        # Every shard reserves the rows of the fullest, and each split table is rounded up.
        split_rows = (split[:, _ROWS] + shards - 1) // shards
        rows = int(whole_by_shard[:, _ROWS].max() + split_rows.sum())
        busiest = Counts(*(whole_by_shard.max(0) + split.sum(0) / shards).tolist())

        counts = Counts(*(split.sum(0) + whole.sum(0)).tolist())
        capacity = entries = counts.entries
        if not self._traits.updates_idle_rows:
            capacity = exchange_capacity(entries * busiest.bags / max(counts.bags, 1), entries)
        estimate = StackEstimate(self._traits, counts, self._hardware, self._devices, shards)
        return estimate.by_rows(busiest._replace(rows=rows), capacity)


def _count(table: TableWorkload, batch: int, devices: int) -> Counts:
    demand = table.demand
    ids = batch * demand.ids
    return Counts(
        rows=table.rows,
        bags=math.ceil(batch * demand.bags),
        ids=math.ceil(ids),
        ragged_ids=math.ceil(batch * demand.ragged_ids),
        fixed_entries=math.ceil(batch * demand.fixed_entries) + demand.reserved_entries,
        distinct_ids=table.popularity.distinct(ids),
        global_distinct_ids=table.popularity.distinct(ids * devices),
    )
