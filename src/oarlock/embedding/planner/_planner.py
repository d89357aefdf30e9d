"""Plans a job of tables and a dense model: placement, memory, step time, and what would help."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from oarlock._base.checks import check_integer
from oarlock.cost.devices import Hardware, check_amount, one_of
from oarlock.cost.plans import Placed, Plan, Remedy
from oarlock.cost.rates import collective_s
from oarlock.cost.traffic import Traffic
from oarlock.embedding._layout import stored_width
from oarlock.embedding.planner import _advice, _search
from oarlock.embedding.planner._dense import Dense, dense_part
from oarlock.embedding.planner._tables import Family, Load, total

MOST_DEVICES = 2**16
#: A thrifty plan spends only this share of a device on speed. The rest may be needed by what the
#: planner does not see: evaluation, a checkpoint being written, another process.
_SPARE_SHARE = 0.05
#: What JAX takes of a GPU, unless it is told otherwise.
_GPU_SHARE = 0.75


class Planner:
    """`memory_bytes` is a budget for each device, in place of all that it has."""

    def __init__(
        self,
        loads: Sequence[Load],
        traffic: Traffic,
        hardware: Hardware,
        memory_bytes: float | None = None,
    ) -> None:
        if memory_bytes is not None:
            check_amount("The memory of a device", memory_bytes, 1e18, 1)
        self._loads, self._traffic, self._hardware = loads, traffic, hardware
        self._memory_bytes = memory_bytes
        self._dense = dense_part(traffic)

    def plan(self, devices: int, shards: int | None = None, is_thrifty: bool = True) -> Plan:
        """Tables are split into `shards`, and copied beyond that."""
        check_integer("devices", devices, 1, MOST_DEVICES)
        if devices > self._traffic.batch_size:
            raise ValueError(
                f"A batch_size of {self._traffic.batch_size:,} leaves some of {devices:,} devices "
                "without an example. Use fewer devices or a larger batch."
            )
        shards, budget = shards or devices, self._budget(devices)
        hardware, dense = one_of(self._hardware, devices), self._dense_part(devices)
        families = self._families(self._loads, hardware, devices, shards)
        fronts, other_bytes = _search.choices(families), self._other_bytes(devices)
        room = budget - other_bytes
        if is_thrifty:
            spare = int(_SPARE_SHARE * hardware.memory_bytes)
            room = min(room, _search.least_bytes(fronts) + spare)
        chosen = _search.best(fronts, room)
        price = total([choice.price for choice in chosen])
        placed = {
            load.name: self._placed(load, sharding, shards)
            for family, choice in zip(families, chosen, strict=True)
            for load, sharding in zip(family.loads, choice.shardings, strict=True)
        }
        compute_s, summing_s, notes = 0.0, 0.0, ["No dense model was given, so none is counted."]
        if dense is not None:
            compute_s, notes = dense.time_s, list(dense.unknowns)
            summing_s = collective_s(hardware, "psum", dense.gradient_bytes, devices)
        share = (price.memory_bytes + other_bytes) / hardware.memory_bytes
        if hardware.platform == "gpu" and hardware.name != "local" and _GPU_SHARE < share <= 1:
            notes.append("JAX takes 75% of a GPU unless XLA_PYTHON_CLIENT_MEM_FRACTION gives more.")
        return Plan(
            hardware=self._hardware.name,
            devices=devices,
            batch_size=self._traffic.batch_size,
            tables=tuple(placed[load.name] for load in self._loads),
            budget_bytes=budget,
            table_bytes=price.state_bytes,
            buffer_bytes=price.work_bytes + (0 if dense else other_bytes),
            dense_bytes=other_bytes if dense else 0,
            compute_time_s=compute_s,
            tables_time_s=price.tables_s,
            exchange_time_s=price.exchange_s + summing_s,
            notes=tuple(notes),
        )

    def advised(self, plans: Sequence[Plan], shards: int | None = None) -> list[Plan]:
        """With the fewest devices that fit, and with remedies for each that does not fit."""
        # More devices that share one memory do not help.
        most = 1 if self._hardware.is_shared else MOST_DEVICES
        start = min((plan.devices for plan in plans if plan.fits), default=plans[-1].devices)
        fewest = _advice.fewest_devices(self._fits, min(start, most), most)
        return [
            dataclasses.replace(
                plan, fewest_devices=fewest, remedies=tuple(self._remedies(plan, fewest, shards))
            )
            for plan in plans
        ]

    def _remedies(self, plan: Plan, fewest: int | None, shards: int | None) -> Iterator[Remedy]:
        if plan.fits:
            return
        if fewest is not None:
            needed = self._least_bytes(self._loads, fewest) + self._other_bytes(fewest)
            yield Remedy(f"{fewest:,} device{'s' * (fewest > 1)}", fewest, needed)
        other_bytes = self._other_bytes(plan.devices)
        yield from _advice.leaner_tables(
            self._loads,
            lambda loads: self._least_bytes(loads, plan.devices, shards) + other_bytes,
            plan.devices,
            plan.budget_bytes,
        )

    def _families(
        self, loads: Sequence[Load], hardware: Hardware, devices: int, shards: int
    ) -> list[Family]:
        by_form = defaultdict(list)
        for load in loads:
            # One device holds every table whole, whatever it asks for.
            own = load if devices > 1 else dataclasses.replace(load, sharding="replicated")
            by_form[load.form].append(own)
        batch = self._batch(devices)
        return [Family(own, hardware, batch, devices, shards) for own in by_form.values()]

    def _fits(self, devices: int) -> bool:
        room = self._budget(devices) - self._least_bytes(self._loads, devices)
        if self._dense is None:
            return self._other_bytes(devices) <= room
        return self._dense.fits(self._batch(devices), one_of(self._hardware, devices), room)

    def _least_bytes(self, loads: Sequence[Load], devices: int, shards: int | None = None) -> int:
        # Memory does not depend on the links, which a user's file may leave out.
        hardware = dataclasses.replace(one_of(self._hardware, devices), link_bytes_per_s=1)
        families = self._families(loads, hardware, devices, shards or devices)
        return _search.least_bytes(_search.choices(families, quickly=True))

    def _budget(self, devices: int) -> int:
        return int(self._memory_bytes or one_of(self._hardware, devices).memory_bytes)

    def _batch(self, devices: int) -> int:
        return -(-self._traffic.batch_size // devices)

    def _dense_part(self, devices: int) -> Dense | None:
        hardware = one_of(self._hardware, devices)
        return self._dense.cost(self._batch(devices), hardware) if self._dense else None

    def _other_bytes(self, devices: int) -> int:
        """The dense model's, or without one those of the vectors and their gradients."""
        if (dense := self._dense_part(devices)) is not None:
            return dense.peak_bytes
        widths = sum(load.bags * load.form.dim * (1 + load.form.is_trained) for load in self._loads)
        return math.ceil(4 * self._batch(devices) * widths)

    def _placed(self, load: Load, sharding: str, shards: int) -> Placed:
        rows = -(-load.rows // shards) if sharding == "rows" else load.rows
        width = -(-load.form.dim // shards) if sharding == "columns" else load.form.dim
        size = rows * load.form.row_bytes(stored_width(width, self._hardware.platform))
        return Placed(load.name, load.rows, load.form.dim, load.ids, sharding, size)
