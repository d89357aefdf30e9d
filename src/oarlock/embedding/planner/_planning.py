"""Plans for features: on hardware that a user describes, or on the mesh of an `Embedding`."""

import math
import os
from collections.abc import Mapping, Sequence

from oarlock.cost.devices import Hardware, resolve
from oarlock.cost.plans import Plan
from oarlock.cost.traffic import Traffic
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import MAX_IDS, Feature
from oarlock.embedding.planner._live_devices import (
    UNLIMITED_BYTES,
    device_memory_bytes,
    nominal_device,
)
from oarlock.embedding.planner._planner import Planner
from oarlock.embedding.planner._workload import loads

#: The examples of each device, if the user has not said.
_USUAL_DEVICE_BATCH = 4096


def plans(
    features: Mapping[str, Feature],
    traffic: Traffic,
    native: bool,
    hardware: Hardware | str | os.PathLike[str],
    counts: Sequence[int],
    memory_bytes: float | None,
) -> list[Plan]:
    """Plans a job on several numbers of devices, with advice for those on which it does not fit.

    Args:
        features: By name.
        traffic: What a step does.
        native: Whether a CPU would use the C++ kernels.
        hardware: The kind of device, in any form that `Embedding.plan` takes.
        counts: The numbers of devices. There is a plan for each.
        memory_bytes: A budget for each device, all of which may be spent on speed. With None, a
            plan keeps the headroom that an `Embedding` would.

    Raises:
        ValueError: If the traffic does not suit the features or a number of devices.
    """
    hardware = resolve(hardware)
    planner = Planner(loads(features, traffic, native), traffic, hardware, memory_bytes)
    found = [planner.plan(devices, keep_headroom=memory_bytes is None) for devices in counts]
    for plan in found:
        _check_ids_per_step(plan)
    return planner.with_advice(found)


def choose_shardings(
    features: Mapping[str, Feature], traffic: Traffic | None, mesh: TableMesh
) -> dict[str, str]:
    """Returns each table's sharding on a mesh: its own, or else the planner's choice."""
    if traffic is None:
        traffic = Traffic(batch_size=_USUAL_DEVICE_BATCH * mesh.num_devices)
    # All processes must choose alike, though they may differ in their memory and in whether they
    # have the C++ kernels. So neither is looked at.
    budget_bytes = UNLIMITED_BYTES if mesh.mesh.is_multi_process else device_memory_bytes(mesh)
    workloads = loads(features, traffic, native=True)
    planner = Planner(workloads, traffic, nominal_device(mesh), budget_bytes)
    return planner.plan(mesh.num_devices, mesh.num_shards).shardings


def _check_ids_per_step(plan: Plan) -> None:
    for table in plan.tables:
        ids = math.ceil(table.ids_per_example * plan.batch_size / plan.devices)
        if ids > MAX_IDS:
            raise ValueError(
                f"Table {table.name!r} would get {ids:,} ids a step on each device, over the limit "
                f"of {MAX_IDS:,}. Use more devices, a smaller batch or fewer ids per example."
            )
