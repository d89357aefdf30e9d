"""Refuses a job that cannot fit in memory, before it allocates anything."""

import dataclasses
from collections.abc import Mapping, Sequence

from oarlock._compat import first_device
from oarlock.cost import host
from oarlock.cost.plans import Plan, advice, memory_summary
from oarlock.cost.traffic import Traffic
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Feature
from oarlock.embedding.planner._live_devices import device_memory_bytes, nominal_device
from oarlock.embedding.planner._planner import Planner
from oarlock.embedding.planner._workload import TableWorkload, loads
from oarlock.html.numbers import format_bytes


def check_fits(
    features: Mapping[str, Feature], traffic: Traffic | None, mesh: TableMesh | None
) -> None:
    """Checks that a job fits on its devices, with the shardings that it has been given.

    Args:
        features: By name.
        traffic: What a step does. Without it little but the state is counted, so that whatever is
            refused would surely have failed.
        mesh: The devices and the shardings, or None for the default device.

    Raises:
        ValueError: If it does not fit. The message gives the sizes and what would help.
    """
    devices = 1 if mesh is None else mesh.num_devices
    shards = 1 if mesh is None else mesh.num_shards
    shardings = {} if mesh is None else mesh.shardings
    if traffic is None:
        traffic = Traffic(batch_size=devices)
    device = nominal_device(mesh)
    budget_bytes = device_memory_bytes(mesh)
    workloads = loads(features, traffic, native=True)
    placed = [dataclasses.replace(table, sharding=shardings.get(table.name)) for table in workloads]
    plan = Planner(placed, traffic, device, budget_bytes).plan(devices, shards)
    if plan.fits:
        return
    # A remedy is free to choose again wherever the user left the sharding to the planner.
    (plan,) = Planner(workloads, traffic, device, budget_bytes).with_advice([plan], shards)
    raise ValueError(_refusal(plan, workloads, mesh))


def check_save_fits(state_bytes: int, copy_bytes: int) -> None:
    """Checks that this process has the host memory to write a checkpoint.

    Args:
        state_bytes: The state that this process keeps in the host's memory, which is none if its
            devices are accelerators.
        copy_bytes: What it holds besides while a checkpoint is being written.

    Raises:
        ValueError: If the two together exceed the memory of the machine or its container.
    """
    available = host.memory_bytes(with_swap=True)
    if state_bytes + copy_bytes <= available:
        return
    use = "a copy of this process's part of the state"
    if state_bytes:
        use = f"{format_bytes(state_bytes)} of state, and {format_bytes(copy_bytes)} more"
    raise ValueError(
        f"To save a checkpoint, this needs {format_bytes(state_bytes + copy_bytes)} of host memory "
        f"({use} that is held while it is written), but this machine or container has "
        f"{format_bytes(available)}. Use row-wise Adagrad, 16-bit tables or fewer rows; split the "
        "tables over more machines; get more memory; or train without a folder, which saves "
        "nothing."
    )


def _refusal(plan: Plan, workloads: Sequence[TableWorkload], mesh: TableMesh | None) -> str:
    local_devices = [first_device()] if mesh is None else mesh.mesh.local_devices
    holder = "a device"
    if local_devices[0].platform == "cpu":
        holder = "this machine or container"
        if len(local_devices) > 1:
            holder = f"each of the {len(local_devices)} devices that share this machine's memory"
        if plan.fewest_devices is not None:
            # The first remedy is more devices, but more of this machine's would have less each.
            more, *others = plan.remedies
            more = dataclasses.replace(more, change=f"{more.change} that have as much each")
            plan = dataclasses.replace(plan, remedies=(more, *others))
    largest = max(workloads, key=_table_bytes)
    weight_bytes = largest.rows * largest.traits.dim * largest.traits.weight_bytes
    return (
        f"This needs {format_bytes(plan.memory_bytes)} of memory on each device "
        f"({memory_summary(plan)}), but {holder} has {format_bytes(plan.budget_bytes)}. "
        f"The largest table is {largest.name!r}: {largest.rows:,} rows x {largest.traits.dim}, "
        f"which is {format_bytes(weight_bytes)} of weights and "
        f"{format_bytes(_table_bytes(largest) - weight_bytes)} of optimizer state. "
        f"{' '.join(advice(plan))}"
    )


def _table_bytes(table: TableWorkload) -> int:
    return table.rows * table.traits.row_bytes(table.traits.dim)
