"""Describes tables to the planner, and refuses a job that cannot fit."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from oarlock import _compat
from oarlock._base.checks import suggest
from oarlock.cost import host
from oarlock.cost.devices import Hardware, nominal, one_of
from oarlock.cost.plans import Plan, advice, memory_summary
from oarlock.cost.traffic import Popularity, Traffic
from oarlock.embedding._specs import MAX_IDS, Feature, Table
from oarlock.embedding._stack import distinct_tables, stack_tables
from oarlock.embedding.kernels._native import has_rule
from oarlock.embedding.planner._planner import Planner
from oarlock.embedding.planner._tables import Form, Load
from oarlock.embedding.sharded import Grid
from oarlock.html.numbers import format_bytes
from oarlock.optim import Optimizer

#: Each device's examples, if the caller has not said.
_USUAL_BATCH = 4096
_NO_LIMIT = 10**18


def loads(features: Mapping[str, Feature], traffic: Traffic, native: bool) -> list[Load]:
    if not isinstance(traffic, Traffic):
        raise TypeError(f"traffic must be an oarlock.cost.Traffic, got {type(traffic).__name__}.")
    tables = {table.name: table for table in distinct_tables(features)}
    for what, names, known in (
        ("feature", {**traffic.ids_per_example, **traffic.vectors_per_example}, features),
        ("table", traffic.id_counts, tables),
    ):
        for name in names.keys() - known.keys():
            raise ValueError(f"The traffic names no {what}: {name!r}. {suggest(name, known)}")
    demands = {name: np.zeros(5) for name in tables}
    for name, feature in features.items():
        given = traffic.ids_per_example.get(name), traffic.vectors_per_example.get(name)
        demands[feature.table.name] += _demand(feature, *given, traffic.batch_size)
    found = []
    for family, stack in enumerate(stack_tables(tables.values(), native)):
        form = _form(stack.tables[0], native, family)
        for table in stack.tables:
            bags, ids, loose, places, reserved = demands[table.name].tolist()
            sizes = bags, ids, loose, places, int(reserved)
            popularity = _popularity(table, traffic)
            found.append(Load(table.name, table.rows, form, popularity, table.sharding, *sizes))
    return sorted(found, key=lambda load: load.name)


def plans(
    features: Mapping[str, Feature],
    traffic: Traffic,
    native: bool,
    hardware: Hardware,
    counts: Sequence[int],
    memory_bytes: float | None,
) -> list[Plan]:
    """One for each count of devices."""
    planner = Planner(loads(features, traffic, native), traffic, hardware, memory_bytes)
    found = [planner.plan(devices, is_thrifty=memory_bytes is None) for devices in counts]
    for plan in found:
        _check_ids(plan)
    return planner.advised(found)


def choose(features: Mapping[str, Feature], traffic: Traffic | None, grid: Grid) -> dict[str, str]:
    """What `sharding=None` means. All processes must find the same, so nothing here is timed."""
    traffic = Traffic(batch_size=_USUAL_BATCH * grid.devices) if traffic is None else traffic
    # Processes may differ in their memory, and in whether they have the C++ kernels.
    budget = None if grid.mesh.is_multi_process else _memory_bytes(grid.mesh.local_devices)
    planner = Planner(loads(features, traffic, True), traffic, _nominal(grid), budget or _NO_LIMIT)
    return planner.plan(grid.devices, grid.shards).shardings


def check_fits(features: Mapping[str, Feature], traffic: Traffic | None, grid: Grid | None) -> None:
    """Without traffic, little but the state is counted: whatever that refuses would fail."""
    local = [_compat.first_device()] if grid is None else grid.mesh.local_devices
    devices, shards = (1, 1) if grid is None else (grid.devices, grid.shards)
    traffic = Traffic(batch_size=devices) if traffic is None else traffic
    asked, chosen = loads(features, traffic, True), grid.shardings if grid else {}
    placed = [dataclasses.replace(load, sharding=chosen.get(load.name)) for load in asked]
    site = traffic, _nominal(grid), _memory_bytes(local) or _NO_LIMIT
    if (plan := Planner(placed, *site).plan(devices, shards)).fits:
        return
    (plan,) = Planner(asked, *site).advised([plan], shards)
    has = "a device has"
    if local[0].platform == "cpu":
        sharing = f"each of the {len(local)} devices that share this machine's memory has"
        has = sharing if len(local) > 1 else "this machine or container has"
        if plan.fewest_devices:
            more, *others = plan.remedies
            more = dataclasses.replace(more, change=f"{more.change} that have as much each")
            plan = dataclasses.replace(plan, remedies=(more, *others))
    largest = max(asked, key=lambda load: load.rows * load.form.row_bytes(load.form.dim))
    weights = largest.rows * largest.form.dim * largest.form.weight_bytes
    state = largest.rows * largest.form.row_bytes(largest.form.dim) - weights
    raise ValueError(
        f"This needs {format_bytes(plan.memory_bytes)} of memory on each device "
        f"({memory_summary(plan)}), but {has} {format_bytes(plan.budget_bytes)}. The largest "
        f"table is {largest.name!r}: {largest.rows:,} rows x {largest.form.dim}, which is "
        f"{format_bytes(weights)} of weights and {format_bytes(state)} of optimizer state. "
        f"{' '.join(advice(plan))}"
    )


def _check_ids(plan: Plan) -> None:
    for table in plan.tables:
        if (ids := math.ceil(table.ids_per_example * plan.batch_size / plan.devices)) > MAX_IDS:
            raise ValueError(
                f"Table {table.name!r} would get {ids:,} ids a step on each device, over the limit "
                f"of {MAX_IDS:,}. Use more devices, a smaller batch or fewer ids per example."
            )


def _nominal(grid: Grid | None) -> Hardware:
    """One of the devices."""
    if grid is None:
        device, devices, processes = _compat.first_device(), 1, 1
    else:
        device, devices = grid.mesh.devices.flat[0], grid.devices
        processes = len({each.process_index for each in grid.mesh.devices.flat})
    whole = nominal(device.platform, device.device_kind, processes)
    return dataclasses.replace(one_of(whole, devices // processes), is_shared=False)


def _memory_bytes(local_devices: Sequence[Any]) -> int | None:
    """Of each one, if it is known."""
    if not local_devices:
        return None
    if local_devices[0].platform == "cpu":
        return min(host.memory_bytes(with_swap=True) // len(local_devices), _NO_LIMIT)
    # A device that is only described, for compiling, has no figures.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        return (local_devices[0].memory_stats() or {}).get("bytes_limit")
    return None


def _demand(
    feature: Feature, ids: float | None, vectors: float | None, batch_size: int
) -> tuple[float, ...]:
    """The fields of `Load` from `bags` on."""
    if length := feature.max_sequence_length:
        return length, length if ids is None else min(ids, length), 0, length, 0
    if reserved := feature.max_ids_per_batch:
        return 1, reserved / batch_size if ids is None else ids, 0, 0, reserved
    bags = vectors or max(1, math.prod(feature.output_shape or ()) / batch_size)
    return (bags, bags, 0, bags, 0) if ids is None or ids == bags else (bags, ids, ids, 0, 0)


def _form(table: Table, native: bool, family: int) -> Form:
    rule, size = table.optimizer, table.dtype.itemsize
    if not isinstance(rule, Optimizer):
        return Form(table.dim, size, is_trained=False, is_native=native, family=family)
    per_row = sum(slot.per_row for slot in rule.slots().values())
    return Form(
        table.dim,
        size,
        slots=len(rule.slots()) - per_row,
        row_values=per_row + 2 * rule._has_l2,
        reads_slots=rule._has_l2,
        sweeps=rule._moves_idle_rows,
        is_native=native and has_rule(rule),
        # A rule of the user's own may look at whole rows.
        splits=type(rule).__module__.startswith("oarlock.") and not per_row,
        family=family,
    )


def _popularity(table: Table, traffic: Traffic) -> Popularity:
    counts = np.asarray(traffic.id_counts.get(table.name, ()))
    if len(counts) > table.rows:
        raise ValueError(
            f"Table {table.name!r} has {table.rows:,} rows, but {len(counts):,} id_counts."
        )
    return Popularity.counted(counts) if counts.any() else Popularity.zipf(table.rows, traffic.skew)
