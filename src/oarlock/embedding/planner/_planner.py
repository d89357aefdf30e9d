"""Plans a job of tables and a dense model: placement, memory, step time, and what would help."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from oarlock._base.arithmetic import ceil_div
from oarlock._base.checks import check_integer
from oarlock.cost.devices import Hardware, check_amount, per_device
from oarlock.cost.plans import Plan, Remedy, TablePlacement
from oarlock.cost.rates import collective_s
from oarlock.cost.traffic import Traffic
from oarlock.embedding._layout import stored_width
from oarlock.embedding.planner import _advice, _search
from oarlock.embedding.planner._dense import DenseCost, dense_model
from oarlock.embedding.planner._group import TableGroup
from oarlock.embedding.planner._stack_cost import total_cost
from oarlock.embedding.planner._workload import TableWorkload

#: The largest number of devices that can be planned for.
MOST_DEVICES = 2**16
#: A plan that keeps headroom spends only this share of a device's memory on speed. The rest may be
#: needed by what the planner does not see: evaluation, a checkpoint, another process.
_SHARE_FOR_SPEED = 0.05
#: The share of a GPU's memory that JAX takes, unless it is told otherwise.
_JAX_GPU_SHARE = 0.75


class Planner:
    """Plans one job on any number of one kind of device.

    Args:
        workloads: The job's tables, from `loads`.
        traffic: What a step does.
        hardware: The kind of device.
        memory_bytes: A budget for each device, in place of all of its memory.
    """

    def __init__(
        self,
        workloads: Sequence[TableWorkload],
        traffic: Traffic,
        hardware: Hardware,
        memory_bytes: float | None = None,
    ) -> None:
        if memory_bytes is not None:
            check_amount("The memory of a device", memory_bytes, 1e18, 1)
        self._workloads = workloads
        self._traffic = traffic
        self._hardware = hardware
        self._memory_bytes = memory_bytes
        self._dense = dense_model(traffic)

    def plan(self, devices: int, shards: int | None = None, keep_headroom: bool = True) -> Plan:
        """Returns the quickest plan that fits or, if none does, the one with the least memory.

        Args:
            devices: How many share the batch.
            shards: How many of those share the tables, if not all. The others hold copies.
            keep_headroom: Whether to use little more than the least memory that would do.

        Raises:
            ValueError: If `devices` is out of range, or exceeds the examples in a batch.
        """
        check_integer("devices", devices, 1, MOST_DEVICES)
        if devices > self._traffic.batch_size:
            raise ValueError(
                f"A batch_size of {self._traffic.batch_size:,} leaves some of {devices:,} devices "
                "without an example. Use fewer devices or a larger batch."
            )
        if shards is None:
            shards = devices
        device = per_device(self._hardware, devices)
        dense = self._dense_cost(devices)
        budget_bytes = self._budget_bytes(devices)
        other_bytes = self._bytes_beside_tables(devices)

        groups = self._groups(self._workloads, device, devices, shards)
        fronts = _search.pareto_fronts(groups)
        table_budget = budget_bytes - other_bytes
        if keep_headroom:
            for_speed = int(_SHARE_FOR_SPEED * device.memory_bytes)
            table_budget = min(table_budget, _search.least_bytes(fronts) + for_speed)
        choices = _search.quickest_within(fronts, table_budget)
        cost = total_cost([choice.cost for choice in choices])
        placed = {}
        for group, choice in zip(groups, choices, strict=True):
            for table, sharding in zip(group.workloads, choice.shardings, strict=True):
                placed[table.name] = self._placed(table, sharding, shards)

        all_reduce_s = 0.0
        if dense is not None:
            all_reduce_s = collective_s(device, "psum", dense.gradient_bytes, devices)
        return Plan(
            hardware=self._hardware.name,
            devices=devices,
            batch_size=self._traffic.batch_size,
            tables=tuple(placed[table.name] for table in self._workloads),
            budget_bytes=budget_bytes,
            table_bytes=cost.state_bytes,
            buffer_bytes=cost.buffer_bytes + (other_bytes if dense is None else 0),
            dense_bytes=0 if dense is None else other_bytes,
            compute_time_s=0.0 if dense is None else dense.time_s,
            tables_time_s=cost.tables_s,
            exchange_time_s=cost.exchange_s + all_reduce_s,
            notes=_notes(device, dense, cost.memory_bytes + other_bytes),
        )

    def with_advice(self, plans: Sequence[Plan], shards: int | None = None) -> list[Plan]:
        """Adds the fewest devices that fit to each plan, and remedies to each that does not fit."""
        # More devices do not help if they share one memory.
        most = 1 if self._hardware.is_shared else MOST_DEVICES
        start = min((plan.devices for plan in plans if plan.fits), default=plans[-1].devices)
        fewest = _advice.fewest_devices(self._fits, min(start, most), most)
        advised = []
        for plan in plans:
            remedies = () if plan.fits else tuple(self._remedies(plan, fewest, shards))
            advised.append(dataclasses.replace(plan, fewest_devices=fewest, remedies=remedies))
        return advised

    def _remedies(self, plan: Plan, fewest: int | None, shards: int | None) -> Iterator[Remedy]:
        if fewest is not None:
            needed = self._least_table_bytes(self._workloads, fewest)
            change = "1 device" if fewest == 1 else f"{fewest:,} devices"
            yield Remedy(change, fewest, needed + self._bytes_beside_tables(fewest))
        other_bytes = self._bytes_beside_tables(plan.devices)

        def needed_bytes(workloads: Sequence[TableWorkload]) -> int:
            return self._least_table_bytes(workloads, plan.devices, shards) + other_bytes

        yield from _advice.smaller_tables(
            self._workloads, needed_bytes, plan.devices, plan.budget_bytes
        )

    def _groups(
        self, workloads: Sequence[TableWorkload], device: Hardware, devices: int, shards: int
    ) -> list[TableGroup]:
        by_traits = defaultdict(list)
        for table in workloads:
            if devices == 1:
                # One device holds every table whole, whatever sharding it asks for.
                table = dataclasses.replace(table, sharding="replicated")
            by_traits[table.traits].append(table)
        batch = self._device_batch(devices)
        return [TableGroup(tables, device, batch, devices, shards) for tables in by_traits.values()]

    def _fits(self, devices: int) -> bool:
        free_bytes = self._budget_bytes(devices) - self._least_table_bytes(self._workloads, devices)
        if self._dense is None:
            return self._bytes_beside_tables(devices) <= free_bytes
        device = per_device(self._hardware, devices)
        return self._dense.fits(self._device_batch(devices), device, free_bytes)

    def _least_table_bytes(
        self, workloads: Sequence[TableWorkload], devices: int, shards: int | None = None
    ) -> int:
        """The memory of a device for the tables and their buffers, in the smallest placement."""
        # Memory does not depend on the links, whose speed a user's file may leave out.
        device = dataclasses.replace(per_device(self._hardware, devices), link_bytes_per_s=1)
        groups = self._groups(workloads, device, devices, devices if shards is None else shards)
        return _search.least_bytes(_search.pareto_fronts(groups, local_search=False))

    def _budget_bytes(self, devices: int) -> int:
        if self._memory_bytes is not None:
            return int(self._memory_bytes)
        return int(per_device(self._hardware, devices).memory_bytes)

    def _device_batch(self, devices: int) -> int:
        return ceil_div(self._traffic.batch_size, devices)

    def _dense_cost(self, devices: int) -> DenseCost | None:
        if self._dense is None:
            return None
        return self._dense.cost(self._device_batch(devices), per_device(self._hardware, devices))

    def _bytes_beside_tables(self, devices: int) -> int:
        """The dense model's memory or, without one, that of the vectors and their gradients."""
        dense = self._dense_cost(devices)
        if dense is not None:
            return dense.peak_bytes
        floats_per_example = sum(
            table.demand.bags * table.traits.dim * (2 if table.traits.is_trained else 1)
            for table in self._workloads
        )
        return math.ceil(4 * self._device_batch(devices) * floats_per_example)

    def _placed(self, table: TableWorkload, sharding: str, shards: int) -> TablePlacement:
        dim = table.traits.dim
        rows = ceil_div(table.rows, shards) if sharding == "rows" else table.rows
        width = ceil_div(dim, shards) if sharding == "columns" else dim
        size = rows * table.traits.row_bytes(stored_width(width, self._hardware.platform))
        return TablePlacement(table.name, table.rows, dim, table.demand.ids, sharding, size)


def _notes(device: Hardware, dense: DenseCost | None, used_bytes: int) -> tuple[str, ...]:
    """Returns sentences about what a plan guessed, left out, or needs from the user."""
    notes = (
        ["No dense model was given, so none is counted."] if dense is None else [*dense.unknowns]
    )
    # The memory of a local GPU is already what JAX has taken of it.
    is_whole_gpu = device.platform == "gpu" and device.name != "local"
    if is_whole_gpu and _JAX_GPU_SHARE < used_bytes / device.memory_bytes <= 1:
        notes.append("JAX takes 75% of a GPU unless XLA_PYTHON_CLIENT_MEM_FRACTION gives more.")
    return tuple(notes)
